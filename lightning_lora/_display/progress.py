"""The progress of a run, as a bar on a terminal and otherwise as lines."""

import math
import sys
import time
from contextlib import suppress

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_lora._context import planned_steps
from lightning_lora._system.types import Json
from lightning_lora._training.engine import engine_of
from lightning_lora.callbacks._task_metrics import current_scores, overall_scores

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
        if trainer.global_step:
            self._print_line(f"Resuming from step {trainer.global_step}.")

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
            figures = f"  loss {metrics['loss']}  {metrics['speed']}" if metrics else ""
            self._print_line(f"step {bar.n}/{bar.total or math.inf}{figures}")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        logged = trainer.callback_metrics
        titles = {f"val/{name}": title for name, title in engine_of(pl_module).objective.leading_metrics.items()}
        figures = [f"{title} {logged[name]:.4f}" for name, title in titles.items() if name in logged]
        if trainer.state.fn == "fit" and figures:
            self._print_line("  ".join([f"step {trainer.global_step}", *figures]))
            scores = overall_scores(current_scores(trainer) or {"metrics": {}})
            if line := "  ".join(f"{name} {value:.4f}" for name, value in scores.items()):
                self._print_line(f"step {trainer.global_step}  {line}")

    def on_exception(self, *_: object) -> None:
        with suppress(TypeError):  # there is no bar yet
            self.train_progress_bar.close()

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> Json:
        logged = trainer.progress_bar_metrics
        if "train/loss" not in logged:  # as just after a resume
            return {}
        return {"loss": f"{logged['train/loss']:.4f}", "speed": f"{logged.get('tokens_per_second', 0):,.0f} tokens/s"}

    def _print_line(self, line: str) -> None:
        if self.trainer.is_global_zero:
            with self.train_progress_bar.external_write_mode():
                print(line, flush=True)
