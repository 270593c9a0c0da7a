"""Rows of CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from lightning_lora._chat.values import MAX_ROW_CHARACTERS, TOO_LONG, BadRowError
from lightning_lora.data._readers.decoding import composed, lines
from lightning_lora.data._readers.rows import RawRow, UnreadableError

_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a separator that no line has
_TITLE_LINES = 50


@dataclass(frozen=True)
class Header:
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # a space follows each separator


def find_header(head: Sequence[str], known: Callable[[Sequence[str]], bool], *, prose: bool) -> Header | None:
    """The line that names the columns; whatever is above it is a title. `prose` says that it is likely just text."""
    candidates = list(_candidates(head))
    named = [header for header in candidates if known(header.names)]
    # One word such as "text" can be a title or a cell by chance. A prompt's name beside a response's cannot.
    for header in named:
        if not any(known([name]) for name in header.names):
            return header
    shaped = next((header for header in candidates if _heads_a_table(header, head, prose)), None)
    if prose:
        return shaped if shaped and shaped.line <= 4 else None
    return shaped or next((header for header in named if header.line <= 6), None)


def first_line_as_header(head: Sequence[str]) -> Header | None:
    return next(_candidates(head), None)


def _heads_a_table(header: Header, head: Sequence[str], prose: bool) -> bool:
    """By its shape alone: short names, and rows as wide below them."""
    names = [name for name in header.names if name]
    words = 2 if prose else 4
    if len(names) < 2 or any(len(name) > 40 or len(name.split()) > words or name[-1] in ".!?" for name in names):
        return False
    below = csv.reader(head[header.line :], delimiter=header.separator, skipinitialspace=header.spaced)
    try:
        widths = [len(cells) for cells in itertools.islice((cells for cells in below if "".join(cells).strip()), 8)]
    except csv.Error:
        return False
    return set(widths) == {len(header.names)} and (not prose or not header.spaced or len(widths) == 8)


def _candidates(head: Sequence[str]) -> Iterator[Header]:
    for number, line in enumerate(head[:_TITLE_LINES], 1):
        if not line.strip(_SEPARATORS + " \n") or len(line) > 100_000 or line.startswith(("|", "sep=", "```")):
            continue
        present = sorted((mark for mark in _SEPARATORS if mark in line), key=line.count, reverse=True)
        for separator in present or [_ONE_COLUMN]:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            spaced = 0 < line.count(separator) == line.count(separator + " ")
            yield Header(number, tuple(composed(cell.strip()) for cell in cells), separator, spaced)


def read_table(text: IO[str], header: Header) -> Iterator[RawRow]:
    names = [name or f"column {index}" for index, name in enumerate(header.names, 1)]
    # Spaces keep columns of one name apart, so that reading either is refused as ambiguous.
    names = [name + " " * names[: index + 1].count(name) * (names.count(name) > 1) for index, name in enumerate(names)]
    width = max(index for index, name in enumerate(header.names, 1) if name)
    for number, cells in _records(itertools.islice(lines(text), header.line, None), header):
        if isinstance(cells, BadRowError):
            yield RawRow(number, cells)
            continue
        bare = tuple(cell.strip() for cell in cells)
        if not any(bare) or bare == header.names or bare == ("```",):
            continue
        fields = {name: _unpadded(composed(cell)) for name, cell in zip(names[:width], cells, strict=False)}
        if any(bare[width:]):
            reason = (
                f"the row has {len(cells)} cells and the header names {width}. "
                f"A cell that holds {header.separator!r} must be in double quotes"
            )
            yield RawRow(number, BadRowError(reason))
        else:
            yield RawRow(number, dict.fromkeys(names[:width]) | fields)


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
            if header.separator in ("\t", _ONE_COLUMN) and len(cells) == len(header.names):
                yield number, cells  # many programs write TSV with no quoting at all
            else:
                reason = 'a quoted cell is not closed, or has text after its closing quote. Inside one, write " as ""'
                yield number, BadRowError(reason)
            again.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()
