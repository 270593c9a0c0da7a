"""Frozen embeddings or a frozen head that come with an adapter, and take the place of the base's.

PEFT stores them where the head has LoRA or the vocabulary was resized. Only those that differ from the base are kept.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_lora._adapters.base import TrainedPart
from lightning_lora._models.vocabulary import vocabulary_layers

_IS_REPLACED = "has_stored_weights"


@dataclass(frozen=True)
class StoredWeights(TrainedPart):
    weights: Mapping[str, Tensor]

    def tensors(self) -> Mapping[str, Tensor]:
        return self.weights

    def disabled(self) -> AbstractContextManager[None]:
        """They stay, as in PEFT: the base's own are no longer in memory."""
        return nullcontext()

    def beyond_lora(self, path: str) -> str:
        return f"all of {path}"


def own_weights(layer: nn.Module) -> dict[str, nn.Parameter]:
    """The weight and any bias, under any adapter."""
    return dict(getattr(layer, "base_layer", layer).named_parameters(recurse=False))


def stored_weights(model: nn.Module) -> dict[str, dict[str, nn.Parameter]]:
    return {path: own_weights(layer) for path, layer in vocabulary_layers(model).items() if _IS_REPLACED in vars(layer)}


@torch.no_grad()
def replace_weights(layer: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, own in own_weights(layer).items():
        if name in weights and not torch.equal(own.to(weights[name]), weights[name].to(own.dtype).to(weights[name])):
            own.copy_(weights[name])
            vars(layer)[_IS_REPLACED] = True
