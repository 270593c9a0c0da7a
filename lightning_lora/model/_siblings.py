"""Adapted layers that take the same input, such as q, k and v, computed together.

An adapter's products are too thin to keep a processor busy, so their time goes into reading the input and writing its
gradient. Together, the layers do each once.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._devices import product_dtype
from lightning_lora.model._lora import LoRALinear, base_weight, is_plain_product
from lightning_lora.model._nf4 import flat_input
from lightning_lora.model._swaps import Swap, swapped


def joined(*layers: Any) -> AbstractContextManager[None]:
    """The first layer then computes all. The others take their result, if they are given the very same input."""
    ours = [layer for layer in layers if isinstance(layer, LoRALinear) and "forward" not in vars(layer)]
    ours = [layer for layer in ours if is_plain_product(layer.base_layer) and not (layer.training and layer.dropout)]
    if len(ours) < 2 or len({layer.in_features for layer in ours}) > 1:
        return nullcontext()
    siblings = _Siblings(ours)
    return swapped(Swap(layer, "forward", partial(siblings.forward, layer)) for layer in ours)


class _Siblings:
    def __init__(self, layers: Sequence[LoRALinear]) -> None:
        self._layers = layers
        self._ready: dict[LoRALinear, tuple[Tensor, Tensor]] = {}

    def forward(self, layer: LoRALinear, x: Tensor) -> Tensor:
        given, out = self._ready.pop(layer, (None, x))
        if given is x:
            return out
        if layer is not self._layers[0]:
            return LoRALinear.forward(layer, x)
        matrices = [matrix.weight for part in self._layers for matrix in (part.lora_A, part.lora_B)]
        first, *rest = (out.view(*x.shape[:-1], -1) for out in _Products.apply(flat_input(x), self._layers, *matrices))
        self._ready = {part: (x, out) for part, out in zip(self._layers[1:], rest, strict=True)}
        return first


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Sequence[LoRALinear], *matrices: Tensor) -> tuple[Tensor, ...]:
        work, outs = product_dtype(x), []
        with torch.autocast(x.device.type, enabled=False):
            wide = x.to(work)  # (tokens, d_in)
            down = wide @ _stacked(layers, matrices, work).T  # (tokens, all ranks)
            for layer, part, b in zip(
                layers, down.split([layer.rank for layer in layers], 1), matrices[1::2], strict=True
            ):
                out = F.linear(part, b.to(work), None if layer.bias is None else layer.bias.to(work))
                outs.append(out.addmm_(wide, base_weight(layer.base_layer, work).T).to(x.dtype))
        ctx.save_for_backward(x, down, *matrices)
        ctx.layers = layers
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, down, *matrices = ctx.saved_tensors
        layers, work, ranks = ctx.layers, down.dtype, [layer.rank for layer in ctx.layers]
        with torch.autocast(x.device.type, enabled=False):
            wide = [grad.to(work) for grad in grads]
            grad_down = torch.cat([grad @ b.to(work) for grad, b in zip(wide, matrices[1::2], strict=True)], dim=1)
            grad_as = (grad_down.T @ x.to(work)).float().split(ranks)
            results = []
            for layer, grad_a, part, grad in zip(layers, grad_as, down.split(ranks, 1), wide, strict=True):
                results += [grad_a * layer.scale, (part.T @ grad).T.float()]
            grad_x = None
            if ctx.needs_input_grad[0]:
                grad_x = grad_down @ _stacked(layers, matrices, work)
                for layer, grad in zip(layers, wide, strict=True):
                    grad_x.addmm_(grad, base_weight(layer.base_layer, work))
        return None if grad_x is None else grad_x.to(x.dtype), None, *results


def _stacked(layers: Sequence[LoRALinear], matrices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The A matrices with their scales, (all ranks, d_in)."""
    return torch.cat([a * layer.scale for layer, a in zip(layers, matrices[::2], strict=True)]).to(dtype)
