"""Losses on a student's inner states, against its teacher's."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_lora._forward.batch import Row, to_device
from lightning_lora._forward.kernels.attention_log import AttentionInputs

_QUERIES_AT_ONCE = 256


def pair_layers(student: int, teacher: int) -> list[tuple[int, int]]:
    """Each layer of the shallower model with the one as far up the other. The last pairs with the last."""
    pairs = min(student, teacher)
    return [((k * student - 1) // pairs, (k * teacher - 1) // pairs) for k in range(1, pairs + 1)]


def hidden_error(student: Tensor, teacher: Tensor, projection: Tensor) -> Tensor:
    """The mean squared error of each position, summed.

    Both states are first scaled to a root mean square of 1: their size differs a hundredfold between layers and models.
    """

    def error(student: Tensor, projection: Tensor) -> Tensor:
        found, wanted = (F.rms_norm(x.float(), x.shape[-1:], eps=1e-6) for x in (student, teacher))
        return (F.linear(found, projection) - wanted).square().mean(-1).sum()

    return checkpoint(error, student, projection, use_reentrant=False)


def attention_error(student: AttentionInputs, teacher: AttentionInputs, rows: Sequence[Row]) -> Tensor:
    """The squared distance between each supervised position's attention weights, summed. Heads are averaged first."""
    total = student.query.new_zeros((), dtype=torch.float32)
    for number, positions in enumerate(row.supervised for row in rows):
        for start in range(0, len(positions), _QUERIES_AT_ONCE):
            part = positions[start : start + _QUERIES_AT_ONCE]
            # Recomputed in the backward pass, or every layer's attention weights would be saved.
            total = total + checkpoint(_distance, student.query, student, teacher, number, part, use_reentrant=False)
    return total


def _distance(
    query: Tensor, student: AttentionInputs, teacher: AttentionInputs, row: int, positions: np.ndarray
) -> Tensor:
    def weights(layer: AttentionInputs) -> Tensor:
        places = layer.mask.packing.places[row][: positions[-1] + 1]
        return layer.weights(*(to_device(values, query.device) for values in (places[positions], places, positions)))

    with torch.autocast(query.device.type, enabled=False):
        return (weights(student) - weights(teacher)).square().sum()
