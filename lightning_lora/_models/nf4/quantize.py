"""Changing how a loaded model stores its weights."""

import sys
from collections import Counter

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_lora._models.nf4.linear import NF4Linear, ReadableNF4Linear
from lightning_lora._models.nf4.tensor import NF4Tensor
from lightning_lora._models.structure import (
    DTYPE_MARKER,
    FROZEN_WEIGHTS,
    TOKEN_ROWS,
    adapter_layers,
    leaf,
    linear_layers,
    saved_modules,
)
from lightning_lora._models.weight_reads import weight_reads
from lightning_lora.errors import UserError

# Subclasses of Linear that compute just what it does. Any other may compute something else, and is not quantized.
_PLAIN_SUBCLASSES = ("FalconLinear",)


def quantizable(model: nn.Module) -> list[str]:
    """The decoder's layers that NF4 applies to. One that only holds a weight for the model's own code stays."""
    kept = weight_reads(model).never_called
    return [
        path
        for path, layer in linear_layers(model).items()
        if (type(layer) in (nn.Linear, Conv1D) or is_plain_subclass(layer)) and leaf(path) not in kept
    ]


def is_plain_subclass(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).__name__ in _PLAIN_SUBCLASSES


def quantize_nf4(model: nn.Module) -> None:
    read = weight_reads(model).read
    for path in quantizable(model):
        model.set_submodule(path, _nf4_class(path, read).quantize(model.get_submodule(path)))
    refuse_unquantized(model)


def refuse_unquantized(model: nn.Module) -> None:
    if getattr(getattr(model, "config", None), "rescale_every", 0):
        raise UserError(f"{type(model).__name__} rescales its weights in place, which NF4 cannot. Leave quantize out.")
    if not is_nf4(model):
        raise UserError(f"{type(model).__name__} has no plain linear layer for NF4 to quantize. Leave quantize out.")


def adopt_nf4(model: nn.Module) -> None:
    """Replace each bitsandbytes layer with ours."""
    bnb = sys.modules.get("bitsandbytes")  # slow to import, and none of its layers can exist before that
    if bnb is None:
        return
    read = weight_reads(model).read
    for path, layer in list(model.named_modules()):
        if isinstance(layer, bnb.nn.Linear8bitLt):
            raise UserError("The model is quantized to int8. Give the unquantized model, with quantize set to nf4.")
        if isinstance(layer, bnb.nn.Linear4bit):
            model.set_submodule(path, _nf4_class(path, read).adopt(layer))


def _nf4_class(path: str, read: frozenset[str]) -> type[NF4Linear]:
    return ReadableNF4Linear if leaf(path) in read else NF4Linear


def is_nf4(model: nn.Module) -> bool:
    return any(isinstance(layer, NF4Tensor) for layer in model.modules())


def float_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The base's parameters that hold plain numbers: neither adapters nor NF4's tensors."""
    apart = {p for layer in adapter_layers(model).values() for p in layer.tensors().values()}
    for layer in model.modules():
        if isinstance(layer, NF4Tensor):
            apart.update(layer.storage)
    weights = {name: p for name, p in model.named_parameters() if not name.endswith(TOKEN_ROWS)}
    for path, module in saved_modules(model).items():
        apart.update(module.parameters())
        frozen = {f"{path}.{name}": p for name, p in vars(module)[FROZEN_WEIGHTS].items()}
        known = set(weights.values()) - apart  # a frozen weight may be tied to one that is still in the model
        weights |= {name: p for name, p in frozen.items() if isinstance(p, nn.Parameter) and p not in known}
    return {name: p for name, p in weights.items() if p.is_floating_point() and p not in apart}


def base_dtype(model: nn.Module) -> torch.dtype:
    """That of its largest weight. A 16-bit model may keep even that in float32, and then most of its values decide."""
    weights = float_weights(model).values()
    largest = max(weights, key=torch.Tensor.numel).dtype
    if largest != torch.float32:
        return largest
    counts = Counter[torch.dtype]()
    for weight in weights:
        counts[weight.dtype] += weight.numel()
    return counts.most_common(1)[0][0]


def cast_base(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to(dtype)`, this spares adapters, NF4's scales and buffers such as the rotary frequencies."""
    if base_dtype(model) != dtype:
        for parameter in float_weights(model).values():
            parameter.data = parameter.data.to(dtype)
    for layer in model.modules():
        if isinstance(layer, NF4Tensor):
            layer.dtype = dtype
    for module in saved_modules(model).values():
        setattr(module, DTYPE_MARKER, module.get_buffer(DTYPE_MARKER).to(dtype))
