"""Rows that come from a generator or an iterable dataset. They are read once, into a temporary file."""

import base64
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from PIL import Image

from lightning_lora._chat.photos import as_bytes
from lightning_lora._chat.values import BadRowError, within_limits
from lightning_lora._system.cache import make_cache_folder
from lightning_lora.data._readers.rows import with_class_names, without_nulls

_ROWS_AT_ONCE = 64


class Stream:
    def __init__(self, source: Any) -> None:
        """`source` is an iterable, or a function that returns one."""
        self._source = source
        self._unread: Iterator[object] | None = None
        self._file: IO[bytes] | None = None
        self._failure: BaseException | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._source,)

    def __iter__(self) -> Iterator[object]:
        """It takes no more rows from the source than the caller does."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=make_cache_folder())  # noqa: SIM115  # it lives as long as this object
        file, position = self._file, 0
        while True:
            file.seek(position)
            if not (line := file.readline() or self._take_one(file)):
                return
            position += len(line)
            row, problem = json.loads(line)
            yield row if problem is None else BadRowError(problem)

    def _take_one(self, file: IO[bytes]) -> bytes:
        if self._failure is not None:  # a generator that has raised would now seem to have ended
            raise self._failure
        try:
            if self._unread is None:
                self._unread = iter(with_stored_images(self._source() if callable(self._source) else self._source))
            row = within_limits(next(self._unread))
        except StopIteration:
            return b""
        except BaseException as error:
            self._failure = error
            raise
        row = without_nulls(row) if hasattr(self._source, "features") else row
        record = [None, str(row)] if isinstance(row, BadRowError) else [row, None]
        line = json.dumps(record, skipkeys=True, default=as_json).encode() + b"\n"
        file.seek(0, os.SEEK_END)
        file.write(line)
        return line


def with_stored_images(rows: Any) -> Iterable[object]:
    """A `datasets` set would decode each image, whatever its size, and does not name its classes."""
    features = getattr(rows, "features", None)
    if not (isinstance(features, Mapping) and "Image(" in repr(features)) or getattr(rows, "format", {}).get("type"):
        return rows
    names = {column: kind.names for column, kind in features.items() if hasattr(kind, "names")}
    stored = (row for table in rows.with_format("arrow").iter(_ROWS_AT_ONCE) for row in table.to_pylist())
    return (with_class_names(row, names) for row in stored)


def image_as_json(value: Image.Image | bytes | os.PathLike[str]) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    try:
        return {"base64": base64.b64encode(as_bytes(value)).decode()}
    except BadRowError:  # its row is refused when it is read
        return {"type": type(value).__name__}


def as_json(value: object) -> object:
    """Arrays become lists. What else JSON cannot hold becomes an object that is no text."""
    if isinstance(value, Image.Image | bytes | os.PathLike):
        return image_as_json(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else {"type": type(value).__name__}
