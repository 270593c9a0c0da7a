"""Fused experts as one autograd function, with NF4 weights and low-rank updates.

It saves only its input and the up projection's output: never a dequantized weight, nor a full-size update.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._models.experts import routes
from lightning_lora._models.experts.routes import Group
from lightning_lora._models.experts.weights import (
    NF4Experts,
    Reader,
    expert_sizes,
    projection,
    projection_names,
    reader,
    without_adapter,
)
from lightning_lora._models.nf4.linear import flat_input
from lightning_lora._system.devices import matmul_dtype
from lightning_lora._system.transformers_internals import expert_activation
from lightning_lora._system.types import AutogradContext


class ExpertsForward:
    """Takes the place of the experts' own `forward`, once a projection has become a module."""

    def __init__(self, experts: nn.Module) -> None:
        self.experts = experts

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self.experts, hidden_states, top_k_index, top_k_weights)


def set_projection(experts: nn.Module, name: str, layer: nn.Module) -> None:
    delattr(experts, name)
    experts.add_module(name, layer)
    vars(experts)["forward"] = ExpertsForward(experts)


def run_experts(experts: nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` are the router's, each (tokens, choices)."""
    inputs = flat_input(x)
    dtype, layers = matmul_dtype(inputs), [projection(experts, name) for name in projection_names(experts)]
    count, d_model, d_up = expert_sizes(layers[0])
    grouped = routes.has_grouped_products(inputs, (d_model, d_up, expert_sizes(layers[1])[1]))
    is_nf4 = isinstance(without_adapter(layers[0]), NF4Experts)
    decodes = not torch.is_grad_enabled() and chosen.numel() < count
    found = routes.route(chosen, count, dtype, grouped=grouped, by_row=grouped and is_nf4 and decodes)
    row_weights = weights.flatten().float()[found.choices]
    if found.is_real is not None:
        row_weights = row_weights * found.is_real
    factors = [factor for layer in layers for factor in _factors(layer, grouped)]
    tokens = found.choices // chosen.shape[-1]
    out = _Experts.apply(inputs, row_weights, tokens, found.groups, experts, torch.is_grad_enabled(), *factors)
    return out.to(x.dtype).view(x.shape)


def _factors(layer: nn.Module, grouped: bool) -> tuple[Tensor | None, Tensor | None]:
    """A, (experts, rank, d_in), and B, (experts, d_out, rank)."""
    if not getattr(layer, "scale", 0):
        return None, None
    a, b = layer.expert_factors()  # type: ignore[operator]
    if grouped and (spare := -a.shape[1] % routes.ALIGNMENT):
        return F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, spare))
    return a, b


class _Projection(NamedTuple):
    read: Reader
    bias: Tensor | None  # (experts, d_out)
    a: Tensor | None  # times the scale
    b: Tensor | None

    @classmethod
    def of(
        cls, experts: nn.Module, name: str, a: Tensor | None, b: Tensor | None, scale: float, dtype: torch.dtype
    ) -> "_Projection":
        """Made anew for the backward pass, since FSDP2 has gathered the weights anew."""
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        a = None if a is None else a * scale
        parts = (None if part is None else part.to(dtype).contiguous() for part in (bias, a, b))
        return cls(reader(without_adapter(projection(experts, name)), dtype), *parts)

    def forward(self, group: Group, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the input times A."""
        down = out = None
        if self.a is not None and self.b is not None:
            down = group.product(x, self.a[group.experts].mT)
            out = group.product(down, self.b[group.experts].mT)
        out = group.product(x, self.read(group.experts).mT, onto=out)  # in this order, bf16 rounds the sum once
        return out if self.bias is None else out.add_(group.of_rows(self.bias)), down

    def backward(self, group: Group, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input, and of the input times A."""
        grad_down = grad_x = None
        if self.a is not None and self.b is not None:
            grad_down = group.product(grad, self.b[group.experts])
            grad_x = group.product(grad_down, self.a[group.experts])
        return group.product(grad, self.read(group.experts), onto=grad_x), grad_down


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,  # (tokens, d_model)
        weights: Tensor,  # (rows,)
        tokens: Tensor,  # (rows,)
        groups: list[Group],
        experts: nn.Module,
        with_grad: bool,
        *factors: Tensor | None,  # A and B of the up projection, then of the down projection
    ) -> Tensor:
        dtype = matmul_dtype(x)
        ctx.scales = [getattr(projection(experts, name), "scale", 0.0) for name in projection_names(experts)]
        up, down = _projections(experts, factors, ctx.scales, dtype)
        out = x.new_zeros(x.shape, dtype=torch.float32)
        saved: list[Tensor | None] = [None] * 3
        with torch.autocast(x.device.type, enabled=False):
            for group in groups:
                rows = group.rows
                raised, up_low = up.forward(group, x.index_select(0, tokens[rows]).to(dtype))
                lowered, down_low = down.forward(group, expert_activation(experts, raised))
                group.add_to(out, tokens[rows], lowered * weights[rows, None])
                for index, part in enumerate((raised.to(x.dtype), up_low, down_low) if with_grad else ()):
                    saved[index] = _keep(saved[index], part, rows, len(tokens))
        ctx.save_for_backward(x, weights, tokens, *saved, *factors)
        ctx.groups, ctx.experts = groups, experts
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, tokens, all_raised, up_low, down_low, *factors = ctx.saved_tensors
        dtype = matmul_dtype(x)
        up, down = _projections(ctx.experts, factors, ctx.scales, dtype)
        grad_x, grad_weights = x.new_zeros(x.shape, dtype=torch.float32), torch.empty_like(weights)
        grads = {at: factor.new_zeros(factor.shape) for at, factor in enumerate(factors) if factor is not None}
        with torch.autocast(x.device.type, enabled=False):
            for group in ctx.groups:
                rows, experts = group.rows, group.experts
                weight = weights[rows, None]
                with torch.enable_grad():
                    raised = all_raised[rows].to(dtype).detach().requires_grad_()
                    hidden = expert_activation(ctx.experts, raised)

                # The router's weights are applied last, so that their own gradient needs no saved output.
                grad = grad_out.index_select(0, tokens[rows]).to(dtype)
                grad_hidden, grad_low = down.backward(group, grad)
                grad_weights[rows] = (grad_hidden.float() * hidden).sum(1)
                if down.bias is not None:
                    grad_weights[rows] += (grad.float() * group.of_rows(down.bias)).sum(1)
                if grad_low is not None:
                    grads[2][experts] = group.outer(grad_low.mul_(weight), hidden)
                    grads[3][experts] = group.outer((down_low[rows] * weight).to(dtype), grad).mT

                (grad_raised,) = torch.autograd.grad(hidden, raised, grad_hidden.mul_(weight))
                grad_rows, grad_low = up.backward(group, grad_raised.contiguous())
                if grad_low is not None:
                    grads[0][experts] = group.outer(grad_low, x.index_select(0, tokens[rows]).to(dtype))
                    grads[1][experts] = group.outer(up_low[rows], grad_raised).mT
                group.add_to(grad_x, tokens[rows], grad_rows)
        for at in grads.keys() & {0, 2}:
            grads[at].mul_(ctx.scales[at // 2])
        return grad_x.to(x.dtype), grad_weights, None, None, None, None, *map(grads.get, range(len(factors)))


def _projections(
    experts: nn.Module, factors: Sequence[Tensor | None], scales: Sequence[float], dtype: torch.dtype
) -> list[_Projection]:
    parts = zip(projection_names(experts), factors[::2], factors[1::2], scales, strict=True)
    return [_Projection.of(experts, *part, dtype) for part in parts]


def _keep(whole: Tensor | None, part: Tensor | None, rows: slice, count: int) -> Tensor | None:
    """Gathers the groups' results in one tensor, which an allocator can give back whole."""
    if part is None or len(part) == count:
        return part
    whole = part.new_empty(count, part.shape[1]) if whole is None else whole
    whole[rows] = part
    return whole
