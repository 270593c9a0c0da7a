"""A progress bar on a terminal, and a line now and then in a log."""

import math
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress
from rich.console import Console

from lightning_lora._system.pace import planned_steps
from lightning_lora.cli._console import say

_SECONDS_BETWEEN_LINES = 15


def progress_bars(options: dict[str, Any], console: Console) -> list[Callback]:
    """Ours, unless the Trainer's options ask for none or for another."""
    wanted = options["enable_progress_bar"] is not False
    return [Progress(console.stderr)] * (wanted and not any(isinstance(c, ProgressBar) for c in options["callbacks"]))


class Progress(ProgressBar):
    """Counts optimizer steps over the whole run."""

    def __init__(self, stderr: bool) -> None:
        super().__init__()
        self._stderr, self._enabled = stderr, True
        self._bar: progress.Progress | None = None
        self._tasks: dict[str, progress.TaskID] = {}
        self._step, self._line_at = 0, -math.inf

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *values: Any, **_: Any) -> None:
        if self._enabled:
            say(self._bar.console if self._bar else Console(stderr=self._stderr), " ".join(map(str, values)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        self._begin("Training", planned_steps(trainer), self._step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self._step:
            return
        self._step, total = trainer.global_step, planned_steps(trainer)
        logged = trainer.progress_bar_metrics
        status = f"loss {logged.get('train/loss', math.nan):.4f}  {logged.get('tokens_per_second', 0):,.0f} tokens/s"
        if self._bar is not None:
            self._bar.update(self._tasks["Training"], completed=self._step, status=status, refresh=True)
        elif time.monotonic() - self._line_at >= _SECONDS_BETWEEN_LINES or self._step == total:
            self._line_at = time.monotonic()
            self.print(f"step {self._step}/{total}  {status}")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(
            "Validating", sum(trainer.num_sanity_val_batches) if trainer.sanity_checking else self.total_val_batches, 0
        )

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.update(self._tasks["Validating"], advance=1, refresh=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("Validating")
        if trainer.state.fn == "fit":
            found = (
                f"{name} {trainer.callback_metrics[f'val/{name}']:.4f}" for name in ("loss", "perplexity", "accuracy")
            )
            self.print(f"step {trainer.global_step}  validation", "  ".join(found))

    def on_train_end(self, *_: Any) -> None:
        for name in list(self._tasks):
            self._end(name)

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _begin(self, name: str, total: float, done: int) -> None:
        console = Console(stderr=self._stderr)
        if not (self._enabled and console.is_terminal):
            return
        if self._bar is None:
            self._bar = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                "{task.fields[status]}",
                console=console,
                auto_refresh=False,
                transient=True,
                speed_estimate_period=600,
            )
            self._bar.start()
        self._tasks[name] = self._bar.add_task(
            name, total=total if total < math.inf else None, completed=done, status=""
        )

    def _end(self, name: str) -> None:
        if self._bar is not None:
            self._bar.remove_task(self._tasks.pop(name))
            if not self._tasks:
                self._bar.stop()
                self._bar = None
