"""Plain text, in chunks small enough to tokenize."""

import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from lightning_lora.data._readers.decoding import to_nfc
from lightning_lora.data._readers.rows import RawRow

_CHUNK = 1 << 17
# Where tokenizers start a new token anyway: at a line's first word, or else at the space before a word.
_BREAKS = (re.compile(r".*\S\n(?=\w)", re.DOTALL), re.compile(r".*\S(?= \w)", re.DOTALL))


class TextChunk(NamedTuple):
    text: str
    first: bool  # of its document
    last: bool


def read_text(text: IO[str]) -> Iterator[RawRow]:
    """One document, without the blank lines around it or the spaces at the ends of its lines."""
    line = 1
    for chunk in _rechunk(_stripped(text)):
        yield RawRow(line, chunk._replace(text=to_nfc(chunk.text)))
        line += chunk.text.count("\n")


def split_text(text: str) -> Iterator[TextChunk]:
    return _rechunk(text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))


def _rechunk(pieces: Iterable[str]) -> Iterator[TextChunk]:
    pending, first = "", True
    for piece in pieces:
        pending += piece
        while len(pending) > _CHUNK:
            match = _BREAKS[0].match(pending, 0, _CHUNK) or _BREAKS[1].match(pending, 0, _CHUNK)
            end = match.end() if match else _CHUNK
            yield TextChunk(pending[:end], first, last=False)
            pending, first = pending[end:], False
    if pending:
        yield TextChunk(pending, first, last=True)


def _stripped(text: IO[str]) -> Iterator[str]:
    trailing_space, started = "", False
    while piece := text.read(_CHUNK):
        piece = trailing_space + piece
        body = piece.rstrip(" \t\n\x1a")
        trailing_space = piece[len(body) :][-_CHUNK:]
        if body:
            body = "\n".join(line.rstrip(" \t") for line in body.split("\n"))
            yield body if started else body.lstrip("\n")
            started = True
