"""The LightningCLI behind fit, validate, test, preview and plan, which take the same flags."""

from typing import Any, Literal, NoReturn

import torch
import yaml
from jsonargparse import Namespace, get_loader, set_loader
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from torch.optim import Optimizer

from lightning_lora._system.imports import import_object
from lightning_lora._system.types import Json
from lightning_lora.cli._early import stored_flags
from lightning_lora.cli._given import SECTIONS, Given, is_class_path
from lightning_lora.cli._mistakes import first_unknown_flag, wrong_value
from lightning_lora.cli._parser import COMMANDS, FLAGS, OWN_FLAGS, Parser
from lightning_lora.commands._optimization import Optimization
from lightning_lora.commands._run_settings import CALLBACKS, NOT_SETTINGS, RUN_DEFAULTS, Arguments, RunSettings
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule

_STOCK: dict[str, type] = {"model": LoRAModule, "data": InstructionDataModule}
_PARSED_AS: dict[str, Arguments] = {
    **{flag: {"type": str | None} for flag in ("out", "ckpt_path")},
    **{flag: {"action": "store_true"} for flag in ("resume", "json")},
    "grid": {"nargs": "+", "metavar": "NAME=A,B"},  # for the help. The command takes its words out before parsing
    "examples": {"type": int, "default": 3},
    "memory_gb": {"type": float | None},
    "lr_scheduler_interval": {"type": Literal["step", "epoch"] | None},
    "help-all": {"action": "help"},
}
# The constructors also take objects there, or need a value that a run supplies.
_AS_FLAGS: dict[str, Arguments] = {
    "profile.dirpath": {"type": str | None, "help": "Its folder. Default: OUT/profile."},
    "export.dirpath": {"type": str | None, "help": "Its folder. Default: OUT/adapter."},
    "task.metrics": {"type": list[str] | str | None, "help": FLAGS["task.metrics"]},
    "task.data": {"type": str | None, "help": FLAGS["task.data"]},
}
_MODE = "yaml_but_for_texts"


class _ConfigParser(Parser, LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.given = Given()
        self.classes: dict[str, type] = {}  # by section
        super().__init__(*args, **kwargs)

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """With the `class_path` of each subclass."""
        text = super().dump(*args, **kwargs)
        subclasses = [section for section, kind in self.classes.items() if kind is not _STOCK.get(section, kind)]
        if not subclasses:
            return text
        config = yaml.safe_load(text)
        for section in subclasses:
            config[section] = {"class_path": self.given.class_paths[section], "init_args": config.get(section, {})}
        return yaml.safe_dump(config, allow_unicode=True, sort_keys=False)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        super().error(self._mistake() or message, ex)

    def _mistake(self) -> str | None:
        if not self.classes:  # it is the parser of a nested class
            return None
        known = self.flag_names() - set(SECTIONS)
        return first_unknown_flag(self.given.values, known) or wrong_value(self.given.values, stored_flags().takes)


class RunCLI(LightningCLI):
    """Parses and sets the seed, but builds nothing."""

    parser: _ConfigParser

    def __init__(self, command: str, given: Given) -> None:
        self._own_flags = OWN_FLAGS[command]
        self._shows_help = "--help-all" in given.args
        self.given = given
        self._classes = _STOCK | {section: _import(section, path) for section, path in given.class_paths.items()}
        _keep_as_text(given.texts)
        usage = "%(prog)s [--FLAG VALUE ...]" if self._shows_help else None
        shown = {"prog": f"lightning-lora {command}", "description": COMMANDS[command], "usage": usage}
        super().__init__(
            LoRAModule,
            InstructionDataModule,
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=_ConfigParser,
            parser_kwargs=shown | {"allow_abbrev": False, "parser_mode": _MODE},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """The Trainer comes first in config.yaml, and last in the help."""
        sections = self._classes | {"trainer": Trainer} if self._shows_help else {"trainer": Trainer} | self._classes
        for section, kind in sections.items():
            parser.add_lightning_class_args(kind, section)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for flag in ("help-all", "out", "ckpt_path", *self._own_flags):
            parser.add_argument(f"--{flag}", help=FLAGS[flag].partition(" (")[0], **_PARSED_AS[flag])
        for section, callback in CALLBACKS.items():
            replaced = {key.removeprefix(f"{section}.") for key in _AS_FLAGS}
            skipped = replaced | NOT_SETTINGS.get(section, set())
            parser.add_class_arguments(callback, section, instantiate=False, skip={*skipped})
        for key, options in _AS_FLAGS.items():
            parser.add_argument(f"--{key}", **options)
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)
        interval = "lr_scheduler_interval"
        parser.add_argument(f"--{interval}", help=FLAGS[interval], **_PARSED_AS[interval])
        for section, defaults in RUN_DEFAULTS.items():
            parser.set_defaults({f"{section}.{name}": value for name, value in defaults.items()})

    def parse_arguments(self, *_: object) -> None:
        self.config = self.parse(Given(["--help-all"]) if self._shows_help else self.given)

    def instantiate_classes(self) -> None:
        """LightningCLI's constructor would build the model and the Trainer here."""

    def parse(self, given: Given) -> Namespace:
        self.parser.given = given
        self.parser.classes = self._classes | CALLBACKS
        return self.parser.parse_args([_in_torch(arg) for arg in given.args])

    def settings(self) -> RunSettings:
        chosen = (self.config.get(name) for name in ("optimizer", "lr_scheduler"))
        optimizer, scheduler = (None if choice is None else choice.as_dict() for choice in chosen)
        return RunSettings(
            model=self._arguments("model"),
            data=self._arguments("data"),
            callbacks={section: self._arguments(section) for section in CALLBACKS},
            trainer=self._trainer_arguments,
            config=self._plain_config(),
            ckpt_path=self.config.ckpt_path,
            model_class=self._classes["model"],
            data_class=self._classes["data"],
            optimization=Optimization(optimizer, scheduler, self.config.lr_scheduler_interval),
        )

    def _plain_config(self) -> Json:
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        return {key: value for key, value in config.items() if key not in self._own_flags}

    def _arguments(self, section: str) -> Arguments:
        """An argument may be an object, which a config describes by its `class_path`."""
        given = self.config.get(section) or Namespace()
        created = self.parser.instantiate(Namespace({section: given}), instantiate_groups=False)
        return _without_metadata(vars(created[section]))

    def _trainer_arguments(self) -> Arguments:
        try:
            return self._arguments("trainer")
        except (ImportError, ValueError) as error:  # as for a logger whose package is not installed
            raise UserError(f"Cannot create the Trainer's logger, callbacks or plugins: {_own_error(error)}") from error


def _keep_as_text(texts: set[str]) -> None:
    """The parser reads every value as YAML, to which `# Rules` is nothing and `Subject: {subject}` a mapping."""
    load = get_loader("yaml")
    set_loader(_MODE, lambda text: text if text in texts else load(text), exceptions=(yaml.YAMLError,))


def _own_error(error: BaseException) -> BaseException:
    """That of the class itself. jsonargparse wraps it in a list of every type that the value is not."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _import(section: str, path: str) -> type:
    stock = _STOCK[section]
    if path == stock.__name__:
        return stock
    if not is_class_path(path):
        way_out = "--model.base" if section == "model" else "--data.train"
        raise UserError(
            f"--{section} takes a class as module.Class, or a YAML file, not {path!r}. Did you mean {way_out}?"
        )
    found = import_object(path, f"the {section} class")
    if not (isinstance(found, type) and issubclass(found, stock)):
        raise UserError(f"The {section} class {path} must be a subclass of {stock.__name__}.")
    return found


def _without_metadata(section: Arguments) -> Arguments:
    """jsonargparse adds `__path__` to a value that was read from a file."""
    return {name: value for name, value in section.items() if not name.startswith("__")}


def _in_torch(arg: str) -> str:
    """A bare name means torch's optimizer, though an imported library such as bitsandbytes may have one too."""
    flag, _, name = arg.partition("=")
    is_torchs = flag == "--optimizer" and isinstance(getattr(torch.optim, name, None), type)
    return f"{flag}=torch.optim.{name}" if is_torchs else arg
