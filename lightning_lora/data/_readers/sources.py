"""What the entries of `train`, `val` and `test` hold: files, rows, streams, or datasets on the hub."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from huggingface_hub.errors import HfHubHTTPError
from PIL import Image

from lightning_lora._chat.values import within_limits
from lightning_lora._system.spelling import setting
from lightning_lora.data._formats.detect import is_known
from lightning_lora.data._readers.class_folders import ClassFolders
from lightning_lora.data._readers.entries import Entry
from lightning_lora.data._readers.file import DATA_SUFFIXES, DataFile
from lightning_lora.data._readers.folders import folder_files, literal_folder, matching
from lightning_lora.data._readers.frames import frame_rows, is_frame
from lightning_lora.data._readers.rows import RawRow, without_nulls
from lightning_lora.data._readers.splits import named_splits
from lightning_lora.data._readers.streams import Stream, image_as_json, with_stored_images
from lightning_lora.errors import MissingFileError, UserError

_HUB_NAME = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[\w.-]+))?(@(?P<split>.+))?")
_USES = {"val": "validation", "test": "testing"}
_STREAMED_ROWS = 50_000  # of a hub dataset, from which `max_rows` are drawn

Source: TypeAlias = "DataFile | ClassFolders | _Rows"


@dataclass
class Sources:
    found: list[Source] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # the one that each of `found` belongs to
    notes: list[str] = field(default_factory=list)  # on files that are left out, or go to another split

    @property
    def name(self) -> str:
        return _some([source.name for source in self.found])

    @property
    def distinct_entries(self) -> list[Entry]:
        return list({entry.name: entry for entry in self.entries}.values())

    def add(self, source: Source, entry: Entry) -> None:
        self.found.append(source)
        self.entries.append(entry)


def find_sources(given: Mapping[str, Sequence[Entry]], encoding: str | None) -> dict[str, Sources]:
    """By split. This is quick: it reads only the start of each file, and downloads nothing."""
    splits = {split: Sources() for split in ("train", "val", "test")}
    paths_given = (entry.path for entries in given.values() for entry in entries)
    listed = {os.path.abspath(os.path.expanduser(path)) for path in paths_given if isinstance(path, str | os.PathLike)}
    for argument, entries in given.items():
        own = splits[argument]
        for entry in entries:
            if not isinstance(entry.path, str | os.PathLike):
                name = argument if len(entries) == 1 else f"{argument} {entry.name}"
                limit = entry.max_rows if entry.takes_first_rows or isinstance(entry.path, Stream) else None
                own.add(_Rows(name, _checked_rows(entry.path, argument), limit), entry)
                continue
            name = os.fspath(entry.path)
            files = _files_by_split(name, argument, own.notes, listed)
            if files is None:
                own.add(_hub_rows(name, argument, entry), entry)
                continue
            for split, paths in files.items():
                names = _some([str(path) for path in paths])
                if split != argument and (split in given or argument != "train"):
                    own.notes.append(f"Left out of {argument}, as named for another split: {names}.")
                    continue
                if split != argument:
                    own.notes.append(f"Used for {_USES[split]} and not for training, as named for that: {names}.")
                for path in paths:
                    knows = partial(is_known, columns=entry.columns)
                    splits[split].add(ClassFolders(path) if path.is_dir() else DataFile(path, knows, encoding), entry)
    return {split: sources for split, sources in splits.items() if sources.found}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _checked_rows(given: object, argument: str) -> Iterable[object]:
    if isinstance(given, Stream):
        return given
    if isinstance(given, Mapping):
        keys = ", ".join(map(repr, list(given)[:5]))
        raise UserError(f"{argument} is a mapping with the keys {keys}. Pass a list of rows, or one split.")
    if is_frame(given):
        given = frame_rows(given, argument)
    if isinstance(given, bytes) or not (isinstance(given, Sized) and hasattr(given, "__getitem__")):
        kinds = "a path, a list of paths or rows, a DataFrame, a datasets.Dataset or a generator"
        raise UserError(f"{argument} must be {kinds}, not {type(given).__name__}.")
    if len(given) == 0:
        raise UserError(f"{argument} is empty.")
    return given  # type: ignore[return-value]  # `__getitem__` is enough to iterate


def _files_by_split(name: str, argument: str, notes: list[str], listed: set[str]) -> dict[str, list[Path]] | None:
    """None if there are none. A file that is named itself, or by a glob that matches one split only, is never moved."""
    name, left_out = os.path.expanduser(name), list[str]()
    if os.path.isfile(name):
        return {argument: [Path(name)]}
    if is_folder := os.path.isdir(name):
        root, files = Path(name), folder_files(Path(name), left_out)
    elif os.path.exists(name):
        raise UserError(f"{name} is a pipe or a device, which cannot be read twice. Save its content to a file.")
    else:
        root, files = literal_folder(name), matching(name)
    if left_out:
        notes.append(
            f"Left out {len(left_out)} of the folder's files, which have no data file's suffix: {left_out[:5]}."
        )
    if not files:
        return None
    if files == [root]:
        return {argument: files}
    found = dict(zip(files, named_splits([path.relative_to(root) for path in files]), strict=True))
    if len({one.split for one in found.values()}) == 1 and not (is_folder and argument == "train"):
        return {argument: files}
    doubtful = [path for path, one in found.items() if not one.is_certain and argument == "train"]
    _refuse_doubtful(name, [path for path in doubtful if os.path.abspath(path) not in listed])
    named = {path: one.split for path, one in found.items() if path not in doubtful}
    # With files named for it, `val` or `test` takes only those. Otherwise the unnamed files are its own.
    unnamed = "train" if argument in named.values() else argument
    by_split: dict[str, list[Path]] = {}
    for path, split in named.items():
        by_split.setdefault(split or unnamed, []).append(path)
    if named and argument not in by_split:
        raise UserError(
            f"Every file of {name} is named for another split than {argument}, such as {files[0]}. "
            "Give the files themselves to use them anyway."
        )
    return by_split


def _refuse_doubtful(name: str, paths: Sequence[Path]) -> None:
    if names := [str(path) for path in paths]:
        trained = setting("data.train", [name, *names])
        held_out = setting("data.test", names)
        raise UserError(
            f"The name of {_some(names)} may say that it is held out, or only what it is about. "
            f"To train on it, pass {trained}. To hold it out, pass {held_out}, or the same with {setting('data.val')}."
        )


def _hub_rows(name: str, argument: str, entry: Entry) -> "_HubRows":
    match = _HUB_NAME.fullmatch(name)
    if not match or Path(match["path"]).suffix.lower() in DATA_SUFFIXES or Path(match["path"]).parent.is_dir():
        raise MissingFileError(f"There is no file {name}." if name else f"{argument} is an empty path.")
    return _HubRows(name, "validation" if argument == "val" else argument, entry)


class _Rows:
    """Rows in memory or from a stream, read like a DataFile."""

    kind = "rows"
    encoding = ""
    folder = Path()

    def __init__(self, name: str, rows: Iterable[object], limit: int | None) -> None:
        self.name, self._rows, self._limit = name, rows, limit
        self.progress = 0.0

    def place(self, number: int) -> str:
        return f"{self.name}[{number}]"

    def digest(self) -> str:
        def as_json(value: object) -> object:  # what else JSON cannot hold is never trained on
            if isinstance(value, Image.Image | bytes | os.PathLike):
                return image_as_json(value)
            return dict(value) if isinstance(value, Mapping) else type(value).__name__

        digest = hashlib.sha256()
        for row in self.rows():
            digest.update(json.dumps(row.value, skipkeys=True, default=as_json).encode())
        return digest.hexdigest()

    def rows(self) -> Iterator[RawRow]:
        from_arrow = hasattr(self._rows, "features")
        total = self._limit or (len(self._rows) if isinstance(self._rows, Sized) else None)
        for index, fields in enumerate(islice(with_stored_images(self._rows), self._limit)):
            self.progress = index / total if total else 0
            if isinstance(fields, Mapping) and "input_ids" in fields:
                fields = {name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in fields.items()}
            yield RawRow(index, within_limits(without_nulls(fields) if from_arrow else fields))


class _HubRows(_Rows):
    """`owner/name`, with an optional `:config` and `@split`."""

    kind = "hub"

    def __init__(self, name: str, split: str, entry: Entry) -> None:
        self._split = split
        self._streaming = entry.max_rows is not None if entry.streaming is None else entry.streaming
        limit = entry.max_rows
        if limit is not None and not entry.takes_first_rows:
            limit = max(limit, _STREAMED_ROWS) if self._streaming else None
        super().__init__(name, (), limit)

    def rows(self) -> Iterator[RawRow]:
        self._rows = self._rows or self._load()
        return super().rows()

    def _load(self) -> Iterable[object]:
        no_file = f"There is no file {self.name}"
        try:
            import datasets
        except ImportError:
            raise MissingFileError(f"{no_file}. If it is a dataset on the hub, run `pip install datasets`.") from None
        parts = next(_HUB_NAME.finditer(self.name))
        split = parts["split"] or self._split
        try:
            dataset = datasets.load_dataset(parts["path"], parts["name"], split=split, streaming=self._streaming)
            if not self._streaming:
                return dataset
            stream = Stream(dataset)
            for _ in islice(stream, self._limit):  # here, so that a failed download is explained
                pass
            return stream
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            unauthorized = isinstance(error, HfHubHTTPError) and error.response.status_code == 401
            if unauthorized or isinstance(error, datasets.exceptions.DatasetNotFoundError):
                advice = "For a gated or private one, run `hf auth login`."
                raise MissingFileError(f"{no_file}, and the hub gave no such dataset: {reason} {advice}") from error
            problem = "it cannot be loaded from the hub or its cache as a dataset (owner/name:config@split)"
            raise MissingFileError(f"{no_file}, and {problem}: {reason}") from error
