"""Batches of packed rows, in an order that depends only on the seed and the epoch."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Examples(Protocol):
    """Tokenized examples. They must pickle cheaply, for loader workers and spawned ranks."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Token ids, and labels aligned with them: -100 where there is no loss."""


class PackedLoader:
    """Gives each rank its share of every batch, as flat `input_ids` and `labels` with the rows' `lengths`.

    The ranks together see the batches that one rank would with a batch as large as all of theirs. No row is repeated
    to even the shares out: a rank's last batch may be short, or empty.
    """

    def __init__(
        self,
        examples: Examples,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        num_workers: int = 0,
        position: Callable[[], tuple[int, int]] | None = None,
    ) -> None:
        """`position` gives the epoch and the number of its batches that are done. Without it, each pass is an epoch."""
        self.dataset = examples
        self.batch_size = batch_size
        self._shuffle = shuffle
        self._seed = seed
        self._rank = rank
        self._world_size = world_size
        self._num_workers = num_workers
        self._position = position
        self._passes = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / (self.batch_size * self._world_size))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator, so that this runs at the first next(): Lightning calls iter() before it restores the epoch.
        epoch, done = self._position() if self._position else (self._passes, 0)
        self._passes += 1
        order = np.arange(len(self.dataset))
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        batches = _Batches(self.dataset, order, self.batch_size * self._world_size, self._rank, self._world_size)
        yield from DataLoader(
            batches,
            batch_size=None,
            sampler=range(done, len(self)),
            num_workers=self._num_workers,
            generator=torch.Generator(),  # or it would draw from the global one
        )


class _Batches(Dataset[dict[str, Any]]):
    def __init__(self, examples: Examples, order: np.ndarray, size: int, rank: int, world_size: int) -> None:
        self.examples = examples
        self.order = order
        self.size = size
        self.share = slice(rank, None, world_size)

    def __getitem__(self, index: int) -> dict[str, Any]:
        rows = [self.examples[int(i)] for i in self.order[index * self.size : (index + 1) * self.size][self.share]]
        return {
            "input_ids": _flat([ids for ids, _ in rows]),
            "labels": _flat([labels for _, labels in rows]),
            "lengths": [len(ids) for ids, _ in rows],
        }


def _flat(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *rows], dtype=np.int64))
