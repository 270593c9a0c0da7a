"""The JSON schema that a set of answers follows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from lightning_lora._system.types import Json

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_MOST_CHOICES = 100
_ROWS_FOR_A_CHOICE = 5  # on average
_LONGEST_CHOICE = 60  # characters
_MOST_KEYS = 200
_NEW_SHARE = 0.1  # of keys that occur only once, from which more such are expected
_COPIED_SHARE = 0.5
MAX_DEPTH = 20


class Seen(NamedTuple):
    value: Any
    prompt: str  # that it answers, in lower case


def schema_of(values: Sequence[Seen], depth: int = 0) -> Json:
    """It admits all of `values`, and the new texts and numbers that other prompts may call for.

    Raises RecursionError beyond MAX_DEPTH.
    """
    if depth > MAX_DEPTH:
        raise RecursionError
    by_type: dict[str, list[Seen]] = defaultdict(list)
    for seen in values:
        by_type[_TYPES.get(type(seen.value), "null")].append(seen)
    options = [{"type": name} | _details(name, own, depth + 1) for name, own in sorted(by_type.items())]
    return options[0] if len(options) == 1 else {"anyOf": options}


def _details(kind: str, values: list[Seen], depth: int) -> Json:
    if kind == "string" and _are_choices(values):
        return {"enum": sorted({seen.value for seen in values})}
    if kind == "array":
        items = [Seen(item, seen.prompt) for seen in values for item in seen.value]
        return {"items": schema_of(items, depth)} if items else {"maxItems": 0}
    return _object(values, depth) if kind == "object" else {}


def _object(objects: list[Seen], depth: int) -> Json:
    fields: dict[str, list[Seen]] = defaultdict(list)
    for seen in objects:
        for key, value in seen.value.items():
            fields[key].append(Seen(value, seen.prompt))
    every = [seen for own in fields.values() for seen in own]
    once = sum(len(own) == 1 for own in fields.values())
    if len(fields) > _MOST_KEYS or (len(objects) > 1 and once > _NEW_SHARE * len(every)):  # its keys are data
        return {"additionalProperties": schema_of(every, depth)}
    keys = _in_written_order(list(fields), objects)
    return {
        "properties": {key: schema_of(fields[key], depth) for key in keys},
        "required": [key for key in keys if len(fields[key]) == len(objects)],
        "additionalProperties": False,
    }


def _in_written_order(keys: list[str], objects: list[Seen]) -> list[str]:
    """A key that some answers leave out keeps its place among the others."""
    order = TopologicalSorter[str](dict.fromkeys(keys, ()))
    for seen in objects:
        for before, after in pairwise(seen.value):
            order.add(after, before)
    try:
        return list(order.static_order())
    except CycleError:
        return keys


def _are_choices(texts: list[Seen]) -> bool:
    """A few short texts, each of which comes back. Those that are copied from the prompt may be any other too."""
    counts = Counter(seen.value for seen in texts)
    if not 1 < len(counts) <= min(_MOST_CHOICES, len(texts) / _ROWS_FOR_A_CHOICE):
        return False
    if min(counts.values()) == 1 or max(map(len, counts)) > _LONGEST_CHOICE:
        return False
    # A prompt that lists all the choices says nothing of where its answer comes from.
    choices = [text.lower() for text in counts]
    copied = (seen.value.lower() in seen.prompt and not all(one in seen.prompt for one in choices) for seen in texts)
    return fmean(copied) < _COPIED_SHARE
