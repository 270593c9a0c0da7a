"""Checks on the datamodule's arguments, which need no file."""

import json
from typing import Any, get_args

from lightning_lora._chat.render import TrainOn
from lightning_lora.data._formats.columns import check_columns
from lightning_lora.errors import UserError


def check_arguments(data: Any) -> None:
    if data.train is None and data.val is None:
        raise UserError("There is no data. Pass --data.train, or --data.val to validate.")
    for name, least in {"batch_size": 1, "max_length": 2, "max_val_rows": 0, "seed": 0, "num_workers": 0}.items():
        if type(value := getattr(data, name)) is not int or value < least:
            raise UserError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if not isinstance(data.val_fraction, int | float) or not 0 <= data.val_fraction < 1:
        raise UserError(f"val_fraction must be at least 0 and less than 1, not {data.val_fraction!r}.")
    choices = {"train_on": get_args(TrainOn), "on_bad_row": ("error", "skip"), "shuffle": (True, False)}
    for name, options in choices.items():
        if getattr(data, name) not in options:
            raise UserError(f"{name} must be one of {options}, not {getattr(data, name)!r}.")
    check_columns(data.columns)
    if not isinstance(data.chat_template, str | None):
        raise UserError(f"chat_template must be a name or a file, not {type(data.chat_template).__name__}.")
    try:
        json.dumps({**(data.chat_template_kwargs or {})}, sort_keys=True)
    except (TypeError, ValueError):
        raise UserError("chat_template_kwargs must map names to values that JSON can hold.") from None
    try:
        "".encode(data.encoding or "utf-8")
    except (LookupError, TypeError):
        raise UserError(f"encoding {data.encoding!r} is not a text encoding that Python knows.") from None
