"""The settings that a sweep tries."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from lightning import Trainer

from lightning_lora._runs.config_file import arguments_in
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora._training.checkpoint import plain
from lightning_lora._training.engine import engine_of
from lightning_lora.commands._choices import choose_rate
from lightning_lora.commands._run_settings import RunSettings, default_sections, unknown_argument
from lightning_lora.errors import UserError

MOST_TRIALS = 200
_RATE_FACTORS = (1, 0.5, 2, 0.25, 4)
_SEED = "seed_everything"
_ROWS = "data.max_train_rows"
# The question is how far each of their values gets in the end, so one never stops another early.
_RUN_TO_THE_END = (_ROWS, "data.train", "model.base", "trainer.max_epochs", "trainer.max_steps", _SEED)
_CHOOSE_THE_SPLIT = ("data.train", "data.seed", "data.val_fraction", "data.max_val_rows")
_CHOOSE_THE_ROWS = ("data.val", "trainer.limit_val_batches", "task.data", "task.max_rows", "export.monitor")
_CHANGE_THE_LOSS = (
    *(f"model.{name}" for name in ("base", "tokenizer", "new_tokens", "objective", "beta", "label_smoothing")),
    *(f"model.{name}" for name in ("sft_weight", "simpo_gamma", "desirable_weight", "undesirable_weight")),
    *(f"model.{name}" for name in ("teacher", "distill_weight", "temperature", "hidden_weight", "attention_weight")),
    *(f"model.{name}" for name in ("rewards", "max_new_tokens", "on_policy")),
    *(f"data.{name}" for name in ("tokenizer", "train_on", "chat_template", "columns", "max_length")),
)


@dataclass(frozen=True)
class Grid:
    values: Mapping[str, Sequence[object]]  # by each setting's dotted name

    @classmethod
    def of(cls, given: Mapping[str, object] | None, settings: RunSettings) -> Self:
        """By default, five learning rates around that of a fit."""
        if not isinstance(given, Mapping | None):
            raise UserError(f"A grid maps settings to lists of values, and is not {given!r}.", setting="grid")
        values: dict[str, Sequence[object]] = {}
        for name, own in (given or {"model.lr": _rates(settings)}).items():
            if not isinstance(own, list | tuple | range) or not own:
                raise UserError(f"The grid must give {name} a list of values, not {own!r}.", setting="grid")
            values[_full_name(str(name), settings)] = list({repr(one): one for one in plain(list(own))}.values())
        if (count := math.prod(map(len, values.values()))) > MOST_TRIALS:
            raise UserError(f"The grid has {count:,} trials, and the limit is {MOST_TRIALS}.", setting="grid")
        _refuse_unfair(list(values), settings)
        return cls(values)

    @property
    def trials(self) -> list[Json]:
        return [dict(zip(self.values, chosen, strict=True)) for chosen in product(*self.values.values())]

    @property
    def rivals(self) -> list[list[int]]:
        """Groups of trials, by their numbers. The poor ones of each group are stopped."""
        groups: dict[str, list[int]] = {}
        for number, trial in enumerate(self.trials):
            groups.setdefault(repr([trial.get(name) for name in _RUN_TO_THE_END]), []).append(number)
        return list(groups.values())


def with_values(settings: RunSettings, values: Json, folder: RunFolder) -> RunSettings:
    """For a run in `folder`."""
    config: Json = deepcopy(settings.config) | {"out": str(folder.path)}
    changes: dict[str, Json] = {section: {} for section in ("model", "data", "trainer", *settings.callbacks)}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (arguments_in(config, section) if section else config)[name] = value
        changes.setdefault(section, {})[name] = value
    create_trainer = settings.trainer
    assert not isinstance(create_trainer, Trainer)
    return replace(
        settings,
        model=settings.model | changes["model"],
        data=settings.data | changes["data"],
        callbacks={section: own | changes[section] for section, own in settings.callbacks.items()},
        trainer=lambda: create_trainer() | changes["trainer"],
        optimization=replace(settings.optimization, optimizer=config.get("optimizer")),
        config=config,
    )


def _rates(settings: RunSettings) -> list[float]:
    if settings.optimization.optimizer:
        way_out = setting("grid", {"optimizer.lr": [0.0001, 0.001]})
        raise UserError(f"Your optimizer has its own rate. Say which to try, as in {way_out}.", setting="grid")
    engine = engine_of(settings.model_class(**settings.model))
    choose_rate(engine)
    rate = engine.learning_rate or engine.objective.default_lr
    return [float(f"{factor * rate:.3g}") for factor in _RATE_FACTORS]


def _full_name(name: str, settings: RunSettings) -> str:
    """`max_rows` would draw other validation rows for each trial, so it stands for `max_train_rows`."""
    sections = default_sections(settings.model_class, settings.data_class)
    sections["optimizer"] = arguments_in(settings.config, "optimizer")
    known = [f"{section}.{own}" for section, arguments in sections.items() for own in arguments]
    candidates = (name, *(f"{section}.{name}" for section in ("model", "data", "trainer")))
    found = next((one for one in candidates if one in (*known, _SEED)), None)
    if found is None:
        section, _, own = name.rpartition(".")
        names = [*sections.get(section, ())] or [*sections["model"], *sections["data"], *sections["trainer"]]
        raise UserError(unknown_argument(f"The grid's {section or 'run'}", own, names), setting="grid")
    return _ROWS if found == "data.max_rows" else found


def _refuse_unfair(names: list[str], settings: RunSettings) -> None:
    """Trials can be ranked only by the same score on the same rows."""
    monitor = settings.callbacks["export"]["monitor"]
    for name in names:
        if name in _CHOOSE_THE_ROWS:
            raise UserError(f"{name} decides what the trials are ranked by, so it cannot differ between them.")
        if name in _CHOOSE_THE_SPLIT and settings.data["val"] is None:
            raise UserError(
                f"With {name} in the grid, each trial would hold out other rows. Give them {setting('data.val')}."
            )
        if name in _CHANGE_THE_LOSS and monitor in (None, "val/loss"):
            raise UserError(
                f"{name} changes what the loss measures, so the loss cannot rank these trials. Rank them by their "
                f"answers, as with {setting('export.monitor', 'val/exact_match')}."
            )
