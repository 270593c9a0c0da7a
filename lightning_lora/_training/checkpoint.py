"""Our entry in a Lightning checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_lora._models.structure import leaf
from lightning_lora._system.checkpoint_io import checked_file
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.files import Named
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError, refuse_changes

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


def open_checkpoint(path: Named) -> tuple[Path, dict[str, Any]]:
    """The file on this disk, and our entry in it. Fails before the base loads."""
    file = checked_file(path)
    try:
        checkpoint = torch.load(file, map_location="meta", weights_only=True)
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values, so it is not opened."
        ) from error
    return file, read_record(checkpoint if isinstance(checkpoint, dict) else {})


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
    if _base_changed(saved, now, resuming=resuming):
        before["base"], after["base"] = _base(saved), _base(now)
    teachers = [record["teacher"] or {} for record in (saved, now)]
    if resuming and _teacher_changed(*teachers):
        before["teacher"], after["teacher"] = map(_teacher, teachers)
    if resuming and all(teachers):
        for key in ("distill_weight", "temperature", "hidden_weight", "attention_weight"):
            before[key], after[key] = (teacher[key] for teacher in teachers)
    refuse_changes(before, after)
    if resuming:
        _refuse_other_config("the base's", saved, now)
        _refuse_other_config("the teacher's", *teachers)


def _weights_differ(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool | None:
    """By the weights as loaded or else as stored, so that a folder may move. None where neither can be compared."""
    keys = ["weights", "source"]
    if "nf4 on" in now["weights"]["kind"] and not now["weights"]["kind"].endswith("cpu"):
        keys.reverse()  # two GPUs need not quantize to the very same bits
    for key in keys:
        if saved.get(key) and now.get(key) and saved[key]["kind"] == now[key]["kind"]:
            return saved[key]["digest"] != now[key]["digest"]
    return None


def _teacher_changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    differ = _weights_differ(saved, now) if saved and now else None
    return saved.get("name") != now.get("name") if differ is None else differ


def _base_changed(saved: Mapping[str, Any], now: Mapping[str, Any], *, resuming: bool) -> bool:
    if (differ := _weights_differ(saved, now)) is not None:
        return differ
    renamed = any(saved[key] and now[key] and saved[key] != now[key] for key in ("base", "revision"))
    if resuming and not renamed:
        notice("This checkpoint cannot tell its base's weights in another dtype or on another device, only its name.")
    return renamed


def _refuse_other_config(whose: str, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Another version of transformers may spell the same file's settings otherwise."""
    if saved.get("config") and (saved["config_file"] is None or saved["config_file"] != now["config_file"]):
        refuse_changes(*({f"{key} in {whose} config": v for key, v in side["config"].items()} for side in (saved, now)))


def _base(record: Mapping[str, Any]) -> str:
    revision = f"@{record['revision']}" if record["revision"] else ""
    return f"{record['base'] or 'a model object'}{revision} (weights {record['weights']['digest']})"


def _teacher(record: Mapping[str, Any]) -> str | None:
    return (
        f"{record['name'] or 'a model object'} (weights {(record['weights'] or {}).get('digest')})" if record else None
    )


def _targets(record: Mapping[str, Any]) -> list[str]:
    return sorted({leaf(path) for path in record["layers"]})
