"""The layer paths and `target_modules` under which PEFT and servers find an adapter's layers."""

import copy
from collections.abc import Callable, Collection

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lightning_lora._models.structure import has_fused_experts, leaf, plain_path
from lightning_lora._models.wrappers import published_class_name
from lightning_lora._system.logging import quietly

# The names that experts' layers had before transformers fused them. PEFT reads them as the fused weights.
_FORMER_EXPERTS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate"}


def named_config(base: str | None, revision: str | None) -> PreTrainedConfig | None:
    """The config of the base that an export names, if it is on this disk. A name need not lead anywhere."""
    try:
        options = {"revision": revision, "local_files_only": True, "trust_remote_code": False}
        with quietly():
            return transformers.AutoConfig.from_pretrained(base, **options) if base else None
    except (OSError, ValueError):
        return None


def wrapper_of(model: nn.Module, config: PreTrainedConfig | None) -> nn.Module | None:
    """The multimodal model, without weights, that `config` describes and `model` is the text part of."""
    own = getattr(model, "config", None)
    if config is None or type(config) is type(own) or type(config.get_text_config()) is not type(own):
        return None
    return without_weights(getattr(transformers, published_class_name(config)).from_config, config)


def without_weights(build: Callable[[PreTrainedConfig], nn.Module], config: PreTrainedConfig) -> nn.Module:
    with quietly(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return build(copy.deepcopy(config))


def stock_class(model: nn.Module) -> type[PreTrainedModel] | None:
    """The class in transformers, or in a model's remote code, that `model` is or derives from."""
    kinds = (kind for kind in type(model).__mro__ if kind.__module__.startswith(("transformers.", "transformers_")))
    kind = next(kinds, None)
    return (
        kind if kind and issubclass(kind, PreTrainedModel) and not kind.__name__.endswith("PreTrainedModel") else None
    )


def target_modules(model: nn.Module, paths: Collection[str]) -> list[str]:
    """The layers' own names where those select `paths` in `model` and nothing else; otherwise the paths."""
    others = {plain_path(path) for path, _ in model.named_modules()} - set(paths)
    names = {leaf(path) for path in paths}
    taken = {leaf(path) for path in others} | (_FORMER_EXPERTS if has_fused_experts(model) else set())
    return sorted(paths if names & taken else names)
