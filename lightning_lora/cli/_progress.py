"""Lightning's progress bar on a terminal, and a line every so often in a log."""

import math
import sys
import time
from contextlib import suppress

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_lora._system.pace import planned_steps
from lightning_lora._system.types import Json

_SECONDS_BETWEEN_LINES = 15


class StepProgressBar(TQDMProgressBar):
    """Counts the optimizer steps of the whole run, where Lightning counts each epoch's batches."""

    sanity_check_description = "Validation"

    def __init__(self) -> None:
        super().__init__()
        self._next_line_at = -math.inf
        if not (sys.stdout and sys.stdout.isatty()):
            self.disable()

    def on_train_epoch_start(self, *_: object) -> None:
        """The bar does not start over."""

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        super().on_train_start()
        bar, total = self.train_progress_bar, planned_steps(trainer)
        bar.total = total if total < math.inf else None
        bar.n = bar.initial = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        bar = self.train_progress_bar
        if bar.n == trainer.global_step:
            return
        bar.n = trainer.global_step
        metrics = self.get_metrics(trainer, pl_module)
        if self.is_enabled:
            bar.set_postfix(metrics)
        elif time.monotonic() >= self._next_line_at or bar.n == bar.total:
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            self._print_line(f"step {bar.n}/{bar.total or math.inf}  loss {metrics['loss']}  {metrics['speed']}")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.state.fn == "fit":
            logged = trainer.callback_metrics
            self._print_line(
                f"step {trainer.global_step}  validation loss {logged['val/loss']:.4f}  "
                f"perplexity {logged['val/perplexity']:.4f}  token accuracy {logged['val/accuracy']:.4f}"
            )

    def on_exception(self, *_: object) -> None:
        with suppress(TypeError):  # there is no bar yet
            self.train_progress_bar.close()

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> Json:
        logged = trainer.progress_bar_metrics
        loss, speed = logged.get("train/loss", math.nan), logged.get("tokens_per_second", 0)
        return {"loss": f"{loss:.4f}", "speed": f"{speed:,.0f} tokens/s"}

    def _print_line(self, line: str) -> None:
        if self.trainer.is_global_zero:
            with self.train_progress_bar.external_write_mode():
                print(line, flush=True)
