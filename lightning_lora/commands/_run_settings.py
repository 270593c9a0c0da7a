"""The settings that fit, validate, preview and plan share, and the Trainer that they describe."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_lora.commands._optimization import Optimization
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError, check_number
from lightning_lora.module import LoRAModule

Arguments: TypeAlias = dict[str, Any]  # a constructor's keyword arguments

_TRAINER_MINIMUMS = {
    **dict.fromkeys(("accumulate_grad_batches", "check_val_every_n_epoch", "num_nodes"), 1),
    **dict.fromkeys(("limit_train_batches", "limit_val_batches", "limit_test_batches", "gradient_clip_val"), 0),
    **dict.fromkeys(("log_every_n_steps", "reload_dataloaders_every_n_epochs"), 0),
    "num_sanity_val_steps": -1,
}


@dataclass(frozen=True)
class RunSettings:
    """The sections of a config file."""

    model: Arguments
    data: Arguments
    schedule: Arguments
    loss_scaling: Arguments
    profile: Arguments
    export: Arguments
    checkpoint: Arguments
    samples: Arguments
    task: Arguments
    trainer: Callable[[], Arguments]  # creates the user's loggers and callbacks, as lists
    ckpt_path: str | None
    model_class: type[LoRAModule] = LoRAModule
    data_class: type[InstructionDataModule] = InstructionDataModule
    optimization: Optimization = field(default_factory=Optimization)

    @property
    def has_subclass(self) -> bool:
        return (self.model_class, self.data_class) != (LoRAModule, InstructionDataModule)


def make_trainer(arguments: Arguments, callbacks: Sequence[Callback] = ()) -> Trainer:
    """`callbacks` follow the user's. Their progress bar is left out if the user wants none, or another."""
    _check_trainer_arguments(arguments)
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in arguments["callbacks"])
    if has_own_bar or arguments["enable_progress_bar"] is False:
        callbacks = [callback for callback in callbacks if not isinstance(callback, ProgressBar)]
    arguments["callbacks"] = [*arguments["callbacks"], *callbacks]
    try:
        trainer = Trainer(**arguments)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(str(error)) from error
    if trainer.world_size > 1 and not isinstance(arguments["val_check_interval"], int | float | None):
        raise UserError(
            "With several devices, --trainer.val_check_interval must be a number of batches. "
            "With a time, the ranks would validate at different steps."
        )
    return trainer


def _check_trainer_arguments(arguments: Arguments) -> None:
    """Lightning accepts these mistakes, and fails on them in the middle of a run."""
    for name, minimum in _TRAINER_MINIMUMS.items():
        if arguments[name] is not None:
            check_number(f"--trainer.{name}", arguments[name], at_least=minimum)
    devices = arguments["devices"]
    if isinstance(devices, str) and not re.fullmatch(r"auto|-1|[\d, ]*\d[\d, ]*", devices):
        raise UserError(f"--trainer.devices must be auto, a count or a list such as [0,1], not {devices!r}.")
    if isinstance(arguments["val_check_interval"], int | float):
        check_number("--trainer.val_check_interval", arguments["val_check_interval"], above=0)
    for name in ("val_check_interval", "max_time"):
        value = arguments[name]
        if isinstance(value, str) and not re.fullmatch(r"\d+(:\d+){3}", value.strip()):
            raise UserError(f"--trainer.{name} is {value!r}. Give a time as DD:HH:MM:SS.")
