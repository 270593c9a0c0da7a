"""The progress of a run, as a bar on a terminal and otherwise as lines."""

import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from itertools import pairwise
from statistics import median
from typing import Any, SupportsFloat

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_lora._context import planned_steps
from lightning_lora._system.activity import SECONDS_BETWEEN_LINES, Advance, activity, time_left
from lightning_lora._system.types import Json
from lightning_lora._training.engine import engine_of
from lightning_lora.callbacks._task_metrics import current_scores, overall_scores

_STEPS_TIMED = 20  # for the time left. A first epoch that encodes images is far slower than the rest


class StepProgressBar(TQDMProgressBar):
    """Counts the optimizer steps of the whole run, where Lightning counts each epoch's batches."""

    sanity_check_description = "Validation"

    def __init__(self) -> None:
        super().__init__()
        self._next_line_at = -math.inf
        self._ends: deque[float] = deque(maxlen=1 + _STEPS_TIMED)  # when the last steps ended
        self._validating = ExitStack()
        self._advance: Advance | None = None
        if not (sys.stdout and sys.stdout.isatty()):
            self.disable()

    def on_train_epoch_start(self, *_: object) -> None:
        """The bar does not start over."""

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        super().on_train_start()
        bar, total = self.train_progress_bar, planned_steps(trainer)
        bar.total = total if total < math.inf else None
        bar.n = bar.initial = trainer.global_step
        self._ends.clear()
        self._ends.append(time.monotonic())
        if trainer.global_step:
            self._print_line(f"Resuming from step {trainer.global_step}.")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        bar = self.train_progress_bar
        if bar.n == trainer.global_step:
            return
        bar.n = trainer.global_step
        self._ends.append(time.monotonic())
        metrics = self.get_metrics(trainer, pl_module)
        if self.is_enabled:
            bar.set_postfix(metrics)
        elif time.monotonic() >= self._next_line_at or bar.n == bar.total:
            self._next_line_at = time.monotonic() + SECONDS_BETWEEN_LINES
            figures = "".join(f"  {text}" if name == "speed" else f"  {name} {text}" for name, text in metrics.items())
            if bar.total and bar.n < bar.total:
                usual = median(end - start for start, end in pairwise(self._ends))  # not one with a validation
                figures += f"  {time_left(usual, 1, bar.total - bar.n)}"
            self._print_line(f"step {bar.n}/{bar.total or math.inf}{figures}")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self._advance = self._validating.enter_context(activity("Validating", has_bar=self.is_enabled))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        super().on_validation_batch_end(trainer, pl_module, outputs, batch, batch_idx, dataloader_idx)
        if self._advance is not None:
            self._advance(batch_idx + 1, self.total_val_batches_current_dataloader)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        self._validating.close()
        if trainer.state.fn == "fit":
            scores = current_scores(trainer) or {"metrics": {}}
            self.print_validation(trainer.global_step, trainer.callback_metrics, scores["metrics"])

    def print_validation(self, step: int, logged: Mapping[str, SupportsFloat], scores: Mapping[str, float]) -> None:
        leading = engine_of(self.trainer.lightning_module).objective.leading_metrics
        titles = {f"val/{name}": title for name, title in leading.items()}
        figures = [f"{title} {float(logged[name]):.4f}" for name, title in titles.items() if name in logged]
        if not figures:
            return
        self._print_line("  ".join([f"step {step}", *figures]))
        if line := "  ".join(f"{name} {value:.4f}" for name, value in overall_scores({"metrics": scores}).items()):
            self._print_line(f"step {step}  {line}")

    def on_exception(self, *_: object) -> None:
        self._validating.close()
        with suppress(TypeError):  # there is no bar yet
            self.train_progress_bar.close()

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> Json:
        logged = trainer.progress_bar_metrics
        if "tokens_per_second" not in logged:  # as just after a resume
            return {}
        titles = engine_of(pl_module).objective.progress_metrics
        values = {title: logged[f"train/{name}"] for name, title in titles.items() if f"train/{name}" in logged}
        shown = {
            title: f"{value:.3g}" if index else f"{value:.4f}" for index, (title, value) in enumerate(values.items())
        }
        return shown | {"speed": f"{logged.get('tokens_per_second', 0):,.0f} tokens/s"}

    def _print_line(self, line: str) -> None:
        if self.trainer.is_global_zero:
            with self.train_progress_bar.external_write_mode():
                print(line, flush=True)
