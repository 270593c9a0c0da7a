"""The kinds of linear layer that a base model may have."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightning_lora._models.nf4.linear import NF4Linear

LINEAR_TYPES = (nn.Linear, Conv1D, NF4Linear)
_PLAIN_FORWARDS = tuple(kind.forward for kind in LINEAR_TYPES)


def features(layer: Any) -> tuple[int, int]:
    """(d_in, d_out) of any of the linear types."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether the checkpoint stores the weight transposed, as GPT-2 does."""
    return isinstance(layer, Conv1D) or getattr(layer, "from_conv1d", False)


def is_plain_linear(layer: Any) -> bool:
    """Whether the layer is only a product with a frozen weight and bias, so that we may compute it in its stead."""
    return (
        type(layer).forward in _PLAIN_FORWARDS
        and "forward" not in vars(layer)
        and (isinstance(layer, NF4Linear) or not layer.weight.requires_grad)
        and (layer.bias is None or not layer.bias.requires_grad)
    )


def base_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """(d_out, d_in)"""
    if isinstance(base, NF4Linear):
        return base.dequantize(dtype)
    weight = base.weight.to(dtype)
    return weight.T if isinstance(base, Conv1D) else weight
