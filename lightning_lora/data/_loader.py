"""Batches of packed rows, in an order that depends only on the seed and the epoch."""

import math
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._chat.image_turns import PHOTOS
from lightning_lora._context import ExampleNeeds, context_of
from lightning_lora._forward.photo_rows import BatchPhotos
from lightning_lora._system.lightning_internals import batches_done_in_epoch
from lightning_lora._system.types import Checkpoint
from lightning_lora.data._split import Mix
from lightning_lora.data._tokens.cache import Store, StoredRow
from lightning_lora.data._tokens.problems import COLUMN_NAMES
from lightning_lora.errors import refuse_changes

ROWS_KEY = "batch_size times devices"

# Each example's ids, and its labels (-100 for no loss). They must pickle cheaply, for workers and spawned ranks.
Examples = Store | Sequence[tuple[np.ndarray, np.ndarray]]


class PackedBatch(TypedDict):
    """It also has each of the rows' extras under its own name: a list, or for those of tokens a tensor like the ids."""

    input_ids: torch.Tensor  # (tokens,): the rows, end to end
    labels: torch.Tensor  # (tokens,)
    lengths: list[int]
    row_groups: NotRequired[list[int]]  # the same number for the rows of one example, where those have several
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
    needs: ExampleNeeds | None = None  # without them, an example gives only the tokens of its first row
    images: ImageProcessing | None = None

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
            shift = context_of(self.trainer.lightning_module).pace.shift_in(epoch)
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
        batches = _Batches(self.dataset, order, size, shift, share, self.sources, self.needs)
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=range(done, len(self)),
            num_workers=self.num_workers,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        for batch in loader:
            if self.images is not None and PHOTOS in batch:
                batch[PHOTOS] = BatchPhotos(batch[PHOTOS], self.images)
            yield batch


@dataclass
class _Batches(Dataset[PackedBatch]):
    examples: Examples
    order: np.ndarray
    size: int  # rows in a batch, over all ranks
    shift: int  # rows by which a resume with another batch size moves the batches
    share: slice  # this rank's rows of a batch
    sources: Sequence[str] | None
    needs: ExampleNeeds | None

    def __getitem__(self, index: int) -> PackedBatch:
        start = index * self.size + self.shift
        chosen = self.order[start : start + self.size]
        examples = chosen[self.share].tolist()
        groups = [self._rows_of(example) for example in examples]
        rows = [row for group in groups for row in group]
        places = [place for place, group in enumerate(groups) for _ in group]
        nothing = np.empty(0, np.int64)  # a rank's share may have no row
        batch: PackedBatch = {
            "input_ids": torch.from_numpy(np.concatenate([nothing, *(row.ids for row in rows)])),
            "labels": torch.from_numpy(np.concatenate([nothing, *(row.labels for row in rows)])),
            "lengths": [len(row.ids) for row in rows],
        }
        if self.needs is not None and self.needs.rows_in_example > 1:
            batch["row_groups"] = places
        if self.sources is not None:
            batch["sources"] = {self.sources[example]: [] for example in chosen}
            for row, place in enumerate(places):
                batch["sources"][self.sources[examples[place]]].append(row)
        photos = {PHOTOS: [row.photos for row in rows]} if any(row.photos for row in rows) else {}
        return cast(PackedBatch, self._extras(rows) | photos | batch)

    def _rows_of(self, example: int) -> list[StoredRow]:
        if not isinstance(self.examples, Store):
            return [StoredRow(*self.examples[example], {})]
        return self.examples.rows(example)[: 1 if self.needs is None else None]

    def _extras(self, rows: Sequence[StoredRow]) -> dict[str, object]:
        if self.needs is None:
            return {}
        names = rows[0].extras if rows else self.needs.row_extras
        extras: dict[str, object] = {name: [row.extras[name] for row in rows] for name in names}
        if self.needs.prompts and isinstance(self.examples, Store):
            extras[COLUMN_NAMES] = list(self.examples.report.column_names)
        for name in self.needs.token_columns:
            extras[name] = torch.tensor([value for row in rows for value in row.extras[name]], dtype=torch.float32)
        return extras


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
