"""Resuming with another batch size, accumulation or number of devices, so that each remaining row is trained once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning import Trainer

from lightning_lora._system.lightning_internals import datamodule_of, loader_states
from lightning_lora._system.logging import notice
from lightning_lora._system.pace import Pace
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._loader import ROWS_KEY, PackedLoader
from lightning_lora.errors import UserError, refuse_changes

_WORDS = {"rows": ROWS_KEY, "accumulate": "accumulate_grad_batches", "limit": "limit_train_batches"}


@dataclass
class Position:
    """The end of the last optimizer step. The weights have not changed since, whenever a checkpoint is taken."""

    epoch: int = 0
    batches: int = 0  # of that epoch
    total_batches: int = 0
    epoch_done: bool = False
    validation_due: bool = False


@dataclass
class Batching:
    """`rows` and `examples` are unknown for a loader that is not ours."""

    rows: int | None  # in a batch, over all ranks
    examples: int | None
    accumulate: int
    devices: int
    limit: int | float
    batches: float = math.inf  # in an epoch, once training has begun

    @classmethod
    def of(cls, trainer: Trainer) -> "Batching":
        data = datamodule_of(trainer)
        loader = data.train_dataloader() if isinstance(data, InstructionDataModule) else None
        settings = (trainer.accumulate_grad_batches, trainer.world_size, trainer.limit_train_batches)
        if not isinstance(loader, PackedLoader):
            return cls(None, None, *settings)
        return cls(loader.state_dict()[ROWS_KEY], len(loader.dataset), *settings)

    @property
    def epoch_batches(self) -> float:
        if self.rows is None or self.examples is None:
            return self.batches
        whole = math.ceil(self.examples / self.rows)
        return min(whole, self.limit) if isinstance(self.limit, int) else int(whole * self.limit)

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.epoch_batches / self.accumulate)

    def changes_to(self, now: "Batching") -> dict[str, str]:
        """In words, by the field's name."""
        names = _WORDS if self.rows and now.rows else {"accumulate": _WORDS["accumulate"], "devices": "devices"}
        pairs = {name: (getattr(self, name), getattr(now, name)) for name in names}
        # A limit of 1 is one batch, and of 1.0 all of them.
        return {name: f"{names[name]} was {a} and is now {b}" for name, (a, b) in pairs.items() if str(a) != str(b)}


def saved_batching(checkpoint: Checkpoint, entry: Json, now: Batching) -> Batching:
    """Where our `entry` does not hold it, it follows from the loader's state and the counts of batches and steps."""
    if entry.get("batching"):
        return Batching(**entry["batching"])
    rows = next((state[ROWS_KEY] for state in _loader_states(checkpoint)), None)
    position = Position(**entry["position"])
    if rows is None or now.rows is None or not position.batches:
        return now
    for accumulate in (now.accumulate, *range(1, position.total_batches + 1)):
        tried = replace(now, rows=rows, accumulate=accumulate)
        if position.epoch * tried.epoch_steps + math.ceil(position.batches / accumulate) == checkpoint["global_step"]:
            return tried
    return replace(now, rows=rows)  # it was resumed with other batches before


def rebatch(
    checkpoint: Checkpoint, trainer: Trainer, before: Batching, now: Batching, position: Position, pace: Pace
) -> tuple[Position, Pace]:
    """The same place in the data, counted in the current batches."""
    changes = before.changes_to(now)
    if now.rows is not None:
        for state in _loader_states(checkpoint):
            state[ROWS_KEY] = now.rows
    if not changes or not checkpoint["global_step"]:
        return position, pace
    if now.rows is None:
        if not position.epoch_done and "devices" in changes:
            refuse_changes({"devices": before.devices}, {"devices": now.devices})
        if math.isinf(before.batches):
            return position, pace
        now = replace(now, batches=math.ceil(before.batches * before.devices / now.devices))
    if "rows" in changes and not all(str(side.limit) == "1.0" for side in (before, now)):
        _refuse(changes, "With limit_train_batches, an epoch would then have other rows. Change it back.")

    length, shift = int(now.epoch_batches), pace.shift_in(position.epoch)
    done = length if position.epoch_done else min(position.batches, length)
    if before.rows and now.rows and now.examples and "rows" in changes and not position.epoch_done:
        rows_done = position.batches * before.rows + shift
        done = length - math.ceil((now.examples - rows_done) / now.rows)
        shift = rows_done - done * now.rows
    steps_done = position.epoch * now.epoch_steps + (now.epoch_steps if done == length else done // now.accumulate)
    pace = Pace(
        step_offset=checkpoint["global_step"] - steps_done,
        stretch=pace.stretch * now.epoch_steps / max(1, before.epoch_steps),
        shifted_epoch=position.epoch,
        row_shift=shift,
    )

    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0
    ends_by_steps = -1 < trainer.max_steps < epochs * now.epoch_steps + pace.step_offset
    if ends_by_steps and _step_size(before) != _step_size(now):
        _refuse(
            changes,
            "The run ends by max_steps, so it would then train on another number of rows. Keep the product of "
            "batch_size, devices and accumulate_grad_batches, or set max_steps to -1 and give max_epochs.",
        )
    notice(f"The run resumes at the same row and the same fraction of its schedule: {'; '.join(changes.values())}.")
    return Position(position.epoch, done, position.epoch * length + done, epoch_done=done == length), pace


def refuse_other_loader(before: Batching | None, now: Batching, position: Position) -> None:
    """In a loader that is not ours, a count of batches no longer marks the place once their number has changed."""
    if before and now.rows is None and position.batches and not position.epoch_done and math.isfinite(before.batches):
        name = "the number of batches in an epoch"
        refuse_changes({name: before.batches}, {name: now.batches})


def _step_size(batching: Batching) -> int:
    return (batching.rows or batching.devices) * batching.accumulate


def _refuse(changes: Mapping[str, str], reason: str) -> None:
    raise UserError(f"Cannot resume from this checkpoint: {'; '.join(changes.values())}. {reason}")


def _loader_states(checkpoint: Checkpoint) -> list[Checkpoint]:
    return [state for state in loader_states(checkpoint) if ROWS_KEY in state]
