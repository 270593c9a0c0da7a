"""A Trainer from the command line's options. Lightning takes some wrong values, and fails on them in mid-run."""

import re
from collections.abc import Mapping
from typing import Any

from lightning import Trainer

from lightning_lora.errors import UserError, check_number

_LEAST = {
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
    "num_nodes": 1,
    "log_every_n_steps": 0,
    "limit_train_batches": 0,
    "limit_val_batches": 0,
    "gradient_clip_val": 0,
    "reload_dataloaders_every_n_epochs": 0,
    "num_sanity_val_steps": -1,
}
_TIME = re.compile(r"\d+(:\d+){3}")


def make_trainer(options: Mapping[str, Any]) -> Trainer:
    for name, least in _LEAST.items():
        if options[name] is not None:
            check_number(f"--trainer.{name}", options[name], at_least=least)
    if isinstance(devices := options["devices"], str) and not re.fullmatch(r"auto|-1|[\d, ]*\d[\d, ]*", devices):
        raise UserError(f"--trainer.devices must be auto, a count or a list such as [0,1], not {devices!r}.")
    if isinstance(interval := options["val_check_interval"], int | float):
        check_number("--trainer.val_check_interval", interval, above=0)
    for name in ("val_check_interval", "max_time"):
        if isinstance(options[name], str) and not _TIME.fullmatch(options[name].strip()):
            raise UserError(f"As a time, --trainer.{name} has the form DD:HH:MM:SS, which {options[name]!r} has not.")
    try:
        trainer = Trainer(**options)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(str(error)) from error
    if trainer.world_size > 1 and not isinstance(interval, int | float | None):
        raise UserError(
            "With several devices, --trainer.val_check_interval must be in batches: "
            "by their own clocks, the ranks would validate at different steps."
        )
    return trainer
