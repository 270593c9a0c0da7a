"""How each family of vision-language models takes its images. A batch from its processor is cut into single images."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

Inputs = Mapping[str, Tensor]
_Split = Callable[[Any, Inputs], Iterator[tuple[Inputs, int]]]  # from the model's config: each image, and its tokens


@dataclass(frozen=True, eq=False)
class Image:
    """Where a processor cuts a picture into tiles, each tile is one."""

    inputs: Inputs  # the arguments of the model's `get_image_features`, for this one alone
    tokens: int  # how many placeholders stand for it
    placeholder: int  # their id
    known_key: int | None = None  # one that needs no pixels

    @cached_property
    def key(self) -> int:
        """Negative, so that it is no token's id."""
        if self.known_key is not None:
            return self.known_key
        digest = hashlib.blake2b(digest_size=8)
        for tensor in self.inputs.values():
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        return -1 - (int.from_bytes(digest.digest()) >> 1)


def _tiles(config: Any, batch: Inputs) -> Iterator[tuple[Inputs, int]]:
    """Tiles of zeros fill a row up to the batch's most."""
    side = config.vision_config.image_size // config.vision_config.patch_size
    names = [name for name in ("pixel_values", "pixel_attention_mask") if batch.get(name) is not None]
    for tile in zip(*(batch[name].flatten(0, 1) for name in names), strict=True):
        if tile[0].any():
            yield (
                {name: one[None, None] for name, one in zip(names, tile, strict=True)},
                side**2 // config.scale_factor**2,
            )


def _grids(config: Any, batch: Inputs) -> Iterator[tuple[Inputs, int]]:
    grids = batch["image_grid_thw"]
    for patches, grid in zip(batch["pixel_values"].split(grids.prod(-1).tolist()), grids, strict=True):
        tokens = len(patches) // config.vision_config.spatial_merge_size**2
        yield {"pixel_values": patches, "image_grid_thw": grid[None]}, tokens


def _squares(config: Any, batch: Inputs) -> Iterator[tuple[Inputs, int]]:
    for pixels in batch["pixel_values"]:
        yield {"pixel_values": pixels[None]}, config.mm_tokens_per_image


def _pooled_patches(config: Any) -> int:
    return (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // config.mm_tokens_per_image


def _padded_patches(config: Any, batch: Inputs) -> Iterator[tuple[Inputs, int]]:
    for patches, places in zip(batch["pixel_values"], batch["image_position_ids"], strict=True):
        tokens = int((places != -1).all(-1).sum()) // config.vision_config.pooling_kernel_size**2
        yield {"pixel_values": patches[None], "image_position_ids": places[None]}, tokens


def _padded_pixels(config: Any, batch: Inputs) -> Iterator[tuple[Inputs, int]]:
    step = config.vision_config.patch_size * config.spatial_merge_size
    for pixels, size in zip(batch["pixel_values"], torch.as_tensor(batch["image_sizes"]), strict=True):
        height, width = size.tolist()
        inputs = {"pixel_values": pixels[None, :, :height, :width], "image_sizes": size[None]}
        yield inputs, (height // step) * (width // step)


@dataclass(frozen=True)
class Family:
    split: _Split
    parts: tuple[str, ...]  # the tower and the projector, in the model's backbone
    patches_in_a_token: Callable[[Any], int]  # from the model's config
    needs: str | None = None  # in a batch, beside `pixel_values`
    has_grid_positions: bool = False  # M-RoPE: an image's tokens are placed by line and column
    stacks_features: bool = False  # the model takes them as one tensor, and not as a list
    token_types: str | None = None  # the model's argument that marks an image's tokens
    has_tiles: bool = False  # the tower sees a photo in parts of one size


_SMOLVLM = Family(_tiles, ("vision_model", "connector"), lambda config: config.scale_factor**2, has_tiles=True)
_QWEN = Family(
    _grids,
    ("visual",),
    lambda config: config.vision_config.spatial_merge_size**2,
    "image_grid_thw",
    has_grid_positions=True,
    token_types="mm_token_type_ids",
)
_FAMILIES = {
    "smolvlm": _SMOLVLM,
    "idefics3": _SMOLVLM,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": Family(
        _squares,
        ("vision_tower", "multi_modal_projector"),
        _pooled_patches,
        stacks_features=True,
        token_types="token_type_ids",
    ),
    "gemma4": Family(
        _padded_patches,
        ("vision_tower", "embed_vision"),
        lambda config: config.vision_config.pooling_kernel_size**2,
        "image_position_ids",
        token_types="mm_token_type_ids",
    ),
    "mistral3": Family(
        _padded_pixels,
        ("vision_tower", "multi_modal_projector"),
        lambda config: config.spatial_merge_size**2,
        "image_sizes",
    ),
}


def takes_images(config: PreTrainedConfig) -> bool:
    return config.model_type in _FAMILIES and getattr(config, "vision_config", None) is not None


def find_family(model: nn.Module) -> Family | None:
    return _FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))


def family_of(model: nn.Module) -> Family:
    if (family := find_family(model)) is None:
        raise UserError(
            f"Images cannot be used with {type(model).__name__}. That works with the model types "
            f"{', '.join(_FAMILIES)}. "
            f"The name of Qwen3.5 loads only its text part, unless {setting('model.load_vision', True)} is given."
        )
    return family


def vision_parts(model: Any) -> list[nn.Module]:
    return [part for name in family_of(model).parts if (part := getattr(model.base_model, name)) is not None]


def split_images(model: Any, batch: Inputs) -> list[Image]:
    """In the order of their placeholders."""
    family = family_of(model)
    if family.needs is not None and batch.get(family.needs) is None:
        raise UserError(
            f"The batch has `pixel_values` without `{family.needs}`. Pass on all that the processor returns."
        )
    return [Image(inputs, tokens, model.config.image_token_id) for inputs, tokens in family.split(model.config, batch)]


def layers_that_see_both_ways(model: Any) -> frozenset[str]:
    """In these, "full" and "sliding", an image's tokens also see its later ones."""
    if model.config.model_type == "gemma3":
        return frozenset({"full", "sliding"})
    is_asked = getattr(model.config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return frozenset({"sliding"} if is_asked else ())
