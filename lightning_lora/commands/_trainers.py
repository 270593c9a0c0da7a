"""The Trainer of a run: a new one from checked arguments, or the caller's own."""

import re
from collections.abc import Sequence

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_lora._system import lightning_internals as internals
from lightning_lora._system.spelling import setting
from lightning_lora.commands._run_settings import Arguments, RunSettings
from lightning_lora.errors import UserError, check_number

_MINIMUMS = {
    **dict.fromkeys(("accumulate_grad_batches", "check_val_every_n_epoch", "num_nodes"), 1),
    **dict.fromkeys(("limit_train_batches", "limit_val_batches", "limit_test_batches", "gradient_clip_val"), 0),
    **dict.fromkeys(("log_every_n_steps", "reload_dataloaders_every_n_epochs"), 0),
    "num_sanity_val_steps": -1,
}


def trainer_arguments(settings: RunSettings) -> Arguments:
    """With the user's callbacks and loggers as lists."""
    if isinstance(settings.trainer, Trainer):
        arguments = settings.config["trainer"] | internals.given_arguments(settings.trainer)
    else:
        arguments = dict(settings.trainer())
    for key in ("callbacks", "logger"):
        given = arguments[key]
        if given is None or isinstance(given, bool):
            arguments[key] = []
        else:
            arguments[key] = list(given) if isinstance(given, list | tuple) else [given]
    return arguments


def make_trainer(settings: RunSettings, arguments: Arguments, callbacks: Sequence[Callback] = ()) -> Trainer:
    """`callbacks` follow the user's. Their progress bar is left out if the user wants none, or another."""
    _check(arguments)
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in arguments["callbacks"])
    if has_own_bar or arguments["enable_progress_bar"] is False:
        callbacks = [callback for callback in callbacks if not isinstance(callback, ProgressBar)]
    arguments = arguments | {"callbacks": [*arguments["callbacks"], *callbacks]}
    if isinstance(settings.trainer, Trainer):
        trainer = internals.reconfigured(settings.trainer, arguments)
    else:
        try:
            trainer = Trainer(**arguments)
        except (ValueError, TypeError, ImportError) as error:
            raise UserError(str(error)) from error
    if trainer.world_size > 1 and not isinstance(arguments["val_check_interval"], int | float | None):
        raise UserError(
            f"With several devices, {setting('trainer.val_check_interval')} must be a number of batches. "
            "With a time, the ranks would validate at different steps."
        )
    return trainer


def _check(arguments: Arguments) -> None:
    """Lightning accepts these mistakes, and fails on them in the middle of a run."""
    for name, minimum in _MINIMUMS.items():
        if arguments[name] is not None:
            check_number(setting(f"trainer.{name}"), arguments[name], at_least=minimum)
    devices = arguments["devices"]
    if isinstance(devices, str) and not re.fullmatch(r"auto|-1|[\d, ]*\d[\d, ]*", devices):
        raise UserError(f"{setting('trainer.devices')} must be auto, a count or a list such as [0,1], not {devices!r}.")
    if isinstance(arguments["val_check_interval"], int | float):
        check_number(setting("trainer.val_check_interval"), arguments["val_check_interval"], above=0)
    for name in ("val_check_interval", "max_time"):
        value = arguments[name]
        if isinstance(value, str) and not re.fullmatch(r"\d+(:\d+){3}", value.strip()):
            raise UserError(f"{setting(f'trainer.{name}')} is {value!r}. Give a time as DD:HH:MM:SS.")
