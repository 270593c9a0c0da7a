"""When the command line's runs validate."""

import math
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lightning_lora._system.pace import planned_steps
from lightning_lora.errors import UserError


class ValidationPace(Callback):
    """Validates after the last step, and `times` a run but at least once an epoch. None keeps the Trainer's pace."""

    def __init__(self, times: int | None) -> None:
        self.times = times

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        # Lightning finds this only after the weights have loaded.
        interval: Any = getattr(trainer, "val_check_interval", None)  # a span of time is kept elsewhere
        within_epochs = stage == "fit" and isinstance(interval, int) and trainer.check_val_every_n_epoch is not None
        if within_epochs and interval > (batches := len(trainer.datamodule.train_dataloader())):
            raise UserError(
                f"val_check_interval is {interval}, but an epoch has {batches} batches. "
                "Lower it, or count across epochs with --trainer.check_val_every_n_epoch null."
            )

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if checkpoint["global_step"]:
            trainer.num_sanity_val_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.times is not None:
            window = trainer.accumulate_grad_batches
            batches = trainer.estimated_stepping_batches / self.times * window
            trainer.val_check_batch = math.ceil(min(batches, trainer.num_training_batches) / window) * window

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step >= planned_steps(trainer):
            trainer.should_stop = True  # Lightning validates before it stops early
