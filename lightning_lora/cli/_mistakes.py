"""Saying in plain words which of the given settings the parser cannot take."""

import difflib
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_WORDS = {bool: ["true", "false"], int: ["a whole number"], float: ["a number"], str: ["text"], NoneType: ["null"]}


def unknown_flag(key: str, known: Collection[str]) -> str:
    name = key.rpartition(".")[2].replace("-", "_")
    similar = sorted(other for other in known if other.endswith(f".{name}"))
    similar = similar or difflib.get_close_matches(key, known, n=1)
    suggestion = f"\nDid you mean {' or '.join(f'--{other}' for other in similar)}?" if similar else ""
    return f"There is no setting --{key}.{suggestion}"


def wrong_value(values: Mapping[str, str | None], hints: Mapping[str, Any]) -> str | None:
    """For a setting that takes one of several simple types. The parser would list Python's name for each."""
    from pydantic import TypeAdapter, ValidationError  # slow to import

    for key, text in values.items():
        words = _in_words(hints.get(key))
        if text in (None, "null") or len(words) < 2:
            continue
        try:
            TypeAdapter(hints[key]).validate_python(text)
        except ValidationError:
            return f"--{key} takes {', '.join(words[:-1])} or {words[-1]}, not {text}."
    return None


def _in_words(hint: object) -> list[str]:
    """Empty unless each of its types is simple."""
    words: list[str] = []
    for kind in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
        if get_origin(kind) is Literal:
            words += get_args(kind)
        elif isinstance(kind, type) and kind in _WORDS:
            words += _WORDS[kind]
        else:
            return []
    return words
