"""Training one trial up to its next stop. It is an ordinary run, which goes on exactly from its checkpoint."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lightning import Callback, LightningModule, Trainer, seed_everything

from lightning_lora._context import planned_steps
from lightning_lora._display.progress import StepProgressBar
from lightning_lora._runs.folder import RunFolder, series
from lightning_lora._system.devices import release_memory
from lightning_lora._system.files import exists
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora._system.spelling import setting
from lightning_lora.commands._fit import fit_into
from lightning_lora.commands._run_settings import RunSettings
from lightning_lora.commands._sweep.halving import VALIDATIONS
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError


class _PausedError(Exception):
    pass


class _Pause(Callback):
    """Ends the fit at the first validation from this share of its steps on. Its checkpoint is saved by then."""

    def __init__(self, share: float, folder: RunFolder) -> None:
        self._share = share
        self._folder = folder
        self._is_due = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data = datamodule_of(trainer)
        if isinstance(data, InstructionDataModule) and (not data.val_dataloader() or not trainer.limit_val_batches):
            raise UserError(f"A sweep ranks its trials on validation rows, and has none. Give {setting('data.val')}.")

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        """A worker may have been killed between a trial's checkpoint and its score."""
        validated = series(self._folder.logged_metrics(), "val/loss")[0]
        if trainer.global_step in validated:
            self.on_validation_end(trainer)

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step and self._share < 1:
            self._is_due = trainer.global_step >= self._share * planned_steps(trainer) - 1e-9

    def on_train_batch_start(self, *_: object) -> None:
        if self._is_due:
            raise _PausedError


def train_to(stop: int, settings: RunSettings, folder: RunFolder, extra: Sequence[Callback]) -> None:
    """Only a trial on its way to the end spends time on sample answers."""
    if (seed := settings.config["seed_everything"]) is not False:
        seed_everything(None if seed is True else seed, workers=True, verbose=False)
    settings = replace(settings, validations=VALIDATIONS, answers_by_default=stop == VALIDATIONS)
    with suppress(_PausedError):
        pause = _Pause(stop / VALIDATIONS, folder)
        fit_into(settings, folder, exists(folder.config), [pause, *extra, StepProgressBar()])
    release_memory()


def score_of(folder: RunFolder, metric: str, *, maximize: bool) -> float:
    """That of the exported step, or else the best so far."""
    summary = folder.read_summary()
    scores = {step: value for step, value in zip(*series(folder.logged_metrics(), metric), strict=True) if step}
    exported = summary["best_step"] or summary["steps"]
    if summary["finished"] and exported in scores:
        return scores[exported]
    return max(scores.values(), default=-math.inf) if maximize else min(scores.values(), default=math.inf)
