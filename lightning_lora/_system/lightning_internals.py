"""All that we use of Lightning beyond its documented interface. See tests/test_lightning_internals.py."""

import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple
from datetime import timedelta
from typing import Any, TypeVar

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.amp import GradScaler

from lightning_lora._system.files import AnyPath
from lightning_lora._system.pace import Position
from lightning_lora._system.types import Checkpoint

PHASE_PREFIX = "[lightning_lora]"
C = TypeVar("C", bound=Callback)
# A Trainer's attributes that have their arguments' names, as they are where those were not given.
_KEPT_AS_GIVEN = {
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
    "gradient_clip_val": None,
    "limit_train_batches": 1.0,
    "limit_val_batches": 1.0,
    "log_every_n_steps": 50,
    "num_sanity_val_steps": 2,
}
_TRAINER_DEFAULTS = _KEPT_AS_GIVEN | {
    "max_steps": -1,
    "precision": "32-true",
    "val_check_interval": 1.0,
    "enable_checkpointing": True,
    "enable_progress_bar": True,
}


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)]


class LeadingCallback(Callback):
    """It stays ahead of all others."""


def run_first(trainer: Trainer, callback: Callback) -> None:
    """Before a run starts. Hooks run in the order of the Trainer's list."""
    others = [other for other in callbacks_of(trainer, Callback) if other is not callback]
    vars(trainer)["callbacks"] = sorted([callback, *others], key=lambda one: not isinstance(one, LeadingCallback))


def remove_callbacks(trainer: Trainer, kind: type[Callback]) -> None:
    vars(trainer)["callbacks"] = [other for other in callbacks_of(trainer, Callback) if not isinstance(other, kind)]


def log_interval(trainer: Trainer) -> int:
    return vars(trainer)["log_every_n_steps"]


def trainer_of(module: LightningModule) -> Trainer | None:
    try:
        return module.trainer
    except RuntimeError:
        return None


def datamodule_of(trainer: Trainer | None) -> LightningDataModule | None:
    return getattr(trainer, "datamodule", None)


def compiler_of(module: LightningModule) -> Callable[[Callable[..., object]], Callable[..., object]] | None:
    """`torch.compile` with the caller's options, if the Trainer was given a compiled module."""
    return (vars(module).get("_compiler_ctx") or {}).get("dynamo_ctx")


def returns_predictions(trainer: Trainer) -> bool:
    return trainer.predict_loop.return_predictions


def predictions_of(trainer: Trainer) -> list[list[str | list[str]]]:
    """For each loader, the list that `Trainer.predict` will return. It may be changed in place."""
    loop = trainer.predict_loop
    return [loop.predictions] if loop.num_dataloaders == 1 else loop.predictions


def phase(trainer: Trainer | None, name: str) -> AbstractContextManager[object]:
    """Names a phase of a step for whichever profiler the Trainer has."""
    return nullcontext() if trainer is None else profiler_of(trainer).profile(PHASE_PREFIX + name)


def profiler_of(trainer: Trainer) -> Profiler:
    return vars(trainer)["profiler"]


def set_profiler(trainer: Trainer, profiler: Profiler) -> None:
    vars(trainer)["profiler"] = profiler


def validate_every(trainer: Trainer, batches: int) -> None:
    """Change `val_check_interval` once training has begun."""
    trainer.val_check_batch = batches


def set_max_epochs(trainer: Trainer, epochs: int | None) -> None:
    trainer.fit_loop.max_epochs = epochs


def started_other_ranks(trainer: Trainer) -> bool:
    """Whether this process launched the others, as opposed to torchrun or SLURM."""
    return bool(getattr(trainer.strategy.launcher, "procs", None))


def scaler_of(trainer: Trainer | None) -> GradScaler | None:
    return None if trainer is None else getattr(trainer.precision_plugin, "scaler", None)


def turn_off_scaler(trainer: Trainer) -> None:
    if isinstance(trainer.precision_plugin, MixedPrecision):
        trainer.precision_plugin.scaler = None


def turn_off_inference_mode(trainer: Trainer) -> None:
    """FSDP2 keeps the buffers of its first pass, and a later fit cannot write to those that inference mode made."""
    trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False


def clips_gradients_itself(module: LightningModule) -> bool:
    return is_overridden("configure_gradient_clipping", module)


def log_step_now(trainer: Trainer, loggers: Sequence[Logger]) -> None:
    """Lightning logs a step only after `on_train_batch_end`, which may save or stop the run."""
    interval = log_interval(trainer)
    if interval and trainer.global_step % interval == 0:
        log_last_step(trainer, loggers)


def log_last_step(trainer: Trainer, loggers: Sequence[Logger]) -> None:
    metrics = {name: float(value) for name, value in trainer.logged_metrics.items() if not name.startswith("val")}
    for logger in loggers:
        logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, step=trainer.global_step - 1)


def is_requeue_handler(number: int, handler: object) -> bool:
    """Besides SIGTERM, Lightning handles only the signal on which it requeues a SLURM job."""
    return number != signal.SIGTERM and type(handler).__module__.startswith("lightning.")


def requeue_checkpoints(root_dir: AnyPath) -> list[AnyPath]:
    """The checkpoints that Lightning saved when it requeued a SLURM job."""
    return list(root_dir.glob("hpc_ckpt_*.ckpt")) if "SLURM_JOB_ID" in os.environ else []


def change_class(strategy: Strategy, subclass: type[Strategy]) -> None:
    """A Trainer's strategy cannot be replaced once its processes run."""
    strategy.__class__ = subclass


def batches_done(trainer: Trainer) -> int:
    """Over all epochs, counting the batch in progress."""
    return trainer.fit_loop.total_batch_idx + 1


def batches_done_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.batch_idx + 1


def validates_after(trainer: Trainer, batch_idx: int) -> bool:
    """Whether the training loop will validate when the batch in progress ends."""
    epochs, interval = trainer.check_val_every_n_epoch, trainer.val_check_batch
    if not trainer.enable_validation or not interval:
        return False
    if epochs is None:
        return batches_done(trainer) % interval == 0
    return (trainer.current_epoch + 1) % epochs == 0 and (batch_idx + 1) % interval == 0


def loader_states(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The training loaders' states, which may be changed in place."""
    states = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
    return [state for state in states if isinstance(state, dict)]


def set_loop_state(checkpoint: Checkpoint, trainer: Trainer, position: Position) -> None:
    """Rewrite the loop counters of a checkpoint that is being loaded, to go on from `position`.

    Lightning's own depend on the hook that saved them. From some it resumes inside an accumulation window, takes a
    stopped epoch for a finished one, or leaves out a validation.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epoch, batches, total_batches, epoch_done, validation_due = astuple(position)
    between_epochs = batches == 0 or (epoch_done and not validation_due)
    finished = epoch + (between_epochs and batches > 0)
    begun = finished + (not between_epochs)
    epochs = _progress(begun, begun, finished, finished)
    loop["epoch_progress"] = {"total": epochs, "current": epochs}

    # Unless a validation is due, the totals say that the next batch had begun, so that it is what comes first.
    done = 0 if between_epochs else batches
    loop["epoch_loop.batch_progress"] = {
        "total": _progress(total_batches, total_batches + (not validation_due), total_batches, total_batches),
        "current": _progress(done, done, done, done),
        "is_last_batch": epoch_done and not between_epochs,
    }
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": _progress(int(validation_due), int(validation_due), 0, 0),
        "current": _progress(0, 0, 0, 0),
        "is_last_batch": False,
    }
    # The loggers' step. Lightning adds one to it when it restarts a loop, which it does not between epochs.
    restarts = not between_epochs or trainer.max_steps != -1
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"] - restarts


def _progress(ready: int, started: int, processed: int, completed: int) -> Mapping[str, int]:
    return {"ready": ready, "started": started, "processed": processed, "completed": completed}


def is_used(trainer: Trainer) -> bool:
    return trainer.state.fn is not None


def given_arguments(trainer: Trainer) -> dict[str, Any]:
    """Those that a new Trainer was made with, as far as they decide a run and are not the defaults."""
    own, bar = vars(trainer), trainer.progress_bar_callback
    time_interval = own.get("_val_check_time_interval")
    now = {name: own[name] for name in _KEPT_AS_GIVEN} | {
        "num_sanity_val_steps": -1 if math.isinf(trainer.num_sanity_val_steps) else trainer.num_sanity_val_steps,
        "max_epochs": trainer.max_epochs,
        "max_steps": trainer.max_steps,
        "precision": trainer.precision,
        "val_check_interval": own["val_check_interval"] if time_interval is None else timedelta(seconds=time_interval),
        "devices": trainer.num_devices,
        "enable_checkpointing": bool(trainer.checkpoint_callbacks),
        "enable_progress_bar": bar is not None,
    }
    given = {name: value for name, value in now.items() if repr(value) != repr(_TRAINER_DEFAULTS.get(name))}
    loggers = [logger for logger in trainer.loggers if not _is_default_logger(logger, trainer)]
    callbacks = [callback for callback in callbacks_of(trainer, Callback) if not _is_default_callback(callback)]
    return given | {"callbacks": callbacks, "logger": loggers}


def reconfigured(trainer: Trainer, arguments: Mapping[str, Any]) -> Trainer:
    """A Trainer that has not run, with those of its constructor's `arguments` that a run chooses."""
    own = vars(trainer)
    own["callbacks"] = sorted(arguments["callbacks"], key=lambda callback: isinstance(callback, CheckpointCallback))
    own |= {name: arguments[name] for name in ("gradient_clip_val", "log_every_n_steps", "check_val_every_n_epoch")}
    if isinstance(arguments["val_check_interval"], int):
        own["val_check_interval"] = arguments["val_check_interval"]
    steps = arguments["num_sanity_val_steps"]
    own["num_sanity_val_steps"] = math.inf if steps == -1 else steps
    set_max_epochs(trainer, arguments["max_epochs"])
    trainer.loggers = arguments["logger"]
    return trainer


def _is_default_logger(logger: Logger, trainer: Trainer) -> bool:
    is_stock = type(logger) in (CSVLogger, TensorBoardLogger)
    return is_stock and logger.name == "lightning_logs" and logger.save_dir == trainer.default_root_dir


def _is_default_callback(callback: Callback) -> bool:
    if type(callback) is ModelCheckpoint:
        is_unnamed = (callback.dirpath, callback.filename, callback.save_last) == (None, None, None)
        return is_unnamed and callback.save_top_k == 1 and callback.state_key == ModelCheckpoint().state_key
    return type(callback) in (ModelSummary, RichModelSummary, RichProgressBar, TQDMProgressBar)


def trains_in_children(trainer: Trainer) -> bool:
    """Whether this process only waits, as under ddp_spawn and with several devices in a notebook."""
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"
