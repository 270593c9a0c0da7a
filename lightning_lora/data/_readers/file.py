"""One file of rows. Its content tells what kind it is."""

import hashlib
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lightning_lora._chat.values import MAX_ROW_CHARACTERS, TOO_LONG, within_limits
from lightning_lora.data._readers.csv_rows import Header, find_header, first_line_as_header, read_table
from lightning_lora.data._readers.decoding import as_text, decompressed, find_encoding
from lightning_lora.data._readers.json_rows import FILLER, read_json, read_json_lines
from lightning_lora.data._readers.rows import RawRow, UnreadableError, without_nulls
from lightning_lora.data._readers.text import read_text
from lightning_lora.errors import MissingFileError, UserError

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
TEXT_SUFFIXES = {".txt", ".text", ".md"}

_HEAD = 1 << 20
_JSON = re.compile(r"""(\[\s*)*\{\s*(["'\u201c][^\n]*?:|\})|\[\s*\]\s*\Z""")
_REFUSED = {
    b"PK\x03\x04": "it is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "it is an Excel or Word file. Save it as CSV UTF-8, or as text",
    b"%PDF-": "it is a PDF. Save its text as a text file",
    b"{\\rtf": "it is rich text (RTF). Save it as plain text",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Unpack it first",
    b"ARROW1": "it is an Arrow file. Load it with datasets, and pass the Dataset",
    b"\xff\xff\xff\xff": "it is an Arrow file. Load it with datasets, and pass the Dataset",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "it is a web page, as a failed download leaves",
}


class DataFile:
    def __init__(self, path: Path, known: Callable[[Sequence[str]], bool], encoding: str | None) -> None:
        """`known` tells whether some names are the columns of a row format."""
        self.name = str(path)
        self.kind = self.encoding = ""
        self.done = 0.0
        self._path = path
        self._header: Header | None = None
        self._version: tuple[int, int] | None = None
        with self._opened() as file:
            self.kind = self._find_kind(decompressed(file), known, encoding)

    def place(self, number: int) -> str:
        return f"{self.name}, {'row' if self.kind == 'Parquet' else 'line'} {number}"

    def digest(self) -> str:
        with self._opened() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def rows(self) -> Iterator[RawRow]:
        with self._opened() as file:
            if self.kind == "Parquet":
                yield from self._parquet_rows(decompressed(file))
                return
            size = self._path.stat().st_size
            text = as_text(decompressed(file), self.encoding)
            readers = {"JSON": read_json, "JSONL": read_json_lines, "text": read_text}
            for row in read_table(text, self._header) if self._header else readers[self.kind](text):
                self.done = file.tell() / size
                yield row

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with self._path.open("rb") as file:
                self._version = self._version or _version(self._path)
                yield file
            if self._version != _version(self._path):
                raise UnreadableError("it changed while it was being read")  # its digest would be wrong
        except UnreadableError as error:
            where = self.place(error.line) if error.line else f"Cannot read {self.name}"
            raise UserError(f"{where}: {str(error).rstrip('.')}.".replace("?.", "?")) from None
        except FileNotFoundError:
            raise MissingFileError(f"There is no file {self.name}.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
            raise UserError(f"Cannot read {self.name}: {getattr(error, 'strerror', None) or error}.") from None

    def _find_kind(self, stream: IO[bytes], known: Callable[[Sequence[str]], bool], encoding: str | None) -> str:
        magic = stream.read(32)
        if magic.startswith(b"PAR1"):
            return "Parquet"
        for start, reason in _REFUSED.items():
            if magic.lower().startswith(start.lower()):
                raise UnreadableError(reason)
        stream.seek(0)
        self.encoding = find_encoding(stream, encoding)
        head = as_text(stream, self.encoding).read(_HEAD).lstrip("\ufeff")
        if not head.strip() and len(head) < _HEAD - 1:
            raise UserError(f"{self.name} is empty.")

        suffixes = {suffix.lower() for suffix in self._path.suffixes[-2:]}
        body = FILLER.sub("", head, count=1)
        if _JSON.match(body[:10_000]):
            return _json_kind(body)
        head_lines = [line + "\n" for line in head.split("\n", 500)[:500]]
        if suffixes & JSON_SUFFIXES and body.startswith(("[", "{")):
            return _json_kind(body)
        # The suffix only settles what the content leaves open.
        self._header = find_header(head_lines, known, prose=bool(suffixes & TEXT_SUFFIXES))
        if not (self._header and known(self._header.names)):
            if not suffixes & TEXT_SUFFIXES and any(line.startswith('{"') for line in head_lines[:10]):
                self._header = None
                return "JSONL"
            if suffixes & TABLE_SUFFIXES:
                self._header = self._header or first_line_as_header(head_lines)
        if self._header is None and suffixes & (JSON_SUFFIXES | TABLE_SUFFIXES | {".parquet"}):
            raise UnreadableError("this is not valid JSON, Parquet or a table. If it is plain text, name it .txt", 1)
        if self._header is None:
            return "text"
        return "TSV" if self._header.separator == "\t" else "CSV"

    def _parquet_rows(self, stream: IO[bytes]) -> Iterator[RawRow]:
        import pyarrow.parquet

        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=_HEAD, pre_buffer=False)
            number, total = 0, table.metadata.num_rows
            for group in map(table.metadata.row_group, range(table.num_row_groups)):
                if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):  # UTF-8 at its longest
                    raise UnreadableError(TOO_LONG.replace("the row", "a row"))
            for batch in table.iter_batches(batch_size=64, use_threads=False):
                for fields in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    self.done = number / total
                    yield RawRow(number, within_limits(without_nulls(fields)))
        except (pyarrow.ArrowException, KeyError) as error:
            raise UnreadableError(f"it is damaged Parquet: {error}") from None


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _json_kind(body: str) -> str:
    """JSONL where each row keeps to its line, so that a broken row can be skipped."""
    first, *rest = itertools.islice((line for line in body.split("\n", 50) if line.strip()), 3)
    try:
        value = json.loads(first)
    except (ValueError, RecursionError):
        one_a_line = first.startswith("{") and not first.rstrip().endswith(("[", "{"))
        return "JSONL" if one_a_line and all(line.startswith("{") for line in rest) else "JSON"
    if isinstance(value, list):
        turns = value and all(isinstance(item, dict) and {"role", "from"} & item.keys() for item in value)
        return "JSONL" if turns and not any("messages" in item for item in value) else "JSON"
    return "JSONL"
