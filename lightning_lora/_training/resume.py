"""How far a run has come, and going on from there, also with another batch size or number of devices."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace

from lightning import Trainer

from lightning_lora._system import lightning_internals as internals
from lightning_lora._system.logging import notice
from lightning_lora._system.pace import Pace, Position
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora._training.auto_settings import MemoryChoice
from lightning_lora._training.optimizers import ParamGroup, take_new_settings, update_schedulers
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._loader import ROWS_KEY, PackedLoader
from lightning_lora.data._module import is_reread
from lightning_lora.errors import UserError, refuse_changes

_WORDS = {"rows": ROWS_KEY, "accumulate": "accumulate_grad_batches", "limit": "limit_train_batches"}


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
        data = internals.datamodule_of(trainer)
        loader = data.train_dataloader() if isinstance(data, InstructionDataModule) else None
        settings = (trainer.accumulate_grad_batches, trainer.world_size, trainer.limit_train_batches)
        if not isinstance(loader, PackedLoader):
            return cls(None, None, *settings)
        return cls(loader.state_dict()[ROWS_KEY], loader.epoch_rows, *settings)

    @property
    def epoch_batches(self) -> float:
        if self.rows is None or self.examples is None:
            return self.batches
        whole = math.ceil(self.examples / self.rows)
        return min(whole, self.limit) if isinstance(self.limit, int) else int(whole * self.limit)

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.epoch_batches / self.accumulate)

    @property
    def step_size(self) -> int:
        return (self.rows or self.devices) * self.accumulate

    def changes_to(self, now: "Batching") -> dict[str, str]:
        """In words, by the field's name."""
        names = _WORDS if self.rows and now.rows else {"accumulate": _WORDS["accumulate"], "devices": "devices"}
        pairs = {name: (getattr(self, name), getattr(now, name)) for name in names}
        # A limit of 1 is one batch, and of 1.0 all of them.
        return {name: f"{names[name]} was {a} and is now {b}" for name, (a, b) in pairs.items() if str(a) != str(b)}


def saved_batching(checkpoint: Checkpoint, entry: Json, now: Batching) -> Batching:
    """Where our `entry` does not hold it, it follows from the loader's state and the counts of batches and steps."""
    if entry["batching"]:
        return Batching(**entry["batching"])
    rows = next((state[ROWS_KEY] for state in internals.loader_states(checkpoint) if ROWS_KEY in state), None)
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
    for state in internals.loader_states(checkpoint):
        if now.rows is not None and ROWS_KEY in state:
            state[ROWS_KEY] = now.rows
    if not changes or not checkpoint["global_step"]:
        return position, pace
    refusal = f"Cannot resume from this checkpoint: {'; '.join(changes.values())}."
    if now.rows is None:
        if not position.epoch_done and "devices" in changes:
            refuse_changes({"devices": before.devices}, {"devices": now.devices})
        if math.isinf(before.batches):
            return position, pace
        now = replace(now, batches=math.ceil(before.batches * before.devices / now.devices))
    if "rows" in changes and not all(str(side.limit) == "1.0" for side in (before, now)):
        raise UserError(f"{refusal} With limit_train_batches, an epoch would then have other rows. Change it back.")

    length, shift = int(now.epoch_batches), pace.shift_in(position.epoch)
    done = length if position.epoch_done else min(position.batches, length)
    if before.rows and now.rows and now.examples and "rows" in changes and not position.epoch_done:
        rows_done = position.batches * before.rows + shift
        done = length - math.ceil((now.examples - rows_done) / now.rows)
        shift = rows_done - done * now.rows
    steps_done = position.epoch * now.epoch_steps + (now.epoch_steps if done == length else done // now.accumulate)
    stretch = pace.stretch * now.epoch_steps / max(1, before.epoch_steps)
    pace = Pace(checkpoint["global_step"] - steps_done, stretch, shifted_epoch=position.epoch, row_shift=shift)

    if _ends_by_steps(trainer, now, pace.step_offset) and before.step_size != now.step_size:
        raise UserError(
            f"{refusal} The run ends by max_steps, so it would then train on another number of rows. Keep the product "
            "of batch_size, devices and accumulate_grad_batches, or set max_steps to -1 and give max_epochs."
        )
    notice(f"The run resumes at the same row and the same fraction of its schedule: {'; '.join(changes.values())}.")
    return Position(position.epoch, done, position.epoch * length + done, epoch_done=done == length), pace


def at_same_share(
    step: int, trainer: Trainer, before: Batching, examples: int, position: Position, pace: Pace
) -> tuple[Position, Pace]:
    """As far through its epoch and its schedule as the run was, where an epoch now has so many `examples`."""
    now = replace(before, examples=examples)
    length = int(now.epoch_batches)
    steps = round(now.epoch_steps * position.batches / max(1, before.epoch_batches))
    done = length if position.epoch_done else min(steps, now.epoch_steps - 1) * now.accumulate
    moved = Position(position.epoch, done, position.epoch * length + done, epoch_done=done == length)
    offset = step - position.epoch * now.epoch_steps - math.ceil(done / now.accumulate)
    if _ends_by_steps(trainer, now, offset):  # its schedule does not depend on the data
        return moved, Pace(pace.step_offset, pace.stretch)
    return moved, Pace(offset, pace.stretch * now.epoch_steps / max(1, before.epoch_steps))


def _ends_by_steps(trainer: Trainer, now: Batching, step_offset: int) -> bool:
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0
    return -1 < trainer.max_steps < epochs * now.epoch_steps + step_offset


def _with_least_examples(before: Batching, position: Position) -> Batching:
    """For a checkpoint that does not say how long its epochs were. They had at least the batches that it has done."""
    if position.epoch:
        batches = (position.total_batches - position.batches) // position.epoch
    elif position.epoch_done:
        batches = position.batches
    else:
        batches = max(position.batches + 1, int(before.epoch_batches))
    return replace(before, examples=batches * (before.rows or 1))


@dataclass
class RunState:
    seed: int
    peak_lr: float
    memory: MemoryChoice | None = None  # a resumed run keeps its first choice, and with it the order of its sums
    position: Position = field(default_factory=Position)
    pace: Pace = field(default_factory=Pace)
    tokens: int = 0
    seconds: float = 0.0
    best_val_loss: float | None = None
    batching: Batching | None = None
    _saved_batching: Batching | None = None
    _saved_groups: list[list[ParamGroup]] = field(default_factory=list)
    _changed: Collection[str] = ()

    def begin_fit(self, trainer: Trainer) -> Batching:
        if trainer.global_step == 0:
            self.position, self.pace = Position(), Pace()
            self.tokens, self.seconds, self.best_val_loss = 0, 0.0, None
        self._saved_batching = None
        self.batching = Batching.of(trainer)
        return self.batching

    def restore(self, checkpoint: Checkpoint, entry: Json, trainer: Trainer, changed: Collection[str]) -> None:
        """`entry` is ours in the checkpoint, and `changed` names the settings that now differ from it."""
        self.seed, self.memory = entry["seed"], entry["memory"] or None
        self.tokens, self.seconds, self.best_val_loss = entry["tokens"], entry["seconds"], entry["best_val_loss"]
        self.position, self.pace = Position(**entry["position"]), Pace(**entry["pace"])
        self._saved_groups = [state["param_groups"] for state in checkpoint.get("optimizer_states", [])]
        self._changed = changed
        now = self.batching = Batching.of(trainer)  # the checkpoint may have changed how the data is read
        before = self._saved_batching = saved_batching(checkpoint, entry, now)
        data, step = internals.datamodule_of(trainer), checkpoint["global_step"]
        if isinstance(data, InstructionDataModule) and is_reread(data) and now.examples and before.rows and step:
            before = before if entry["batching"] else _with_least_examples(before, self.position)
            if before.examples != now.examples:
                self.position, self.pace = at_same_share(step, trainer, before, now.examples, self.position, self.pace)
                before = replace(before, examples=now.examples)
        self.position, self.pace = rebatch(checkpoint, trainer, before, now, self.position, self.pace)
        internals.set_loop_state(checkpoint, trainer, self.position)

    def apply_changed_settings(self, trainer: Trainer) -> None:
        """Once the optimizers exist, and before Lightning loads the checkpoint's groups into them."""
        for groups, optimizer in zip(self._saved_groups, trainer.optimizers, strict=False):
            take_new_settings(groups, optimizer.param_groups, self._changed)
        self._saved_groups = []

    def begin_training(self, trainer: Trainer) -> None:
        """In a loader that is not ours, a count of batches no longer marks the place once their number has changed."""
        if "lr" in self._changed:
            update_schedulers(trainer)
        before, now = self._saved_batching, self.batching
        in_epoch = self.position.batches and not self.position.epoch_done
        if now is not None:
            now.batches, name = trainer.num_training_batches, "the number of batches in an epoch"
            if before and now.rows is None and in_epoch and math.isfinite(before.batches):
                refuse_changes({name: before.batches}, {name: now.batches})

    def add_step(self, trainer: Trainer, batch_idx: int, tokens: int, seconds: float) -> None:
        epoch, due = trainer.current_epoch, internals.validates_after(trainer, batch_idx)
        self.position = Position(epoch, batch_idx + 1, internals.batches_done(trainer), trainer.is_last_batch, due)
        self.tokens += tokens
        self.seconds += seconds

    def add_validation(self, loss: float) -> None:
        self.position.validation_due = False
        if loss < (math.inf if self.best_val_loss is None else self.best_val_loss):
            self.best_val_loss = loss

    def checkpoint_entry(self) -> Json:
        saved = ("peak_lr", "seed", "position", "pace", "batching", "tokens", "seconds", "best_val_loss")
        return {name: value for name, value in asdict(self).items() if name in saved} | {"memory": self.memory or {}}
