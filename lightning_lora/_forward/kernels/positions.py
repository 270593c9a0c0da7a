"""Layers whose result depends on more than a token's position in its own row."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_lora._forward.kernels.passes import Pass, RequiredPatch


def is_dynamic_rope(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", None)
    return "dynamic" in (kinds.values() if isinstance(kinds, dict) else [kinds])


class DynamicRopePatch(RequiredPatch):
    """Scales a row by its own length.

    transformers keeps the frequencies of the longest row so far, until a row comes that is shorter than the model's
    positions. A row would then depend on those before it, even on those of the last validation.
    """

    def patched(self, _: Pass, /, x: Tensor, position_ids: Tensor, *args: object, **kwargs: object) -> object:
        first = torch.zeros_like(position_ids[..., :1])
        self.stock(x, first, *args, **kwargs)
        embeddings = self.stock(x, position_ids, *args, **kwargs)
        self.stock(x, first, *args, **kwargs)  # for whoever calls the model next
        return embeddings


def tunes_temperature(module: nn.Module) -> bool:
    """Whether it scales each query by its index in the sequence, as Llama 4's layers without RoPE do."""
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


class TemperaturePatch(RequiredPatch):
    """Such a layer adds its cache's length to each index. The cache that it gets here makes that the position."""

    def patched(self, this_pass: Pass, /, *args: object, **kwargs: object) -> object:
        if this_pass.packing is None:
            return self.stock(*args, **kwargs)
        positions = this_pass.packing.position_ids[0]
        offsets = positions - torch.arange(len(positions), device=positions.device)
        return self.stock(*args, **kwargs | {"cache": _Offsets(offsets)})


@dataclass
class _Offsets:
    """A cache that keeps nothing, and has a length for each token."""

    offsets: Tensor

    def get_seq_length(self, _layer: int) -> Tensor:
        return self.offsets

    def update(self, key: Tensor, value: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return key, value
