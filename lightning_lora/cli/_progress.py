"""Lightning's progress bar on a terminal, and a line every so often in a log."""

import math
import sys
import time
from typing import Any, TextIO

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from lightning_lora._system.pace import planned_steps

_SECONDS_BETWEEN_LINES = 15


class StepProgressBar(TQDMProgressBar):
    """Counts optimizer steps over the whole run, where Lightning counts batches in each epoch."""

    sanity_check_description = "Validation"

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__()
        self._stderr = stderr
        self._bars: dict[str, Tqdm] = {}
        self._last_step = 0
        self._next_line_at = -math.inf

    def init_train_tqdm(self) -> Tqdm:
        self._last_step = self.trainer.global_step
        return self._new_bar("Training", total=planned_steps(self.trainer), initial=self._last_step, unit="step")

    def init_validation_tqdm(self) -> Tqdm:
        return self._new_bar("Validation")

    init_sanity_tqdm = init_validation_tqdm

    def on_train_epoch_start(self, *_: object) -> None:
        """The bar does not start over."""

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        logged = trainer.progress_bar_metrics
        loss, speed = logged.get("train/loss", math.nan), logged.get("tokens_per_second", 0)
        return {"loss": f"{loss:.4f}", "speed": f"{speed:,.0f} tokens/s"}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        step = trainer.global_step
        if step == self._last_step:
            return
        self._last_step = step
        metrics, total = self.get_metrics(trainer, pl_module), planned_steps(trainer)
        if not self.train_progress_bar.disable:
            self.train_progress_bar.n = step
            self.train_progress_bar.set_postfix(metrics)
        elif time.monotonic() >= self._next_line_at or step == total:
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.print(f"step {step}/{total}  loss {metrics['loss']}  {metrics['speed']}")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.state.fn == "fit":
            logged = trainer.callback_metrics
            self.print(
                f"step {trainer.global_step}  validation loss {logged['val/loss']:.4f}  "
                f"perplexity {logged['val/perplexity']:.4f}  token accuracy {logged['val/accuracy']:.4f}"
            )

    def on_exception(self, *_: object) -> None:
        for bar in self._bars.values():
            bar.close()

    def print(self, *args: object, sep: str = " ", **_: object) -> None:
        """Lightning's own prints nothing unless a bar is shown."""
        if self.is_enabled:
            Tqdm.write(sep.join(map(str, args)), self._stream())
            self._stream().flush()

    def _stream(self) -> TextIO:
        return sys.stderr if self._stderr else sys.stdout

    def _new_bar(self, name: str, **options: object) -> Tqdm:
        hidden = self.is_disabled or not self._stream().isatty()
        self._bars[name] = Tqdm(desc=name, file=self._stream(), disable=hidden, leave=False, **options)
        return self._bars[name]
