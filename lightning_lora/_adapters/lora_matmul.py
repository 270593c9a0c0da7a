"""The products of LoRA layers that take the same input, as one autograd function.

An adapter's matmuls are too thin to keep a processor busy, so their time goes into reading the input and writing its
gradient. Layers that run together, such as q, k and v, do each once. Every scale rides on a matmul's own factors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._adapters.gate import Gate
from lightning_lora._models.structure import base_weight
from lightning_lora._system.buffers import reused
from lightning_lora._system.devices import in_dtype, matmul_dtype
from lightning_lora._system.products import add_linear_, add_linear_backward_, linear
from lightning_lora._system.types import AutogradContext


class Projection(NamedTuple):
    base_layer: nn.Module
    bias: Tensor | None
    scale: float


class Normalized(NamedTuple):
    """The input is `source * scale * (offset + weight)`. An RMSNorm has saved those, so it is not saved again."""

    source: Tensor  # (..., d_in)
    scale: Tensor  # (..., 1)
    weight: Tensor  # (d_in,)
    offset: int


class Products(NamedTuple):
    projections: Sequence[Projection]
    dropout: float  # with one mask for all
    gate: Gate | None = None
    normalized: Normalized | None = None

    @property
    def adds_base_apart(self) -> bool:
        """Recomputing a block stops once it has saved all that it needs: then, before its last large product."""
        return self.gate is not None and self.gate.is_recomputed


def lora_matmul(x: Tensor, gate: Tensor | None, products: Products, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    """`x` and `gate` are (..., d_in). `matrices` are each layer's A, and then each layer's B."""
    if not torch.is_grad_enabled() and not any(projection.scale for projection in products.projections):
        return _base_alone(x, gate, products)
    outputs = _LoRAMatmul.apply(x, gate, products, *matrices)
    return [in_dtype(_AddBase.apply(*outputs, products), x.dtype)] if products.adds_base_apart else outputs


def _base_alone(x: Tensor, gate: Tensor | None, products: Products) -> list[Tensor]:
    """For adapters that are turned off."""
    dtype = matmul_dtype(x)
    inputs = in_dtype(x if products.gate is None or gate is None else products.gate.forward(gate, x), dtype)
    outputs = []
    for base_layer, bias, _ in products.projections:
        out = linear(inputs, base_weight(base_layer, dtype), None if bias is None else in_dtype(bias, dtype))
        outputs.append(in_dtype(out, x.dtype))
    return outputs


class _LoRAMatmul(torch.autograd.Function):
    """Saves its input once, and never a dequantized weight or a gated input, which are both cheap to recompute."""

    @staticmethod
    def forward(
        ctx: AutogradContext, x: Tensor, gate: Tensor | None, products: Products, *matrices: Tensor
    ) -> tuple[Tensor, ...]:
        projections, dropout, gating, normalized = products
        dtype, ranks = matmul_dtype(x), [a.shape[0] for a in matrices[: len(projections)]]
        a_stack, *b_list = _operands(matrices[: len(ranks)], matrices[len(ranks) :], dtype)
        inputs = in_dtype(x if gating is None or gate is None else gating.forward(gate, x), dtype)
        flat, is_apart = _flat(inputs), products.adds_base_apart
        keep = torch.empty_like(flat, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
        down = F.linear(flat if keep is None else flat * keep, a_stack)  # (tokens, ranks)
        outputs = []
        for projection, part, b in zip(projections, _parts(down, ranks, 1), b_list, strict=True):
            out = reused((part.shape[0], b.shape[0]), dtype)
            if projection.bias is None:
                out = torch.mm(part, b.t(), out=out)
            else:
                alpha = projection.scale / (1 - dropout)
                out = torch.addmm(in_dtype(projection.bias, dtype), part, b.t(), alpha=alpha, out=out)
            outputs.append(out if is_apart else in_dtype(_add_base_(out, flat, projection, dropout), x.dtype))
        if x.ndim != 2:  # detached, or autograd would forbid changing these views in place
            outputs = [out.view(*x.shape[:-1], out.shape[1]).detach() for out in outputs]

        source, scale, weight, ctx.offset = normalized or (x, None, None, 0)
        ctx.save_for_backward(source, scale, weight, gate, down, keep, a_stack, *b_list)
        ctx.projections, ctx.dropout, ctx.gating, ctx.ranks = projections, dropout, gating, ranks
        if not is_apart:
            return tuple(outputs)
        ctx.mark_non_differentiable(flat)
        ctx.set_materialize_grads(False)
        return outputs[0], flat

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_autocast_enabled(device := grad_outputs[0].device.type):
            with torch.autocast(device, enabled=False):
                return _LoRAMatmul.backward(ctx, *grad_outputs)
        x, scale, weight, gate, down, keep, a_stack, *b_list = ctx.saved_tensors
        dtype, ranks = down.dtype, ctx.ranks
        grads = [_flat(in_dtype(grad, dtype)) for grad in grad_outputs[: len(ranks)]]  # each (tokens, d_out)

        grad_down, grad_b = torch.empty_like(down), []
        parts = zip(ctx.projections, grads, b_list, _parts(down, ranks, 1), _parts(grad_down, ranks, 1), strict=True)
        for projection, grad, b, part, grad_part in parts:
            alpha = projection.scale / (1 - ctx.dropout)
            _product_into(grad_part, grad, b, alpha)
            grad_b.append(torch.addmm(b, grad.t(), part, beta=0, alpha=alpha))

        grad_x = grad_gate = None
        if ctx.needs_input_grad[0] or ctx.needs_input_grad[1]:
            grad_x = torch.mm(grad_down, a_stack)
            if keep is not None:
                grad_x.mul_(keep)
            for projection, grad in zip(ctx.projections, grads, strict=True):
                add_linear_backward_(grad_x, grad, base_weight(projection.base_layer, dtype))
            grad_x = in_dtype(grad_x, x.dtype).view(x.shape)
        if gate is not None and grad_x is None:
            x = ctx.gating.forward(gate, x)
        elif gate is not None:
            x, grad_gate, grad_x = ctx.gating.backward(grad_x, gate, x)

        if scale is not None:
            grad_down.mul_(_flat(scale))
        grad_stack = torch.mm(grad_down.t(), in_dtype(_flat(x) if keep is None else _flat(x) * keep, dtype))
        grad_stack, *grad_b = _cast_together([grad_stack, *grad_b], torch.float32)
        if weight is not None:
            grad_stack.addcmul_(grad_stack, weight) if ctx.offset else grad_stack.mul_(weight)
        return grad_x, grad_gate, None, *_parts(grad_stack, ranks, 0), *grad_b


class _AddBase(torch.autograd.Function):
    """Ends the forward pass of a gated `_LoRAMatmul`, whose backward pass covers both."""

    @staticmethod
    def forward(ctx: AutogradContext, update: Tensor, inputs: Tensor, products: Products) -> Tensor:
        ctx.mark_dirty(update)
        _add_base_(_flat(update), inputs, products.projections[0], products.dropout)
        return update

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


def _add_base_(update: Tensor, inputs: Tensor, projection: Projection, dropout: float) -> Tensor:
    """In this order, bf16 rounds the sum once. An update without a bias is yet to be scaled."""
    beta = projection.scale / (1 - dropout) if projection.bias is None else 1
    return add_linear_(update, inputs, base_weight(projection.base_layer, inputs.dtype), beta)


def _product_into(out: Tensor, left: Tensor, right: Tensor, alpha: float) -> None:
    """On MPS, a matmul may write nothing into a slice. Only CUDA gains by the launch that this saves."""
    if out.is_cuda or out.is_meta:
        torch.addmm(out, left, right, beta=0, alpha=alpha, out=out)
    else:
        out.copy_(torch.addmm(out, left, right, beta=0, alpha=alpha))


def _operands(a_list: Sequence[Tensor], b_list: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """All the A matrices as one, (ranks, d_in), and then each B."""
    if len(a_list) == 1:
        return in_dtype(a_list[0], dtype), in_dtype(b_list[0], dtype)
    if a_list[0].dtype == dtype:
        return torch.cat(tuple(a_list)), *b_list
    shapes = [(sum(a.shape[0] for a in a_list), a_list[0].shape[1]), *(b.shape for b in b_list)]
    return _through_one_buffer([*a_list, *b_list], shapes, dtype)


def _cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if len(tensors) <= 2 or tensors[0].dtype == dtype:
        return [in_dtype(tensor, dtype) for tensor in tensors]
    return _through_one_buffer(tensors, [tensor.shape for tensor in tensors], dtype)


def _through_one_buffer(
    matrices: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> list[Tensor]:
    """Two kernel launches, however many matrices there are."""
    flat = torch.cat([matrix.reshape(-1) for matrix in matrices]).to(dtype)
    parts = flat.split_with_sizes([rows * columns for rows, columns in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _parts(tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return (tensor,) if len(sizes) == 1 else tensor.split_with_sizes(sizes, dim)
