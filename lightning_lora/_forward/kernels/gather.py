"""Selecting tokens, some of them many times over."""

import torch
from torch import Tensor

from lightning_lora._system.types import AutogradContext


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
