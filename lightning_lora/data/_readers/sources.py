"""What `train` or `val` may be: paths, folders, globs, rows, or a dataset on the hub."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from huggingface_hub.errors import HfHubHTTPError

from lightning_lora._chat.values import within_limits
from lightning_lora.data._readers.csv_rows import IsKnown
from lightning_lora.data._readers.file import DATA_SUFFIXES, DataFile
from lightning_lora.data._readers.rows import RawRow, without_nulls
from lightning_lora.errors import MissingFileError, UserError

_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[sc]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[\w.-]+))?(@(?P<split>.+))?")


@dataclass
class Sources:
    found: list["DataFile | _Rows"]
    left_out: list[str]  # files in a folder that are not data

    @property
    def name(self) -> str:
        more = len(self.found) - 3
        return ", ".join(source.name for source in self.found[:3]) + (f" and {more} more" if more > 0 else "")


def find_sources(given: object, argument: str, is_known: IsKnown, encoding: str | None) -> Sources:
    """This is quick: it reads only the start of each file, and downloads nothing."""
    items = _as_sequence(given, argument)
    if not (isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items)):
        return Sources([_Rows(argument, items)], [])
    sources = Sources([], [])
    for name in map(os.fspath, items):
        if files := _expand(name, sources.left_out):
            sources.found += [DataFile(path, is_known, encoding) for path in files]
        elif _may_be_on_hub(name):
            sources.found.append(_HubRows(name, argument))
        else:
            raise MissingFileError(f"There is no file {name}." if name else f"{argument} is an empty path.")
    return sources


def _as_sequence(given: object, argument: str) -> Sequence[object]:
    if isinstance(given, str | os.PathLike):
        return [given]
    if isinstance(given, Mapping):
        keys = ", ".join(map(repr, list(given)[:5]))
        raise UserError(f"{argument} is a mapping with the keys {keys}. Pass a list of rows, or one split.")
    if hasattr(given, "iloc"):
        raise UserError(f"{argument} is a DataFrame. Pass its rows: frame.to_dict('records').")
    if isinstance(given, bytes) or not (isinstance(given, Sized) and hasattr(given, "__getitem__")):
        kind = type(given).__name__
        raise UserError(f"{argument} must be a path, a list of paths or rows, or a datasets.Dataset, not {kind}.")
    if len(given) == 0:
        raise UserError(f"{argument} is empty.")
    return cast(Sequence[object], given)


def _may_be_on_hub(name: str) -> bool:
    if not (match := _HUB_NAME.fullmatch(name)):
        return False
    path = Path(match["path"])
    return path.suffix.lower() not in DATA_SUFFIXES and not path.parent.is_dir()


def _expand(name: str, left_out: list[str]) -> list[Path]:
    name = os.path.expanduser(name)
    if os.path.isfile(name):
        return [Path(name)]
    if os.path.isdir(name):
        folder = Path(name)
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        files = [path for path in files if not any(map(_NOT_DATA.match, path.relative_to(folder).parts))]
        left_out += [str(path) for path in files if path.suffix.lower() not in DATA_SUFFIXES]
        if found := [path for path in files if path.suffix.lower() in DATA_SUFFIXES]:
            return found
        raise UserError(f"The folder {name} holds no data file ({' '.join(sorted(DATA_SUFFIXES))}).")
    if os.path.exists(name):
        raise UserError(f"{name} is a pipe or a device, which cannot be read twice. Save its content to a file.")
    return matching(name)


def matching(pattern: str) -> list[Path]:
    """The files of a glob. A leading folder that exists is taken literally, even with brackets."""
    folder = next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), Path())
    found = glob.glob(str(Path(pattern).relative_to(folder)), root_dir=folder, recursive=True)
    return [folder / match for match in sorted(found) if os.path.isfile(folder / match)]


class _Rows:
    """Rows in memory, read like a DataFile."""

    kind = "rows"
    encoding = ""

    def __init__(self, name: str, rows: Sequence[object]) -> None:
        self.name, self._rows = name, rows
        self.progress = 0.0

    def place(self, number: int) -> str:
        return f"{self.name}[{number}]"

    def digest(self) -> str:
        def as_json(value: object) -> object:  # what JSON cannot hold is never trained on
            return dict(value) if isinstance(value, Mapping) else type(value).__name__

        digest = hashlib.sha256()
        for row in self.rows():
            digest.update(json.dumps(row.value, skipkeys=True, default=as_json).encode())
        return digest.hexdigest()

    def rows(self) -> Iterator[RawRow]:
        from_arrow = hasattr(self._rows, "features")
        for index, fields in enumerate(self._rows):
            self.progress = index / len(self._rows)
            yield RawRow(index, within_limits(without_nulls(fields) if from_arrow else fields))


class _HubRows(_Rows):
    """`owner/name`, with an optional `:config` and `@split`."""

    kind = "hub"

    def __init__(self, name: str, argument: str) -> None:
        super().__init__(name, ())
        self._split = "validation" if argument == "val" else argument

    def rows(self) -> Iterator[RawRow]:
        self._rows = self._rows or self._load()
        return super().rows()

    def _load(self) -> Sequence[object]:
        no_file = f"There is no file {self.name}"
        try:
            import datasets
        except ImportError:
            raise MissingFileError(f"{no_file}. If it is a dataset on the hub, run `pip install datasets`.") from None
        parts = next(_HUB_NAME.finditer(self.name))
        try:
            return datasets.load_dataset(parts["path"], parts["name"], split=parts["split"] or self._split)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            unauthorized = isinstance(error, HfHubHTTPError) and error.response.status_code == 401
            if unauthorized or isinstance(error, datasets.exceptions.DatasetNotFoundError):
                advice = "For a gated or private one, run `hf auth login`."
                raise MissingFileError(f"{no_file}, and the hub gave no such dataset: {reason} {advice}") from error
            problem = "it cannot be loaded from the hub or its cache as a dataset (owner/name:config@split)"
            raise MissingFileError(f"{no_file}, and {problem}: {reason}") from error
