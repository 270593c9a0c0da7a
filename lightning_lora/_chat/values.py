"""Limits on a row, and type checks on its values whose errors name the field."""

import json
import math
import re
from collections.abc import Mapping

from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json

MAX_ROW_CHARACTERS = 16_000_000
MAX_ROW_VALUES = 1_000_000
MAX_DEPTH = 64

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRowError(Exception):
    """One row cannot be used. The message is a clause, to which the catcher adds the file and line."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        """`way_out` is kept apart where not every reader of rows can offer it."""
        super().__init__(f"{cause}. {way_out}" if way_out else cause)
        self.cause = cause
        self.way_out = way_out


class UndecidedError(BadRowError):
    """The row can be read in two ways. To skip it would be to choose one."""


def within_limits(value: object) -> object:
    """`value`, or the BadRowError for the limit that it exceeds."""
    level, characters, count = [value], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, list | tuple | Mapping):
                count += len(item)
                if count > MAX_ROW_VALUES:
                    return BadRowError(f"the row holds more than the limit of {MAX_ROW_VALUES:,} values")
                below.extend(item.values() if isinstance(item, Mapping) else item)
        if characters > MAX_ROW_CHARACTERS:
            return BadRowError(TOO_LONG)
        if not below:
            return value
        level = below
    return BadRowError(TOO_DEEP)


def is_empty(value: object) -> bool:
    """Null, an empty cell, or the NaN that pandas writes for either."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def kind_of(value: object) -> str:
    kinds = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
    return "null" if value is None else kinds.get(type(value), f"of type {type(value).__name__}")


def text_of(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise BadRowError(f"{field} is {kind_of(value)}, not text")
    if not value.isascii() and (match := _SURROGATE.search(value)):
        code = ord(match.group())
        if 0xDC80 <= code <= 0xDCFF:
            raise BadRowError(
                f"{field} holds the byte {code - 0xDC00:#x}, which is not valid in the file's encoding "
                f"(set the right one with {setting('data.encoding')})"
            )
        raise BadRowError(f"{field} holds half of a character (\\u{code:x})")
    return value


def parsed(value: object, field: str) -> object:
    """Parse a string as JSON, as a CSV cell needs. Other values pass through."""
    if not isinstance(value, str):
        return value
    try:
        value = within_limits(json.loads(value, strict=False))
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except ValueError as error:
        raise BadRowError(f"{field} is text that is not valid JSON ({error})") from None
    if isinstance(value, BadRowError):
        raise value
    return value


def list_of(value: object, field: str) -> list[object]:
    value = [] if is_empty(value) else parsed(value, field)
    if not isinstance(value, list | tuple):
        raise BadRowError(f"{field} is {kind_of(value)}, not a list")
    return list(value)


def object_of(value: object, field: str) -> Json:
    if not isinstance(value, Mapping):
        raise BadRowError(f"{field} is {kind_of(value)}, not an object")
    return dict(value)


def json_text(value: object, field: str) -> str:
    try:
        return text_of(json.dumps(value, ensure_ascii=False), field)
    except (TypeError, ValueError) as error:
        raise BadRowError(f"{field} cannot be written as JSON ({error})") from None
