"""Our entry in a Lightning checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_lora._devices import dtype_name
from lightning_lora.errors import MissingFileError, UserError, refuse_changes
from lightning_lora.model._targets import leaf

KEY = "lightning_lora"
FORMAT_VERSION = 1


def plain(value: Any) -> Any:
    """An argument in the types that load with `weights_only=True`. An object, such as a model, is left out."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float) else None


def check_checkpoint_file(path: str | os.PathLike[str]) -> None:
    """Fail before the base loads."""
    if not os.path.isfile(path):
        raise MissingFileError(f"There is no checkpoint {path}.")
    try:
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values, so it is not opened."
        ) from error
    read_record(checkpoint if isinstance(checkpoint, dict) else {})


def read_record(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A later format version adds its migration here."""
    record = checkpoint.get(KEY)
    if not isinstance(record, dict):
        raise UserError("This checkpoint was not written by a LoRAModule.")
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"This checkpoint has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning-lora."
        )
    return record


def refuse_mismatch(saved: Mapping[str, Any], now: Mapping[str, Any], *, resuming: bool) -> None:
    """The adapter must mean what it meant. To go on training, the optimizer and the quantization must stay too."""
    keys = ["rank", "alpha", "rslora", *(["quantize", "optimizer"] if resuming else [])]
    before, after = ({key: record[key] for key in keys} | {"targets": _targets(record)} for record in (saved, now))
    if before == after and saved["layers"] != now["layers"]:
        path = next(p for p in {**saved["layers"], **now["layers"]} if saved["layers"].get(p) != now["layers"].get(p))
        name = f"the rank and alpha of {path}"
        before[name], after[name] = saved["layers"].get(path), now["layers"].get(path)
    if _base_changed(saved, now):
        before["base"], after["base"] = _base(saved), _base(now)
    teachers = [record["teacher"] or {} for record in (saved, now)]
    if resuming and _teacher_changed(*teachers):
        before["teacher"], after["teacher"] = map(_teacher, teachers)
    if resuming and all(teachers):
        for key in ("distill_weight", "temperature", "hidden_weight", "attention_weight"):
            before[key], after[key] = (teacher[key] for teacher in teachers)
    refuse_changes(before, after)


def _teacher_changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if saved and now and saved["weights"] and saved["weights"]["kind"] == now["weights"]["kind"]:
        return saved["weights"]["digest"] != now["weights"]["digest"]
    return saved.get("name") != now.get("name")


def _base_changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """By the weights, so that a folder may move. By name where they were loaded in different ways."""
    if saved["weights"]["kind"] == now["weights"]["kind"]:
        return saved["weights"]["digest"] != now["weights"]["digest"]
    return any(saved[key] and now[key] and saved[key] != now[key] for key in ("base", "revision"))


def _base(record: Mapping[str, Any]) -> str:
    revision = f"@{record['revision']}" if record["revision"] else ""
    return f"{record['base'] or 'a model object'}{revision} (weights {record['weights']['digest']})"


def _teacher(record: Mapping[str, Any]) -> str | None:
    return (
        f"{record['name'] or 'a model object'} (weights {(record['weights'] or {}).get('digest')})" if record else None
    )


def _targets(record: Mapping[str, Any]) -> list[str]:
    return sorted({leaf(path) for path in record["layers"]})
