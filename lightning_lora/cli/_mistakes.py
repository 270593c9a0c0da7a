"""Saying in plain words which of the given settings the parser cannot take."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import yaml

from lightning_lora._system.others_names import OTHERS_NAMES

_WITH_ANY_KEYS = ("optimizer", "lr_scheduler", "print_config", "print_shtab")
_KINDS = {type(None): {"null"}, bool: {"true"}, int: {"a number", "a whole number"}, float: {"a number"}}


def first_unknown_flag(keys: Iterable[str], known: Collection[str]) -> str | None:
    for key in keys:
        parts = key.split(".")
        if not (".".join(parts[:2]) in known or parts[0] in known or parts[0] in _WITH_ANY_KEYS):
            return unknown_flag(key, known)
    return None


def unknown_flag(key: str, known: Collection[str]) -> str:
    name = key.rpartition(".")[2].replace("-", "_")
    similar = sorted(other for other in known if other.endswith(f".{name}"))
    similar = similar or sorted(other for other in known if other.endswith(f".{OTHERS_NAMES.get(name)}"))
    similar = similar or difflib.get_close_matches(key, known, n=1)
    similar = similar or sorted(other for other in known if other.endswith(f".max_{name}"))
    suggestion = f"\nDid you mean {' or '.join(f'--{other}' for other in similar)}?" if similar else ""
    return f"There is no setting --{key}.{suggestion}"


def wrong_value(values: Mapping[str, str | None], takes: Mapping[str, Sequence[str]]) -> str | None:
    """`takes` has what each setting of simple types takes, in words. The parser would list Python's name for each."""
    for key, text in values.items():
        words = takes.get(key)
        if words and text is not None and "text" not in words and _readings(text).isdisjoint([*words, "null"]):
            listed = " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
            return f"--{key} takes {listed}, not {text}."
    return None


def _readings(text: str) -> set[str]:
    """All that the parser might take it for."""
    found = {text}
    with suppress(ValueError):
        found |= {"a number", "a whole number"} if float(text).is_integer() else {"a number"}
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        value = yaml.safe_load(text)
        found |= _KINDS.get(type(value), set())
    return found
