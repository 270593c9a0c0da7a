"""Tokenized examples on disk, written as a stream and read through memory maps."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_lora._forward.batch import IGNORE_INDEX

_ENTRY = np.dtype(
    [
        ("start", "<i8"),  # in the file of tokens
        ("length", "<i4"),
        ("supervised", "<i4"),
        ("row", "<i8"),  # counted from 0 over all sources
        ("source", "<i4"),
        ("number", "<i8"),  # the row's line or position in its source
        ("prompt", "<u8"),  # a hash; examples that share it stay on one side of the split
        ("content", "<u8"),  # a hash of the whole row
    ]
)
_TOKEN = np.dtype("<i4")  # an id where it is learned, and its complement where it is not


def short_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _checksum(folder: Path) -> bytes:
    digests = b""
    for name in ("tokens.bin", "index.bin", "report.json"):
        with (folder / name).open("rb") as file:
            digests += hashlib.file_digest(file, "sha256").digest()
    return digests


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._tokens = self.enter_context((folder / "tokens.bin").open("wb"))
        self._index = self.enter_context((folder / "index.bin").open("wb"))
        self._digest = hashlib.sha256()
        self.tokens = 0
        self.examples = 0

    def add(self, ids: Sequence[int], spans: Sequence[tuple[int, int]], origin: tuple[int, int, int, int, int]) -> None:
        """`spans` are the tokens to learn. `origin` is an entry's row, source, number, prompt and content."""
        plain = np.array(ids, _TOKEN)
        coded = ~plain
        for start, end in spans:
            coded[start:end] = plain[start:end]
        self._tokens.write(coded.data)
        self._digest.update(coded.data)
        self._index.write(np.array((self.tokens, len(ids), np.count_nonzero(coded >= 0), *origin), _ENTRY).tobytes())
        self.tokens += len(ids)
        self.examples += 1

    def finish(self, report: dict[str, Any]) -> None:
        totals = {"tokens": self.tokens, "examples": self.examples, "digest": self._digest.hexdigest()}
        (self._folder / "report.json").write_text(json.dumps(report | totals), encoding="utf-8")
        self._tokens.flush()
        self._index.flush()
        (self._folder / "checksum").write_bytes(_checksum(self._folder))


class Store:
    """Some or all of a folder's examples. It pickles as the folder's name and the choice."""

    def __init__(self, folder: Path, chosen: np.ndarray | None = None) -> None:
        self.folder = folder
        self._chosen = chosen

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self._chosen)

    def __len__(self) -> int:
        return len(self._index if self._chosen is None else self._chosen)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        entry = self._index[index if self._chosen is None else self._chosen[index]]
        coded = np.array(self._tokens[entry["start"] : entry["start"] + entry["length"]], np.int64)
        return np.where(coded < 0, ~coded, coded), np.where(coded < 0, IGNORE_INDEX, coded)

    def column(self, name: str) -> np.ndarray:
        values = np.asarray(self._index[name])
        return values if self._chosen is None else values[self._chosen]

    def where(self, wanted: np.ndarray) -> Self:
        return type(self)(self.folder, np.flatnonzero(wanted) if self._chosen is None else self._chosen[wanted])

    def is_whole(self) -> bool:
        try:
            return (self.folder / "checksum").read_bytes() == _checksum(self.folder)
        except OSError:
            return False

    @cached_property
    def report(self) -> dict[str, Any]:
        return json.loads((self.folder / "report.json").read_text(encoding="utf-8"))

    @cached_property
    def _index(self) -> np.ndarray:
        return np.memmap(self.folder / "index.bin", _ENTRY, mode="r")

    @cached_property
    def _tokens(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", _TOKEN, mode="r")
