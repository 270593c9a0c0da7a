"""Streaming rows of JSON: one a line, in an array, or one after another.

This uses the json module because ijson refuses NaN, raw line breaks in strings, a trailing comma and code fences.
"""

import json
import re
from collections.abc import Iterator
from typing import IO

from lightning_lora._chat.values import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadRowError, within_limits
from lightning_lora.data._readers.rows import RawRow, UnreadableError
from lightning_lora.data._readers.text import lines, to_nfc

# Whitespace, and whole lines of comment or code fence.
_FILLER = re.compile(r"(?:[\s\ufeff\x1a]+|(?://|#|```)[^\n]*(?:\n|\Z))*+")
# An object's first key in any kind of quotes, an empty object, or an empty array.
_JSON_START = re.compile(r"""(\[\s*)*\{\s*(["'\u201c][^\n]*?:|\})|\[\s*\]\s*\Z""")
_CHUNK = 1 << 18


def json_kind(head: str, *, named_json: bool) -> str | None:
    """Returns "JSONL" if each row has its own line, so that a broken one can be skipped, else "JSON" or None."""
    body = head[_skip_filler(head, 0) :]
    if not (_JSON_START.match(body[:10_000]) or (named_json and body.startswith(("[", "{")))):
        return None
    first, *rest = [line for line in body.split("\n", 50) if line.strip()][:3]
    try:
        value = json.loads(first)
    except (ValueError, RecursionError):
        one_a_line = all(line.startswith("{") for line in (first, *rest)) and not first.rstrip().endswith(("[", "{"))
        return "JSONL" if one_a_line else "JSON"
    if isinstance(value, list) and not (value and all(map(_is_turn, value))):
        return "JSON"  # a list of rows; a list of turns is one row
    return "JSONL"


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and "messages" not in value


class _Parser:
    def __init__(self) -> None:
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object, strict=False)
        self._duplicate_key: str | None = None

    def parse(self, text: str, start: int) -> tuple[object, int]:
        """The value at `start`, or a BadRowError in its place, and where it ends."""
        self._duplicate_key = None
        value, end = self._decoder.raw_decode(text, start)
        source = text[start:end]
        if (normalized := to_nfc(source)) != source:
            value = self._decoder.decode(normalized)
        if self._duplicate_key is not None:
            return BadRowError(f'the key "{self._duplicate_key[:80]}" appears twice in one object'), end
        may_exceed_limits = len(source) > _CHUNK or source.count("{") + source.count("[") > MAX_DEPTH
        return within_limits(value) if may_exceed_limits else value, end

    def _object(self, pairs: list[tuple[str, object]]) -> dict[str, object]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            self._duplicate_key = next((key for key, value in pairs if fields[key] != value), self._duplicate_key)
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
            position = _skip_filler(line, position + 1 if line.startswith(",", position) else position)


def read_json(text: IO[str]) -> Iterator[RawRow]:
    """The items of each top-level array, and each top-level object. A syntax error ends the reading."""
    scanner = _Scanner(text)
    while opener := scanner.peek():
        if opener != "[":
            yield scanner.row()
            scanner.take(",")
            continue
        scanner.take("[")
        while not scanner.take("]"):
            if scanner.peek():
                yield scanner.row()
            if not scanner.peek():
                raise UnreadableError("the JSON array is never closed. Was the file cut short?", scanner.line)
            if not scanner.take(",") and scanner.peek() != "]":
                raise UnreadableError("this is not valid JSON: a comma is missing between two rows", scanner.line)


class _Scanner:
    """Buffers the unread text, from a row's start to at least its end."""

    def __init__(self, text: IO[str]) -> None:
        self.line = 1
        self._text = text
        self._parser = _Parser()
        self._buffer = ""
        self._position = 0

    def peek(self) -> str:
        end = _skip_filler(self._buffer, self._position)
        while end + len("```") > len(self._buffer) and self._extend():
            end = _skip_filler(self._buffer, self._position)
        self._move_to(end)
        return self._buffer[end : end + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._position += 1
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
        unread = len(self._buffer) - self._position
        if unread > MAX_ROW_CHARACTERS:
            raise UnreadableError(f"{TOO_LONG}. A large file must be an array of rows, or one row a line", self.line)
        if more := self._text.read(max(_CHUNK, unread)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _skip_filler(text: str, position: int) -> int:
    return filler.end() if (filler := _FILLER.match(text, position)) else position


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
    where = f"character {error.colno}" if found else "the end, as if it were cut short"
    return f"this is not valid JSON: {what[0].lower()}{what[1:]} at {where}"
