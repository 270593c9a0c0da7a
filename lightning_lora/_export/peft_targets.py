"""The stock model that an export names as its base, and PEFT's `target_modules` for it."""

import copy
from collections.abc import Callable, Collection

import torch
import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from lightning_lora._models.structure import has_fused_experts, leaf, plain_path
from lightning_lora._models.wrappers import published_class_name
from lightning_lora._system.logging import quietly
from lightning_lora._system.transformers_internals import is_remote_code

# The names that experts' layers had before transformers fused them. PEFT reads them as the fused weights.
_UNFUSED_EXPERT_NAMES = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate"}


def cached_config(base: str | None, revision: str | None) -> PreTrainedConfig | None:
    """The base's config if it is on this disk. An export may name a base that does not exist."""
    if not base:
        return None
    try:
        with quietly():
            return AutoConfig.from_pretrained(base, revision=revision, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def wrapper_of(model: nn.Module, config: PreTrainedConfig | None) -> nn.Module | None:
    """The multimodal model, without weights, that `config` describes and `model` is the text part of."""
    own_type = type(getattr(model, "config", None))
    if config is None or type(config) is own_type or type(config.get_text_config()) is not own_type:
        return None
    return without_weights(getattr(transformers, published_class_name(config)).from_config, config)


def without_weights(build: Callable[[PreTrainedConfig], nn.Module], config: PreTrainedConfig) -> nn.Module:
    with quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return build(copy.deepcopy(config))


def stock_class(model: nn.Module) -> type[PreTrainedModel] | None:
    """The class in transformers, or in a model's remote code, that `model` is or derives from."""
    for cls in type(model).__mro__:
        if cls.__module__.startswith("transformers.") or is_remote_code(cls):
            is_abstract = cls.__name__.endswith("PreTrainedModel")
            return cls if issubclass(cls, PreTrainedModel) and not is_abstract else None
    return None


def target_modules(model: nn.Module, paths: Collection[str]) -> list[str]:
    """The layers' own names where those select `paths` in `model` and nothing else; otherwise the paths."""
    names = {leaf(path) for path in paths}
    other_paths = {plain_path(path) for path, _ in model.named_modules()} - set(paths)
    ambiguous = {leaf(path) for path in other_paths}
    if has_fused_experts(model):
        ambiguous |= _UNFUSED_EXPERT_NAMES
    return sorted(paths if names & ambiguous else names)
