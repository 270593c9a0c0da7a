"""Batches of packed rows, in an order that depends only on the seed and the epoch."""

import math
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_lora._system.pace import pace_of
from lightning_lora.errors import refuse_changes

ROWS_KEY = "batch_size times devices"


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
        trainer: Trainer | None,
        training: bool,
        shuffle: bool = False,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        """A `training` loader follows the Trainer's place in the run. Any other starts from the top each time."""
        self.dataset = examples
        self.batch_size = batch_size
        self._trainer = trainer if training else None
        self._rank, self._world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        self._shuffle = shuffle
        self._seed = seed
        self._num_workers = num_workers
        self._passes = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / (self.batch_size * self._world_size))

    def state_dict(self) -> dict[str, Any]:
        """What gives the Trainer's count of batches its meaning."""
        return {ROWS_KEY: self.batch_size * self._world_size, "shuffle": self._shuffle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        refuse_changes(state, self.state_dict())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator, so that this runs at the first next(): Lightning calls iter() before it restores its counts.
        if self._trainer is not None and self._trainer.training:
            epoch, done = self._trainer.current_epoch, self._trainer.fit_loop.batch_idx + 1
            shift = pace_of(self._trainer).shift_in(epoch)
        else:
            epoch, done, shift = self._passes, 0, 0
        self._passes += 1
        order = np.arange(len(self.dataset))
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        batches = _Batches(self.dataset, order, self.batch_size * self._world_size, self._rank, self._world_size, shift)
        yield from DataLoader(
            batches,
            batch_size=None,
            sampler=range(done, len(self)),
            num_workers=self._num_workers,
            worker_init_fn=_leave_stopping_to_the_parent,
            generator=torch.Generator(),  # or it would draw from the global one
        )


class _Batches(Dataset[dict[str, Any]]):
    def __init__(
        self, examples: Examples, order: np.ndarray, size: int, rank: int, world_size: int, shift: int
    ) -> None:
        self.examples = examples
        self.order = order
        self.size = size
        self.shift = shift
        self.share = slice(rank, None, world_size)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start = index * self.size + self.shift
        rows = [self.examples[int(i)] for i in self.order[start : start + self.size][self.share]]
        return {
            "input_ids": _flat([ids for ids, _ in rows]),
            "labels": _flat([labels for _, labels in rows]),
            "lengths": [len(ids) for ids, _ in rows],
        }


def _flat(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *rows], dtype=np.int64))


def _leave_stopping_to_the_parent(_: int) -> None:
    """A terminal's and a scheduler's signals reach the workers too, and the parent needs them to finish its window."""
    for name in ("SIGINT", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return

    def exit_when_the_parent_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_when_the_parent_asks, daemon=True).start()
