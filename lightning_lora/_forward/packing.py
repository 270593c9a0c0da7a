"""Sequence packing: the rows of a pass end to end, with each shared prefix once."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lora._forward.batch import IGNORE_INDEX, Row, to_device
from lightning_lora._system.types import AutogradContext


class Spans(NamedTuple):
    """Where each row's queries and keys end, and the most that any row has of each."""

    query_ends: Tensor
    key_ends: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "Spans":
        query_ends, key_ends = (to_device(np.cumsum([0, *n], dtype=np.int32), device) for n in (queries, keys))
        return cls(query_ends, key_ends, max(queries), max(keys))


class Packing:
    """A row adds only the tokens after the prefix that it shares with the row before it.

    With the rows sorted, every distinct prefix then appears once, be it a system prompt common to all or the early
    turns of one conversation.
    """

    is_fixed = False
    both_ways: frozenset[str] = frozenset()  # the kinds of layer in which an image's tokens see each other

    def __init__(self, rows: Sequence[Row], device: torch.device, *, share: bool, multiple: int = 1) -> None:
        """Rows with no loss fill the sequence up to a `multiple` of tokens."""
        shared = shared_prefixes(rows, share=share)
        fillers = _fillers(rows, (sum(shared) - sum(len(row.ids) for row in rows)) % multiple)
        self.rows = rows = [*rows, *fillers]
        self.shared = shared + [0] * len(fillers)
        self.lengths = [len(row.ids) for row in rows]
        self.own = [length - shared for length, shared in zip(self.lengths, self.shared, strict=True)]
        self.places: list[np.ndarray] = []  # for each row, the indices of its tokens in the packed sequence
        previous = np.empty(0, np.int64)
        for prefix, own, end in zip(self.shared, self.own, np.cumsum(self.own), strict=True):
            previous = np.concatenate([previous[:prefix], np.arange(end - own, end)])
            self.places.append(previous)

        def send(parts: list[np.ndarray]) -> Tensor:
            return to_device(np.concatenate(parts), device)

        self.ids = np.concatenate([row.ids[prefix:] for row, prefix in zip(rows, self.shared, strict=True)])
        self.positions = np.concatenate([np.arange(*span) for span in zip(self.shared, self.lengths, strict=True)])
        self.input_ids = to_device(self.ids, device)[None]
        self.position_ids = to_device(self.positions, device)[None]
        self.supervised = send([places[row.supervised] for row, places in zip(rows, self.places, strict=True)])
        self.whole_rows = send(self.places) if any(self.shared) else None  # gathers each row's keys and values
        self._batches: dict[float, Batches] = {}

    @cached_property
    def spans(self) -> Spans:
        return Spans.of(self.own, self.lengths, self.input_ids.device)

    def batches(self, max_padding: float) -> "Batches":
        """`max_padding` limits a batch's tokens, over those of its rows."""
        if max_padding not in self._batches:
            self._batches[max_padding] = Batches.of(self, max_padding)
        return self._batches[max_padding]


class Batches(NamedTuple):
    """The whole rows of a pass in batches of similar length, each row padded on the right with its last token."""

    places: list[Tensor]  # for each batch, (rows, longest): the indices of its tokens in the packed sequence
    outputs: Tensor  # for each token of the packed sequence, its index in the concatenated batches

    @classmethod
    def of(cls, packing: Packing, max_padding: float) -> "Batches":
        device = packing.input_ids.device
        places, outputs, start = [], np.empty(sum(packing.own), np.int64), 0
        for rows in _by_length(packing.lengths, max_padding):
            longest = packing.lengths[rows[0]]
            padded = [np.pad(packing.places[row], (0, longest - packing.lengths[row]), "edge") for row in rows]
            places.append(to_device(np.stack(padded), device))
            for row in rows:
                own = np.arange(packing.shared[row], packing.lengths[row])
                outputs[packing.places[row][own]] = start + own
                start += longest
        return cls(places, to_device(outputs, device))


def _by_length(lengths: Sequence[int], max_padding: float) -> list[list[int]]:
    """The rows' numbers in batches, each with its longest row first."""
    batches: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        joined = [*batches[-1], row] if batches else []
        if joined and len(joined) * lengths[joined[0]] <= max_padding * sum(lengths[member] for member in joined):
            batches[-1] = joined
        else:
            batches.append([row])
    return batches


def shared_prefixes(rows: Sequence[Row], *, share: bool) -> list[int]:
    """How many tokens each row shares with the one before it."""
    return [_shared_prefix(rows[i - 1], row) if share and i else 0 for i, row in enumerate(rows)]


def _shared_prefix(before: Row, row: Row) -> int:
    """Leaves the row at least one token of its own."""
    length = min(len(before.ids), len(row.ids) - 1)
    differing = np.flatnonzero(before.content[:length] != row.content[:length])
    return int(differing[0]) if len(differing) else length


def _fillers(rows: Sequence[Row], tokens: int) -> list[Row]:
    row = max(rows, key=lambda row: len(row.ids))  # the model is known to take that many positions
    longest = np.maximum(row.content, 0)  # a placeholder would ask for an image
    pieces = [longest[: tokens - start] for start in range(0, tokens, len(longest))]
    return [Row(ids, np.full_like(ids, IGNORE_INDEX)) for ids in pieces]


def gather_tokens(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x.index_select(dim, index)`, whose backward pass sums in fp32.

    A shared prefix gets a gradient from every row. torch would add them one by one in the dtype of `x`, and bf16 then
    loses most of each later one.
    """
    if x.dtype == torch.float32:
        return x.index_select(dim, index)
    return _Gather.apply(x, dim, index)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, dim: int, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.dim = x.shape, dim
        return x.index_select(dim, index)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None, None]:
        (index,) = ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(ctx.dim, index, grad.float()).to(grad.dtype), None, None
