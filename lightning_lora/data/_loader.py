"""Batches of packed rows, in an order that depends only on the seed and the epoch."""

import math
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_lora._system.lightning_internals import batches_done_in_epoch
from lightning_lora._system.pace import pace_of
from lightning_lora._system.types import Checkpoint, PreferenceKind
from lightning_lora.data._split import Mix
from lightning_lora.data._tokens.cache import Answer, Store
from lightning_lora.errors import refuse_changes

ROWS_KEY = "batch_size times devices"

# Each example's ids, and its labels (-100 for no loss). They must pickle cheaply, for workers and spawned ranks.
Examples = Store | Sequence[tuple[np.ndarray, np.ndarray]]


class PackedBatch(TypedDict):
    input_ids: torch.Tensor  # (tokens,): the rows, end to end
    labels: torch.Tensor  # (tokens,)
    lengths: list[int]
    desirable: NotRequired[list[bool]]  # for each row of preference data
    row_groups: NotRequired[list[int]]  # the same number for both rows of a pair
    sources: NotRequired[dict[str, list[int]]]  # the indices of each entry's rows; every rank has all the keys


@dataclass(eq=False)
class PackedLoader:
    """Gives each rank its share of every batch.

    Together the ranks see the batches that one rank would see with their total batch size. No row is
    repeated to even out the shares, so a rank's last batch may be short or empty.
    """

    dataset: Examples
    batch_size: int
    trainer: Trainer | None
    training: bool  # a training loader resumes at the Trainer's position, and any other starts at its first batch
    shuffle: bool = False
    seed: int = 0
    num_workers: int = 0
    mix: Mix | None = None
    sources: Sequence[str] | None = None  # the name of each example's entry, where those are measured apart
    prompts: np.ndarray | None = None  # a number for each example's prompt, where those with the same go together
    preference: PreferenceKind | None = None  # without it, a pair gives only its chosen answer

    def __post_init__(self) -> None:
        self._rank, self._world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        self._epochs = 0

    def __len__(self) -> int:
        return math.ceil(self.epoch_rows / (self.batch_size * self._world_size))

    @property
    def epoch_rows(self) -> int:
        return len(self.dataset if self.mix is None else self.mix)

    def state_dict(self) -> Checkpoint:
        """The settings without which the Trainer's batch count would mean other rows."""
        rows, is_grouped = self.batch_size * self._world_size, self.prompts is not None
        return {ROWS_KEY: rows, "shuffle": self.shuffle, "group_by_prompt": is_grouped}

    def load_state_dict(self, state: Checkpoint) -> None:
        refuse_changes({"group_by_prompt": False} | state, self.state_dict())

    def __iter__(self) -> Iterator[PackedBatch]:
        # A generator, so that this runs at the first next(): Lightning calls iter() before it restores its counts.
        epoch, done, shift = self._epochs, 0, 0
        if self.training and self.trainer is not None and self.trainer.training:
            epoch, done = self.trainer.current_epoch, batches_done_in_epoch(self.trainer)
            shift = pace_of(self.trainer).shift_in(epoch)
        self._epochs += 1
        order = np.arange(len(self.dataset)) if self.mix is None else self.mix.examples(self.seed, epoch)
        if self.shuffle:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        share = slice(self._rank, None, self._world_size)
        if self.prompts is not None:  # each example moves up to the first with its prompt
            _, first, group = np.unique(self.prompts[order], return_index=True, return_inverse=True)
            order = order[np.argsort(first[group], kind="stable")]
            share = slice(self._rank * self.batch_size, (self._rank + 1) * self.batch_size)
        size = self.batch_size * self._world_size
        batches = _Batches(self.dataset, order, size, shift, share, self.sources, self.preference)
        yield from DataLoader(
            batches,
            batch_size=None,
            sampler=range(done, len(self)),
            num_workers=self.num_workers,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),  # or it would draw from the global one
        )


@dataclass
class _Batches(Dataset[PackedBatch]):
    examples: Examples
    order: np.ndarray
    size: int  # rows in a batch, over all ranks
    shift: int  # rows by which a resume with another batch size moves the batches
    share: slice  # this rank's rows of a batch
    sources: Sequence[str] | None
    preference: PreferenceKind | None

    def __getitem__(self, index: int) -> PackedBatch:
        start = index * self.size + self.shift
        chosen = self.order[start : start + self.size]
        owners, rows = [], []
        for example in chosen[self.share].tolist():
            answers = self._answers(example)
            owners += [example] * len(answers)
            rows += answers
        nothing = np.empty(0, np.int64)  # a rank's share may have no row
        batch: PackedBatch = {
            "input_ids": torch.from_numpy(np.concatenate([nothing, *(row.ids for row in rows)])),
            "labels": torch.from_numpy(np.concatenate([nothing, *(row.labels for row in rows)])),
            "lengths": [len(row.ids) for row in rows],
        }
        if self.preference:
            batch["desirable"] = [row.desirable for row in rows]
        if self.preference == "pairs":
            batch["row_groups"] = [place // 2 for place in range(len(rows))]
        if self.sources is not None:
            batch["sources"] = {self.sources[i]: [] for i in chosen}
            for place, i in enumerate(owners):
                batch["sources"][self.sources[i]].append(place)
        return batch

    def _answers(self, example: int) -> list[Answer]:
        if self.preference and isinstance(self.examples, Store):
            return self.examples.answers(example)
        return [Answer(*self.examples[example], True)]


def _ignore_stop_signals(_: int) -> None:
    """Stop signals reach the workers too, but the parent needs them alive to finish its optimizer step."""
    for name in ("SIGINT", "SIGHUP", "SIGUSR1", "SIGBREAK"):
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
