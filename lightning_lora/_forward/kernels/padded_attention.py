"""Causal attention for all the rows of a pass, on GPUs and torch versions that have no variable-length kernel.

Rows of similar length are padded on the right into one batch. Causal attention never looks there, so it needs no mask.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._forward.kernels import sinks
from lightning_lora._forward.kernels.recompute import recomputed
from lightning_lora._forward.packing import Batches, Packing, gather_tokens

_MAX_PADDING = 1.5  # a padded batch's tokens, over those of its rows


def is_usable(query: Tensor, packing: Packing) -> bool:
    """A CPU has no launches to save, and a single row needs no batch."""
    return query.is_cuda and len(packing.lengths) > 1


def attend(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scaling: float | None, drop: float, sink: bool
) -> Tensor:
    """On (tokens, heads, d_head). The padded copies are recomputed in the backward pass, and never saved."""
    given = (query, key, value, packing.batches(_MAX_PADDING), scaling, drop, sink)
    if not torch.is_grad_enabled():
        return _attend(*given)
    return recomputed(_attend, *given, is_random=bool(drop))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, batches: Batches, scaling: float | None, drop: float, sink: bool
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    results = []
    for places in batches.places:
        q, k, v = (gather_tokens(x, 0, places.flatten()).unflatten(0, places.shape) for x in (query, key, value))
        if groups > 1:  # the memory-efficient kernel takes no grouped keys
            k, v = k.repeat_interleave(groups, dim=2), v.repeat_interleave(groups, dim=2)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (rows, heads, longest, d_head)
        if sink:  # an idle query keeps the others aligned with their keys
            q, (k, v) = F.pad(q, (0, 0, 1, 0)), sinks.prepend(k, v)
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=drop, is_causal=True, scale=scaling)
        results.append((out[:, :, 1:] if sink else out).transpose(1, 2).flatten(0, 1))
    return torch.cat(results).index_select(0, batches.outputs)
