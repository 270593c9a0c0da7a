"""From a file's bytes to text, in lines or in chunks small enough to tokenize."""

import bz2
import gzip
import io
import lzma
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple, cast

from lightning_lora._chat.values import MAX_ROW_CHARACTERS, TOO_LONG
from lightning_lora.data._readers.rows import RawRow, UnreadableError, refuse_expansion

_BLOCK = 1 << 20  # bytes
_DECOMPRESSORS = {rb"\x1f\x8b": gzip.open, rb"BZh.1AY&SY": bz2.open, rb"\xfd7zXZ\x00": lzma.open}
_ESCAPE = re.compile(r"(\\u[0-9a-fA-F]{4}|\\.)")
_CHUNK = 1 << 17  # characters
# Where tokenizers start a new token anyway: at a line's first word, or else at the space before a word.
_BREAKS = (re.compile(r".*\S\n(?=\w)", re.DOTALL), re.compile(r".*\S(?= \w)", re.DOTALL))


def decompressed(file: IO[bytes]) -> IO[bytes]:
    magic = file.read(10)
    file.seek(0)
    for pattern, open_compressed in _DECOMPRESSORS.items():
        if re.match(pattern, magic):
            return cast(IO[bytes], open_compressed(file))  # type: ignore[operator]
    return file


def check_expansion(file: IO[bytes]) -> None:
    """Before a compressed file's rows are read, as they cost far more than unpacking does."""
    stream, size = decompressed(file), 0
    while stream is not file and (block := stream.read(_BLOCK)):
        size += len(block)
        refuse_expansion(file.tell(), size)
    file.seek(0)


def as_text(stream: IO[bytes], encoding: str) -> IO[str]:
    """Every kind of line end reads as a newline, and an undecodable byte as a lone surrogate."""
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def lines(text: IO[str]) -> Iterator[str]:
    """The lines, without the byte-order marks of concatenated files or the end-of-file mark of DOS."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UnreadableError(TOO_LONG, number)
        yield line.removeprefix("\ufeff").removesuffix("\x1a")


def to_nfc(text: str) -> str:
    """Join accents to their letters, as tokenizers expect, but not to a backslash escape."""
    if unicodedata.is_normalized("NFC", text):
        return text
    return "".join(unicodedata.normalize("NFC", piece) for piece in _ESCAPE.split(text))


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
