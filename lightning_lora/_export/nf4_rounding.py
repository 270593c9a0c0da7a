"""NF4 weights by bitsandbytes' functions alone, so that `merge` and `verify` do not rely on our training layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:  # slow to import
    from bitsandbytes.functional import QuantState


@dataclass
class NF4Weight:
    codes: Tensor
    state: "QuantState"

    @classmethod
    def quantize(cls, weight: Tensor, *, double_quant: bool) -> "NF4Weight":
        """`weight` is (d_out, d_in), in the dtype that training loaded it in."""
        from bitsandbytes.functional import quantize_4bit

        weight = weight.contiguous()
        return cls(*quantize_4bit(weight, blocksize=64, compress_statistics=double_quant, quant_type="nf4"))

    @classmethod
    def from_checkpoint(cls, codes: Tensor, state: Mapping[str, Tensor]) -> "NF4Weight":
        from bitsandbytes.functional import QuantState

        return cls(codes, QuantState.from_dict(dict(state), torch.device("cpu")))

    def dequantize(self) -> Tensor:
        """(d_out, d_in), in fp32."""
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        state, block = self.state, self.state.blocksize
        absmax = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        # One block a row, whatever the layer's shape: the CPU kernel is wrong where a block spans two rows.
        rows = QuantState(absmax.float(), (len(absmax), block), blocksize=block, quant_type="nf4", dtype=torch.float32)
        codes = self.codes.reshape(-1).view(torch.uint8)
        codes = F.pad(codes, (0, -len(codes) % (block // 2)))
        return dequantize_4bit(codes.view(-1, 1), rows).view(-1)[: math.prod(state.shape)].view(*state.shape)
