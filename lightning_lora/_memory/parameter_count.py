"""Counting a model's parameters and bytes, with or without its weights."""

import math

import torch
from torch import nn

from lightning_lora._inspect.roles import nf4_bytes
from lightning_lora._models.linear import features
from lightning_lora._models.nf4.linear import NF4Linear
from lightning_lora._models.nf4.quantize import float_weights, quantizable


def base_size(model: nn.Module, dtype: torch.dtype, *, to_quantize: bool) -> tuple[int, int]:
    """The base's parameters and bytes. `to_quantize` counts layers that are still floats as the NF4 they will be."""
    floats = sum(weight.numel() for weight in float_weights(model).values())
    packed = [math.prod(features(layer)) for layer in model.modules() if isinstance(layer, NF4Linear)]
    if to_quantize and not packed:
        packed = [math.prod(features(model.get_submodule(path))) for path in quantizable(model)]
        floats -= sum(packed)
    return floats + sum(packed), floats * dtype.itemsize + sum(map(nf4_bytes, packed))
