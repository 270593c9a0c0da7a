"""How far a run has come, and going on from there."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field

from lightning import Trainer

from lightning_lora._system.lightning_internals import batches_done, set_loop_state, validates_after
from lightning_lora._system.pace import Pace
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora._training.auto_settings import MemorySettings
from lightning_lora._training.optimizers import ParamGroup, take_new_settings
from lightning_lora._training.rebatch import Batching, Position, rebatch, refuse_other_loader, saved_batching


@dataclass
class RunState:
    seed: int
    peak_lr: float
    memory: MemorySettings | None = None  # a resumed run keeps its first choice, and with it the order of its sums
    position: Position = field(default_factory=Position)
    pace: Pace = field(default_factory=Pace)
    tokens: int = 0
    seconds: float = 0.0
    best_val_loss: float | None = None
    batching: Batching | None = None
    _saved_batching: Batching | None = None
    _saved_groups: list[list[ParamGroup]] = field(default_factory=list)
    _changed: Collection[str] = ()

    def begin_fit(self, trainer: Trainer) -> None:
        if trainer.global_step == 0:
            self.position, self.pace = Position(), Pace()
            self.tokens, self.seconds, self.best_val_loss = 0, 0.0, None
        self.batching, self._saved_batching = Batching.of(trainer), None

    def restore(self, checkpoint: Checkpoint, entry: Json, trainer: Trainer, changed: Collection[str]) -> None:
        """`entry` is ours in the checkpoint, and `changed` names the settings that now differ from it."""
        self.seed, self.memory = entry["seed"], entry["memory"] or None
        self.tokens, self.seconds, self.best_val_loss = entry["tokens"], entry["seconds"], entry["best_val_loss"]
        self.position, self.pace = Position(**entry["position"]), Pace(**entry.get("pace", {}))
        self._saved_groups = [state["param_groups"] for state in checkpoint.get("optimizer_states", [])]
        self._changed = changed
        if self.batching is not None:
            before = self._saved_batching = saved_batching(checkpoint, entry, self.batching)
            self.position, self.pace = rebatch(checkpoint, trainer, before, self.batching, self.position, self.pace)
        set_loop_state(checkpoint, trainer, **asdict(self.position))

    def apply_changed_settings(self, trainer: Trainer) -> None:
        """Once the optimizers exist, and before Lightning loads the checkpoint's groups into them."""
        for groups, optimizer in zip(self._saved_groups, trainer.optimizers, strict=False):
            take_new_settings(groups, optimizer.param_groups, self._changed)
        self._saved_groups = []

    def begin_training(self, trainer: Trainer) -> None:
        if self.batching is not None:
            self.batching.batches = trainer.num_training_batches
            refuse_other_loader(self._saved_batching, self.batching, self.position)

    def add_step(self, trainer: Trainer, batch_idx: int, tokens: int, seconds: float) -> None:
        due = validates_after(trainer, batch_idx)
        self.position = Position(
            trainer.current_epoch, batch_idx + 1, batches_done(trainer), trainer.is_last_batch, due
        )
        self.tokens += tokens
        self.seconds += seconds

    def add_validation(self, loss: float) -> None:
        self.position.validation_due = False
        if loss < (math.inf if self.best_val_loss is None else self.best_val_loss):
            self.best_val_loss = loss

    def checkpoint_entry(self) -> Json:
        return {
            "peak_lr": self.peak_lr,
            "seed": self.seed,
            "memory": self.memory or {},
            "position": asdict(self.position),
            "pace": asdict(self.pace),
            "batching": self.batching and asdict(self.batching),
            "tokens": self.tokens,
            "seconds": self.seconds,
            "best_val_loss": self.best_val_loss,
        }
