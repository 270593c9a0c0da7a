"""Periodic checkpoints, and a last one when the job is told to stop."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_only

from lightning_lora._system.checkpoint_io import use_atomic_checkpoints
from lightning_lora._system.files import AnyPath, check_writable, exists, to_path
from lightning_lora._system.lightning_internals import is_requeue_handler, log_step_now, started_other_ranks
from lightning_lora._system.logging import notice
from lightning_lora.errors import RewardError, check_number, is_out_of_memory


class GracefulCheckpoint(Checkpoint):
    """Saves `last.ckpt` on a timer, after each validation, at the end, on a signal, and when memory or a reward fails.

    While training it handles Ctrl-C, Ctrl-Break, SIGTERM, SIGHUP and SIGUSR1: it finishes the step, saves, and exits
    with 128 plus the signal's number. Under SLURM, Lightning's requeue signal also requeues the job.

    Args:
        dirpath: The folder for `last.ckpt`.
        every_minutes: The longest time between two saves, give or take a step.
        resume_hint: What to print after a signal. Default: the `ckpt_path` to resume from.
    """

    def __init__(self, dirpath: str | Path, *, every_minutes: float = 10, resume_hint: str | None = None) -> None:
        check_number("every_minutes", every_minutes, at_least=0)
        self.dirpath = to_path(dirpath)
        self.every_minutes, self.resume_hint = every_minutes, resume_hint
        self._signal = self._last_step = 0
        self._saved_at = 0.0
        self._old_handlers: dict[int, Any] = {}
        self._is_updating = False  # the weights may be half way through a step
        self._owns_file = False

    @property
    def path(self) -> AnyPath:
        return self.dirpath / "last.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        use_atomic_checkpoints(trainer)
        if stage == "fit" and trainer.is_global_zero:
            check_writable(self.dirpath)
        self._signal = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.global_step
        self._saved_at = time.monotonic()
        self._is_updating = False
        self._owns_file = bool(trainer.ckpt_path or trainer.global_step)
        # Lightning's handlers stop in the middle of a step, exit with 0 and can stall the other ranks.
        if not self._old_handlers and threading.current_thread() is threading.main_thread():
            for number in filter(_should_handle, signal.valid_signals()):
                self._old_handlers[number] = signal.signal(number, self._note_signal)

    on_sanity_check_start = on_train_start

    def on_before_optimizer_step(self, *_: object) -> None:
        self._is_updating = True

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._is_updating = False
        if trainer.global_step == self._last_step:
            return
        self._last_step = trainer.global_step
        minutes = (time.monotonic() - self._saved_at) / 60
        number, due = _max_over_ranks(trainer, self._signal, minutes >= self.every_minutes)
        if number:
            log_step_now(trainer, trainer.loggers)
            self._stop(trainer, number)
        if due:
            self._save(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: object) -> None:
        if self._old_handlers and (number := _max_over_ranks(trainer, self._signal)[0]):
            self._stop(trainer, number)  # a long validation could outlast the grace period

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if self._old_handlers and not trainer.sanity_checking:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        self._save(trainer)
        self._restore_handlers()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Other ranks wait in a collective, and would never join in a save. Only a reward fails on all at once.
        is_whole = trainer.state.fn == "fit" and trainer.global_step and not self._is_updating
        can_save = isinstance(exception, RewardError) or (is_out_of_memory(exception) and trainer.world_size == 1)
        if can_save and is_whole:
            traceback.clear_frames(exception.__traceback__)  # they hold the failed pass's tensors
            pl_module.zero_grad()
            with suppress(MemoryError, RuntimeError, OSError):  # the first error is the one to report
                self._save(trainer)
                notice(f"Saved at step {trainer.global_step}, the last that was completed.")
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._old_handlers:
            number, handler = self._old_handlers.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def _note_signal(self, number: int, _: object) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        if not self._signal:
            with suppress(OSError):  # not through a stream, which the signal may have interrupted
                rank_zero_only(os.write)(2, b"\nFinishing this step, to save it.\n")
        self._signal = self._signal or number

    def _save(self, trainer: Trainer) -> None:
        if not self._owns_file and trainer.is_global_zero and exists(self.path):
            names = (self.dirpath / f"previous-{number}.ckpt" for number in count(1))
            aside = next(name for name in names if not exists(name))
            self.path.rename(str(aside))
            notice(f"{self.path} was that of an earlier fit, which this one does not resume. It is now {aside.name}.")
        self._owns_file = True
        trainer.save_checkpoint(str(self.path), weights_only=False)
        self._saved_at = time.monotonic()

    def _stop(self, trainer: Trainer, number: int) -> None:
        self._save(trainer)
        hint = self.resume_hint or f"trainer.fit(..., ckpt_path={str(self.path)!r})"
        name = signal.Signals(number).name
        if trainer.is_global_zero and trainer.progress_bar_callback and sys.stderr and sys.stderr.isatty():
            print(file=sys.stderr)  # ends the bar's line
        notice(f"Stopped by {name} and saved at step {trainer.global_step}. To resume:\n  {hint}")
        if is_requeue_handler(number, self._old_handlers[number]):
            self._old_handlers[number](number, None)
        # If a child rank fails, Lightning kills its parent, which would hide the parent's status.
        is_child = trainer.strategy.broadcast(started_other_ranks(trainer)) and trainer.local_rank > 0
        sys.exit(0 if is_child else 128 + number)


def _max_over_ranks(trainer: Trainer, *values: int) -> list[int]:
    if trainer.world_size == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
    return tensor.tolist()


def _should_handle(number: int) -> bool:
    name, handler = getattr(number, "name", None), signal.getsignal(number)  # a real-time signal has no name
    if name == "SIGHUP":
        return handler != signal.SIG_IGN  # as under nohup
    if name == "SIGUSR1" and handler == signal.SIG_DFL:  # the program has no use for it
        return True
    return name in ("SIGINT", "SIGTERM", "SIGBREAK") or is_requeue_handler(number, handler)
