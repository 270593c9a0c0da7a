"""Adapted layers that take the same input, such as q, k and v, computed together.

An adapter's products are too thin to keep a processor busy, so their time goes into reading the input and writing its
gradient. Together, the layers do each once.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from lightning_lora._adapters.lora import LoRALinear, lora_linears
from lightning_lora._forward.kernels.patching import Swap, swapped
from lightning_lora._models.linear import is_plain_linear


def joined(*layers: Any) -> AbstractContextManager[None]:
    """The first layer then computes all. The others take their result, if they are given the very same input."""
    ours = [layer for layer in layers if isinstance(layer, LoRALinear) and "forward" not in vars(layer)]
    ours = [layer for layer in ours if is_plain_linear(layer.base_layer) and not (layer.training and layer.dropout)]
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
        first, *rest = lora_linears(x, self._layers)
        self._ready = {part: (x, out) for part, out in zip(self._layers[1:], rest, strict=True)}
        return first
