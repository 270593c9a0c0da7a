"""What an answer says as JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NoReturn

_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


def parse_json(text: str, *, fenced: bool = False) -> object | None:
    """The object or array that is the whole text, or with `fenced` the whole of its Markdown block."""
    if fenced and (block := _FENCE.fullmatch(text)):
        text = block[1]
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def same_json(first: object, second: object) -> bool:
    """The order of keys does not matter, and 1 equals 1.0, but not true."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same_json, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second


def json_fields(value: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """The fields of an object by their dotted paths. An array is one field."""
    for name, item in value.items() if isinstance(value, Mapping) else ():
        if isinstance(item, Mapping) and item:
            yield from json_fields(item, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", item
