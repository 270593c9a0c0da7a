"""Writing a run's config.yaml, run.json, metrics.csv and summary.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite

import yaml
from lightning import Callback, LightningModule, Trainer

from lightning_lora._runs.config_file import config_digest
from lightning_lora._runs.folder import MetricsFile, RunFolder
from lightning_lora._runs.log_file import LogFile
from lightning_lora._stored.lookup import write_run
from lightning_lora._system.devices import peak_memory
from lightning_lora._system.files import exists, write_text
from lightning_lora._system.lightning_internals import callbacks_of, log_step_now
from lightning_lora._system.logging import tolerating_failed_write
from lightning_lora._system.types import Checkpoint
from lightning_lora._training.checkpoint import plain
from lightning_lora.callbacks import LossScaling, PhaseProfiler
from lightning_lora.callbacks._prompting import data_records
from lightning_lora.callbacks._task_metrics import current_scores
from lightning_lora.commands._run_export import RunExport
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of
from lightning_lora.errors import DivergedError
from lightning_lora.module import LoRAModule


@dataclass(eq=False)
class RunLog(Callback):
    """It writes the summary at each validation too, so an unfinished run has one."""

    folder: RunFolder
    config: str
    module: LoRAModule
    data: InstructionDataModule
    profiler: PhaseProfiler
    export: RunExport
    metrics: MetricsFile

    def __post_init__(self) -> None:
        self.needs_final_validation = False
        self._state: Checkpoint = {"val_loss_before": None, "val_loss": None, "validated_step": None}
        self._resumed_step = self._last_step = 0
        self._started = False

    @property
    def state_key(self) -> str:
        return "RunRecord"  # as stored checkpoints have it

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        self._resumed_step = self._last_step = checkpoint["global_step"]

    def on_fit_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.is_global_zero:
            self.metrics.continue_from(self._resumed_step)
        if not self._resumed_step:  # by now the model has loaded
            self._start(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._start(trainer)  # only now is it certain that a resume's settings are accepted

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step != self._last_step:
            self._last_step = trainer.global_step
            log_step_now(trainer, [self.metrics])  # a step's line must be there before its checkpoint

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.sanity_checking and trainer.global_step:
            return
        logged = trainer.callback_metrics
        metrics = {name: float(value) for name, value in logged.items() if name.startswith("val/")}
        self._state["val_loss_before" if trainer.sanity_checking else "val_loss"] = metrics.get("val/loss")
        self._state["validated_step"] = trainer.global_step
        if latest := current_scores(trainer):
            self._state["task"] = {"rows": latest["rows"], "metrics": list(latest["metrics"])}
        self.metrics.add(trainer.global_step, metrics)
        self._write_summary(trainer, finished=False)

    def add_before(self, metrics: Mapping[str, float]) -> None:
        """Those of the untrained model, where they are measured later."""
        self._state["val_loss_before"] = metrics.get("val/loss")
        self.metrics.add(0, metrics)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        for key in (self.module.CHECKPOINT_HYPER_PARAMS_KEY, self.data.CHECKPOINT_HYPER_PARAMS_KEY):
            if key in checkpoint:  # a subclass may have saved objects, which only a pickle could load
                checkpoint[key] = plain(checkpoint[key])
        self.metrics.write()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._started and isinstance(exception, SystemExit):  # stopped by a signal
            self._write_summary(trainer, finished=False)

    def finish(self, trainer: Trainer) -> None:
        """Once the last step is validated."""
        if trainer.is_global_zero:
            best_step = self.export.settle(trainer.global_step, self.data.describe()["val_examples"])
            self._write_summary(trainer, finished=True, best_step=best_step)

    def fail(self, trainer: Trainer, failure: DivergedError) -> None:
        self._write_summary(trainer, finished=False, failure=str(failure))

    def on_fit_end(self, trainer: Trainer, *_: object) -> None:
        self.needs_final_validation = self._state["validated_step"] not in (None, trainer.global_step)
        self._start(trainer)

    def state_dict(self) -> Checkpoint:
        return dict(self._state)

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        self._state.update(state_dict)

    def _start(self, trainer: Trainer) -> None:
        """From here on the folder describes this run, and no longer an earlier one that finished."""
        if self._started or not trainer.is_global_zero:
            return
        self._started = True
        if exists(self.folder.summary):
            self._write_summary(trainer, finished=False)
        with tolerating_failed_write(self.folder.report):
            self.folder.report.unlink(missing_ok=True)
        write_text(self.folder.config, self.config)
        if (run := data_records(trainer).run) is not None:
            write_run(run, self.folder.record)

    def _write_summary(
        self, trainer: Trainer, *, finished: bool, best_step: int | None = None, failure: str | None = None
    ) -> None:
        if not trainer.is_global_zero:
            return
        earlier = self.folder.read_summary() if self._resumed_step else {}
        execution, profile = self.module.execution_path(), self.profiler.report()
        peak = max(peak_memory(trainer.strategy.root_device), earlier.get("peak_memory_bytes", 0))
        best_step = best_step or self.export.best_step
        at_best = self.metrics.rows.get(best_step or -1, {}).get("val/loss")
        summary = {
            "finished": finished,
            "failure": failure,
            "config_sha256": config_digest(yaml.safe_load(self.config)),
            "steps": trainer.global_step,
            "skipped_steps": callbacks_of(trainer, LossScaling)[0].skipped_steps,
            "tokens": self.module.tokens_trained,
            "tokens_per_second": self.module.tokens_per_second,
            "val_loss_before": self._state["val_loss_before"],
            "val_loss": self._state["val_loss"] if at_best is None else at_best,
            "val_loss_last": self._state["val_loss"],
            "task": self._state.get("task"),
            "peak_memory_bytes": peak,
            "adapter": str(self.export.dirpath),
            "best_step": best_step,
            "model": self.module.summary(),
            # A run that resumes at its last step measures neither its path nor its profile.
            "execution": execution if execution["attention"] else earlier.get("execution", execution),
            "data": self.data.describe(),
            "validation_digest": corpus_of(self.data).validation_digest,
            "profile": profile if profile["steps"] else earlier.get("profile", profile),
        }
        self.metrics.write()
        summary |= {key: None for key, value in summary.items() if isinstance(value, float) and not isfinite(value)}
        LogFile(self.folder.summary).write(json.dumps(summary, indent=2) + "\n")
