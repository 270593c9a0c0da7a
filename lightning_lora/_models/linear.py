"""The kinds of linear layer that a base model may have."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightning_lora._models.nf4.linear import NF4Linear

LINEAR_TYPES = (nn.Linear, Conv1D, NF4Linear)
_PLAIN_FORWARDS = tuple(kind.forward for kind in LINEAR_TYPES)


def features(layer: nn.Module) -> tuple[int, int]:
    """(d_in, d_out)"""
    d_in, d_out = ("nx", "nf") if isinstance(layer, Conv1D) else ("in_features", "out_features")
    return getattr(layer, d_in), getattr(layer, d_out)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether the checkpoint stores the weight transposed, as GPT-2 does."""
    return isinstance(layer, Conv1D) or getattr(layer, "from_conv1d", False)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer is only a matmul with a frozen weight and bias, so that we may compute it in its place."""
    if not isinstance(layer, LINEAR_TYPES) or type(layer).forward not in _PLAIN_FORWARDS or "forward" in vars(layer):
        return False
    weight_is_frozen = isinstance(layer, NF4Linear) or not layer.weight.requires_grad
    return weight_is_frozen and (layer.bias is None or not layer.bias.requires_grad)


def base_weight(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """(d_out, d_in)"""
    if isinstance(layer, NF4Linear):
        return layer.dequantize(dtype)
    weight: Tensor = layer.weight  # type: ignore[assignment]
    return weight.to(dtype).T if isinstance(layer, Conv1D) else weight.to(dtype)
