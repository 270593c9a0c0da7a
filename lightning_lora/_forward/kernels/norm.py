"""Fused RMSNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._forward.kernels.patching import Pass, Patch
from lightning_lora._system.types import AutogradContext


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """For a frozen weight. Saves only its input for the backward pass."""
    if x.is_cuda and weight.dtype == x.dtype:
        return F.rms_norm(x, weight.shape, weight, eps)  # one kernel there, and many elsewhere
    return _RMSNorm.apply(x, weight.float(), eps)


class FusedNorm(Patch):
    name = "rms_norm"

    def __init__(self, module: nn.Module, offset: int, eps: float) -> None:
        super().__init__(module)
        self.offset, self.eps = offset, eps  # Gemma's offset is 1: it stores the weight less one

    def patched(self, _: Pass, /, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        weight: Tensor = self.module.weight  # type: ignore[assignment]
        if args or kwargs or weight.requires_grad or weight.dtype != x.dtype or weight.shape != x.shape[-1:]:
            return type(self.module).forward(self.module, x, *args, **kwargs)
        return rms_norm(x, weight.float() + self.offset if self.offset else weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x32 = x.float()
        mean_square = torch.linalg.vector_norm(x32, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x32 * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        x32, grad = x.float(), grad * weight  # both fp32
        along_x = (grad * x32).mean(-1, keepdim=True).mul_(scale.square())
        return grad.addcmul_(x32, along_x, value=-1).mul_(scale).to(x.dtype), None, None
