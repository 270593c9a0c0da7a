"""The memory that images add: the vision tower's activations, and the features that are kept."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from lightning_lora._forward.image_inputs import CACHE_BYTES
from lightning_lora._models.structure import embedding_weight
from lightning_lora._models.vision import family_of

_STATES_IN_A_BLOCK = 8  # of the tower's width
_STATES_IN_AN_MLP = 2


@dataclass(frozen=True)
class ImageTokens:
    """The placeholders in a run's data."""

    total: int
    largest: int  # for one image
    share: float  # of all tokens


@dataclass(frozen=True)
class TowerEstimate:
    """In bytes."""

    temporary: float  # while one block runs on the largest image
    saved: float  # for the backward pass, per token of a pass; 0 for a frozen tower
    saved_of_one: float  # the same for the largest image, which is all that checkpointing holds
    cache: int

    @classmethod
    def of(cls, model: Any, tokens: ImageTokens, dtype: torch.dtype, *, is_trained: bool) -> Self:
        tower, family = model.config.vision_config, family_of(model)
        widths = _STATES_IN_A_BLOCK * tower.hidden_size + _STATES_IN_AN_MLP * tower.intermediate_size
        block = family.patches_in_a_token(model.config) * widths * dtype.itemsize
        at_once = tokens.largest
        if family.has_tiles:
            at_once = (tower.image_size // tower.patch_size) ** 2 // family.patches_in_a_token(model.config)
        if is_trained:
            whole = block * (getattr(tower, "depth", None) or tower.num_hidden_layers)
            return cls(block * at_once, whole * tokens.share, whole * at_once, 0)
        layers = 1 + len(getattr(tower, "deepstack_visual_indexes", ()))
        cache = tokens.total * layers * embedding_weight(model).shape[1] * dtype.itemsize
        return cls(block * at_once, 0, 0, min(cache, CACHE_BYTES))

    def beside(self, decoder: float, tokens: int, *, checkpointing: bool) -> float:
        """With the `decoder`'s activations, which come after the tower has run."""
        saved = self.saved_of_one if checkpointing else max(self.saved * tokens, self.saved_of_one)
        return saved + max(self.temporary, decoder)
