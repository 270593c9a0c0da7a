"""The LoRA layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightning_lora._devices import product_dtype
from lightning_lora.model._nf4 import NF4Linear, flat_input

LINEAR_TYPES = (nn.Linear, Conv1D, NF4Linear)
_PLAIN_FORWARDS = tuple(kind.forward for kind in LINEAR_TYPES)


def lora_scale(rank: int, alpha: float, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


def features(layer: Any) -> tuple[int, int]:
    """(d_in, d_out) of any of the linear types."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def is_plain_product(layer: Any) -> bool:
    """Whether the layer is only a product with a frozen weight and bias, so that we may compute it in its stead."""
    return (
        type(layer).forward in _PLAIN_FORWARDS
        and "forward" not in vars(layer)
        and (isinstance(layer, NF4Linear) or not layer.weight.requires_grad)
        and (layer.bias is None or not layer.bias.requires_grad)
    )


class LoRALinear(nn.Module):
    """`base(x) + scale * B(A(dropout(x)))`, with A and B in fp32 under PEFT's names."""

    def __init__(
        self,
        base: nn.Module,
        rank: int,
        alpha: float,
        *,
        dropout: float = 0.0,
        rslora: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.base_layer: Any = base
        self.in_features, self.out_features = features(base)
        self.rank, self.alpha, self.dropout, self.rslora = rank, alpha, dropout, rslora
        self.scale = lora_scale(rank, alpha, rslora)
        device = self.weight.device
        bound = self.in_features**-0.5
        # Drawn on the CPU, so that a seed gives the same adapter on every device.
        a = torch.empty(rank, self.in_features, dtype=torch.float32, device="meta" if device.type == "meta" else "cpu")
        self.lora_A = _Matrix(a.uniform_(-bound, bound, generator=generator).to(device))
        self.lora_B = _Matrix(torch.zeros(self.out_features, rank, dtype=torch.float32, device=device))
        self.train(base.training)

    @property
    def weight(self) -> Tensor:
        """The base's weight: some architectures read its dtype or device."""
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    @property
    def is_conv1d(self) -> bool:
        return isinstance(self.base_layer, Conv1D) or getattr(self.base_layer, "from_conv1d", False)

    def forward(self, x: Tensor, *, gate: Tensor | None = None, activation: Any = None) -> Tensor:
        """With a gate, the layer's input is `activation(gate) * x`."""
        a, b = self.lora_A.weight, self.lora_B.weight
        if not is_plain_product(self.base_layer):
            x = x if gate is None else activation(gate) * x
            out, dropped = self.base_layer(x), F.dropout(x.float(), self.dropout, self.training)
            return (out + F.linear(F.linear(dropped, a), b) * self.scale).to(out.dtype)
        out = _LoRAProduct.apply(flat_input(x), None if gate is None else flat_input(gate), a, b, self, activation)
        return out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}, dropout={self.dropout}"


class _Matrix(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


class _LoRAProduct(torch.autograd.Function):
    """Saves its input once, and never a dequantized weight or a gated input, both of which are quick to make again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, a: Tensor, b: Tensor, layer: Any, activation: Any) -> Tensor:
        work, base, dropout = product_dtype(x), layer.base_layer, layer.dropout if layer.training else 0.0
        with torch.autocast(x.device.type, enabled=False):
            wide = (x if gate is None else activation(gate) * x).to(work)  # (tokens, d_in)
            keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
            scale = layer.scale / (1 - dropout)
            down = ((wide if keep is None else wide * keep) @ a.to(work).T).mul_(scale)  # (tokens, rank)
            out = F.linear(down, b.to(work), None if base.bias is None else base.bias.to(work))  # (tokens, d_out)
            out.addmm_(wide, base_weight(base, work).T)  # onto the adapter's output, so that bf16 rounds the sum once
        ctx.save_for_backward(x, gate, a, b, down, keep)
        ctx.base, ctx.scale, ctx.activation = base, scale, activation
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, a, b, down, keep = ctx.saved_tensors
        work, whole, grad_x, grad_gate = down.dtype, x, None, None
        with torch.autocast(x.device.type, enabled=False):
            if gate is not None:
                with torch.enable_grad():
                    opened = ctx.activation(gate := gate.detach().requires_grad_())
                whole = opened * x
            grad = grad.to(work)  # (tokens, d_out)
            grad_down = (grad @ b.to(work)).mul_(ctx.scale)  # (tokens, rank)
            grad_a = grad_down.T @ (whole if keep is None else whole * keep).to(work)
            grad_b = (down.T @ grad).T  # the product is quicker this way round
            del whole
            if any(ctx.needs_input_grad[:2]):
                grad_x = grad_down @ a.to(work)
                if keep is not None:
                    grad_x.mul_(keep)
                grad_x = grad_x.addmm_(grad, base_weight(ctx.base, work)).to(x.dtype)
                if gate is not None:
                    (grad_gate,) = torch.autograd.grad(opened, gate, grad_x * x)
                    grad_x.mul_(opened)
        return grad_x, grad_gate, grad_a.to(a.dtype), grad_b.to(b.dtype), None, None


def base_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """(d_out, d_in)"""
    if isinstance(base, NF4Linear):
        return base.dequantize(dtype)
    weight = base.weight.to(dtype)
    return weight.T if isinstance(base, Conv1D) else weight
