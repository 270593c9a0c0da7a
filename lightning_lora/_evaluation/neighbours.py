"""Whether the rows that a model finds most alike have the same label.

A model soon learns a wrong label by heart, so its loss no longer shows it. Its inner states still put such a row among
those of the right label.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_NEIGHBOURS = 10
_LOWEST_MEDIAN = 0.2
_MOST_CANDIDATES = 20_000
_ROWS_TOGETHER = 1024


class Neighbours(NamedTuple):
    agreement: Tensor  # (rows,): the share that has the row's own label
    relative: Tensor  # (rows,): that over the median of its label, since some labels are hard to tell apart
    commonest: Tensor  # (rows,): the index of a neighbour with their commonest label


def neighbours_of(states: Tensor, labels: Tensor) -> Neighbours:
    """`states` is (rows, layers, hidden), and each layer finds its own. A label of few rows needs as few to agree."""
    candidates = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:_MOST_CANDIDATES]
    count = min(_NEIGHBOURS, len(candidates) - 1)
    by_layer = [_nearest(layer, candidates, count) for layer in states.unbind(1)]
    nearest = torch.stack(by_layer, 1)  # (rows, layers, count)
    others = torch.bincount(labels[candidates], minlength=int(labels.max()) + 1)[labels] - 1
    counted = others.clamp(1, count)[:, None]
    agrees = (labels[nearest] == labels[:, None, None]) & (torch.arange(count) < counted)[:, None]
    every = nearest.flatten(1)
    commonest = every.gather(1, labels[every].mode(1).indices[:, None])[:, 0]
    agreement = (agrees.sum(2) / counted).mean(1)
    medians = torch.stack([agreement[labels == label].median() for label in range(int(labels.max()) + 1)])
    return Neighbours(agreement, agreement / medians.clamp(min=_LOWEST_MEDIAN)[labels], commonest)


def _nearest(states: Tensor, candidates: Tensor, count: int) -> Tensor:
    """By the cosine around their mean, the nearest first."""
    directions = F.normalize(states.float() - states.float().mean(0), dim=1)
    found = []
    for rows in torch.arange(len(states)).split(_ROWS_TOGETHER):
        similarity = directions[rows] @ directions[candidates].T
        similarity[rows[:, None] == candidates] = -torch.inf
        found.append(candidates[similarity.topk(count).indices])
    return torch.cat(found)
