"""Rows of CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from lightning_lora.data._decoding import composed, lines
from lightning_lora.data._rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRowError, Row, UnreadableError

_SEPARATORS = "\t,;|"
_TITLE_LINES = 50


@dataclass(frozen=True)
class Header:
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # a space follows each separator


def find_header(head: Sequence[str], known: Callable[[Sequence[str]], bool]) -> Header | None:
    """The first line whose cells are `known` as column names. Whatever is above it is a title."""
    return next((header for header in _candidates(head) if known(header.names)), None)


def likely_header(head: Sequence[str]) -> Header | None:
    """The first line that heads a table by its shape alone: short names, and rows as wide below them."""
    for header in _candidates(head):
        names = [name for name in header.names if name]
        if len(names) > 1 and all(len(name) < 40 and name.count(" ") < 3 and name[-1] not in ".!" for name in names):
            below = csv.reader(head[header.line :], delimiter=header.separator, skipinitialspace=header.spaced)
            try:
                widths = [len(cells) for cells in itertools.islice(filter(None, below), 8)]
            except csv.Error:
                continue
            if widths and set(widths) == {len(header.names)}:
                return header
    return None


def _candidates(head: Sequence[str]) -> Iterator[Header]:
    for number, line in enumerate(head[:_TITLE_LINES], 1):
        if not line.strip() or len(line) > 100_000:
            continue
        for separator in sorted((mark for mark in _SEPARATORS if mark in line), key=line.count, reverse=True) or [","]:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            spaced = 0 < line.count(separator) == line.count(separator + " ")
            yield Header(number, tuple(composed(cell.strip()) for cell in cells), separator, spaced)


def read_table(text: IO[str], header: Header) -> Iterator[Row]:
    names = [name or f"column {index}" for index, name in enumerate(header.names, 1)]
    twice = {name for name in names if names.count(name) > 1}
    width = max(index for index, name in enumerate(header.names, 1) if name)
    for number, cells in _records(itertools.islice(lines(text), header.line, None), header):
        if isinstance(cells, BadRowError):
            yield Row(number, cells)
            continue
        bare = tuple(cell.strip() for cell in cells)
        if not any(bare) or bare == header.names or (bare == ("```",) and width > 1):
            continue
        fields = {name: _unpadded(composed(cell)) for name, cell in zip(names[:width], cells, strict=False)}
        clash = [
            name for name, cell in zip(names, bare, strict=False) if name in twice and cell != fields[name].strip()
        ]
        if clash:
            raise UnreadableError(f'two columns are named "{clash[0]}". Rename one', header.line)
        if any(bare[width:]):
            reason = (
                f"the row has {len(cells)} cells and the header names {width}. "
                f"A cell that holds {header.separator!r} must be in double quotes"
            )
            yield Row(number, BadRowError(reason))
        else:
            yield Row(number, dict.fromkeys(names[:width]) | fields)


def _unpadded(cell: str) -> str:
    """Spaces around a cell are padding. Spaces before it alone are indentation."""
    return cell.strip(" ") if cell.endswith(" ") else cell


def _records(source: Iterator[str], header: Header) -> Iterator[tuple[int, list[str] | BadRowError]]:
    """Each record with its first line. After a stray quote, reading goes on from the next line."""
    number = header.line + 1
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(source, ""):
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
            if header.separator == "\t" and len(cells) == len(header.names):
                yield number, cells  # many programs write TSV with no quoting at all
            else:
                reason = 'a quoted cell is not closed, or has text after its closing quote. Inside one, write " as ""'
                yield number, BadRowError(reason)
            again.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()
