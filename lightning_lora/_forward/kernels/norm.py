"""Fused RMSNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._forward.kernels.compiling import EAGER, Compiler
from lightning_lora._forward.kernels.patching import Pass, Patch
from lightning_lora._system.types import AutogradContext


def rms_norm(x: Tensor, weight: Tensor, eps: float, compiler: Compiler = EAGER) -> Tensor:
    """For a frozen weight. Saves only its input for the backward pass."""
    if x.is_cuda and weight.dtype == x.dtype:
        return F.rms_norm(x, weight.shape, weight, eps)  # one kernel there, and many elsewhere
    return _RMSNorm.apply(x, weight.float(), eps, compiler)


class FusedNorm(Patch):
    name = "rms_norm"

    def __init__(self, module: nn.Module, offset: int, eps: float) -> None:
        super().__init__(module)
        self.offset, self.eps = offset, eps  # Gemma's offset is 1: it stores the weight less one

    def patched(self, this_pass: Pass, /, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        weight: Tensor = self.module.weight  # type: ignore[assignment]
        if args or kwargs or weight.requires_grad or weight.dtype != x.dtype or weight.shape != x.shape[-1:]:
            return type(self.module).forward(self.module, x, *args, **kwargs)
        return rms_norm(x, weight.float() + self.offset if self.offset else weight, self.eps, this_pass.compiler)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, eps: float, compiler: Compiler) -> Tensor:
        out, scale = compiler(_normalize)(x.detach(), weight.detach(), eps)
        ctx.save_for_backward(x, weight, scale)
        ctx.compiler = compiler
        return out

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, weight, scale = (tensor.detach() for tensor in ctx.saved_tensors)
        return ctx.compiler(_input_gradient)(grad.detach(), x, weight, scale), None, None, None


def _normalize(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x32 = x.float()
    mean_square = torch.linalg.vector_norm(x32, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    scale = mean_square.add_(eps).rsqrt_()
    return (x32 * scale).mul_(weight).to(x.dtype), scale


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    x32, grad = x.float(), grad * weight  # both fp32
    along_x = (grad * x32).mean(-1, keepdim=True).mul_(scale.square())
    return grad.addcmul_(x32, along_x, value=-1).mul_(scale).to(x.dtype)
