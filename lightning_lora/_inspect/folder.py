"""A model's files on disk."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_lora._inspect.header import StoredTensor, impostor, read_header
from lightning_lora.errors import MissingFileError, UserError

LARGEST_JSON = 64_000_000  # an index names every tensor, and some models have 200,000
Opened = tuple[Callable[[int], bytes], int | None]  # a function that reads on, and the file's size


class Folder:
    def __init__(self, name: str) -> None:
        self.name = name

    def listing(self) -> list[str]:
        try:
            return sorted(os.listdir(self.name))
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from error

    def label(self, file: str) -> str:
        return str(Path(self.name, file))

    @contextmanager
    def open(self, file: str) -> Iterator[Opened]:
        with open_file(Path(self.name, file)) as opened:
            yield opened

    def header(self, file: str) -> dict[str, StoredTensor]:
        with self.open(file) as (read, size):
            return read_header(read, size, file, self.label(file))

    def json(self, file: str) -> dict[str, Any]:
        with self.open(file) as (read, size):
            text = b"" if size and size > LARGEST_JSON else read(LARGEST_JSON + 1)
        label = self.label(file)
        if (size or len(text)) > LARGEST_JSON:
            raise UserError(f"{label} is larger than {LARGEST_JSON:,} bytes, which no model's is.")
        try:
            content = json.loads(text, object_pairs_hook=_without_clashes)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{label} {impostor(text) or f'is not valid JSON: {error}'}.") from error
        if not isinstance(content, dict):
            raise UserError(f"{label} must hold a JSON object.")
        return content


@contextmanager
def open_file(path: Path) -> Iterator[Opened]:
    try:
        if not path.exists():
            raise MissingFileError(f"{path} is {'a link to a file that is ' * path.is_symlink()}missing.")
        if not path.is_file():  # a pipe would never answer
            raise UserError(f"{path} is not a regular file.")
        with path.open("rb") as stream:
            yield stream.read, path.stat().st_size
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _without_clashes(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if (first := content.setdefault(key, value)) is not value and first != value:
            raise ValueError(f"the key {key[:200]!r} has two values")
    return content
