"""The keys and values of a batch whose rows come and go. What several rows share is stored once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lora._forward.batch import to_device

_TOKEN_STEP = 16  # attention reads a multiple of so many
_CAPACITY_STEP = 64  # so that a slot seldom grows
_FEW_SLOTS = 16  # a GPU takes as long for these as for one


class KeysValues(NamedTuple):
    keys: Tensor  # (..., kv_heads, tokens, d_head)
    values: Tensor


class Slots:
    """Each holds a run of tokens, from index 0 on. Layers are numbered in the order in which they attend."""

    def __init__(self) -> None:
        self.layers: list[KeysValues] = []  # (slots, kv_heads, capacity, d_head)
        self.count = 0  # of the slots that a step reads
        self.width = 0  # and of their tokens
        self.version = 0  # of the storage
        self._slots = 0
        self._capacity = 0

    @property
    def bytes_per_token(self) -> int:
        return sum(stored[0, :, 0].nbytes for layer in self.layers for stored in layer)

    def layer(self, number: int, new: KeysValues) -> KeysValues:
        """It is made on first use, like the `new` keys and values."""
        if number == len(self.layers):
            self.layers.append(KeysValues(*map(self._zeros_like, new)))
        return self.layers[number]

    def in_use(self, number: int) -> KeysValues:
        """The part of a layer that a step reads."""
        return KeysValues(*(stored[: self.count, :, : self.width] for stored in self.layers[number]))

    def reserve(self, slots: int, tokens: int) -> None:
        """Make room for a step. What lies outside these slots and tokens may be dropped."""
        self.count = rounded_up(slots)
        self.width = rounded_tokens(tokens)
        if self.count > self._slots or self.width > self._capacity:
            self._resize(self.count, rounded_up(self.width, _CAPACITY_STEP), slots, tokens)

    def _resize(self, slots: int, capacity: int, kept_slots: int, kept_tokens: int) -> None:
        kept = slice(min(kept_slots, self._slots)), slice(None), slice(min(kept_tokens, self._capacity))
        self._slots = slots
        self._capacity = capacity
        self.version += 1
        for number, old in enumerate(self.layers):  # one at a time, so that the cache never exists twice
            self.layers[number] = KeysValues(*map(self._zeros_like, old))
            for stored, before in zip(self.layers[number], old, strict=True):
                stored[kept] = before[kept]

    def move(self, source: int, target: int) -> None:
        for layer in self.layers:
            for stored in layer:
                stored[target] = stored[source]

    def clear(self, slots: Sequence[int]) -> None:
        """No mask would hide an overflow of the row that was there before."""
        if not (slots and self.layers):
            return
        index = on_device(slots, self.layers[0].keys.device)
        for layer in self.layers:
            for stored in layer:
                stored.index_fill_(0, index, 0)

    def _zeros_like(self, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(self._slots, tensor.shape[-3], self._capacity, tensor.shape[-1])


class SteadySlots(Slots):
    """A step reads all of the storage, so that its shapes change only with `version`."""

    def reserve(self, slots: int, tokens: int) -> None:
        is_mostly_empty = self._slots > max(_FEW_SLOTS, 4 * slots)
        if slots > self._slots or tokens > self._capacity or is_mostly_empty:
            self._resize(rounded_up(slots), rounded_up(tokens, _CAPACITY_STEP), slots, tokens)
        self.count = self._slots
        self.width = self._capacity


@dataclass
class KVCache:
    """A row's tokens are the prefix, then those of its group if it has one, and then its own."""

    dtype: torch.dtype | None = None  # default: that of the model's values
    groups: Slots = field(default_factory=Slots)
    rows: Slots = field(default_factory=Slots)
    prefix_length: int = 0
    prefixes: list[KeysValues] = field(default_factory=list)  # for each layer, (kv_heads, prefix_length, d_head)

    def share_first_row(self, length: int) -> None:
        """Its tokens become the prefix of all rows, and the slots start empty."""
        self.prefix_length = length
        self.prefixes = [KeysValues(*(stored[0, :, :length] for stored in layer)) for layer in self.rows.layers]
        self.rows = type(self.rows)()


def rounded_up(count: int, least_step: int = 1) -> int:
    """To one of four sizes in each doubling. A device prepares for each new shape, so steps should have few."""
    step = max(least_step, 1 << max(0, count.bit_length() - 3))
    return max(1, -(-count // step)) * step


def rounded_tokens(count: int) -> int:
    return rounded_up(count, _TOKEN_STEP)


def on_device(values: Sequence[object], device: torch.device) -> Tensor:
    return to_device(np.array(values, dtype=np.int64), device)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of their shared prefix."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
