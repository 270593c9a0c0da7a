"""A packed pass in tensors of fixed shapes, as a CUDA graph needs it.

Filler rows take up the spare tokens and keys. They hold copies of the first token, so they are finite wherever the
real rows are, and their gradient is zero.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_lora._forward.packing import Packing, Spans

_STEP = 128  # tokens, which is also a block of the attention kernel
_SPARE_KEYS = 0.1  # as a share, where prefixes are shared


class Shape(NamedTuple):
    tokens: int
    keys: int  # more than the tokens where prefixes are shared
    rows: int
    longest: int  # no row has more keys

    @classmethod
    def around(cls, packing: Packing, others: "list[Shape]") -> "Shape":
        """It holds this pass and most of about its size, with rows as long as those of the others."""
        tokens, keys, rows = sum(packing.own), sum(packing.lengths), len(packing.lengths)
        longest = max(_STEP, 1 << (max(packing.lengths) - 1).bit_length(), *(other.longest for other in others))
        spare_keys = int(_SPARE_KEYS * keys) if keys > tokens else 0
        fillers = 2 + (most_tokens(tokens) - tokens + 2 * spare_keys) // longest
        step = max(_STEP, 1 << max(0, tokens.bit_length() - 4))  # eight sizes in each doubling
        size = -(-(tokens + fillers) // step) * step
        fillers = max(fillers, -(-(size - tokens + spare_keys) // longest))
        return cls(size, size + keys - tokens + spare_keys, rows + fillers, longest)

    @property
    def shares_prefixes(self) -> bool:
        return self.keys > self.tokens

    def holds(self, packing: Packing) -> bool:
        """Each filler row has a token, at least as many keys, and no more keys than `longest`."""
        fillers = self.rows - len(packing.lengths)
        spare_tokens, spare_keys = self.tokens - sum(packing.own), self.keys - sum(packing.lengths)
        return (
            max(packing.lengths) <= self.longest and 0 < fillers <= spare_tokens <= spare_keys <= fillers * self.longest
        )

    def fill(self, packing: Packing) -> np.ndarray:
        """The numbers of a `FixedPacking`, end to end."""
        tokens, fillers = sum(packing.own), self.rows - len(packing.lengths)
        spare_tokens, spare_keys = self.tokens - tokens, self.keys - sum(packing.lengths)
        parts = [
            *(packing.ids, np.full(spare_tokens, packing.ids[0])),
            *(packing.positions, np.zeros(spare_tokens)),
            *(*packing.places, np.full(spare_keys, tokens)),
            np.cumsum([0, *packing.own, *_even_parts(spare_tokens, fillers)]),
            np.cumsum([0, *packing.lengths, *_even_parts(spare_keys, fillers)]),
        ]
        return np.concatenate(parts).astype(np.int64)


class FixedPacking(Packing):
    """Only the device knows its rows, so only variable-length attention can take it. The host sees their bounds."""

    is_fixed = True

    def __init__(self, shape: Shape, filled: Tensor) -> None:
        sizes = [shape.tokens, shape.tokens, shape.keys, shape.rows + 1, shape.rows + 1]
        ids, positions, places, query_ends, key_ends = filled.split(sizes)
        self.input_ids = ids[None]
        self.position_ids = positions[None]
        self.whole_rows = places if shape.shares_prefixes else None
        self.spans = Spans(query_ends.int(), key_ends.int(), shape.longest, shape.longest)
        self.lengths = [shape.longest]
        self.own = [shape.tokens]
        self.shared = [shape.keys - shape.tokens]


def most_tokens(tokens: int) -> int:
    """Of a shape that is worth using for a pass of so many."""
    return tokens + tokens // 8 + _STEP + _STEP // 2


def _even_parts(total: int, count: int) -> list[int]:
    """Of two totals, the larger has no smaller part in any place."""
    return [(total + index) // count for index in range(count)]
