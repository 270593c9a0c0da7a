"""How far a run has come, and how to put Lightning's loops back there."""

import math
from dataclasses import dataclass
from typing import Any

from lightning import Trainer


@dataclass
class Totals:
    tokens: int = 0
    seconds: float = 0.0
    best_val_loss: float | None = None

    def add_validation(self, loss: float) -> None:
        if loss < (math.inf if self.best_val_loss is None else self.best_val_loss):
            self.best_val_loss = loss


@dataclass
class Position:
    """The end of the last accumulation window. The weights have not changed since, whenever a checkpoint is taken."""

    epoch: int = 0
    batches: int = 0  # of that epoch
    total_batches: int = 0
    epoch_done: bool = False
    validation_due: bool = False

    @classmethod
    def after(cls, trainer: Trainer, batch_idx: int) -> "Position":
        batches, total = batch_idx + 1, trainer.fit_loop.total_batch_idx + 1
        every, interval = trainer.check_val_every_n_epoch, trainer.val_check_batch
        due = bool(trainer.enable_validation and interval) and (
            total % interval == 0  # type: ignore[operator]
            if every is None
            else (trainer.current_epoch + 1) % every == 0 and batches % interval == 0  # type: ignore[operator]
        )
        return cls(trainer.current_epoch, batches, total, trainer.is_last_batch, due)

    def restore(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        """Rewrite the loop counters of a checkpoint that is being loaded.

        Lightning's own depend on the hook that saved them. From some it resumes inside a window, takes a stopped
        epoch for a finished one, or leaves out a validation.
        """
        loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
        between_epochs = self.batches == 0 or (self.epoch_done and not self.validation_due)
        finished = self.epoch + (between_epochs and self.batches > 0)
        begun = finished + (not between_epochs)
        epochs = _counts(begun, begun, finished, finished)
        loop["epoch_progress"] = {"total": epochs, "current": epochs}

        # Unless a validation is due, the totals say that the next batch had begun, so that it is what comes first.
        done, total = 0 if between_epochs else self.batches, self.total_batches
        loop["epoch_loop.batch_progress"] = {
            "total": _counts(total, total + (not self.validation_due), total, total),
            "current": _counts(done, done, done, done),
            "is_last_batch": self.epoch_done and not between_epochs,
        }
        loop["epoch_loop.val_loop.batch_progress"] = {
            "total": _counts(int(self.validation_due), int(self.validation_due), 0, 0),
            "current": _counts(0, 0, 0, 0),
            "is_last_batch": False,
        }
        # The loggers' step. Lightning adds one to it when it restarts a loop, which it does not between epochs.
        restarts = not between_epochs or trainer.max_steps != -1
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step - restarts


def _counts(ready: int, started: int, processed: int, completed: int) -> dict[str, int]:
    return {"ready": ready, "started": started, "processed": processed, "completed": completed}
