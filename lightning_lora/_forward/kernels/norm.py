"""Quicker and leaner forms of the steps between a block's products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """For a frozen weight. Keeps only its input for the backward pass."""
    if x.is_cuda and weight.dtype == x.dtype:
        return F.rms_norm(x, weight.shape, weight, eps)  # one kernel there, and many elsewhere
    return _RMSNorm.apply(x, weight.float(), eps)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary embedding of (rows, heads, tokens, d_head), where a dimension pairs with the one half a head away."""
    return _Rotation.apply(query, cos[:, None], sin[:, None]), _Rotation.apply(key, cos[:, None], sin[:, None])


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        wide, grad = x.float(), grad * weight  # both fp32
        along = (grad * wide).mean(-1, keepdim=True).mul_(scale.square())
        return grad.addcmul_(wide, along, value=-1).mul_(scale).to(x.dtype), None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        out = x * cos
        (x1, x2), (out1, out2), (sin1, sin2) = (tensor.chunk(2, dim=-1) for tensor in (x, out, sin))
        out1.addcmul_(x2, sin1, value=-1)
        out2.addcmul_(x1, sin2)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        out = grad * cos
        (grad1, grad2), (out1, out2), (sin1, sin2) = (tensor.chunk(2, dim=-1) for tensor in (grad, out, sin))
        out1.addcmul_(grad2, sin2)
        out2.addcmul_(grad1, sin1, value=-1)
        return out, None, None
