"""The LM head apart from the model, so that it can be applied to a few positions at a time."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lightning_lora._adapters.tokens import TokenRows, rows_in_use
from lightning_lora._forward.kernels.passes import Pass, PassPatch
from lightning_lora._models.structure import is_plain_linear

_SCALE_KEYS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


@dataclass(frozen=True)
class LMHead:
    """`cap * tanh(scale * layer(hidden) / cap)`, or without the cap."""

    layer: nn.Linear
    scale: float = 1.0
    cap: float | None = None

    @property
    def is_intact(self) -> bool:
        """False once the caller has unfrozen the layer or replaced its `forward`."""
        frozen = not any(parameter.requires_grad for parameter in self.layer.parameters(recurse=False))
        return frozen and isinstance(self.layer.forward, HeadPatch)

    @property
    def token_rows(self) -> TokenRows | None:
        """Those that take the place of some of the layer's own."""
        return rows_in_use(self.layer)

    def scale_and_cap_(self, raw: Tensor) -> Tensor:
        """From the layer's output to the model's logits, in place."""
        return scale_and_cap_(raw, self.scale, self.cap)


def scale_and_cap_(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is not None:
        return raw.mul_(scale / cap).tanh_().mul_(cap)
    return raw if scale == 1 else raw.mul_(scale)


def identify_head(layer: nn.Linear, config: PreTrainedConfig, raw: Tensor, logits: Tensor) -> LMHead | None:
    """The head that turns `raw` into `logits`, among those that the config's numbers could stand for."""
    if not is_plain_linear(layer) or raw.shape != logits.shape:
        return None

    def numbers(keys: tuple[str, ...]) -> list[float]:
        values = (getattr(config, key, None) for key in keys)
        return [float(value) for value in values if value and isinstance(value, int | float)]

    scales = [scale for number in numbers(_SCALE_KEYS) for scale in (number, 1 / number)]
    for scale in [1.0, *scales]:
        for cap in [None, *numbers(_CAP_KEYS)]:
            head = LMHead(layer, scale, cap)
            if torch.allclose(head.scale_and_cap_(raw.clone()), logits.float(), rtol=1e-5, atol=1e-5):
                return head
    return None


class HeadPatch(PassPatch):
    """Keeps the head's input for the chunked loss, and gives the model stand-in logits for one position."""

    def patched(self, this_pass: Pass, /, hidden: Tensor) -> Tensor:
        if this_pass.head is not self.module:
            return self.stock(hidden)
        if this_pass.head_input is None:
            this_pass.head_input = hidden
        return hidden.new_zeros(len(hidden), 1, len(cast(Tensor, self.module.weight)))
