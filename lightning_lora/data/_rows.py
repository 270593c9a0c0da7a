"""What a reader yields, and the limits on one row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16_000_000
MAX_ROW_VALUES = 1_000_000
MAX_DEPTH = 64
MAX_TURNS = 2_000

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"


class BadRowError(Exception):
    """One row cannot be used. The message is a clause; whoever catches it adds the place."""


class UnreadableError(Exception):
    """Nothing from `line` on can be read, so skipping rows would not help."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Passage(NamedTuple):
    """A document of plain text, or a piece of one that is too large to hold whole."""

    text: str
    first: bool = True
    last: bool = True


class Row(NamedTuple):
    number: int  # its line, or its position where the source has no lines
    value: Any  # its fields, a Passage, or the BadRowError that says why it could not be read


def within_limits(value: Any) -> Any:
    """`value`, or the BadRowError for the limit that it passes."""
    level, characters, count = [value], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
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


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Arrow gives each nested object the keys of all the others, as nulls. They must not reach a tool call."""
    if depth > MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return {key: without_nulls(item, depth + 1) for key, item in value.items() if item is not None or not depth}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value]
    return value
