"""The entries of `train`, `val` or `test`. Each is a path or some rows, and may have settings of its own."""

import os
import re
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import PurePath

from torch.utils.data import IterableDataset

from lightning_lora.data._formats.detect import Columns, check_columns
from lightning_lora.data._readers.folders import matching
from lightning_lora.data._readers.frames import is_frame
from lightning_lora.data._readers.streams import Stream
from lightning_lora.errors import UserError, check_choice, check_number

_KEYS = ("path", "name", "columns", "weight", "system", "max_rows", "streaming")
_WEIGHT_LIMIT = 10_000


@dataclass(frozen=True)
class Entry:
    path: object  # or rows
    name: str = ""  # in the names of its metrics
    columns: Columns | None = None
    system: str | None = None
    max_rows: int | None = None
    weight: float = 1
    streaming: bool | None = None
    takes_first_rows: bool = False  # `max_rows` are not drawn from all of it
    has_settings: bool = False  # it was given as a mapping


def read_entries(given: object, argument: str, defaults: Entry) -> list[Entry]:
    is_listing = isinstance(given, list | tuple) and given and all(map(_is_entry, given))
    if isinstance(given, list | tuple) and not is_listing and given and any(map(_is_entry, given[:20])):
        _explain_listing(given, argument)
    entries: list[Entry] = []
    for item in given if isinstance(given, list | tuple) and is_listing else [given]:
        entry = _with_settings(item, argument, defaults) if _has_settings(item) else replace(defaults, path=item)
        if entry.name and entry.name in (other.name for other in entries):
            raise UserError(f"Two entries of {argument} have the name {entry.name!r}.")
        entries.append(entry)
    names = [entry.name or _default_name(entry.path) for entry in entries]
    return [
        replace(entry, name=entry.name or (name if names.count(name) == 1 else f"{name}_{index}"))
        for index, (entry, name) in enumerate(zip(entries, names, strict=True))
    ]


def with_streams(given: object, streams: dict[int, Stream]) -> object:
    """With a Stream in the place of whatever can be read only in order, or only once. `streams` remembers them."""
    if isinstance(given, Mapping):
        return {**given, "path": with_streams(given["path"], streams)} if _has_settings(given) else given
    if isinstance(given, list | tuple):
        return [with_streams(item, streams) for item in given] if any(map(_is_entry, given[:20])) else given
    return streams.setdefault(id(given), Stream(given)) if _is_stream(given) else given


def with_absolute_paths(given: object) -> object:
    """A name that matches nothing on this disk may be a hub id, and stays."""
    if isinstance(given, list | tuple):
        return [with_absolute_paths(item) for item in given]
    if isinstance(given, Mapping) and "path" in given:
        return {**given, "path": with_absolute_paths(given["path"])}
    if not isinstance(given, str | os.PathLike) or not (name := os.fspath(given)):
        return given
    return os.path.abspath(name) if os.path.exists(name) or matching(name) else name


def has_only_paths(given: object) -> bool:
    """Whether every entry can be read again from its name."""
    items = given if isinstance(given, list | tuple) else [given]
    paths = (item["path"] if isinstance(item, Mapping) and _has_settings(item) else item for item in items)
    return all(isinstance(path, str | os.PathLike) for path in paths)


def _is_stream(given: object) -> bool:
    if isinstance(given, IterableDataset):
        return True
    return not isinstance(given, Sized | Stream | type) and (isinstance(given, Iterable) or callable(given))


def _has_settings(item: object) -> bool:
    """A row may have a column called path too, beside others that are nothing like our keys."""
    if not isinstance(item, Mapping) or "path" not in item:
        return False
    return all(get_close_matches(str(key), _KEYS, cutoff=0.75) for key in item)


def _is_entry(item: object) -> bool:
    is_dataset = hasattr(item, "features") or is_frame(item) or isinstance(item, Stream) or _is_stream(item)
    return isinstance(item, str | os.PathLike) or _has_settings(item) or is_dataset


def _explain_listing(given: Iterable[object], argument: str) -> None:
    if any(map(_has_settings, given)):
        wrong = next(item for item in given if not _is_entry(item))
        found = f"has the keys {', '.join(map(str, wrong))}" if isinstance(wrong, Mapping) else "is no path"
        raise UserError(f"An entry of {argument} {found}. It must be a path, or a mapping with {', '.join(_KEYS)}.")


def _with_settings(item: object, argument: str, defaults: Entry) -> Entry:
    assert isinstance(item, Mapping)
    for key in item:
        check_choice(f"key in an entry of {argument}:", key, _KEYS)
    entry = replace(defaults, **{key: value for key, value in item.items() if value is not None}, has_settings=True)
    check_number("weight", entry.weight, above=0, below=_WEIGHT_LIMIT)
    check_choice("streaming", entry.streaming, (True, False, None))
    check_settings(entry.columns, entry.system, entry.max_rows)
    if entry.weight != 1 and argument != "train":
        raise UserError(f"An entry of {argument} has a weight, but only those of train can.")
    if not isinstance(entry.name, str) or not re.fullmatch(r"[\w.-]*", entry.name):
        raise UserError(f"The name of an entry may have letters, digits, dots and hyphens, not {entry.name!r}.")
    return entry


def check_settings(columns: object, system: object, max_rows: object) -> None:
    """Those that the data module and each entry share."""
    if columns is not None:
        check_columns(columns)
    if not isinstance(system, str | None):
        raise UserError(f"system must be text, not {system!r}.")
    if max_rows is not None:
        check_number("max_rows", max_rows, at_least=1, below=1e15, whole=True)


def _default_name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        return "rows"
    literal = [part for part in PurePath(path).parts if not re.search(r"[*?]", part)]
    return re.sub(r"[^\w-]+", "_", "".join(literal[-1:]).partition(".")[0]) or "files"
