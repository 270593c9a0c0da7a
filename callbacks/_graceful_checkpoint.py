"""A checkpoint that is kept fresh, and written once more when the job is told to stop."""

import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_lora._system.checkpoint_io import use_whole_files
from lightning_lora._system.files import AnyPath, check_writable, to_path
from lightning_lora._system.lightning_internals import is_requeue_handler, log_step_now
from lightning_lora._system.logging import notice
from lightning_lora.errors import check_number


class GracefulCheckpoint(Checkpoint):
    """Writes `last.ckpt` on a timer, after each validation, at the end, and on SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C.

    On a signal it finishes the accumulation window, saves, and exits with 128 plus the signal's number. Under SLURM,
    Lightning's requeue signal then also requeues the job.

    Args:
        dirpath: The folder for `last.ckpt`.
        every_minutes: The longest time between two saves, give or take a step.
        resume_hint: What to print after a signal. Default: the `ckpt_path` to resume from.
    """

    def __init__(self, dirpath: str | Path, *, every_minutes: float = 10, resume_hint: str | None = None) -> None:
        check_number("every_minutes", every_minutes, at_least=0)
        self.dirpath = to_path(dirpath)
        self.every_minutes, self.resume_hint = every_minutes, resume_hint
        self._signal = self._seen_step = 0
        self._saved_at = 0.0
        self._replaced: dict[signal.Signals, Any] = {}

    @property
    def path(self) -> AnyPath:
        return self.dirpath / "last.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        use_whole_files(trainer)
        if stage == "fit" and trainer.is_global_zero:
            check_writable(self.dirpath)
        self._signal = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step, self._saved_at = trainer.global_step, time.monotonic()
        # In place of Lightning's handlers, which stop inside a window, exit with 0 and can stall the other ranks.
        if not self._replaced and threading.current_thread() is threading.main_thread():
            self._replaced = {number: signal.signal(number, self._note_signal) for number in _stop_signals()}

    on_sanity_check_start = on_train_start

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self._seen_step:
            return
        self._seen_step = trainer.global_step
        number, due = self._agree(trainer, self._signal, time.monotonic() - self._saved_at >= 60 * self.every_minutes)
        if number:
            log_step_now(trainer, trainer.loggers)
            self._stop(trainer, number)
        if due:
            self._save(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._replaced and (number := self._agree(trainer, self._signal)[0]):
            self._stop(trainer, number)  # a long validation could outlast the grace period

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._replaced and not trainer.sanity_checking:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._restore_handlers()

    def on_exception(self, *_: Any) -> None:
        self._restore_handlers()

    def _note_signal(self, number: int, _: Any) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = self._signal or number

    def _agree(self, trainer: Trainer, *values: int) -> list[int]:
        """The largest of each value over the ranks."""
        if trainer.world_size == 1:
            return list(values)
        mine = torch.tensor(values, dtype=torch.int64, device=trainer.strategy.root_device)
        torch.distributed.all_reduce(mine, torch.distributed.ReduceOp.MAX)
        return mine.tolist()

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(str(self.path), weights_only=False)
        self._saved_at = time.monotonic()

    def _stop(self, trainer: Trainer, number: int) -> None:
        self._save(trainer)
        hint = self.resume_hint or f"trainer.fit(..., ckpt_path={str(self.path)!r})"
        notice(
            f"Stopped by {signal.Signals(number).name} and saved at step {trainer.global_step}. To resume:\n  {hint}"
        )
        if is_requeue_handler(number, handler := self._replaced[signal.Signals(number)]):
            handler(number, None)  # now that no window is open
        # Lightning kills the process that started the ranks as soon as one of them fails, which would hide its status.
        started_here = trainer.strategy.broadcast(bool(getattr(trainer.strategy.launcher, "procs", None)))
        sys.exit(0 if started_here and trainer.local_rank else 128 + number)

    def _restore_handlers(self) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self._replaced = {}


def _stop_signals() -> list[signal.Signals]:
    """Not SIGHUP under nohup, nor a SIGUSR1 that the program has its own use for."""
    numbers = {signal.SIGINT, signal.SIGTERM}
    if sys.platform != "win32":
        numbers |= {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else set()
        numbers |= {signal.SIGUSR1} if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL else set()
        numbers |= {number for number in signal.Signals if is_requeue_handler(number, signal.getsignal(number))}
    return sorted(numbers)
