"""What a reader yields."""

from typing import Any, NamedTuple

from lightning_lora._chat.values import MAX_DEPTH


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


class RawRow(NamedTuple):
    number: int  # its line, or its position where the source has no lines
    value: Any  # its fields, a Passage, or the BadRowError that says why it could not be read


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Arrow gives each nested object the keys of all the others, as nulls. They must not reach a tool call."""
    if depth > MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return {key: without_nulls(item, depth + 1) for key, item in value.items() if item is not None or not depth}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value]
    return value
