"""Convolution, state-space and linear-attention layers in a packed pass.

transformers takes row boundaries for some of these mixers, but only its GPU kernels read them. So the mixer is given
the rows apart, in batches of similar length, and the rest of its block stays packed.
"""

import torch
from torch import Tensor, nn

from lightning_lora._adapters.base import AdapterLayer
from lightning_lora._forward.kernels.passes import Pass, PassPatch, Regrouped, RequiredPatch
from lightning_lora._forward.packing import Batches, gather_tokens
from lightning_lora._models.structure import LINEAR_TYPES

# A batch's tokens, over those of its rows. A GPU gains more from fewer calls than it loses to padding.
_MAX_PADDING_ON_CPU, _MAX_PADDING = 1.1, 1.25


def mixer_patches(mixer: nn.Module) -> list[PassPatch]:
    layers = [child for child in mixer.children() if isinstance(child, (AdapterLayer, *LINEAR_TYPES))]
    return [_MixerPatch(mixer), *map(_PackedProjection, layers)]


class _MixerPatch(RequiredPatch):
    """The batches are padded on the right, where a causal mixer's real tokens never see it."""

    def patched(self, this_pass: Pass, /, *args: object, **kwargs: object) -> object:
        packing, is_regrouped = this_pass.packing, this_pass.mixer_input is not None
        if packing is None or len(packing.lengths) == 1 or is_regrouped:
            return self.stock(*args, **kwargs)
        batches = packing.batches(_MAX_PADDING_ON_CPU if packing.input_ids.is_cpu else _MAX_PADDING)
        given: dict[int | str, object] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        per_token = {
            name: value
            for name, value in given.items()
            if isinstance(value, Tensor) and value.shape[:2] == packing.input_ids.shape
        }
        parts = {name: _regroup(value, batches) for name, value in per_token.items()}
        states = next(iter(per_token))
        this_pass.mixer_input = regrouped = Regrouped(per_token[states], batches, parts[states])

        outputs = []
        for number in range(len(batches.places)):
            regrouped.number = number
            own = given | {name: part[number] for name, part in parts.items()}
            outputs.append(self.stock(*(own[i] for i in range(len(args))), **{name: own[name] for name in kwargs}))
        this_pass.mixer_input = None

        if isinstance(outputs[0], tuple):
            return tuple(_pack(list(each), batches) for each in zip(*outputs, strict=True))
        return _pack(outputs, batches)


class _PackedProjection(PassPatch):
    """On each linear layer of a mixer. One that is given the mixer's input runs once, on the packed sequence."""

    def patched(self, this_pass: Pass, /, x: Tensor, **kwargs: object) -> Tensor:
        regrouped = this_pass.mixer_input
        if regrouped is None or x is not regrouped.inputs[regrouped.number] or kwargs:
            return self.stock(x, **kwargs)
        if self.module not in regrouped.projected:
            regrouped.projected[self.module] = _regroup(self.stock(regrouped.packed), regrouped.batches)
        return regrouped.projected[self.module][regrouped.number]


MIXER_PATCHES = (_MixerPatch, _PackedProjection)


def _regroup(packed: Tensor, batches: Batches) -> list[Tensor]:
    """(1, tokens, ...) to (rows, longest, ...) for each batch."""
    gathered = gather_tokens(packed.squeeze(0), 0, torch.cat([places.flatten() for places in batches.places]))
    parts = gathered.split([places.numel() for places in batches.places])
    return [part.unflatten(0, places.shape) for part, places in zip(parts, batches.places, strict=True)]


def _pack(outputs: list[Tensor | None], batches: Batches) -> Tensor | None:
    """The reverse. None for an output that is not per token, such as a final state."""
    flat = [
        output.flatten(0, 1)
        for output, places in zip(outputs, batches.places, strict=True)
        if isinstance(output, Tensor) and output.shape[:2] == places.shape
    ]
    return torch.cat(flat).index_select(0, batches.outputs)[None] if len(flat) == len(outputs) else None
