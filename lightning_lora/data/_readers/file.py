"""One data file. Its content decides which reader it gets, and its suffix only breaks ties."""

import hashlib
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from operator import attrgetter
from pathlib import Path
from typing import IO

from lightning_lora.data._readers.csv_rows import IsKnown, find_header, header_candidates, read_table
from lightning_lora.data._readers.encoding import find_encoding
from lightning_lora.data._readers.json_rows import json_kind, read_json, read_json_lines
from lightning_lora.data._readers.rows import RawRow, UnreadableError, read_arrow, read_parquet
from lightning_lora.data._readers.text import as_text, check_expansion, decompressed, read_text
from lightning_lora.data._readers.workbook import is_workbook, read_workbook
from lightning_lora.errors import MissingFileError, UserError

_TextReader = Callable[[IO[str]], Iterator[RawRow]]

# Each kind's first bytes, and a function from a byte stream to rows.
BINARY_KINDS = {"Parquet": ((b"PAR1",), read_parquet), "Arrow": ((b"ARROW1", b"\xff\xff\xff\xff"), read_arrow)}

_BINARY_SUFFIXES = {".parquet", ".arrow", ".feather", ".xlsx", ".xlsm"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
TEXT_SUFFIXES = {".txt", ".text", ".md"}
DATA_SUFFIXES = _BINARY_SUFFIXES | _JSON_SUFFIXES | _TABLE_SUFFIXES | TEXT_SUFFIXES | {".gz", ".bz2", ".xz"}

_SIZE_AND_TIME = attrgetter("st_size", "st_mtime_ns")
_HEAD = 1 << 20  # characters from which the kind is detected
_UNSUPPORTED = {
    b"PK\x03\x04": "it is a zip archive, or a document that is no Excel workbook. Unpack it, or save it as .xlsx",
    b"\xd0\xcf\x11\xe0": "it is an old or protected Excel or Word file. Save it as .xlsx, or as text",
    b"%PDF-": "it is a PDF. Save its text as a text file",
    b"{\\rtf": "it is rich text (RTF). Save it as plain text",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "it is a web page, probably from a failed download",
}


class DataFile:
    def __init__(self, path: Path, is_known: IsKnown, encoding: str | None) -> None:
        self.name = str(path)
        self.kind = self.encoding = ""
        self.progress = 0.0  # of `rows`, from 0 to 1
        self.folder = path.parent  # that the paths of its images are relative to
        self._path = path
        self._is_expansion_checked = False
        self._status: tuple[int, int] | None = None
        self._read_text_rows: _TextReader = read_text
        self._read_binary_rows: Callable[[IO[bytes]], Iterator[RawRow]] | None = None
        with self._open() as file:
            self._detect(decompressed(file), is_known, encoding)

    def place(self, number: int) -> str:
        return f"{self.name}, {'row' if self._read_binary_rows else 'line'} {number}"

    def digest(self) -> str:
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def rows(self) -> Iterator[RawRow]:
        with self._open() as file:
            if not self._is_expansion_checked:
                check_expansion(file)
                self._is_expansion_checked = True
            stream, size = decompressed(file), self._path.stat().st_size
            if self._read_binary_rows:
                rows = self._read_binary_rows(stream)
            else:
                rows = self._read_text_rows(as_text(stream, self.encoding))
            for row in rows:
                self.progress = file.tell() / size
                yield row

    @contextmanager
    def _open(self) -> Iterator[BufferedReader]:
        """Turns any failure to read into a UserError that names the file."""
        try:
            with self._path.open("rb") as file:
                self._status = self._status or _SIZE_AND_TIME(self._path.stat())
                yield file
            if self._status != _SIZE_AND_TIME(self._path.stat()):
                raise UnreadableError("it changed while it was being read")  # its digest would be wrong
        except UnreadableError as error:
            where = self.place(error.line) if error.line else f"Cannot read {self.name}"
            reason = str(error) if str(error).endswith((".", "?")) else f"{error}."
            raise UserError(f"{where}: {reason}") from None
        except FileNotFoundError:
            raise MissingFileError(f"There is no file {self.name}.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
            raise UserError(f"Cannot read {self.name}: {getattr(error, 'strerror', None) or error}.") from None

    def _detect(self, stream: IO[bytes], is_known: IsKnown, encoding: str | None) -> None:
        magic = stream.read(32)
        for kind, (starts, reader) in BINARY_KINDS.items():
            if magic.startswith(starts):
                self.kind, self._read_binary_rows = kind, reader
                return
        if magic.startswith(b"PK") and is_workbook(stream):
            self.kind, self._read_binary_rows = "Excel", partial(read_workbook, is_known=is_known)
            return
        for start, reason in _UNSUPPORTED.items():
            if magic.lower().startswith(start.lower()):
                raise UnreadableError(reason)
        stream.seek(0)
        self.encoding = find_encoding(stream, encoding)
        head = as_text(stream, self.encoding).read(_HEAD).lstrip("\ufeff")
        if not head.strip() and len(head) < _HEAD - 1:
            raise UserError(f"{self.name} is empty.")
        suffixes = {suffix.lower() for suffix in self._path.suffixes[-2:]}
        self.kind, self._read_text_rows = _choose_text_reader(head, suffixes, is_known)


def _choose_text_reader(head: str, suffixes: set[str], is_known: IsKnown) -> tuple[str, _TextReader]:
    if kind := json_kind(head, named_json=bool(suffixes & _JSON_SUFFIXES)):
        return kind, read_json if kind == "JSON" else read_json_lines
    lines = [line + "\n" for line in head.split("\n", 500)[:500]]
    named_text = bool(suffixes & TEXT_SUFFIXES)
    header = find_header(lines, is_known, named_text=named_text)
    if header is None or not is_known(header.names):
        if not named_text and any(line.startswith('{"') for line in lines[:10]):
            return "JSONL", read_json_lines  # with a broken first line
        if suffixes & _TABLE_SUFFIXES:
            header = header or next(header_candidates(lines), None)
    if header is not None:
        return "TSV" if header.separator == "\t" else "CSV", partial(read_table, header=header)
    if suffixes & (_BINARY_SUFFIXES | _JSON_SUFFIXES | _TABLE_SUFFIXES):
        raise UnreadableError("this is not valid JSON, Parquet or a table. If it is plain text, name it .txt", 1)
    return "text", read_text
