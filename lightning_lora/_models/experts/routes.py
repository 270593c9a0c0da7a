"""The rows that each expert takes, and products over them: expert by expert, or grouped into one kernel.

A row is one choice of one token. Rows are sorted by their expert.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._system.devices import compiles_each_shape, has_fused_grouped_mm

ALIGNMENT = 8  # grouped products want each width to be a multiple of 16 bytes
# Where each new shape is compiled and kept, an expert's rows are rounded up to few sizes.
_ROW_MULTIPLE, _SIZES_AN_OCTAVE = 32, 4


class OneExpert(NamedTuple):
    experts: int
    rows: slice

    def product(self, x: Tensor, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        return x @ matrix if onto is None else onto.addmm_(x, matrix)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Summed over the expert's rows."""
        return left.T @ right

    def of_rows(self, values: Tensor) -> Tensor:
        return values[self.experts]

    def add_to(self, total: Tensor, tokens: Tensor, values: Tensor) -> None:
        total.index_add_(0, tokens, values.float())


class AllExperts(NamedTuple):
    """Nothing here waits for the device."""

    ends: Tensor  # (experts,): where each one's rows end
    row_experts: Tensor  # (rows,)
    places: Tensor  # (tokens, choices): each one's row
    experts: slice | Tensor = slice(None)  # whose weights the groups take
    rows: slice = slice(None)

    def product(self, x: Tensor, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        out = F.grouped_mm(x, matrix, offs=self.ends)
        return out if onto is None else out.add_(onto)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        is_idle = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0  # the kernel may leave their results unwritten
        return F.grouped_mm(left.T, right, offs=self.ends).masked_fill_(is_idle[:, None, None], 0)

    def of_rows(self, values: Tensor) -> Tensor:
        return values[self.row_experts]

    def add_to(self, total: Tensor, tokens: Tensor, values: Tensor) -> None:
        total.add_(values[self.places].sum(1, dtype=torch.float32))  # unlike `index_add_`, in a fixed order


Group = OneExpert | AllExperts


class Routes(NamedTuple):
    choices: Tensor  # (rows,): each row's index in the flattened (tokens, choices)
    is_real: Tensor | None  # (rows,): false for a row that only rounds its expert's up
    groups: Sequence[Group]


def has_grouped_products(x: Tensor, widths: Sequence[int]) -> bool:
    """Elsewhere torch would itself loop over the experts, and need all their weights dequantized at once."""
    is_aligned = not any(width % ALIGNMENT for width in widths)
    return x.dtype == torch.bfloat16 and is_aligned and has_fused_grouped_mm(x.device)


def route(chosen: Tensor, experts: int, dtype: torch.dtype, *, grouped: bool, by_row: bool = False) -> Routes:
    """`chosen` is (tokens, choices), and `dtype` that of the products.

    With `by_row`, each row is a group with its own copy of its expert's weights, so that no other expert's are read.
    That has no backward pass.
    """
    row_experts, choices = chosen.flatten().sort(stable=True)
    if by_row:
        ends = torch.arange(1, len(choices) + 1, dtype=torch.int32, device=chosen.device)
        return Routes(choices, None, [AllExperts(ends, row_experts, choices.argsort().view(chosen.shape), row_experts)])
    ends = torch.searchsorted(row_experts, torch.arange(experts, device=chosen.device), right=True, out_int32=True)
    if grouped:
        return Routes(choices, None, [AllExperts(ends, row_experts, choices.argsort().view(chosen.shape))])

    counts = sizes = np.diff(np.array(ends.tolist()), prepend=0)
    is_real = None
    if compiles_each_shape(chosen.device, dtype) and counts.max() > _ROW_MULTIPLE // 2:
        octaves = np.log2(counts.clip(1)).astype(np.int64)
        sizes = counts + -counts % np.maximum(_ROW_MULTIPLE, 2**octaves // _SIZES_AN_OCTAVE)
        within = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        last = np.repeat(counts - 1, sizes)
        choices = choices[torch.from_numpy(np.repeat(counts.cumsum() - counts, sizes) + np.minimum(within, last))]
        is_real = torch.from_numpy(within <= last).to(chosen.device)
    spans = zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)
    groups = [OneExpert(expert, slice(end - size, end)) for expert, (size, end) in enumerate(spans) if size]
    groups.sort(key=lambda group: group.rows.stop - group.rows.start)  # so that a compiled matmul is used again at once
    return Routes(choices, is_real, groups)
