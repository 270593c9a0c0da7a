"""The output head, apart from the model, so that it can be applied to a few positions at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora._models.linear import is_plain_linear

_SCALE_KEYS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


@dataclass(frozen=True)
class Head:
    """`cap * tanh(scale * layer(hidden) / cap)`, or without the cap."""

    layer: nn.Linear
    scale: float = 1.0
    cap: float | None = None

    def finish_(self, raw: Tensor) -> Tensor:
        """From the layer's output to the model's logits, in place."""
        if self.cap is not None:
            return raw.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return raw if self.scale == 1 else raw.mul_(self.scale)


def identify_head(layer: Any, config: Any, raw: Tensor, logits: Tensor) -> Head | None:
    """The head that turns `raw` into `logits`, among those that the config's numbers could stand for."""
    if not isinstance(layer, nn.Linear) or not is_plain_linear(layer) or raw.shape != logits.shape:
        return None

    def numbers(keys: tuple[str, ...]) -> list[float]:
        return [float(value) for key in keys if isinstance(value := getattr(config, key, None), int | float) and value]

    for scale in [1.0, *(s for number in numbers(_SCALE_KEYS) for s in (number, 1 / number))]:
        for cap in [None, *numbers(_CAP_KEYS)]:
            head = Head(layer, scale, cap)
            if torch.allclose(head.finish_(raw.clone()), logits.float(), rtol=1e-5, atol=1e-5):
                return head
    return None


@contextmanager
def head_input(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Collect what the model gives its head, and let the head itself see one position only."""
    taken: list[Tensor] = []

    def take(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        taken.append(args[0])
        return args[0][:, :1].detach()

    with layer.register_forward_pre_hook(take):
        yield taken
