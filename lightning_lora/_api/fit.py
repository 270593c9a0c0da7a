"""`lightning_lora.fit`: the fit command, from Python's arguments."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning import Trainer, seed_everything
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from lightning_lora._api.given_rows import as_files
from lightning_lora._api.run import Run
from lightning_lora._runs.config_file import arguments_in, read_config
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.devices import release_memory
from lightning_lora._system.files import exists
from lightning_lora._system.imports import import_object
from lightning_lora._system.lightning_internals import given_arguments, is_used
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora._system.types import Json
from lightning_lora._training.checkpoint import plain
from lightning_lora.commands._fit import fit_and_report
from lightning_lora.commands._optimization import Optimization
from lightning_lora.commands._options import Name
from lightning_lora.commands._run_settings import (
    CALLBACKS,
    Arguments,
    RunSettings,
    default_sections,
    split_arguments,
    unknown_argument,
)
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._readers.entries import has_only_paths
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule

_STOCK: dict[str, type] = {"model": LoRAModule, "data": InstructionDataModule}
_UNSECTIONED: Json = {
    "seed_everything": 0,
    "ckpt_path": None,
    "optimizer": None,
    "lr_scheduler": None,
    "lr_scheduler_interval": None,
}
_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


def fit(
    base: object = None,
    train: object = None,
    *,
    out: Name,
    trainer: Trainer | Mapping[str, object] | None = None,
    resume: bool = False,
    model_class: type[LoRAModule] | None = None,
    data_class: type[InstructionDataModule] | None = None,
    **arguments: Any,
) -> Run:
    """Train an adapter as `lightning-lora fit` does, into the same folder.

    Args:
        base: A hub id, a folder or a loaded model. Default: that of `adapter`, or of the run to resume.
        train: A file, a DataFrame, a list of rows, or anything else that InstructionDataModule takes.
        out: The folder for the adapter and the run's records.
        trainer: The Trainer's arguments, as in {"max_epochs": 3}, or a Trainer that has not run yet.
        resume: Resume the run in `out`, or start it if there is none. What is not given stays as that run had it.
        model_class: A subclass of LoRAModule.
        data_class: A subclass of InstructionDataModule.
        arguments: Those of the two modules. Any other setting of a config file goes by its name there, as in
            export={"monitor": "val/loss"}.
    """
    arguments |= named(base, train)
    folder = RunFolder(out)
    folder.check_free(resuming=resume)
    stored = read_config(folder) if resume else {}
    with quiet_libraries():
        settings = settings_of(folder, trainer, arguments, {"model": model_class, "data": data_class}, stored)
        with training(settings, folder):
            fit_and_report(settings, folder, resume=resume)
    return run_in(folder, settings)


def named(base: object, train: object) -> Arguments:
    if not isinstance(base, str | os.PathLike | nn.Module | None):
        raise UserError(f"fit takes the model first and the data second, not a {type(base).__name__}.", setting="base")
    return {name: value for name, value in {"base": base, "train": train}.items() if value is not None}


@contextmanager
def training(settings: RunSettings, folder: RunFolder) -> Iterator[None]:
    with _seeded(settings.config["seed_everything"]), _interruptible(), _explaining_lines(folder):
        yield


def run_in(folder: RunFolder, settings: RunSettings) -> Run:
    trust = {name: settings.model.get(name, False) for name in ("trust_remote_code", "allow_pickle")}
    run = Run(str(folder.path), **trust)
    run.rewards = settings.model.get("rewards")
    release_memory()
    return run


def settings_of(
    folder: RunFolder,
    trainer: Trainer | Mapping[str, object] | None,
    arguments: Arguments,
    given_classes: Mapping[str, type | None],
    stored: Json,
) -> RunSettings:
    """Each setting is as given, or else as `stored`, or else its default."""
    classes = {section: _class_for(section, kind, stored) for section, kind in given_classes.items()}
    others = {name: stored.get(name, default) for name, default in _UNSECTIONED.items()}
    for name in others.keys() & arguments.keys():
        if name != "optimizer" or isinstance(arguments[name], Mapping):  # as a name, it is the module's
            others[name] = arguments.pop(name)
    given = {section: arguments.pop(section, None) or {} for section in CALLBACKS}
    given["model"], given["data"] = split_arguments(arguments, "fit", classes["model"], classes["data"])
    given["trainer"] = trainer or {}
    if isinstance(trainer, Trainer):
        if is_used(trainer):
            raise UserError("This Trainer has been used already. Give a new one.", setting="trainer")
        given["trainer"], stored = given_arguments(trainer), stored | {"trainer": {}}

    sections = default_sections(classes["model"], classes["data"])
    for section, defaults in sections.items():
        if not isinstance(given[section], Mapping):
            raise UserError(f"{section} must be a dict of arguments, not {given[section]!r}.", setting=section)
        if unknown := sorted(given[section].keys() - defaults.keys()):
            raise UserError(unknown_argument(section, unknown[0], list(defaults)), setting=section)
        sections[section] = defaults | arguments_in(stored, section) | dict(given[section])
    data = sections["data"]
    for split in given["data"].keys() & {"train", "val", "test"}:
        data[split] = as_files(data[split], split, folder, data.get("max_rows") if split == "train" else None)

    config = plain(others) | {section: _storable(section, values) for section, values in sections.items()}
    for section, kind in classes.items():
        if kind is not _STOCK[section]:
            config[section] = {"class_path": f"{kind.__module__}.{kind.__qualname__}", "init_args": config[section]}
    return RunSettings(
        model=_created(sections["model"]),
        data=_created(data),
        callbacks={section: sections[section] for section in CALLBACKS},
        trainer=trainer if isinstance(trainer, Trainer) else partial(_created, sections["trainer"]),
        config=config | {"out": str(folder.path)},
        ckpt_path=others["ckpt_path"],
        model_class=classes["model"],
        data_class=classes["data"],
        optimization=Optimization(others["optimizer"], others["lr_scheduler"], others["lr_scheduler_interval"]),
    )


def _class_for(section: str, given: type | None, stored: Json) -> type:
    path = (stored.get(section) or {}).get("class_path")
    kind = given or (import_object(path, f"the {section} class") if path else _STOCK[section])
    if not (isinstance(kind, type) and issubclass(kind, _STOCK[section])):
        raise UserError(f"{section}_class must be a subclass of {_STOCK[section].__name__}.")
    return kind


def _storable(section: str, arguments: Arguments) -> Json:
    """An object, such as a callback or a loaded model, has no place in a file. A resume must be given it again."""
    values = plain(arguments)
    if section == "data":
        values |= {split: None for split in ("train", "val", "test") if not has_only_paths(arguments.get(split, ""))}
    for name, value in values.items():
        if isinstance(value, list) and None in value:
            values[name] = [item for item in value if item is not None] or None
    return values


def _created(arguments: Arguments) -> Arguments:
    """With the objects that a stored config describes by their `class_path`."""

    def create(value: object) -> object:
        if isinstance(value, list) and any(isinstance(item, dict) and "class_path" in item for item in value[:20]):
            return [create(item) for item in value]
        if isinstance(value, dict) and value.keys() - {"init_args", "dict_kwargs"} == {"class_path"}:
            own = _created(value.get("init_args", {})) | value.get("dict_kwargs", {})
            return instantiate_class((), {"class_path": value["class_path"], "init_args": own})
        return value

    return {name: create(value) for name, value in arguments.items()}


@contextmanager
def _seeded(seed: int | bool) -> Iterator[None]:
    """The caller's own random numbers go on afterwards as they would have."""
    if seed is False:
        yield
        return
    before = {name: os.environ.get(name) for name in _SEED_VARIABLES}
    try:
        with isolate_rng(include_cuda=False):
            seed_everything(None if seed is True else seed, workers=True)
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextmanager
def _interruptible() -> Iterator[None]:
    """A notebook's stop button must end the cell, and not ask its kernel to exit."""
    try:
        yield
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT or isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise


@contextmanager
def _explaining_lines(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if exists(folder.given_rows) and not exists(folder.config):  # it is refused before training
            error.add_note(f"{folder.given_rows} holds the rows that you gave, in their order. Line 1 is rows[0].")
        raise
