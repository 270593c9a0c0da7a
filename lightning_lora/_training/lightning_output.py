"""Correcting what Lightning prints about a LoRAModule."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.utilities.model_summary import get_human_readable_count

from lightning_lora._memory.parameter_count import unpacked_parameters
from lightning_lora._system.lightning_internals import callbacks_of, log_interval, log_last_step

_IRRELEVANT_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # about Lightning's own use of torch
    r"Starting from v1\.9\.0, `tensorboardX` has been removed",  # it logs to CSV instead
    r"The number of training batches \(\d+\) is smaller than the logging interval",  # see `log_a_short_run`
    r"Total length of `list` across ranks is zero",  # the data module says itself that there is no validation
)


def silence_irrelevant_warnings() -> None:
    for message in _IRRELEVANT_WARNINGS:
        warnings.filterwarnings("ignore", message)


def log_a_short_run(trainer: Trainer) -> None:
    """At the end of a run with fewer steps than `log_every_n_steps`, of which Lightning has logged none."""
    if 0 < trainer.global_step < log_interval(trainer) and not trainer.should_stop:
        log_last_step(trainer, trainer.loggers)


def correct_model_summary(trainer: Trainer) -> None:
    """Lightning counts each byte of an NF4 weight as one parameter of four bytes, though it holds two."""
    for callback in callbacks_of(trainer, ModelSummary):
        vars(callback)["summarize"] = partial(_summarize, trainer, type(callback).summarize)


def _summarize(trainer: Trainer, stock: Callable[..., None], *args: Any, **kwargs: object) -> None:
    columns, total, trainable, megabytes, *rest = args
    module, table = trainer.lightning_module, dict(columns)
    if (real_total := unpacked_parameters(module)) != total:
        layers = dict(module.named_modules())
        for row, name in enumerate(table["Name"]):
            if name in layers:
                table["Params"][row] = get_human_readable_count(unpacked_parameters(layers[name]))
        total, megabytes = real_total, sum(parameter.nbytes for parameter in module.parameters()) / 1e6
    stock(columns, total, trainable, megabytes, *rest, **kwargs)
