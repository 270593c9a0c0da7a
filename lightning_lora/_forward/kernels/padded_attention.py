"""Causal attention for all the rows of a pass, on GPUs and torch versions that have no variable-length kernel.

Rows of similar length are padded on the right into one batch. Causal attention never looks there, so it needs no mask.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_lora._forward.batch import to_device
from lightning_lora._forward.packing import Packing, gather_tokens

_MAX_PADDING = 1.5  # a padded batch's tokens, over those of its rows


class Batches(NamedTuple):
    places: list[Tensor]  # for each batch, (rows, longest): the indices of its tokens in the packed sequence
    outputs: Tensor  # for each token of the packed sequence, its index in the concatenated batches

    @classmethod
    def of(cls, packing: Packing) -> "Batches":
        device = packing.input_ids.device
        places, outputs, start = [], np.empty(sum(packing.own), np.int64), 0
        for rows in _by_length(packing.lengths):
            longest = packing.lengths[rows[0]]
            padded = [np.pad(packing.places[row], (0, longest - packing.lengths[row]), "edge") for row in rows]
            places.append(to_device(np.stack(padded), device))
            for row in rows:
                own = np.arange(packing.shared[row], packing.lengths[row])
                outputs[packing.places[row][own]] = start + own
                start += longest
        return cls(places, to_device(outputs, device))


def is_usable(query: Tensor, packing: Packing) -> bool:
    """A CPU has no launches to save, and a single row needs no batch."""
    return query.is_cuda and len(packing.lengths) > 1


def attend(query: Tensor, key: Tensor, value: Tensor, batches: Batches, scaling: float | None, drop: float) -> Tensor:
    """On (tokens, heads, d_head). The padded copies are recomputed in the backward pass, and never saved."""
    given = (query, key, value, batches, scaling, drop)
    if not torch.is_grad_enabled():
        return _attend(*given)
    return checkpoint(_attend, *given, use_reentrant=False, preserve_rng_state=bool(drop))


def _attend(query: Tensor, key: Tensor, value: Tensor, batches: Batches, scaling: float | None, drop: float) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    results = []
    for places in batches.places:
        q, k, v = (gather_tokens(x, 0, places.flatten()).unflatten(0, places.shape) for x in (query, key, value))
        if groups > 1:  # the memory-efficient kernel takes no grouped keys
            k, v = k.repeat_interleave(groups, dim=2), v.repeat_interleave(groups, dim=2)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (rows, heads, longest, d_head)
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=drop, is_causal=True, scale=scaling)
        results.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(results).index_select(0, batches.outputs)


def _by_length(lengths: Sequence[int]) -> list[list[int]]:
    """The rows' numbers in batches, each with its longest row first."""
    batches: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        joined = [*batches[-1], row] if batches else []
        if joined and len(joined) * lengths[joined[0]] <= _MAX_PADDING * sum(lengths[member] for member in joined):
            batches[-1] = joined
        else:
            batches.append([row])
    return batches
