"""What a checkpoint holds of a LoRAModule: the trained weights, and an entry of our own."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora._adapters.parts import lora_state_dict
from lightning_lora._config import Rule, default_of, rules, settings_with
from lightning_lora._models.structure import leaf, plain_path
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, refuse_changes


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


def without_base(state: dict[str, Tensor], module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Changes the module's `state` in place. The keys that stay lose what torch's wrappers put into them."""
    trained = lora_state_dict(model) if (model := dict(module.named_children()).get("model")) is not None else {}
    kept = {plain_path(name) for name, p in module.named_parameters() if p.requires_grad} | {
        f"model.{key}" for key in trained
    }
    for key in [key for key in state if key.startswith(f"{prefix}model.")]:
        value, plain_key = state.pop(key), plain_path(key.removeprefix(prefix))
        if plain_key in kept:
            state[prefix + plain_key] = value
    return state


def match_keys(
    given: Mapping[str, Tensor], all_keys: Iterable[str], trained_keys: Iterable[str], *, strict: bool
) -> tuple[dict[str, Tensor], list[str]]:
    """The given weights under the module's own keys, and the trained keys that they lack."""
    own_key = {plain_path(key): key for key in all_keys}
    state = {plain_path(key): value for key, value in given.items()}
    missing = [key for key in trained_keys if key not in state]
    unexpected = [key for key in state if key not in own_key]
    if strict and (missing or unexpected):
        problem = f"lack {missing[0]}" if missing else f"hold {unexpected[0]}, which this model does not"
        raise UserError(f"The weights {problem} ({len(missing)} keys missing, {len(unexpected)} unexpected).")
    return {own_key.get(key, key): value for key, value in state.items()}, missing


def compare(saved: Json, now: Json, *, resuming: bool) -> list[str]:
    """Refuses a checkpoint that does not fit, and returns the settings that differ and may."""
    saved = {name: plain(default_of(name)) for name in rules()} | saved
    _refuse_mismatch(saved, now, resuming=resuming)
    changed = [name for name in settings_with(Rule.NOTED) if saved[name] != now[name]]
    for name in changed if resuming else ():
        notice(f"The run goes on with {name} {now[name]}; the checkpoint had {saved[name]}.")
    return changed


def _refuse_mismatch(saved: Json, now: Json, *, resuming: bool) -> None:
    """The adapter must mean what it meant. To go on training, the optimizer and the quantization must stay too."""
    keys = settings_with(Rule.PART_OF_WEIGHTS, *[Rule.FIXED] * resuming)
    if resuming and saved["objective"] == now["objective"] and bool(saved["teacher"]) == bool(now["teacher"]):
        keys += [name for name in settings_with(Rule.FIXED_FOR_OBJECTIVE) if name in now]
    before, after = ({key: entry[key] for key in keys} for entry in (saved, now))
    before["targets"], after["targets"] = (sorted(set(map(leaf, entry["layers"]))) for entry in (saved, now))
    if before == after and saved["layers"] != now["layers"]:
        path = next(p for p in {**saved["layers"], **now["layers"]} if saved["layers"].get(p) != now["layers"].get(p))
        name = f"the rank and alpha of {path}"
        before[name], after[name] = saved["layers"].get(path), now["layers"].get(path)
    if _base_changed(saved, now, resuming=resuming):
        before["base"], after["base"] = _base(saved), _base(now)
    teachers = [entry["teacher"] or {} for entry in (saved, now)]
    differ = _weights_differ(*teachers) if resuming and all(teachers) else None
    if differ or (resuming and differ is None and teachers[0].get("name") != teachers[1].get("name")):
        before["teacher"], after["teacher"] = map(_teacher, teachers)
    refuse_changes(before, after, resuming=resuming)
    if resuming:
        _refuse_other_config("the base's", saved, now)
        _refuse_other_config("the teacher's", *teachers)


def _weights_differ(saved: Json, now: Json) -> bool | None:
    """By the weights as loaded or else as stored, so that a folder may move. None where neither can be compared."""
    wholes = [entry.get("whole") for entry in (saved, now)]
    if wholes[0] and wholes[1] and wholes[0]["kind"] == wholes[1]["kind"] and wholes[0] != wholes[1]:
        return True
    keys = ["weights", "source"]
    if "nf4 on" in now["weights"]["kind"] and not now["weights"]["kind"].endswith("cpu"):
        keys.reverse()  # two GPUs need not quantize to the very same bits
    if saved.get("trains_added_rows"):
        keys.insert(0, "before_resizing")
    for key in keys:
        if saved.get(key) and now.get(key) and saved[key]["kind"] == now[key]["kind"]:
            return saved[key]["digest"] != now[key]["digest"]
    return None


def _base_changed(saved: Json, now: Json, *, resuming: bool) -> bool:
    if (differ := _weights_differ(saved, now)) is not None:
        return differ
    renamed = any(saved[key] and now[key] and saved[key] != now[key] for key in ("base", "revision"))
    if resuming and not renamed:
        notice("The base is checked by its name only: this checkpoint has no fingerprint for another dtype or device.")
    return renamed


def _refuse_other_config(whose: str, saved: Json, now: Json) -> None:
    """Another version of transformers may spell the same file's settings otherwise."""
    if saved.get("config") and (saved["config_file"] is None or saved["config_file"] != now["config_file"]):
        refuse_changes(*({f"{key} in {whose} config": v for key, v in side["config"].items()} for side in (saved, now)))


def _base(entry: Json) -> str:
    revision = f"@{entry['revision']}" if entry["revision"] else ""
    return (
        f"{entry['base'] or 'a model object'}{revision} (weights {(entry['whole'] or entry['weights'])['digest'][:16]})"
    )


def _teacher(entry: Json) -> str | None:
    weights = entry.get("whole") or entry.get("weights") or {}
    return f"{entry['name'] or 'a model object'} (weights {weights.get('digest', '')[:16]})" if entry else None
