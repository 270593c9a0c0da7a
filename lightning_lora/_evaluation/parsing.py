"""What an answer says as JSON, or as a final number."""

import json
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NoReturn

_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_NUMBER = r"(?:(?<![\w)\]])[-\u2212]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<!\w)(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_MARKED = [
    re.compile(rf"####\s*\$?({_NUMBER})(?=[^\w\n]*(?:\n|$))"),  # as in GSM8K; "#### 1. Title" is a heading
    re.compile(rf"\\boxed\{{\s*\\?\$?({_NUMBER})\s*\\?%?\s*\}}"),
    re.compile(rf"\banswer(?: is|:)[\s:*$]*({_NUMBER})(?=\*\*|[^\w\n]*(?:\n|$))", re.IGNORECASE),
    re.compile(rf"\A\$?({_NUMBER})%?\.?\Z"),
]
_LONGEST_NUMBER = 100  # characters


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


def marked_number(text: str) -> Fraction | None:
    """The number that is marked as the result, or that is the whole text."""
    return next((_value(match[1]) for pattern in _MARKED if (match := pattern.search(text))), None)


def final_number(text: str) -> Fraction | None:
    """The marked number, or else the last one."""
    if (marked := marked_number(text)) is not None:
        return marked
    numbers = [number for number in re.findall(_NUMBER, text) if number.strip("-\u2212$")]
    return _value(numbers[-1]) if numbers else None


def _value(number: str) -> Fraction | None:
    numerator, _, denominator = re.sub(r"[,$]", "", number).replace("\u2212", "-").partition("/")
    try:
        return Fraction(numerator) / int(denominator or 1) if len(number) <= _LONGEST_NUMBER else None
    except (ValueError, ZeroDivisionError):
        return None
