"""What `train` or `val` may be: paths, folders, globs, rows, or a data set on the hub."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub.errors import HfHubHTTPError

from lightning_lora._chat.values import within_limits
from lightning_lora.data._readers.file import JSON_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES, DataFile
from lightning_lora.data._readers.rows import RawRow, without_nulls
from lightning_lora.errors import MissingFileError, UserError

_DATA_SUFFIXES = JSON_SUFFIXES | TABLE_SUFFIXES | TEXT_SUFFIXES | {".parquet", ".gz", ".bz2", ".xz"}
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[sc]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[\w.-]+))?(@(?P<split>.+))?")


class DataSource(Protocol):
    name: str
    kind: str
    encoding: str
    done: float  # the share that `rows` has yielded

    def place(self, number: int) -> str:
        """Where the row of this number is, for a message."""

    def digest(self) -> str: ...

    def rows(self) -> Iterator[RawRow]: ...


@dataclass
class Sources:
    found: list[DataSource]
    left_out: list[str]  # files in a folder that are not data

    @property
    def name(self) -> str:
        more = len(self.found) - 3
        return ", ".join(source.name for source in self.found[:3]) + (f" and {more} more" if more > 0 else "")


def find_sources(given: Any, argument: str, known: Callable[[Sequence[str]], bool], encoding: str | None) -> Sources:
    """Quick: it reads the head of each file, and downloads nothing."""
    if isinstance(given, str | os.PathLike):
        given = [given]
    if isinstance(given, Mapping):
        keys = ", ".join(map(repr, list(given)[:5]))
        raise UserError(
            f"{argument} is a mapping with the keys {keys}. Pass a list of rows, or one split of a data set."
        )
    if hasattr(given, "iloc"):
        raise UserError(f"{argument} is a DataFrame. Pass its rows: frame.to_dict('records').")
    if isinstance(given, bytes) or not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
        raise UserError(
            f"{argument} must be a path, a list of paths or rows, or a datasets.Dataset, not {type(given).__name__}."
        )
    if not len(given):
        raise UserError(f"{argument} is empty.")
    if not (isinstance(given, list | tuple) and all(isinstance(item, str | os.PathLike) for item in given)):
        return Sources([_Rows(argument, given)], [])
    sources = Sources([], [])
    for name in map(os.fspath, given):
        if paths := _expand(name, sources.left_out):
            sources.found += [DataFile(path, known, encoding) for path in paths]
        elif (hub := _HUB_NAME.fullmatch(name)) and _may_be_on_hub(Path(hub["path"])):
            sources.found.append(_HubRows(name, argument))
        else:
            raise MissingFileError(f"There is no file {name}." if name else f"{argument} is an empty path.")
    return sources


def _may_be_on_hub(path: Path) -> bool:
    return path.suffix.lower() not in _DATA_SUFFIXES and not path.parent.is_dir()


def _expand(name: str, left_out: list[str]) -> list[Path]:
    name = os.path.expanduser(name)
    if os.path.isfile(name):
        return [Path(name)]
    if os.path.isdir(name):
        folder = Path(name)
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        files = [path for path in files if not any(map(_NOT_DATA.match, path.relative_to(folder).parts))]
        left_out += [str(path) for path in files if path.suffix.lower() not in _DATA_SUFFIXES]
        if found := [path for path in files if path.suffix.lower() in _DATA_SUFFIXES]:
            return found
        raise UserError(f"The folder {name} holds no data file ({' '.join(sorted(_DATA_SUFFIXES))}).")
    if os.path.exists(name):
        raise UserError(f"{name} is a pipe or a device, which cannot be read twice. Save its content to a file.")
    return matching(name)


def matching(pattern: str) -> list[Path]:
    """The files of a glob. A leading folder that exists is taken as it is spelled, brackets and all."""
    folder = next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), Path())
    found = glob.glob(str(Path(pattern).relative_to(folder)), root_dir=folder, recursive=True)
    return [folder / match for match in sorted(found) if os.path.isfile(folder / match)]


def _plain(value: Any) -> Any:
    """What JSON cannot hold is never trained on, so its type stands for it."""
    return dict(value) if isinstance(value, Mapping) else type(value).__name__


class _Rows:
    kind = "rows"
    encoding = ""

    def __init__(self, name: str, rows: Any) -> None:
        self.name = name
        self.done = 0.0
        self._rows = rows

    def place(self, number: int) -> str:
        return f"{self.name}[{number}]"

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows():
            digest.update(json.dumps(row.value, skipkeys=True, default=_plain).encode())
        return digest.hexdigest()

    def rows(self) -> Iterator[RawRow]:
        from_arrow = hasattr(self._rows, "features")
        for index, fields in enumerate(self._rows):
            self.done = index / len(self._rows)
            yield RawRow(index, within_limits(without_nulls(fields) if from_arrow else fields))


class _HubRows(_Rows):
    """`owner/name`, with an optional `:config` and `@split`."""

    kind = "hub"

    def __init__(self, name: str, argument: str) -> None:
        super().__init__(name, None)
        self._split = "train" if argument == "train" else "validation"

    def rows(self) -> Iterator[RawRow]:
        if self._rows is None:
            self._rows = self._load()
        return super().rows()

    def _load(self) -> Any:
        try:
            import datasets
        except ImportError:
            raise MissingFileError(
                f"There is no file {self.name}. If it is a data set on the hub, run `pip install datasets`."
            ) from None
        parts = next(_HUB_NAME.finditer(self.name))
        try:
            return datasets.load_dataset(parts["path"], parts["name"], split=parts["split"] or self._split)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            unauthorized = isinstance(error, HfHubHTTPError) and error.response.status_code == 401
            if unauthorized or isinstance(error, datasets.exceptions.DatasetNotFoundError):
                raise MissingFileError(
                    f"There is no file {self.name}, and the hub gave no such data set: {reason} "
                    "For a gated or private one, run `hf auth login`."
                ) from error
            raise MissingFileError(
                f"There is no file {self.name}, and it cannot be loaded from the hub or its cache as a data set "
                f"(owner/name:config@split): {reason}"
            ) from error
