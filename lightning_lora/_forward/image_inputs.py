"""What a packed pass with images gives the model beside its tokens. A frozen tower sees each image once."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from lightning_lora._forward.batch import Row, to_device
from lightning_lora._forward.kernels.recompute import recomputed
from lightning_lora._forward.packing import Packing
from lightning_lora._models.modes import evaluating
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.structure import adapter_layers, device_of, saved_modules
from lightning_lora._models.vision import Image, family_of, vision_parts
from lightning_lora._system.attention_backends import without_cudnn_attention
from lightning_lora.errors import UserError

CACHE_BYTES = 2 * 10**9  # in host memory


class ImageFeatures:
    """An image's features are (1 + layers, tokens, hidden): Qwen3-VL also adds some after its first layers."""

    def __init__(self) -> None:
        self._cached = dict[int, Tensor]()
        self._bytes = 0
        self._dtype: torch.dtype | None = None

    def clear(self) -> None:
        self._cached.clear()
        self._bytes = 0

    def of(self, model: Any, images: Sequence[Image], *, checkpointing: bool) -> dict[int, Tensor]:
        """By their keys."""
        distinct = {image.key: image for image in images}
        if self._dtype != base_dtype(model):
            self.clear()
            self._dtype = base_dtype(model)
        if any(map(_may_change, vision_parts(model))):
            self.clear()
            if checkpointing and torch.is_grad_enabled():
                return {key: _recomputed(model, image) for key, image in distinct.items()}
            return {key: _encode(model, image) for key, image in distinct.items()}
        is_all_known = distinct.keys() <= self._cached.keys()
        # An ordinary tensor even in inference mode, since a later training pass may take it.
        with torch.inference_mode(False), nullcontext() if is_all_known else evaluating(model):
            return {key: self._frozen(model, image) for key, image in distinct.items()}

    def _frozen(self, model: Any, image: Image) -> Tensor:
        if image.key in self._cached:
            return self._cached[image.key].to(device_of(model))
        features = _encode(model, image)
        # Epochs go through all images, so to drop an old one for a new one would leave none for its next turn.
        if self._bytes + features.nbytes <= CACHE_BYTES:
            self._cached[image.key] = features.cpu()
            self._bytes += features.nbytes
        return features


_features = WeakKeyDictionary[nn.Module, ImageFeatures]()


def features_of(model: nn.Module) -> ImageFeatures:
    """Training, validation and decoding share them."""
    return _features.setdefault(model, ImageFeatures())


def encoder_outputs(model: Any, features: Sequence[Tensor]) -> dict[str, ModelOutput]:
    """The model's `mm_encoder_outputs`."""
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        raise UserError(f"To give {type(model).__name__} images, upgrade transformers to 5.27 or later.")
    first, *deeper = torch.cat(list(features), dim=1)
    pooled = first[None] if family_of(model).stacks_features else [first]
    return {"image": ModelOutput(pooler_output=pooled, deepstack_features=[[layer] for layer in deeper])}


def image_inputs(model: Any, packing: Packing, *, checkpointing: bool) -> dict[str, object]:
    family, rows = family_of(model), packing.rows
    images = [image for row in rows for image in row.images]
    by_key = features_of(model).of(model, images, checkpointing=checkpointing)
    parts = [_own_features(row, shared, by_key) for row, shared in zip(rows, packing.shared, strict=True) if row.images]
    inputs: dict[str, object] = {}
    if any(part.shape[1] for part in parts):  # or all images come after their rows' last loss
        inputs["mm_encoder_outputs"] = encoder_outputs(model, parts)
    if family.has_grid_positions:
        own = [_grid_positions(model, row)[:, shared:] for row, shared in zip(rows, packing.shared, strict=True)]
        inputs["position_ids"] = to_device(np.concatenate(own, axis=1), device_of(model))[:, None]
    return inputs


def _may_change(part: nn.Module) -> bool:
    """An adapter that is frozen can still be turned off, or loaded anew."""
    return bool(adapter_layers(part) or saved_modules(part)) or any(one.requires_grad for one in part.parameters())


def _recomputed(model: Any, image: Image) -> Tensor:
    """The pixels are an argument, so that the generator of their device is restored for any dropout."""
    return recomputed(lambda _: _encode(model, image), image.inputs["pixel_values"].to(device_of(model)))


def _encode(model: Any, image: Image) -> Tensor:
    device = device_of(model)
    inputs = {name: tensor.to(device) for name, tensor in image.inputs.items()}
    with without_cudnn_attention():
        output = model.base_model.get_image_features(**inputs, return_dict=True)
    layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat(list(layer)).reshape(image.tokens, -1) for layer in layers])


def _own_features(row: Row, shared: int, by_key: dict[int, Tensor]) -> Tensor:
    """For the placeholders after the row's shared prefix. The row may have been cut before some."""
    is_image = row.is_image
    whole = torch.cat([by_key[image.key] for image in row.images], dim=1)
    return whole[:, int(is_image[:shared].sum()) : int(is_image.sum())]


def _grid_positions(model: Any, row: Row) -> np.ndarray:
    """(3, tokens). Given any position ids, the model would not compute these."""
    ids = torch.from_numpy(row.ids)[None]
    if not row.images:
        return np.tile(np.arange(len(row.ids)), (3, 1))
    grids = torch.cat([image.inputs["image_grid_thw"].cpu() for image in row.images])
    kinds = torch.from_numpy(row.is_image)[None].int()
    positions, _ = model.base_model.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=grids)
    return positions[:, 0].numpy()
