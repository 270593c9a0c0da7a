"""A weight as NF4 holds it, by bitsandbytes' functions alone, so that `verify` owes nothing to our training layers."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Packed:
    def __init__(self, codes: Tensor, state: Any) -> None:
        self._codes, self._state = codes.reshape(-1).view(torch.uint8), state

    @classmethod
    def quantize(cls, weight: Tensor, *, double_quant: bool) -> "Packed":
        """`weight` is (d_out, d_in), in the dtype that training loaded it in."""
        from bitsandbytes.functional import quantize_4bit

        return cls(
            *quantize_4bit(weight.contiguous(), blocksize=64, compress_statistics=double_quant, quant_type="nf4")
        )

    @classmethod
    def stored(cls, codes: Tensor, bookkeeping: Mapping[str, Tensor]) -> "Packed":
        """From a checkpoint that is NF4 already."""
        from bitsandbytes.functional import QuantState

        return cls(codes, QuantState.from_dict(dict(bookkeeping), torch.device("cpu")))

    def values(self) -> Tensor:
        """(d_out, d_in), in fp32."""
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        state, block = self._state, self._state.blocksize
        absmax = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        # One block a row, whatever the layer's shape: the CPU kernel is wrong where a block spans two rows.
        rows = QuantState(absmax.float(), (len(absmax), block), blocksize=block, quant_type="nf4", dtype=torch.float32)
        codes = F.pad(self._codes, (0, -len(self._codes) % (block // 2)))
        return dequantize_4bit(codes.view(-1, 1), rows).view(-1)[: math.prod(state.shape)].view(*state.shape)
