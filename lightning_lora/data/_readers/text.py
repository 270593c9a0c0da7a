"""From a file's bytes to text, in lines or in chunks small enough to tokenize."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple, cast

from charset_normalizer import from_bytes

from lightning_lora._chat.values import MAX_ROW_CHARACTERS, TOO_LONG
from lightning_lora.data._readers.rows import RawRow, UnreadableError

GUESSED_ENCODING = "Windows-1252"

_SAMPLE = 1 << 20  # bytes
_DECOMPRESSORS = {rb"\x1f\x8b": gzip.open, rb"BZh.1AY&SY": bz2.open, rb"\xfd7zXZ\x00": lzma.open}
_ADVICE = "Save it as UTF-8, or name its encoding, as in --data.encoding cp1251"
# A word of high bytes is in another script. charset_normalizer reads only excerpts, and would miss one such row.
_OTHER_SCRIPT = re.compile(rb"[\x81-\x84\x86-\x90\xa1-\xaa\xac-\xba\xbc-\xff]{4}")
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


def find_encoding(stream: IO[bytes], given: str | None) -> str:
    """A byte-order mark decides, then the caller, then the first part of the file that is not ASCII."""
    sample = stream.read(_SAMPLE)
    marked = json.detect_encoding(sample)
    if declared := marked if marked in ("utf-8-sig", "utf-16", "utf-32") else given:
        return declared
    even, odd = sample[0:400:2], sample[1:400:2]  # charset_normalizer can get the byte order wrong
    for high, low, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 4 and low.count(0) < len(low) / 10:
            return name
    if len(re.findall(rb"[\x00-\x08]", sample[:4096])) > 4 + len(sample[:4096]) / 50:
        raise UnreadableError(f"it is binary, or text that is not UTF-8. {_ADVICE}")
    chunks = (stream.read(_SAMPLE) if number else sample for number in range(65))
    sample = next((chunk for chunk in chunks if not chunk.isascii()), b"")
    if _is_mostly_utf8(sample + stream.read(_SAMPLE)):
        return "utf-8"
    defined = sample.translate(None, b"\x81\x8d\x8f\x90\x9d")  # any of these makes one bad row
    if _OTHER_SCRIPT.search(sample) or not from_bytes(defined, cp_isolation=["cp1252"], threshold=0.5):
        raise UnreadableError(f"it is not UTF-8, and does not look like Windows-1252. {_ADVICE}")
    return GUESSED_ENCODING


def _is_mostly_utf8(sample: bytes) -> bool:
    """One damaged byte must make one bad row. A detector would read the whole file as another encoding."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    invalid = len(text) - len(text.encode("utf-8", "ignore").decode())
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return (non_ascii - invalid) * 10 >= invalid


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
