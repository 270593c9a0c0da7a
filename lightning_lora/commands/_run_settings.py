"""The settings that fit, validate, test, preview and plan share."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeAlias

from lightning import Trainer

from lightning_lora import callbacks
from lightning_lora._system.others_names import OTHERS_NAMES
from lightning_lora._system.types import Json
from lightning_lora._training.checkpoint import plain
from lightning_lora.commands._optimization import Optimization
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule

Arguments: TypeAlias = dict[str, Any]  # a constructor's keyword arguments

CALLBACKS: dict[str, type] = {
    "schedule": callbacks.WarmupCosine,
    "loss_scaling": callbacks.LossScaling,
    "profile": callbacks.PhaseProfiler,
    "export": callbacks.AdapterExport,
    "checkpoint": callbacks.GracefulCheckpoint,
    "samples": callbacks.SampleGenerations,
    "task": callbacks.TaskMetrics,
}
# The arguments that a run sets itself, or has no use for.
NOT_SETTINGS = {
    "profile": {"clock"},
    "export": {"model_attr"},
    "checkpoint": {"dirpath", "resume_hint"},
    "samples": {"dirpath"},
}
# Where a run differs from the constructors' own.
RUN_DEFAULTS: dict[str, Arguments] = {
    "trainer": {"gradient_clip_val": 1.0, "log_every_n_steps": 1, "enable_model_summary": False},
    "profile": {"report_interval": 0},
    "samples": {"each_validation": False},
}


@dataclass(frozen=True, kw_only=True)
class ModuleSettings:
    model: Arguments
    data: Arguments
    model_class: type[LoRAModule] = LoRAModule
    data_class: type[InstructionDataModule] = InstructionDataModule

    @property
    def has_subclass(self) -> bool:
        return (self.model_class, self.data_class) != (LoRAModule, InstructionDataModule)


@dataclass(frozen=True, kw_only=True)
class RunSettings(ModuleSettings):
    callbacks: Mapping[str, Arguments]  # by section
    trainer: Trainer | Callable[[], Arguments]  # the function creates the user's loggers and callbacks
    config: Json  # the same as plain values, for config.yaml
    ckpt_path: str | None = None
    optimization: Optimization = field(default_factory=Optimization)
    validations: int | None = None  # in the whole run, where the user sets no interval
    answers_by_default: bool = True  # whether to generate samples, and task metrics that nothing monitors


def defaults_of(kind: type) -> Arguments:
    """Its constructor's arguments, with those of the parents to which it passes `**kwargs`. A required one has None."""
    found: Arguments = {}
    for parent in (parent for parent in kind.__mro__ if "__init__" in vars(parent)):
        parameters = inspect.signature(parent).parameters.values()
        for one in parameters:
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
                found.setdefault(one.name, None if one.default is one.empty else one.default)
        if not any(one.kind is one.VAR_KEYWORD for one in parameters):
            break
    return found


def default_sections(model: type = LoRAModule, data: type = InstructionDataModule) -> dict[str, Arguments]:
    sections = {}
    for section, kind in ({"trainer": Trainer, "model": model, "data": data} | CALLBACKS).items():
        hidden = NOT_SETTINGS.get(section, ())
        own = {name: value for name, value in defaults_of(kind).items() if name not in hidden}
        sections[section] = plain(own) | RUN_DEFAULTS.get(section, {})
    return sections


def split_arguments(
    arguments: Arguments, command: str, model: type = LoRAModule, data: type = InstructionDataModule
) -> tuple[Arguments, Arguments]:
    """The module's and the data module's. A tokenizer is the module's, from which the data takes it."""
    for_model, for_data = defaults_of(model).keys(), defaults_of(data).keys()
    if unknown := sorted(arguments.keys() - for_model - for_data):
        raise UserError(unknown_argument(command, unknown[0], [*for_model, *for_data]), setting=unknown[0])
    of_model = {name: value for name, value in arguments.items() if name in for_model}
    return of_model, {name: value for name, value in arguments.items() if name not in for_model}


def unknown_argument(owner: str, name: str, known: list[str]) -> str:
    of_trainer = list(defaults_of(Trainer)) if owner == "fit" else []
    options = [*known, *of_trainer]
    similar = [one for one in options if one in (f"max_{name}", OTHERS_NAMES.get(name))]
    similar = similar or get_close_matches(name, options, n=1, cutoff=0.7)
    spelled = [one if one in known else f'trainer={{"{one}": ...}}' for one in similar]
    return f"{owner} has no argument {name}." + "".join(f" Did you mean {one}?" for one in spelled)
