"""The keys and values of a batch whose rows come and go: a slot for each row, and their shared prefix once."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

_SPARE_TOKENS = 64  # so that a slot does not grow at every step


class KeysValues(NamedTuple):
    keys: Tensor  # (..., kv_heads, tokens, d_head)
    values: Tensor


class KVCache:
    """A slot holds what follows the prefix, from index 0 on. Layers are numbered in the order in which they attend."""

    def __init__(self) -> None:
        self.prefix_length = 0
        self.prefixes: list[KeysValues] = []  # for each layer, (kv_heads, prefix_length, d_head)
        self._layers: list[KeysValues] = []  # (slots, kv_heads, capacity, d_head)
        self._slots = self._capacity = 0

    @property
    def bytes_per_token(self) -> int:
        return sum(stored[0, :, 0].nbytes for layer in self._layers for stored in layer)

    def layer(self, number: int, new: KeysValues) -> KeysValues:
        """Its slots. They are made on first use, like the `new` keys and values."""
        if number == len(self._layers):
            self._layers.append(KeysValues(*map(self._zeros_like, new)))
        return self._layers[number]

    def reserve(self, slots: int, tokens: int) -> None:
        """Make room. What lies outside these slots and tokens may be dropped."""
        if slots <= self._slots and tokens <= self._capacity:
            return
        kept = slice(min(slots, self._slots)), slice(None), slice(min(tokens, self._capacity))
        self._slots, self._capacity = slots, tokens + _SPARE_TOKENS
        for number, old in enumerate(self._layers):  # one at a time, so that the cache never exists twice
            self._layers[number] = KeysValues(*map(self._zeros_like, old))
            for stored, before in zip(self._layers[number], old, strict=True):
                stored[kept] = before[kept]

    def move(self, source: int, target: int) -> None:
        for layer in self._layers:
            for stored in layer:
                stored[target] = stored[source]

    def share_first_slot(self, length: int) -> None:
        """Its tokens become the prefix of all rows, and the slots start empty."""
        self.prefix_length = length
        self.prefixes = [KeysValues(*(stored[0, :, :length] for stored in layer)) for layer in self._layers]
        self._layers, self._slots, self._capacity = [], 0, 0

    def _zeros_like(self, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(self._slots, tensor.shape[-3], self._capacity, tensor.shape[-1])


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of their shared prefix."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
