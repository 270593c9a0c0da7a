"""Rows in memory, kept as files in the run's folder. A resume and `evaluate` then find them as they find any file."""

import filecmp
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lightning_lora._chat.values import BadRowError
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import atomic_file, exists
from lightning_lora.data._readers.entries import Entry, has_only_paths, read_entries, with_streams
from lightning_lora.data._readers.sources import find_sources
from lightning_lora.data._readers.streams import as_json
from lightning_lora.errors import UserError


def as_files(given: object, split: str, folder: RunFolder, max_rows: int | None) -> object:
    """`given` is what the data module takes for that split, and so is the result."""
    if given is None or has_only_paths(given) or not isinstance(folder.given_rows, Path):
        return given
    given = with_streams(given, {})
    entries = read_entries(given, split, Entry(None, max_rows=max_rows))
    is_listing = isinstance(given, list | tuple) and (len(entries) > 1 or entries[0].path is not given)
    items = list(given) if is_listing and isinstance(given, list | tuple) else [given]
    for index, (item, entry) in enumerate(zip(items, entries, strict=True)):
        if not isinstance(entry.path, str | os.PathLike):
            file = folder.given_rows / (f"{split}-{entry.name}.jsonl" if is_listing else f"{split}.jsonl")
            _write(entry, split, file, has_begun=exists(folder.config) or exists(folder.sweep))
            items[index] = {**item, "path": str(file)} if isinstance(item, Mapping) else str(file)
    return items if is_listing else items[0]


def _write(entry: Entry, split: str, file: Path, *, has_begun: bool) -> None:
    (source,) = find_sources({split: [replace(entry, takes_first_rows=False)]}, None)[split].found
    with atomic_file(file) as scratch:
        with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as lines:
            for index, (number, row) in enumerate(source.rows()):
                if isinstance(row, BadRowError):
                    raise UserError(f"{source.place(number)}: {row}.")
                if index == 0 and not isinstance(row, Mapping | list | tuple):
                    raise UserError(
                        f"{split} holds single values, as one column does. Give a DataFrame, or a list of dicts, with "
                        "a column for the prompt and one for the answer.",
                        setting=split,
                    )
                lines.write(json.dumps(row, ensure_ascii=False, skipkeys=True, default=as_json) + "\n")
        if has_begun and split != "test" and file.exists() and not filecmp.cmp(scratch, file, shallow=False):
            raise UserError(
                f"Cannot resume this run: `{split}` has other rows than it began with, which are in {file}. "
                f"Leave {split} out, or start a new run.",
                setting=split,
            )
