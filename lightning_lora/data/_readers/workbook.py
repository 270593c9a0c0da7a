"""The rows of an Excel workbook. Every cell becomes text, as in a CSV file."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import IO, TYPE_CHECKING
from xml.etree.ElementTree import ParseError

from lightning_lora._chat.values import within_limits
from lightning_lora.data._readers.csv_rows import MAX_TITLE_LINES, IsKnown, clean_cell, column_names
from lightning_lora.data._readers.number_formats import formatted
from lightning_lora.data._readers.rows import RawRow, UnreadableError, refuse_expansion

if TYPE_CHECKING:
    from openpyxl.cell.cell import Cell, MergedCell
    from openpyxl.worksheet.worksheet import Worksheet

_MAX_ROWS = 2**20
_Table = tuple["Worksheet", int, tuple[str, ...]]  # the sheet, the row of its header, and the names there


class ExcelError:
    """A cell that shows an error, such as #N/A. It makes a bad row if its column is read."""


def is_workbook(stream: IO[bytes]) -> bool:
    try:
        return "xl/workbook.xml" in zipfile.ZipFile(stream).namelist()
    except zipfile.BadZipFile:
        return False


def read_workbook(stream: IO[bytes], is_known: IsKnown) -> Iterator[RawRow]:
    import openpyxl  # slow to import

    try:
        parts = zipfile.ZipFile(stream).infolist()
        refuse_expansion(sum(part.compress_size for part in parts), sum(part.file_size for part in parts))
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet, line, header = _find_table([one for one in book.worksheets if one.sheet_state == "visible"], is_known)
        names = column_names(header)
        for number, cells in enumerate(islice(_rows(sheet), line, None), line + 1):
            if any(cell != "" for cell in cells) and _as_header(cells) != header:
                yield RawRow(number, within_limits(dict(zip_longest(names, cells[: len(names)], fillvalue=""))))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, ParseError) as error:
        raise UnreadableError(f"it is a damaged Excel workbook: {error}") from None


def _find_table(sheets: list["Worksheet"], is_known: IsKnown) -> _Table:
    """In the one sheet that has a header of known columns."""
    known: list[_Table] = []
    widest: list[_Table] = []
    for sheet in sheets:
        head = [(sheet, line, _as_header(cells)) for line, cells in enumerate(islice(_rows(sheet), MAX_TITLE_LINES), 1)]
        head.sort(key=lambda candidate: -sum(map(bool, candidate[2])))
        known += islice((candidate for candidate in head if is_known(candidate[2])), 1)
        widest += [candidate for candidate in head[:1] if candidate[2]]
    if len(known) > 1:
        titles = ", ".join(repr(sheet.title) for sheet, _, _ in known)
        raise UnreadableError(f"its sheets {titles} all hold examples. Hide all but one, or give each its own file")
    if not (known or widest):
        raise UnreadableError("its sheets are empty")
    return (known or widest)[0]


def _as_header(cells: list[str | ExcelError]) -> tuple[str, ...]:
    names = [cell.strip() if isinstance(cell, str) else "" for cell in cells]
    return tuple(names[: max((end for end, name in enumerate(names, 1) if name), default=0)])


def _rows(sheet: "Worksheet") -> Iterator[list[str | ExcelError]]:
    sheet.reset_dimensions()  # type: ignore[attr-defined]  # some programs store a size that is too small
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _MAX_ROWS:
            raise UnreadableError(f"a sheet has a row beyond Excel's limit of {_MAX_ROWS:,}")
        yield [_text(cell) for cell in cells]


def _text(cell: "Cell | MergedCell") -> str | ExcelError:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return ExcelError()
    if value is None or isinstance(value, str):
        return clean_cell(re.sub(r"\r\n?", "\n", unescape(value or "")))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return formatted(value, cell.number_format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in cell.number_format.lower())
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)
