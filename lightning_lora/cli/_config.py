"""The LightningCLI behind fit, validate, test, preview and plan, which take the same flags."""

import inspect
import re
from contextlib import chdir
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from torch.optim import Optimizer

from lightning_lora import callbacks
from lightning_lora._objectives.preference.config import default_lr
from lightning_lora._system.files import is_url, local_copy
from lightning_lora.cli._parser import COMMANDS, FLAGS, Parser
from lightning_lora.cli._placeholders import TEXT_KEYS, Placeholders
from lightning_lora.cli._process import quiet_libraries
from lightning_lora.cli._subclasses import (
    find_classes,
    flat_arguments,
    flat_config,
    nested_config,
    read_config,
    temporary_config,
)
from lightning_lora.commands._optimization import Optimization
from lightning_lora.commands._run_settings import Arguments, RunSettings
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule

# Each section's callback, and its arguments that get no flag.
_CALLBACKS = {
    "schedule": (callbacks.WarmupCosine, ()),
    "loss_scaling": (callbacks.LossScaling, ()),
    "profile": (callbacks.PhaseProfiler, ("clock",)),
    "export": (callbacks.AdapterExport, ("model_attr",)),
    "checkpoint": (callbacks.GracefulCheckpoint, ("resume_hint",)),
    "samples": (callbacks.SampleGenerations, ()),
    "task": (callbacks.TaskMetrics, ("metrics", "data")),
}
_SECTIONS = ("model", "data", *_CALLBACKS)
_OWN_FLAGS: dict[str, Arguments] = {
    **{flag: {"type": str | None} for flag in ("out", "ckpt_path")},
    **{flag: {"action": "store_true"} for flag in ("resume", "json")},
    "examples": {"type": int, "default": 3},
    "memory_gb": {"type": float | None},
    "lr_scheduler_interval": {"type": Literal["step", "epoch"] | None},
    "help-all": {"action": "help"},
}
_DEFAULTS = {
    "trainer.gradient_clip_val": 1.0,
    "trainer.log_every_n_steps": 1,
    "trainer.enable_model_summary": False,
    "profile.report_interval": 0,
    "samples.each_validation": False,
}
# jsonargparse lists every type that a value is not. Only the class's own error is of use.
_TYPE_MISMATCH = re.compile(r"[ -]*(Does not validate|Subtypes:|Errors:|Expected a|Given value)")


class _ConfigParser(Parser, LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.placeholders = Placeholders()
        self.class_paths: dict[str, str] = {}  # by section
        super().__init__(*args, **kwargs)

    def parse_path(self, path: str | Path, *args: Any, **kwargs: Any) -> Namespace:
        """jsonargparse would read the file in the locale's encoding."""
        file = Path(path)
        if not file.is_file():  # a pipe
            return super().parse_path(path, *args, **kwargs)
        if not (text := flat_config(read_config(file), file.parent)).strip():
            raise UserError(f"The config {file} is empty.")
        with chdir(file.parent):  # it may name other configs, relative to itself
            config = self.parse_string(self.placeholders.hide_in_yaml(text), file.name, *args, **kwargs)
        for section in ("trainer", *_SECTIONS):
            if section in config and config[section] is None:  # a heading with nothing under it
                del config[section]
        return config

    def dump(self, *args: Any, **kwargs: Any) -> str:
        return nested_config(self.placeholders.restore_quoted(super().dump(*args, **kwargs)), self.class_paths)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        super().error(self.placeholders.restore_quoted(message), ex)


class RunCLI(LightningCLI):
    """Parses and sets the seed, but builds nothing."""

    parser: _ConfigParser

    def __init__(self, command: str, args: list[str], *own_flags: str) -> None:
        quiet_libraries()
        self._own_flags = own_flags
        self._shows_help = "--help-all" in args
        self.args = _readable_configs(args)
        self._class_paths, classes = find_classes(_readable_configs([*self.earlier_configs(), *self.args]))
        self._model, self._data = classes.get("model", LoRAModule), classes.get("data", InstructionDataModule)
        self.args = ["--help-all"] if self._shows_help else self.args
        shown = {"description": COMMANDS[command], "usage": "%(prog)s [--FLAG VALUE ...]" if self._shows_help else None}
        super().__init__(
            LoRAModule,
            InstructionDataModule,
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=_ConfigParser,
            parser_kwargs={"prog": f"lightning-lora {command}", "allow_abbrev": False, **shown},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def earlier_configs(self) -> list[str]:
        """Arguments that will be parsed before those that were typed."""
        return []

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """The Trainer comes first in config.yaml, and last in the help."""
        sections = [(Trainer, "trainer"), (self._model, "model"), (self._data, "data")]
        for kind, section in [*sections[1:], sections[0]] if self._shows_help else sections:
            parser.add_lightning_class_args(kind, section)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for flag in ("help-all", "out", "ckpt_path", *self._own_flags):
            parser.add_argument(f"--{flag}", help=FLAGS[flag].partition(" (")[0], **_OWN_FLAGS[flag])
        for section, (callback, skipped) in _CALLBACKS.items():
            parser.add_class_arguments(callback, section, instantiate=False, skip={"dirpath", *skipped})
        for section, folder in (("profile", "profile"), ("export", "adapter")):
            parser.add_argument(f"--{section}.dirpath", type=str | None, help=f"Its folder. Default: OUT/{folder}.")
        parser.add_argument("--task.metrics", type=list[str] | str | None, help=FLAGS["task.metrics"])
        parser.add_argument("--task.data", type=str | None, help=FLAGS["task.data"])
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)
        interval = "lr_scheduler_interval"
        parser.add_argument(f"--{interval}", help=FLAGS[interval], **_OWN_FLAGS[interval])
        parser.set_defaults(_DEFAULTS)

    def parse_arguments(self, *_: object) -> None:
        self.config = self.parse(self.args)

    def instantiate_classes(self) -> None:
        """LightningCLI's constructor would build the model and the Trainer here."""

    def parse(self, args: list[str]) -> Namespace:
        placeholders, self.parser.class_paths = self.parser.placeholders, self._class_paths
        config = self.parser.parse_args(
            placeholders.hide_in_arguments(flat_arguments(_torch_optimizers(_readable_configs(args))))
        )
        for key in (key for key in TEXT_KEYS if key in config):
            config[key] = placeholders.restore(config[key])
        lacks_lr = config.get("model.lr", 0) is None and not _declares(self._model, "lr")
        if lacks_lr and "model.objective" in config:  # so that config.yaml and a subclass get a number
            config["model.lr"] = default_lr(config["model.objective"])
        return config

    def dump(self, config: Namespace) -> str:
        """As YAML that parses to the same config."""
        config = config.clone()
        for key in (key for key in TEXT_KEYS if key in config):
            config[key] = self.parser.placeholders.hide(key, config[key])
        return self.parser.dump(config, skip_unset=False)

    def settings(self) -> RunSettings:
        sections = {name: self._arguments(name) for name in _SECTIONS}
        chosen = (self.config.get(name) for name in ("optimizer", "lr_scheduler"))
        optimizer, scheduler = (None if choice is None else choice.as_dict() for choice in chosen)
        return RunSettings(
            **sections,
            trainer=self._trainer_arguments,
            ckpt_path=self.config.ckpt_path,
            model_class=self._model,
            data_class=self._data,
            optimization=Optimization(optimizer, scheduler, self.config.lr_scheduler_interval),
        )

    def _arguments(self, section: str) -> Arguments:
        """A subclass may take objects, which a config describes by their `class_path`."""
        given = self.config.get(section) or Namespace()
        arguments = _without_metadata(given.as_dict())
        if section in self._class_paths:
            own = Namespace({name: given[name] for name in arguments if f"{section}.{name}" not in TEXT_KEYS})
            created = self.parser.instantiate(Namespace({section: own}), instantiate_groups=False)
            arguments |= _without_metadata(vars(created[section]))
        return arguments

    def _trainer_arguments(self) -> Arguments:
        try:
            created = self.parser.instantiate(self.config, instantiate_groups=False)
        except (ImportError, ValueError) as error:  # as for a logger whose package is not installed
            lines = [line.strip(" -") for line in str(error).splitlines() if not _TYPE_MISMATCH.match(line)]
            reason = " ".join(lines) or error
            raise UserError(f"Cannot create the Trainer's logger, callbacks or plugins: {reason}") from error
        arguments = _without_metadata(vars(created["trainer"]))
        for key in ("callbacks", "logger"):
            if not isinstance(arguments[key], list):
                arguments[key] = [] if arguments[key] in (None, True, False) else [arguments[key]]
        return arguments


def _declares(subclass: type, argument: str) -> bool:
    own = (vars(kind).get("__init__") for kind in subclass.__mro__[: subclass.__mro__.index(LoRAModule)])
    return any(argument in inspect.signature(init).parameters for init in own if init)


def _without_metadata(section: Arguments) -> Arguments:
    """jsonargparse adds `__path__` to a section that was read from a file."""
    return {name: value for name, value in section.items() if not name.startswith("__")}


def _torch_optimizers(args: list[str]) -> list[str]:
    """A bare name means torch's class, though an imported library such as bitsandbytes may have one of that name."""
    named: list[str] = []
    for arg in args:
        named += arg.split("=", 1) if arg.startswith("--optimizer=") else [arg]
        if named[-2:-1] == ["--optimizer"] and isinstance(getattr(torch.optim, named[-1], None), type):
            named[-1] = f"torch.optim.{named[-1]}"
    return named


def _readable_configs(args: list[str]) -> list[str]:
    """With a local file in the place of each config that is a URL or a pipe, so that it can be read again."""
    local: list[str] = []
    for arg in args:
        local += arg.split("=", 1) if arg.startswith("--config=") else [arg]
        if local[-2:-1] in (["--config"], ["-c"]):
            if is_url(local[-1]):
                local[-1] = str(local_copy(local[-1]))
            elif (pipe := Path(local[-1])).is_fifo():
                local[-1] = str(temporary_config(pipe.read_bytes()))
    return local
