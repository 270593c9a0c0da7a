"""Counting a model's parameters and bytes, with or without its weights."""

import math
from collections.abc import Mapping

import torch
from torch import nn

from lightning_lora._inspect.describe import nf4_bytes
from lightning_lora._models.experts.storage import expert_layers
from lightning_lora._models.experts.weights import expert_sizes
from lightning_lora._models.nf4.quantize import float_weights, quantizable
from lightning_lora._models.nf4.tensor import NF4Tensor
from lightning_lora._models.structure import blocks, embedding_weight, features, output_head, text_decoder


def base_size(
    model: nn.Module,
    dtype: torch.dtype,
    *,
    to_quantize: bool,
    float_experts: bool = False,
    stored_nf4: Mapping[str, int] | None = None,
) -> tuple[int, int]:
    """The base's parameters and bytes. `to_quantize` counts layers that are still floats as the NF4 they will be.

    For a base that is stored in NF4, those linear layers are the ones whose bytes `stored_nf4` gives.
    """
    floats = sum(weight.numel() for weight in float_weights(model).values())
    held = [layer for layer in model.modules() if isinstance(layer, NF4Tensor)]
    packed = [layer.shape.numel() for layer in held]
    packed_bytes = sum(part.nbytes for layer in held for part in layer.storage)
    if to_quantize and not held:
        paths = quantizable(model) if stored_nf4 is None else stored_nf4
        linear = [math.prod(features(model.get_submodule(path))) for path in paths]
        experts = [] if float_experts else [math.prod(expert_sizes(layer)) for layer in expert_layers(model).values()]
        packed = linear + experts
        packed_bytes = sum(map(nf4_bytes, linear) if stored_nf4 is None else stored_nf4.values())
        packed_bytes += sum(map(nf4_bytes, experts))
        floats -= sum(packed)
    return floats + sum(packed), floats * dtype.itemsize + packed_bytes


def sharded_size(model: nn.Module, dtype: torch.dtype, size: int, ranks: int) -> int:
    """What one rank holds of a base of `size` bytes: the embeddings and head, its shards, and two gathered blocks."""
    head = output_head(model)
    whole = {embedding_weight(model), *(head.parameters() if head else ())}
    whole_bytes = sum(parameter.numel() for parameter in whole) * dtype.itemsize
    in_blocks = size - whole_bytes
    return whole_bytes + in_blocks // ranks + 2 * in_blocks // len(blocks(text_decoder(model)))


def unpacked_parameters(module: nn.Module) -> int:
    """All parameters, with an NF4 layer's bytes and scales counted as the weights that they stand for."""
    count = sum(parameter.numel() for parameter in module.parameters())
    for layer in module.modules():
        if isinstance(layer, NF4Tensor):
            count += layer.shape.numel() - sum(part.numel() for part in layer.storage)
    return count
