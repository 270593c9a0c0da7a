"""What a reader yields, and what it raises."""

from typing import NamedTuple

from lightning_lora._chat.values import MAX_DEPTH


class UnreadableError(Exception):
    """Nothing from `line` on can be read, so skipping rows would not help."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class RawRow(NamedTuple):
    number: int  # its line, or its index where the source has no lines
    value: object  # its fields, a TextChunk, or the BadRowError that says why it could not be read


def without_nulls(value: object, depth: int = 0) -> object:
    """Arrow pads each nested object with null for its siblings' keys, which must not reach a tool call."""
    if depth > MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return {key: without_nulls(item, depth + 1) for key, item in value.items() if item is not None or depth == 0}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value]
    return value
