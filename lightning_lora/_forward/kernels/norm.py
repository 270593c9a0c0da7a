"""Fused RMSNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._adapters.lora_matmul import Normalized
from lightning_lora._forward.kernels.compiling import EAGER, Compiler
from lightning_lora._forward.kernels.passes import NormOutput, Pass, PassPatch
from lightning_lora._system.buffers import reused
from lightning_lora._system.devices import in_dtype
from lightning_lora._system.types import AutogradContext


def rms_norm(x: Tensor, weight: Tensor, offset: int, eps: float, compiler: Compiler = EAGER) -> tuple[Tensor, Tensor]:
    """For a frozen weight. Also returns each token's scale, (..., 1), which it saves with its input."""
    return _RMSNorm.apply(x, weight, offset, eps, compiler)


class FusedNorm(PassPatch):
    name = "rms_norm"

    def __init__(self, module: nn.Module, offset: int, eps: float) -> None:
        super().__init__(module)
        self.offset, self.eps = offset, eps  # Gemma's offset is 1: it stores the weight less one

    def patched(self, this_pass: Pass, /, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        weight: Tensor = self.module.weight  # type: ignore[assignment]
        if args or kwargs or weight.requires_grad or weight.dtype != x.dtype or weight.shape != x.shape[-1:]:
            return type(self.module).forward(self.module, x, *args, **kwargs)
        if x.is_cuda and not (self.offset or this_pass.compiler.is_on):
            return F.rms_norm(x, weight.shape, weight, self.eps)  # one kernel there, and many elsewhere
        out, scale = rms_norm(x, weight, self.offset, self.eps, this_pass.compiler)
        if out.grad_fn is not None and x.dtype != torch.float16:  # there, a gradient times the scale could underflow
            this_pass.norm_output = NormOutput(out, out.grad_fn, Normalized(x, scale, weight, self.offset))
        return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, x: Tensor, weight: Tensor, offset: int, eps: float, compiler: Compiler
    ) -> tuple[Tensor, Tensor]:
        out, scale = compiler(_normalize)(x, weight, offset, eps)
        ctx.save_for_backward(x, weight, scale)
        ctx.mark_non_differentiable(scale)
        ctx.set_materialize_grads(False)
        ctx.offset, ctx.compiler = offset, compiler
        return out, scale

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None
        return ctx.compiler(_input_gradient)(grad, *ctx.saved_tensors, ctx.offset), None, None, None, None


def _normalize(x: Tensor, weight: Tensor, offset: int, eps: float) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
    out = torch.mul(x, scale, out=reused(x.shape, torch.float32)).mul_(weight.float() + offset if offset else weight)
    return in_dtype(out, x.dtype), scale


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, offset: int) -> Tensor:
    grad = (grad * scale).mul_(weight.float() + offset if offset else weight)  # in fp32
    along_x = (grad * x).sum(-1, keepdim=True).mul_(scale).mul_(scale)
    return in_dtype(grad.addcmul_(x, along_x, value=-1 / x.shape[-1]), x.dtype)
