"""The one place that knows earlier formats. Whatever was stored is brought to today's here, before it is read."""

import hashlib
import json
from collections.abc import Callable
from typing import Literal

from lightning_lora._system.checkpoint_io import FORMAT_VERSION
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

Kind = Literal["adapter", "run", "checkpoint", "data state"]

# Version 1 gained keys as it went. These are what their absence stands for.
_CHECKPOINT_KEYS_1: Json = {
    "source": None,
    "before_resizing": None,
    "config": None,
    "config_file": None,
    "hardware": None,
    "dora": False,
    "lora_plus_ratio": 1,
    "modules_to_save": [],
    "new_tokens": [],
    "nf4_experts": [],
    "parameter_kinds": {},
    "stored_weights": [],
    "trains_added_rows": False,
    "batching": None,
    "pace": {},
    "prompting": None,
    "training": {},
}
# At these values, a setting was left out of a config's digest.
_UNHASHED_1 = {
    **dict.fromkeys(("model.modules_to_save", "data.test", "optimizer", "lr_scheduler", "lr_scheduler_interval")),
    **dict.fromkeys(("data.system", "data.max_rows")),
    **{"model.lora_plus_ratio": 1, "model.new_tokens": None, "model.train_tokens": "auto", "model.dora": False},
    **dict.fromkeys(("model.tiled_mlp", "model.offload_activations", "model.compile_kernels"), "auto"),
    "data.group_by_prompt": False,
    **{"model.objective": "sft", "model.beta": None, "model.label_smoothing": 0, "model.sft_weight": 0},
    **{"model.simpo_gamma": 0.5, "model.desirable_weight": 1, "model.undesirable_weight": 1},
}
_TEACHER_KEYS_1 = ("distill_weight", "temperature", "hidden_weight", "attention_weight")
_DATA_SETTINGS_1 = {"max_train_rows": None, "the entries' settings": "[]", "the objective's kind of data": "supervised"}
_SUMMARY_KEYS_1 = ("preference", "max_length", "train_on", "longest")
_SPLIT_KEYS_1 = ("train_examples", "val_examples", "test_examples", "tokens", "supervised_tokens")


def migrate(kind: Kind, stored: Json, place: object) -> Json:
    """`place` is what an error names. An adapter that held its run's record comes with that as `own_run`."""
    version = stored.get("format_version", 1)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{place} has format version {version}, which is too new. Upgrade lightning-lora.")
    try:
        for step in range(version, FORMAT_VERSION):
            stored = _STEPS[step][kind](stored) | {"format_version": step + 1}
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{place} is not as lightning-lora wrote it ({error!r}).") from error
    return stored


def config_digest_1(config: Json) -> str:
    """As a summary of version 1 has it. Outside the Trainer's section, 32 and 32.0 hash alike."""
    others = json.loads(json.dumps(config, default=str), parse_int=float)
    others.pop("trainer", None)
    for key, default in _UNHASHED_1.items():
        section, _, name = key.rpartition(".")
        holder = (others.get(section) or {}) if section else others
        if holder.get(name, default) == default:
            holder.pop(name, None)
    if all(value is None for value in (others.get("task") or {}).values()):
        others.pop("task", None)
    return hashlib.sha256(json.dumps([config.get("trainer"), others], sort_keys=True, default=str).encode()).hexdigest()


def _adapter_1(stored: Json) -> Json:
    records = _data_records_1(stored.get("data", {}))
    merge = stored.get("merge") or None
    changes = {"prompt": records["prompt"], "data": records["summary"], "own_run": records["run"], "merge": merge}
    return stored | changes | {"rebuilt_tokenizer": True, "template_has_defaults": False}


def _checkpoint_1(stored: Json) -> Json:
    entry: Json = (
        _CHECKPOINT_KEYS_1 | stored | {"whole": None, "base_weights": None, "writer": None, "rebuilt_tokenizer": True}
    )
    teacher = entry.get("teacher") or {}
    entry |= entry.pop("preference", {}) | {name: teacher[name] for name in _TEACHER_KEYS_1 if name in teacher}
    entry["adapter_kind"] = "dora" if entry.pop("dora") else "lora"
    entry["objective_parameters"] = ["projection"]
    if entry["source"] and entry["source"]["kind"] == "files":
        entry["base_weights"] = {"kind": "sampled", "digest": entry["source"]["digest"]}
    if prompting := entry["prompting"]:
        records = _data_records_1(prompting["data"])
        entry["prompting"] = {"records": records, "tokenizer_files": prompting["tokenizer_files"]}
    return entry


def _data_state_1(stored: Json) -> Json:
    settings = _DATA_SETTINGS_1 | stored["settings"]
    return stored | {
        "settings": settings,
        "reader": None,
        "earlier": None,
        "rebuilt_tokenizer": True,
        "takes_first_rows": True,
    }


def _data_records_1(described: Json) -> Json:
    """From the data module's description, which stood for all three."""
    if not described:
        return {"prompt": None, "summary": None, "run": None}
    prompt = {
        "is_text": described.get("format") == "text",
        "system": described.get("system"),
        "folds_system": bool(described.get("folded")),
        "chat_template_kwargs": described.get("chat_template_kwargs", {}),
        "template_date": described.get("template_date"),
        "stop_token_ids": described.get("stop_token_ids", []),
        "sources": described.get("sources", []),
    }
    summary: Json = {name: described[name] for name in _SUMMARY_KEYS_1 if name in described}
    summary["examples"] = described.get("train_examples")
    split = {name: described[name] for name in _SPLIT_KEYS_1 if name in described}
    split["digest"] = described.get("split_digest")
    rows = (arguments := described.get("arguments")) and arguments | {"takes_first_rows": True}
    return {"prompt": prompt, "summary": summary, "run": {"rows": rows, "split": split}}


_STEPS: dict[int, dict[Kind, Callable[[Json], Json]]] = {
    1: {"adapter": _adapter_1, "checkpoint": _checkpoint_1, "data state": _data_state_1},
}
