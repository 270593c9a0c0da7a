"""The optimizer and the learning rate scheduler that a config names by their classes."""

import inspect
import json
from dataclasses import dataclass, replace
from functools import partial
from pydoc import locate
from typing import Any, cast

from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch.optim import Optimizer

from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora._training.engine import Engine
from lightning_lora._training.optimizers import OptimizerConfig
from lightning_lora.errors import UserError

_SHARED = ("lr", "weight_decay")  # the arguments that the module has too


@dataclass(frozen=True)
class Optimization:
    optimizer: Json | None = None  # each has `class_path` and `init_args`
    scheduler: Json | None = None
    interval: str | None = None

    def __bool__(self) -> bool:
        return bool(self.optimizer or self.scheduler or self.interval)

    def apply_to(self, engine: Engine) -> None:
        if engine.overrides("configure_optimizers"):
            raise UserError(
                f"{type(engine.module).__name__} has its own configure_optimizers. "
                f"Leave {setting('optimizer')} and {setting('lr_scheduler')} out."
            )
        engine.optimizer = self._applied(engine.optimizer)
        engine.set_learning_rate(engine.optimizer.lr)

    def _applied(self, config: OptimizerConfig) -> OptimizerConfig:
        """The description leaves out `lr` and `weight_decay`, which a resume may change."""
        description = config.name
        if self.optimizer:
            if config.name != "adamw":
                raise UserError(
                    f"{setting('model.optimizer')} is {config.name}, and {setting('optimizer')} names another. "
                    "Give only one."
                )
            path, given = self.optimizer["class_path"], self.optimizer.get("init_args", {})
            defaults = {"lr": config.default_lr, "weight_decay": 0.0}
            shared = {name: _agreed(name, getattr(config, name), defaults[name], path, given) for name in _SHARED}
            arguments = given | {name: value for name, value in shared.items() if name in given}
            create = partial(_create, "optimizer", {"class_path": path, "init_args": arguments})
            config = replace(config, create=create, lr=shared["lr"], weight_decay=shared["weight_decay"])
            description = _describe(self.optimizer, *_SHARED)
        if self.scheduler:
            if self.interval is None:
                notice(
                    f"{setting('lr_scheduler')} steps once an epoch. For every step, "
                    f"add {setting('lr_scheduler_interval', 'step')}."
                )
            description += f" with {_describe(self.scheduler)} each {self.interval or 'epoch'}"
            config = replace(config, schedule=self._schedule)
        elif self.interval:
            raise UserError(f"{setting('lr_scheduler_interval')} needs {setting('lr_scheduler')}.")
        return replace(config, description=description)

    def _schedule(self, optimizer: Optimizer) -> LRSchedulerConfigType:
        scheduler = _create("lr_scheduler", self.scheduler or {}, optimizer)
        config = {"scheduler": scheduler, "interval": self.interval or "epoch"}
        if hasattr(scheduler, "monitor"):  # LightningCLI's ReduceLROnPlateau
            config["monitor"] = scheduler.monitor
        return cast(LRSchedulerConfigType, config)


def _agreed(name: str, of_module: float, default: float, path: str, given: Json) -> float:
    """The value that differs from its default, of the module's and the optimizer's. If none does, the optimizer's."""
    is_set = of_module != default
    if name not in given and is_set and name != "lr":
        raise UserError(f"{setting(f'model.{name}')} is {of_module:g}, but {path} has no {name}.")
    if given.get(name) is None or given[name] == of_module:
        return of_module
    parameter = inspect.signature(cast(type, locate(path))).parameters.get(name)
    if is_set and (parameter is None or given[name] != parameter.default):
        raise UserError(
            f"{setting(f'model.{name}')} is {of_module:g}, and "
            f"{setting(f'optimizer.{name}')} is {given[name]:g}. Set only one."
        )
    value = of_module if is_set else given[name]
    if parameter is not None and given[name] == parameter.default:
        origin = setting(f"model.{name}" if is_set else f"optimizer.{name}")
        notice(f"The optimizer has {name} {value:g}, from {origin}.")
    return value


def _create(name: str, choice: Json, first_argument: object) -> Any:
    try:
        return instantiate_class((first_argument,), choice)
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot create the {setting(name)} {choice['class_path']}: {error}") from error


def _describe(choice: Json, *left_out: str) -> str:
    arguments = {name: value for name, value in choice.get("init_args", {}).items() if name not in left_out}
    plain = json.loads(json.dumps(arguments, default=lambda value: getattr(value, "__name__", "")), parse_int=float)
    return f"{choice['class_path']}({', '.join(f'{name}={value}' for name, value in sorted(plain.items()))})"
