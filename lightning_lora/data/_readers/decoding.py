"""From a file's bytes, compressed or not, to text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
from collections.abc import Iterator
from typing import IO, Any

from lightning_lora._chat.values import MAX_ROW_CHARACTERS, TOO_LONG
from lightning_lora.data._readers.rows import UnreadableError

GUESSED_ENCODING = "Windows-1252"

_CHUNK = 1 << 20
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western text has an accent here and there. Whole words of high bytes belong to another script.
_OTHER_SCRIPT = re.compile(rb"[\x81-\x84\x86-\x90\xa1-\xaa\xac-\xba\xbc-\xff]{4}")
_BINARY = re.compile(rb"[\x00-\x08]")
_ESCAPE = re.compile(r"(\\u[0-9a-fA-F]{4}|\\.)")


def decompressed(file: IO[bytes]) -> Any:
    """The content of `file` from its start, as a binary stream."""
    file.seek(0)
    magic = file.read(10)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file, mode="rb")
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(file)
    return file


def find_encoding(stream: IO[bytes], given: str | None) -> str:
    """A byte-order mark decides, then the caller, then the first stretch of the file that is not ASCII."""
    chunk = stream.read(_CHUNK)
    if marked := next((name for mark, name in _MARKS.items() if chunk.startswith(mark)), given):
        return marked
    even, odd = chunk[0:400:2], chunk[1:400:2]
    for high, low, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 4 and low.count(0) < len(low) / 10:
            return name
    if len(_BINARY.findall(chunk[:4096])) > 4 + len(chunk[:4096]) / 50:
        raise UnreadableError("it is binary, and neither Parquet nor gzip")
    for _ in range(64):
        if chunk.isascii():
            chunk = stream.read(_CHUNK)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk + stream.read(_CHUNK))
    invalid = len(text) - len(text.encode("utf-8", "ignore").decode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if valid * 10 >= invalid:
        return "utf-8"  # a damaged byte is named with its row
    if word := _OTHER_SCRIPT.search(chunk):
        raise UnreadableError(
            f"the bytes {word.group().hex(' ')} are not UTF-8 and do not look like Windows-1252. Save the file as "
            "UTF-8, or name its encoding, as in --data.encoding cp1251"
        )
    return GUESSED_ENCODING


def as_text(stream: Any, encoding: str) -> IO[str]:
    """Every kind of line end reads as a newline, and an undecodable byte as a lone surrogate."""
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def lines(text: IO[str]) -> Iterator[str]:
    """The lines, less the byte-order marks of files that were joined and the end-of-file mark of DOS."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UnreadableError(TOO_LONG, number)
        yield line.removeprefix("\ufeff").removesuffix("\x1a")


def composed(text: str) -> str:
    """Accents joined to their letters (NFC), as tokenizers know them. A backslash escape takes no accent."""
    if unicodedata.is_normalized("NFC", text):
        return text
    return "".join(unicodedata.normalize("NFC", piece) for piece in _ESCAPE.split(text))
