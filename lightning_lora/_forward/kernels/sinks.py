"""Attention sinks, as one more key, so that kernels which know nothing of them compute them.

A sink is a learned score for each head. It takes its share of the softmax and adds nothing to the output. Each query
carries its head's sink in an added dimension, where all real keys are zero and only the added key is not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 8  # of the head size, for fused kernels


def widen(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scaling: float) -> tuple[Tensor, Tensor, Tensor]:
    """(1, heads, tokens, d_head) to a larger head size, the same for all three. A query's last value is its sink."""
    width = (max(query.shape[-1], value.shape[-1]) // _ALIGNMENT + 1) * _ALIGNMENT
    scores = (sinks.float() / scaling).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:-1], 1)
    query = torch.cat([_pad_to(query, width - 1), scores], dim=-1)
    return query, _pad_to(key, width), _pad_to(value, width)


def prepend(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Puts the sink before the first of the widened keys and values, (rows, heads, tokens, d_head)."""
    key, value = F.pad(key, (0, 0, 1, 0)), F.pad(value, (0, 0, 1, 0))
    key[:, :, 0, -1] = 1
    return key, value


def _pad_to(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, width - x.shape[-1]))
