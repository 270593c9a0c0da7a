"""Keeping a run's config, metrics and summary in its folder."""

import hashlib
import json
from typing import Any

import yaml
from lightning import Callback, Trainer

from lightning_lora._runs.folder import RunFolder
from lightning_lora._runs.metrics_file import MetricsFile
from lightning_lora._system.devices import peak_memory
from lightning_lora._system.files import exists, write_text
from lightning_lora.callbacks._adapter_export import AdapterExport
from lightning_lora.callbacks._graceful_checkpoint import log_step
from lightning_lora.callbacks._loss_scaling import LossScaling
from lightning_lora.callbacks._phase_profiler import PhaseProfiler


def config_digest(config: str) -> str:
    """A default of 32 comes back from the file as 32.0. Only to the Trainer do 1 and 1.0 mean two things."""
    settings = yaml.safe_load(config)
    trainer = settings.pop("trainer")
    others = json.loads(json.dumps(settings, default=str), parse_int=float)
    return hashlib.sha256(json.dumps([trainer, others], sort_keys=True, default=str).encode()).hexdigest()


class RunRecord(Callback):
    """For the command line. The summary is written at each validation too, so a run that is still going has one."""

    def __init__(
        self, folder: RunFolder, config: str, metrics: MetricsFile, profiler: PhaseProfiler, export: AdapterExport
    ) -> None:
        self.folder, self.config, self.metrics, self.profiler, self.export = folder, config, metrics, profiler, export
        self.lacks_last_validation = False
        self._state: dict[str, Any] = {"val_loss_before": None, "val_loss": None, "validated_step": None}
        self._resumed_at = self._seen_step = 0
        self._begun = False

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._resumed_at = checkpoint["global_step"]

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self.metrics.continue_from(self._resumed_at)
        if not self._resumed_at:  # by now the model has loaded
            self._begin(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._seen_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._begin(trainer, pl_module)  # only now is it certain that a resume's settings are accepted

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step != self._seen_step:  # so that the step's line is there before its checkpoint is
            self._seen_step = trainer.global_step
            log_step(trainer, [self.metrics])

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        found = {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
        if trainer.sanity_checking and trainer.global_step:
            return
        self._state["val_loss_before" if trainer.sanity_checking else "val_loss"] = found["val/loss"]
        self._state["validated_step"] = trainer.global_step
        self.metrics.add(trainer.global_step, found)
        self._write(trainer, pl_module, finished=trainer.state.fn != "fit")

    def on_save_checkpoint(self, *_: Any) -> None:
        self.metrics.write()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self._begun and isinstance(exception, SystemExit):  # stopped by a signal
            self._write(trainer, pl_module, finished=False)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.lacks_last_validation = self._state["validated_step"] not in (None, trainer.global_step)
        self._begin(trainer, pl_module)
        self._write(trainer, pl_module, finished=not self.lacks_last_validation)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state.update(state_dict)

    def _begin(self, trainer: Trainer, module: Any) -> None:
        """From here on the folder describes this run, and no longer one that had finished."""
        if trainer.is_global_zero and not self._begun:
            self._begun = True
            if exists(self.folder.summary):
                self._write(trainer, module, finished=False)
            self.folder.report.unlink(missing_ok=True)
            write_text(self.folder.config, self.config)

    def _execution(self, module: Any, earlier: dict[str, Any]) -> dict[str, object]:
        """A finished run that is resumed makes no pass, and keeps what it had recorded."""
        path = module.execution_path()
        return path if path["attention"] else earlier.get("execution", path)

    def _write(self, trainer: Trainer, module: Any, *, finished: bool) -> None:
        if not trainer.is_global_zero:
            return
        scaling = next(c for c in trainer.callbacks if isinstance(c, LossScaling))  # type: ignore[attr-defined]
        earlier = self.folder.read_summary() if self._resumed_at and exists(self.folder.summary) else {}
        profile = self.profiler.report()
        self.metrics.write()
        self.folder.write_summary(
            {
                "finished": finished,
                "config_sha256": config_digest(self.config),
                "steps": trainer.global_step,
                "skipped_steps": scaling.skipped_steps,
                "tokens": module.tokens_trained,
                "tokens_per_second": module.tokens_per_second,
                "val_loss_before": self._state["val_loss_before"],
                "val_loss": self._state["val_loss"],
                "peak_memory_bytes": max(
                    peak_memory(trainer.strategy.root_device), earlier.get("peak_memory_bytes", 0)
                ),
                "adapter": str(self.export.dirpath),
                "best_step": self.export.best_step,
                "model": module.summary(),
                "execution": self._execution(module, earlier),
                "data": trainer.datamodule.describe(),  # type: ignore[attr-defined]
                "profile": profile if profile["steps"] else earlier.get("profile", profile),
            }
        )
