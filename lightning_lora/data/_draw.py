"""The rows of a split's sources. Under `max_rows` they are drawn from all of an entry, as a file may be sorted."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightning_lora.data._formats.convert import RowConverter
from lightning_lora.data._readers.entries import Entry
from lightning_lora.data._readers.rows import RawRow
from lightning_lora.data._readers.sources import Source, Sources


def drawn_rows(sources: Sources, converters: Sequence[RowConverter]) -> Iterator[tuple[int, Iterator[RawRow]]]:
    """Each source's index with its rows, in their order and ready for its converter. A text file is one row."""
    for index, (source, chosen) in enumerate(zip(sources.found, _chosen_rows(sources), strict=True)):
        if chosen is not None and not chosen:
            continue
        if source.kind == "text":
            yield index, source.rows()
            continue
        rows = converters[index].unwrapped(source.rows())
        yield index, converters[index].studied(rows if chosen is None else _only(chosen, rows))


def _only(chosen: set[int], rows: Iterator[RawRow]) -> Iterator[RawRow]:
    return (row for number, row in zip(range(max(chosen) + 1), rows, strict=False) if number in chosen)


def _chosen_rows(sources: Sources) -> list[set[int] | None]:
    """For each source, the indices of its rows. None for all."""
    chosen: list[set[int] | None] = [None] * len(sources.found)
    for entry in sources.distinct_entries:
        if entry.max_rows is None:
            continue
        members = [index for index, other in enumerate(sources.entries) if other.name == entry.name]
        ends = np.cumsum([_count(sources.found[index], entry) for index in members])
        if ends[-1] <= entry.max_rows:
            continue
        drawn = np.arange(entry.max_rows)
        if not entry.takes_first_rows:
            drawn = np.random.default_rng(0).choice(ends[-1], entry.max_rows, replace=False)
        for index, start, end in zip(members, [0, *ends], ends, strict=False):
            chosen[index] = set((drawn[(start <= drawn) & (drawn < end)] - start).tolist())
    return chosen


def _count(source: Source, entry: Entry) -> int:
    """Where the first rows are taken, it stops at one too many."""
    if source.kind == "text":
        return 1
    count = 0
    for _ in RowConverter(entry.columns).unwrapped(source.rows()):
        count += 1
        if entry.takes_first_rows and entry.max_rows and count > entry.max_rows:
            break
    return count
