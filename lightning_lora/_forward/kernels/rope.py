"""Fused rotary position embedding."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_lora._forward.kernels.compiling import EAGER, Compiler
from lightning_lora._forward.kernels.patching import Pass, Patch, running
from lightning_lora._system.transformers_internals import with_rotary
from lightning_lora._system.types import AutogradContext


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler = EAGER) -> tuple[Tensor, Tensor]:
    """On (rows, heads, tokens, d_head), where a dimension pairs with the one half a head away."""
    cos, sin = cos[:, None], sin[:, None]
    return _Rotation.apply(query, cos, sin, compiler), _Rotation.apply(key, cos, sin, compiler)


class FusedRotary(Patch):
    """On an attention layer, which runs a copy of its own `forward` that calls our rotation."""

    name = "rotary"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.forward = with_rotary(type(module), _rotate)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.module,)  # the copied function cannot be pickled

    def patched(self, _: Pass, /, *args: object, **kwargs: object) -> object:
        return self.forward(self.module, *args, **kwargs)


def _rotate(stock: Callable[..., object], *args: Tensor, **kwargs: object) -> object:
    if len(args) == 4 and not kwargs:
        query, key, cos, sin = args
        usual_shapes = (query.ndim, key.ndim, cos.ndim) == (4, 4, 3) and query.shape[-1] == cos.shape[-1]
        if usual_shapes and query.dtype == key.dtype == cos.dtype and not cos.requires_grad:
            return rotary(query, key, cos, sin, running.current.compiler if running.current else EAGER)
    return stock(*args, **kwargs)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.compiler = compiler
        return compiler(_rotated)(x.detach(), cos, sin)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # Detached, it is no view, whose base the compiler would specialise on.
        return ctx.compiler(_rotated_back)(grad.detach(), *ctx.saved_tensors), None, None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = x * cos
    (x1, x2), (out1, out2), (sin1, sin2) = (tensor.chunk(2, dim=-1) for tensor in (x, out, sin))
    out1.addcmul_(x2, sin1, value=-1)
    out2.addcmul_(x1, sin2)
    return out


def _rotated_back(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = grad * cos
    (grad1, grad2), (out1, out2), (sin1, sin2) = (tensor.chunk(2, dim=-1) for tensor in (grad, out, sin))
    out1.addcmul_(grad2, sin2)
    out2.addcmul_(grad1, sin1, value=-1)
    return out
