"""Keeping a GRPO run's best and worst answers for its report."""

from dataclasses import asdict

from lightning import Callback, Trainer

from lightning_lora._objectives.online.grpo import GRPO
from lightning_lora._runs.folder import RunFolder
from lightning_lora._runs.report.rewards import read_contrasts
from lightning_lora._system.files import write_json
from lightning_lora._system.logging import tolerating_failed_write
from lightning_lora._system.types import Json

_MOST_STEPS = 16  # that are kept, besides the first and the latest


class ContrastLog(Callback):
    """They are in a file of their own, so that a checkpoint holds none of the data."""

    def __init__(self, objective: GRPO, folder: RunFolder) -> None:
        self._objective = objective
        self._folder = folder
        self._entries: list[Json] = []

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self._entries = [entry for entry in read_contrasts(self._folder) if entry["step"] <= trainer.global_step]

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        step, contrast = trainer.global_step, self._objective.contrast
        if contrast is None or (self._entries and self._entries[-1]["step"] == step):
            return
        stride = 1 << ((step - 1) // _MOST_STEPS).bit_length()  # it doubles as the run goes on
        kept = [entry for entry in self._entries if (entry["step"] - 1) % stride == 0]
        self._entries = [*kept, {"step": step, **asdict(contrast)}]

    def on_save_checkpoint(self, trainer: Trainer, *_: object) -> None:
        if trainer.is_global_zero and self._entries:
            with tolerating_failed_write(self._folder.contrasts):
                write_json(self._folder.contrasts, {"steps": self._entries})

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        self.on_save_checkpoint(trainer)  # a run may keep no checkpoint
