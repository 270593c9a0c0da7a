"""The modules that an export holds whole, beside its LoRA matrices."""

import hashlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from lightning_lora._adapters.targets import outermost, without_containers
from lightning_lora._export.peft_weights import Weights
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.structure import adapter_layers, base_weight, is_conv1d, leaf, plain_path, saved_modules
from lightning_lora._models.tasks import pretraining_heads, task_heads, task_type

_CLASSIFIERS = ("classifier", "score")
# By task type, the names that PEFT adds to `modules_to_save`, and then insists on finding.
_ADDED_BY_PEFT = {"SEQ_CLS": _CLASSIFIERS, "TOKEN_CLS": _CLASSIFIERS, "QUESTION_ANS": ("qa_outputs",)}


def whole_modules(model: nn.Module, base: str | None, revision: str | None) -> dict[str, Weights]:
    """What was trained whole, and whatever else would differ in a base that is loaded anew."""
    inside_adapters = {
        part for layer in adapter_layers(model).values() for part in layer.modules() if part is not layer
    }
    modules = {plain_path(path): part for path, part in model.named_modules() if path and part not in inside_adapters}
    paths = [*saved_modules(model), *task_heads(model)]
    paths += [path for path, part in modules.items() if getattr(part, "running_mean", None) is not None]
    poolers, heads = [path for path in modules if leaf(path) == "pooler"], pretraining_heads(model)
    if base and (poolers or heads):  # where the base's files lack them, they are random
        stored = _stored_names(base, revision)
        paths += [] if "pooler" in stored else poolers
        paths += [head for head in heads if stored and head not in stored]
    # PEFT takes every module whose path ends in a listed name.
    names = (*without_containers(model, paths), *_ADDED_BY_PEFT.get(task_type(model) or "", ()))
    matched = [path for path in modules if path.endswith(names)]
    weights = {path: _folded(modules[path]) for path in outermost(without_containers(model, matched))}
    return {path: tensors for path, tensors in weights.items() if tensors}


def module_digests(modules: Mapping[str, Weights]) -> dict[str, str]:
    def digest(weights: Weights) -> str:
        hashed = hashlib.sha256()
        for name in sorted(weights):
            hashed.update(weights[name].flatten().view(torch.uint8).numpy().data)
        return hashed.hexdigest()

    return {path: digest(weights) for path, weights in modules.items()}


def _folded(module: nn.Module) -> Weights:
    """As the base's own module would hold them: PEFT has no LoRA layers inside a saved module."""
    weights = {plain_path(key): tensor for key, tensor in module.state_dict().items()}
    adapted = adapter_layers(module)
    inner = {layer.base_layer for layer in adapted.values()}
    quantized = {path: m for path, m in module.named_modules() if isinstance(m, NF4Linear) and m not in inner}
    for path, layer in (quantized | adapted).items():
        prefix, linear = f"{path}." if path else "", getattr(layer, "base_layer", layer)
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(prefix)}
        weight = base_weight(linear, torch.float32)
        if path in adapted:
            weight = weight + adapted[path].adapter.weight_update(weight, adapted[path].tensors())
        weights[f"{prefix}weight"] = weight.T if is_conv1d(linear) else weight
        if isinstance(linear.bias, Tensor):
            weights[f"{prefix}bias"] = linear.bias
    return {key: _on_cpu(tensor) for key, tensor in weights.items()}


def _on_cpu(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def _stored_names(base: str, revision: str | None) -> set[str]:
    """The parts of the keys in the base's weights. Empty where the files do not tell."""
    try:
        file = cached_file(base, SAFE_WEIGHTS_NAME, revision=revision, local_files_only=True)
        with safe_open(str(file), "pt") as opened:
            return {name for key in opened.offset_keys() for name in key.split(".")}
    except (OSError, ValueError, SafetensorError):
        return set()
