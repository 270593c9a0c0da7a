"""Rows of CSV and TSV, as spreadsheets save them. Every cell stays text.

The separator comes from the header line, because csv.Sniffer is misled by prose in the cells.
"""

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from lightning_lora._chat.values import MAX_ROW_CHARACTERS, TOO_LONG, BadRowError
from lightning_lora.data._readers.rows import RawRow, UnreadableError
from lightning_lora.data._readers.text import lines, to_nfc

IsKnown = Callable[[Sequence[str]], bool]  # whether these column names make a row format

_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a separator that no line has
MAX_TITLE_LINES = 50


class Header(NamedTuple):
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # a space follows each separator


def find_header(head: Sequence[str], is_known: IsKnown, *, named_text: bool) -> Header | None:
    """The line that names the columns; any above it are a title. A file named as text needs more evidence."""
    candidates = list(header_candidates(head))
    known = [header for header in candidates if is_known(header.names)]
    # One word such as "text" can be a title or a cell by chance. A pair such as "question,answer" cannot.
    for header in known:
        if not any(is_known([name]) for name in header.names):
            return header
    by_shape = next((header for header in candidates if _looks_like_header(header, head, named_text)), None)
    if named_text:
        return by_shape if by_shape and by_shape.line <= 4 else None
    if by_shape is None:
        return next((header for header in known if header.line <= 6), None)
    return _first_of_table(by_shape, candidates, known)


def _first_of_table(found: Header, candidates: Sequence[Header], known: Sequence[Header]) -> Header:
    """`found` may be a row of short cells, below a header with long names."""
    width = sum(map(bool, found.names))
    above = [
        header
        for header in candidates
        if header.line < found.line and header.separator == found.separator and sum(map(bool, header.names)) == width
    ]
    if found in known or not above:
        return found
    return next((header for header in above if header in known), above[0])


def header_candidates(head: Sequence[str]) -> Iterator[Header]:
    for number, line in enumerate(head[:MAX_TITLE_LINES], 1):
        if not line.strip(_SEPARATORS + " \n") or len(line) > 100_000 or line.startswith(("|", "sep=", "```")):
            continue
        present = sorted((mark for mark in _SEPARATORS if mark in line), key=line.count, reverse=True)
        for separator in present or [_ONE_COLUMN]:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            spaced = 0 < line.count(separator) == line.count(separator + " ")
            yield Header(number, tuple(to_nfc(cell.strip()) for cell in cells), separator, spaced)


def _looks_like_header(header: Header, head: Sequence[str], named_text: bool) -> bool:
    """Several short names, above rows of the same width."""
    names = [name for name in header.names if name]
    max_words = 2 if named_text else 4
    if len(names) < 2 or any(len(name) > 40 or len(name.split()) > max_words or name[-1] in ".!?" for name in names):
        return False
    below = csv.reader(head[header.line :], delimiter=header.separator, skipinitialspace=header.spaced)
    try:
        widths = list(itertools.islice((len(cells) for cells in below if "".join(cells).strip()), 8))
    except csv.Error:
        return False
    may_be_prose = named_text and header.spaced and len(widths) < 8
    return set(widths) == {len(header.names)} and not may_be_prose


def column_names(header: Sequence[str]) -> list[str]:
    width = max(index for index, name in enumerate(header, 1) if name)
    given = [name or f"column {index}" for index, name in enumerate(header[:width], 1)]
    # Trailing spaces keep columns of one name apart, so that reading either is refused as ambiguous.
    return [name + " " * (given.count(name) > 1) * given[:end].count(name) for end, name in enumerate(given, 1)]


def read_table(text: IO[str], header: Header) -> Iterator[RawRow]:
    names = column_names(header.names)
    width = len(names)
    for number, cells in _records(itertools.islice(lines(text), header.line, None), header):
        if isinstance(cells, BadRowError):
            yield RawRow(number, cells)
            continue
        stripped = tuple(cell.strip() for cell in cells)
        if not any(stripped) or stripped in (header.names, ("```",)):
            continue
        if any(stripped[width:]):
            advice = f"A cell that holds {header.separator!r} must be in double quotes"
            yield RawRow(number, BadRowError(f"the row has {len(cells)} cells and the header names {width}. {advice}"))
        else:
            yield RawRow(number, dict(itertools.zip_longest(names, map(clean_cell, cells[:width]))))


def clean_cell(cell: str) -> str:
    """Spaces around a cell are padding. Spaces only before it are indentation."""
    cell = to_nfc(cell)
    return cell.strip(" ") if cell.endswith(" ") else cell


def _records(source: Iterator[str], header: Header) -> Iterator[tuple[int, list[str] | BadRowError]]:
    """Each record with its first line. After a stray quote, reading goes on from the next line."""
    number = header.line + 1
    taken: list[str] = []  # the lines of the current record
    reread: deque[str] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while line := reread.popleft() if reread else next(source, ""):
            size = len(line) + (size if taken else 0)
            if size > MAX_ROW_CHARACTERS:
                raise UnreadableError(f"{TOO_LONG}. Is a quote never closed?", number)
            taken.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # csv has only this process-wide setting
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True):
                yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            cells = taken[0].removesuffix("\n").split(header.separator)
            if header.separator in ("\t", _ONE_COLUMN) and len(cells) == len(header.names):
                yield number, cells  # many programs write TSV with no quoting at all
            else:
                reason = 'a quoted cell is not closed, or has text after its closing quote. Inside one, write " as ""'
                yield number, BadRowError(reason)
            reread.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()
