"""Reading `adapter_config.json`, and refusing what it asks for that plain LoRA does not do."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_lora._system.files import Place
from lightning_lora.errors import MissingFileError, UserError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_READ = {"r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "revision"}
# The tensors themselves say which layers are adapted.
_TARGETING = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_INERT = {"base_model_name_or_path", "peft_version", "inference_mode", "auto_mapping", "runtime_config"}
_INERT |= {"megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base as well
}


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / CONFIG_FILE
    if not file.is_file():
        raise MissingFileError(f"{folder} is not an adapter folder: it has no {CONFIG_FILE}.")
    config = read_json(file)
    asked = [
        f"{key}={value!r}"
        for key, value in config.items()
        if (value not in _ALLOWED[key] if key in _ALLOWED else value and key not in _READ | _TARGETING | _INERT)
    ]
    if asked:
        raise UserError(f"{file} asks for {', '.join(asked)}. Only plain LoRA and rsLoRA adapters are supported.")
    if missing := [key for key in ("r", "lora_alpha") if key not in config]:
        raise UserError(f"{file} has no {missing[0]}.")
    return config


def read_json(file: Place) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return content


def per_layer(patterns: Mapping[str, Any] | None, path: str, default: Any) -> Any:
    """PEFT's rule for `rank_pattern` and `alpha_pattern`: the first expression that matches the path's end."""
    try:
        return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", path)), default)
    except re.error as error:
        raise UserError(f"{CONFIG_FILE} has a pattern that is no regular expression: {error.pattern!r}.") from error
