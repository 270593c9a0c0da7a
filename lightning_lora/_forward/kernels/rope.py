"""Fused rotary position embedding."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_lora._forward.kernels.compiling import EAGER, Compiler
from lightning_lora._forward.kernels.passes import Pass, PassPatch, running
from lightning_lora._system.transformers_internals import with_rotary
from lightning_lora._system.types import AutogradContext

_WIDTHS = (1, 3)  # the heads, and their size


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler = EAGER) -> tuple[Tensor, Tensor]:
    """On (rows, heads, tokens, d_head), where a dimension pairs with the one half a head away."""
    return _Rotation.apply(query, key, cos.unsqueeze(1), sin.unsqueeze(1), compiler)


class FusedRotary(PassPatch):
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
    def forward(
        ctx: AutogradContext, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.compiler = compiler
        return compiler(_rotated, _WIDTHS)(query, key, cos, sin)

    @staticmethod
    def backward(ctx: AutogradContext, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.compiler.is_on:  # in the projections' layout, which they need anyway; each other would be compiled anew
            grad_query, grad_key = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad_query, grad_key))
        return *ctx.compiler(_rotated_back, _WIDTHS)(grad_query, grad_key, *ctx.saved_tensors), None, None, None


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    first, second = sin.chunk(2, dim=-1)
    return _turned(query, cos, first, second, 1), _turned(key, cos, first, second, 1)


def _rotated_back(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    first, second = sin.chunk(2, dim=-1)
    return _turned(query, cos, second, first, -1), _turned(key, cos, second, first, -1)


def _turned(x: Tensor, cos: Tensor, sin1: Tensor, sin2: Tensor, direction: int) -> Tensor:
    out = x * cos
    (x1, x2), (out1, out2) = x.chunk(2, dim=-1), out.chunk(2, dim=-1)
    out1.addcmul_(x2, sin1, value=-direction)
    out2.addcmul_(x1, sin2, value=direction)
    return out
