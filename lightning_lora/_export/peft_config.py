"""PEFT's `adapter_config.json`: its base and targets, its per-layer patterns, and how rsLoRA is stored."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

import torch
import transformers
from packaging.version import InvalidVersion, Version
from torch import nn
from transformers import PreTrainedConfig

from lightning_lora._adapters.kinds import kind_in
from lightning_lora._adapters.lora import LoRA
from lightning_lora._models.structure import has_fused_experts, leaf, plain_path, published_class_name
from lightning_lora._models.tasks import CAUSAL_LM, OTHER_TASKS
from lightning_lora._system.files import read_json
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json
from lightning_lora.errors import MissingFileError, UserError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"
KEY_PREFIX = "base_model.model."
RSLORA_MARK = "trained_with_rslora"  # in the weights file's metadata

_READ = {"r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "revision"}
# The tensors themselves say which layers are adapted.
_TARGETING = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_TARGETING |= {"target_parameters", "trainable_token_indices"}
_NO_EFFECT = {"base_model_name_or_path", "peft_version", "inference_mode", "auto_mapping", "runtime_config"}
_NO_EFFECT |= {"megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"}
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (CAUSAL_LM, *OTHER_TASKS, None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base too
}
_Value = TypeVar("_Value")
# The names that experts' layers had before transformers fused them. PEFT reads them as the fused weights.
_UNFUSED_EXPERT_NAMES = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate"}


def read_config(folder: Path) -> Json:
    """Refuses any setting that is turned on and that we would not apply."""
    if not (file := folder / CONFIG_FILE).is_file():
        raise MissingFileError(f"{folder} is not an adapter folder: it has no {CONFIG_FILE}.")
    config = read_json(file)
    known = {*_READ, *_TARGETING, *_NO_EFFECT, *kind_in(config).peft_flags}

    def is_supported(key: str, value: object) -> bool:
        return (
            value in _ALLOWED_VALUES[key]
            if key in _ALLOWED_VALUES
            else key in known or not value or _is_a_note(key, config)
        )

    refused = [f"{key}={value!r}" for key, value in config.items() if not is_supported(key, value)]
    if refused:
        raise UserError(f"{file} asks for {', '.join(refused)}. That is not supported. Merge it with PEFT instead.")
    if missing := [key for key in ("r", "lora_alpha") if key not in config]:
        raise UserError(f"{file} has no {missing[0]}.")
    return config


def _is_a_note(key: str, config: Json) -> bool:
    """A key that PEFT ignores too. One from a later PEFT may be a setting that this one lacks."""
    import peft  # slow to import

    with suppress(InvalidVersion):
        if Version(str(config.get("peft_version")).partition("@")[0]) > Version(peft.__version__):
            return False
    return key not in {field.name for field in fields(peft.LoraConfig)}


def refuse_other_tasks(task: object, where: object) -> None:
    if task in OTHER_TASKS:
        raise UserError(
            f"{where} has task_type {task}, and this works only on causal language models. Load it with PEFT."
        )


def missing_weights_error(where: object, *, has_pickle: bool) -> MissingFileError:
    hint = f" Its {PICKLE_FILE} is a pickle, which is never opened." if has_pickle else ""
    return MissingFileError(f"{where} has no {WEIGHTS_FILE}.{hint}")


def per_layer(patterns: Mapping[str, _Value] | None, path: str, default: _Value) -> _Value:
    """PEFT's rule for `rank_pattern` and `alpha_pattern`: the first expression that matches the path's end."""
    try:
        return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", path)), default)
    except re.error as error:
        raise UserError(f"{CONFIG_FILE} has a pattern that is not a regular expression: {error.pattern!r}.") from error


def layer_config(config: Json, path: str) -> Json:
    """The config with one layer's own rank and alpha."""
    rank = per_layer(config.get("rank_pattern"), path, config["r"])
    alpha = per_layer(config.get("alpha_pattern"), path, config["lora_alpha"])
    return config | {"r": rank, "lora_alpha": alpha}


def without_rslora(config: Json, paths: Iterable[str]) -> Json:
    """The same scales with `use_rslora` off, because SGLang and llama.cpp's converter ignore that flag."""

    def plain_alpha(settings: Json) -> float:
        alpha = settings["lora_alpha"] * settings["r"] ** 0.5
        return _rounded(alpha) if isinstance(_rounded(alpha), int) else alpha

    common = plain_alpha(config)
    alphas = {path: plain_alpha(layer_config(config, path)) for path in paths}
    pattern = {path: alpha for path, alpha in alphas.items() if alpha != common}
    return config | {"lora_alpha": common, "alpha_pattern": pattern, "use_rslora": False}


def with_rslora(config: Json) -> Json:
    """Undoes `without_rslora` for one layer's config."""
    plain = LoRA.from_peft(config)
    return config | {"lora_alpha": _rounded(plain.alpha * plain.rank**-0.5), "use_rslora": True}


def weights_metadata(*, rslora: bool) -> dict[str, str]:
    return {"format": "pt", RSLORA_MARK: "true"} if rslora else {"format": "pt"}


def _rounded(alpha: float) -> float:
    """To 12 digits, so that saving and loading gives the very same alpha. An int where it is whole."""
    rounded = float(f"{alpha:.12g}")
    return int(rounded) if rounded.is_integer() else rounded


def wrapper_of(model: nn.Module, config: PreTrainedConfig | None) -> nn.Module | None:
    """The multimodal model, without weights, that `config` describes and `model` is the text part of."""
    own_type = type(getattr(model, "config", None))
    if config is None or type(config) is own_type or type(config.get_text_config()) is not own_type:
        return None
    return without_weights(getattr(transformers, published_class_name(config)).from_config, config)


def without_weights(build: Callable[[PreTrainedConfig], nn.Module], config: PreTrainedConfig) -> nn.Module:
    with quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return build(copy.deepcopy(config))


def target_modules(model: nn.Module, paths: Collection[str]) -> list[str]:
    """The layers' own names where those select `paths` in `model` and nothing else; otherwise the paths."""
    names = {leaf(path) for path in paths}
    other_paths = {plain_path(path) for path, _ in model.named_modules()} - set(paths)
    ambiguous = {leaf(path) for path in other_paths}
    if has_fused_experts(model):
        ambiguous |= _UNFUSED_EXPERT_NAMES
    return sorted(paths if names & ambiguous else names)
