"""A linear layer for a few tokens at a time, with an optional low-rank update and no backward pass."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._system.devices import matmul_dtype

_MOST_TOKENS_IN_BLOCKS = 128  # with more, one matmul keeps all threads busy
_MOST_TOKENS_EMULATED = 8  # with more, upcasting the weight costs less than a CPU's emulated 16-bit matmul


class LowRank(NamedTuple):
    a: Tensor  # (rank, d_in)
    b: Tensor  # (d_out, rank)
    scale: float


class DecodingLinear:
    """`x @ (weight + scale * b @ a).T + bias`. The update may have a wider dtype than the rest."""

    def __init__(self, weight: Tensor, bias: Tensor | None, update: LowRank | None = None) -> None:
        self.weight, self.bias, self.update = weight, bias, update
        self.blocks = row_blocks(weight)

    def __call__(self, x: Tensor) -> Tensor:
        if self.blocks is None and self.update is not None and x.is_cpu and x.numel() == x.shape[-1]:
            return self._one_token(x, self.update)
        flat = x.reshape(-1, x.shape[-1])  # (tokens, d_in)
        if self.blocks is not None and 0 < flat.shape[0] <= _MOST_TOKENS_IN_BLOCKS:
            out = self._in_blocks(flat, self.blocks)
        else:
            out = self._whole(flat)
        return out.view(*x.shape[:-1], out.shape[-1])

    def _one_token(self, x: Tensor, update: LowRank) -> Tensor:
        """Here the number of operations decides the time."""
        a, b, scale = update
        vector = x.flatten()
        out = torch.mv(self.weight, vector) if self.bias is None else F.linear(vector, self.weight, self.bias)
        out = out.type_as(a).addmv_(b, torch.mv(a, vector.type_as(a)), alpha=scale)
        return out.type_as(x).view(*x.shape[:-1], -1)

    def _in_blocks(self, x: Tensor, blocks: Tensor) -> Tensor:
        columns = x.T
        out = torch.bmm(blocks, columns.expand(blocks.shape[0], -1, -1)).flatten(0, 1)  # (d_out, tokens)
        if self.update is not None:
            a, b, scale = self.update
            out.addmm_(b, torch.mm(a, columns), alpha=scale)
        out = out.T.contiguous()
        return out if self.bias is None else out.add_(self.bias)

    def _whole(self, x: Tensor) -> Tensor:
        dtype = x.dtype if x.shape[0] <= _MOST_TOKENS_EMULATED else matmul_dtype(x)
        inputs = x.to(dtype)
        out = F.linear(inputs, self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype))
        if self.update is not None:
            a, b, scale = self.update
            down = F.linear(inputs.to(a.dtype), a).to(a.dtype)  # autocast may have narrowed it
            out = out.to(a.dtype).addmm_(down, b.T, alpha=scale)
        return out.to(x.dtype)


def row_blocks(weight: Tensor) -> Tensor | None:
    """A view of the weight as (blocks, d_out / blocks, d_in), with a block for each thread, where that is faster.

    On AMD's CPUs, MKL runs a matmul with few tokens on one thread, but spreads a batch of them over all.
    """
    if not (weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()):
        return None
    threads = torch.get_num_threads()
    count = next((count for count in range(threads, 2 * threads + 1) if len(weight) % count == 0), None)
    return weight.unflatten(0, (count, -1)) if count and weight.is_contiguous() else None
