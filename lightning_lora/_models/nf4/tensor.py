"""A frozen weight stored in NF4, with bitsandbytes' kernels and none of its modules."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:  # bitsandbytes is slow to import
    from bitsandbytes.functional import QuantState

BLOCK = 64
_SCALES_BLOCK = 256
_VALUES_AT_ONCE = 2**21


class NF4Tensor(nn.Module):
    """Its tensors are frozen parameters, not buffers, which DDP would send to every rank again and again."""

    _PACKED = "weight"

    def __init__(self, packed: Tensor, state: "QuantState") -> None:
        super().__init__()
        self.dtype: torch.dtype = state.dtype  # of the base's other weights
        self.shape = torch.Size(state.shape)
        self.block = state.blocksize
        self.nested_block = state.state2.blocksize if state.nested else None
        self.offset = float(state.offset) if state.nested else 0.0
        packed = packed.reshape(-1).view(torch.uint8)
        if spare := -packed.numel() % (self.block // 2):
            packed = F.pad(packed, (0, spare))
        self.register_parameter(self._PACKED, frozen(packed))
        self.absmax = frozen(state.absmax)
        self.nested_absmax = frozen(state.state2.absmax) if state.nested else None
        self.nested_code = frozen(state.state2.code) if state.nested else None

    @property
    def packed(self) -> nn.Parameter:
        return getattr(self, self._PACKED)

    @property
    def storage(self) -> list[nn.Parameter]:
        """The parameters that stand for the weight. A bias is none of them."""
        parts = (self.packed, self.absmax, self.nested_absmax, self.nested_code)
        return [part for part in parts if part is not None]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.values(0, self.shape.numel(), self.scales(), dtype).view(self.shape)

    def scales(self) -> Tensor:
        """One for each block, in fp32."""
        from bitsandbytes.functional import dequantize_blockwise

        if self.nested_block is None:
            return self.absmax
        nested = {"absmax": self.nested_absmax, "code": self.nested_code, "blocksize": self.nested_block}
        return dequantize_blockwise(self.absmax, **nested).add_(self.offset)

    def values(self, start: int, end: int, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """A span of the flattened weight."""
        block = self.block
        first, last = start // block, -(-end // block)
        packed = self.packed.view(torch.uint8)[first * block // 2 : last * block // 2]
        return self._blocks(packed, scales[first:last], dtype)[start - first * block : end - first * block]

    def slices(self, indices: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight[indices]`, where each slice is a whole number of blocks."""
        count = self.shape[0]
        packed = self.packed.view(torch.uint8).view(count, -1)[indices]
        return self._blocks(packed, scales.view(count, -1)[indices].flatten(), dtype).view(-1, *self.shape[1:])

    def _blocks(self, packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        # One block a row, whatever the weight's shape: the CPU kernel is wrong where a block spans two rows.
        state = QuantState(scales, (len(scales), self.block), None, self.block, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(packed.view(-1, 1), state).view(-1)


def quantize_in_parts(weight: Tensor, *, double_quant: bool = True) -> tuple[Tensor, "QuantState"]:
    """What `quantize_4bit` gives. On a CPU, that takes twenty bytes a value, so this goes part by part."""
    from bitsandbytes.functional import QuantState, quantize_4bit, quantize_blockwise

    flat = weight.detach().contiguous().view(-1)
    packed = flat.new_empty(-(-len(flat) // 2), 1, dtype=torch.uint8)
    scales = flat.new_empty(-(-len(flat) // BLOCK), dtype=torch.float32)
    sizes = {flat: _VALUES_AT_ONCE, packed: _VALUES_AT_ONCE // 2, scales: _VALUES_AT_ONCE // BLOCK}
    for part, packed_part, scales_part in zip(*(whole.split(size) for whole, size in sizes.items()), strict=True):
        codes, state = quantize_4bit(part, blocksize=BLOCK, quant_type="nf4")
        packed_part.copy_(codes)
        scales_part.copy_(state.absmax)
    offset = nested = None
    if double_quant:
        offset = scales.mean()
        scales, nested = quantize_blockwise(scales - offset, blocksize=_SCALES_BLOCK)
    return packed, QuantState(scales, weight.shape, state.code, BLOCK, "nf4", weight.dtype, offset, nested)


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)
