"""Rows of JSON: one a line, in an array, or one after another. None is held longer than it is needed."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from lightning_lora._chat.values import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadRowError, within_limits
from lightning_lora.data._readers.decoding import composed, lines
from lightning_lora.data._readers.rows import RawRow, UnreadableError

# White space, and whole lines of comment or code fence.
FILLER = re.compile(r"(?:[\s\ufeff\x1a]+|(?://|#|```)[^\n]*(?:\n|\Z))*+")
_CHUNK = 1 << 18


class _Parser:
    def __init__(self) -> None:
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object, strict=False)
        self._repeated: str | None = None

    def parse(self, text: str, start: int) -> tuple[Any, int]:
        """The value at `start`, or a BadRowError in its place, and where it ends."""
        self._repeated = None
        value, end = self._decoder.raw_decode(text, start)
        source = text[start:end]
        if (joined := composed(source)) != source:
            value = self._decoder.decode(joined)
        if self._repeated is not None:
            return BadRowError(f'the key "{self._repeated[:80]}" appears twice in one object'), end
        if len(source) > _CHUNK or source.count("{") + source.count("[") > MAX_DEPTH:
            return within_limits(value), end
        return value, end

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            self._repeated = next((key for key, value in pairs if fields[key] != value), self._repeated)
        return fields


def read_json_lines(text: IO[str]) -> Iterator[RawRow]:
    parser = _Parser()
    for number, line in enumerate(lines(text), 1):
        position = _skip_filler(line, 0)
        while position < len(line):
            try:
                value, position = parser.parse(line, position)
            except (ValueError, RecursionError) as error:
                yield RawRow(number, BadRowError(_explain(error)))
                break
            yield RawRow(number, value)
            position = _skip_filler(line, position + line.startswith(",", position))


def read_json(text: IO[str]) -> Iterator[RawRow]:
    """The items of each top-level array, and each top-level object. There is no way past a syntax error here."""
    window = _Window(text)
    while opener := window.peek():
        if opener != "[":
            yield window.row()
            window.take(",")
            continue
        window.take("[")
        while not window.take("]"):
            if window.peek():
                yield window.row()
            if not window.peek():
                raise UnreadableError("the JSON array is never closed. Was the file cut short?", window.line)
            if not window.take(",") and window.peek() != "]":
                raise UnreadableError("this is not valid JSON: a comma is missing between two rows", window.line)


class _Window:
    """The unread text, from a row's start to at least its end."""

    def __init__(self, text: IO[str]) -> None:
        self.line = 1
        self._text = text
        self._parser = _Parser()
        self._buffer = ""
        self._position = 0

    def peek(self) -> str:
        while (end := _skip_filler(self._buffer, self._position)) + 3 > len(self._buffer) and self._extend():
            pass
        self._move_to(end)
        return self._buffer[end : end + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def row(self) -> RawRow:
        while True:
            try:
                value, end = self._parser.parse(self._buffer, self._position)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._position, error.pos)
                cut_off = error.msg.startswith("Unterminated") or error.pos + 16 > len(self._buffer)
                if not (cut_off and self._extend()):
                    raise UnreadableError(_explain(error), line) from None
            except (ValueError, RecursionError) as error:
                raise UnreadableError(_explain(error), self.line) from None
            else:
                row = RawRow(self.line, value)
                self._move_to(end)
                return row

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        held = len(self._buffer) - self._position
        if held > MAX_ROW_CHARACTERS:
            raise UnreadableError(f"{TOO_LONG}. A large file must be an array of rows, or one row a line", self.line)
        more = self._text.read(max(_CHUNK, held))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _skip_filler(text: str, position: int) -> int:
    filler = FILLER.match(text, position)
    return filler.end() if filler else position


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number in the row has too many digits"
    found = error.doc[error.pos : error.pos + 1]
    if found in ("}", "]") and error.doc[: error.pos].rstrip().endswith(","):
        return f"this is not valid JSON: there is a trailing comma before {found}"
    if found and found in "'\u2018\u201c\u201d":
        return f"this is not valid JSON: it has the quote {found} where JSON takes a straight double quote"
    what = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"this is not valid JSON: {what[0].lower()}{what[1:]} at {'character' if found else 'the end,'} " + (
        f"{error.colno}" if found else "as if it were cut short"
    )
