"""A run's position, and how its steps relate to its epochs after a resume with another batch size."""

import math
from dataclasses import dataclass

from lightning import Trainer


@dataclass
class Position:
    """The end of the last optimizer step. The weights have not changed since, whenever a checkpoint is taken."""

    epoch: int = 0
    batches: int = 0  # of that epoch
    total_batches: int = 0
    epoch_done: bool = False
    validation_due: bool = False


@dataclass(frozen=True)
class Pace:
    """The defaults are those of a run whose batches never changed."""

    step_offset: int = 0  # the steps taken, minus those that the current batch size would have needed
    stretch: float = 1.0  # the steps in an epoch now, over those at the run's start
    shifted_epoch: int = -1
    row_shift: int = 0  # in that epoch, batch i starts at row `i * rows in a batch + row_shift`

    def shift_in(self, epoch: int) -> int:
        return self.row_shift if epoch == self.shifted_epoch else 0

    def planned_steps(self, trainer: Trainer) -> float:
        """Lightning's estimate takes every epoch to have the current length."""
        estimate = trainer.estimated_stepping_batches
        if not self.step_offset or trainer.max_epochs in (None, -1) or math.isinf(trainer.num_training_batches):
            return estimate
        epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        in_epochs = epoch_steps * (trainer.max_epochs or 0) + self.step_offset
        return in_epochs if trainer.max_steps == -1 else min(in_epochs, trainer.max_steps)
