"""Plain text, in pieces small enough to tokenize."""

import re
from collections.abc import Iterable, Iterator
from typing import IO

from lightning_lora.data._readers.decoding import composed
from lightning_lora.data._readers.rows import Passage, RawRow

_PIECE = 1 << 17
# Where tokenizers start a new token anyway: at a line's first word, or else at the space before a word.
_BREAKS = (re.compile(r".*\S\n(?=\w)", re.DOTALL), re.compile(r".*\S(?= \w)", re.DOTALL))


def read_text(text: IO[str]) -> Iterator[RawRow]:
    """One document, less the blank lines around it and the spaces at the ends of its lines."""
    line = 1
    for passage in passages(_tidied(text)):
        yield RawRow(line, passage._replace(text=composed(passage.text)))
        line += passage.text.count("\n")


def pieces_of(text: str) -> Iterator[Passage]:
    return passages(text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def passages(chunks: Iterable[str]) -> Iterator[Passage]:
    held, first = "", True
    for chunk in chunks:
        held += chunk
        while len(held) > _PIECE:
            end = next((match.end() for pattern in _BREAKS if (match := pattern.match(held, 0, _PIECE))), _PIECE)
            yield Passage(held[:end], first, last=False)
            held, first = held[end:], False
    if held:
        yield Passage(held, first)


def _tidied(text: IO[str]) -> Iterator[str]:
    space, started = "", False
    while chunk := text.read(_PIECE):
        chunk = space + chunk
        body = chunk.rstrip(" \t\n\x1a")
        space = chunk[len(body) :][-_PIECE:]
        if body:
            body = "\n".join(line.rstrip(" \t") for line in body.split("\n"))
            yield body if started else body.lstrip("\n")
            started = True
