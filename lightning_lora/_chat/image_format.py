"""The settings of a model's processor, and how each family's bound the size of an image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lightning_lora._hub.source import PROCESSOR_FILES, ModelSource
from lightning_lora._system.files import read_json, write_json
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_USUAL_SIZE = 1024
_GEMMA_4_TOKENS = (70, 140, 280, 560, 1120)  # all that its processor allows


@dataclass(frozen=True)
class ImageFormat:
    model_type: str
    files: dict[str, Json]  # the processor's, by name
    size: int | None = None  # None for the family's default
    is_bounded: bool = False  # the files have `size` in them, and are used as they are

    @classmethod
    def of(cls, source: ModelSource, model_type: str) -> Self:
        return cls(model_type, {file.name: read_json(file) for file in source.fetch_all(PROCESSOR_FILES)})

    def write(self, folder: Path) -> None:
        for name in self.files.keys() & PROCESSOR_FILES:
            write_json(folder / name, self.files[name])


# From an image processor and the size that is asked for: the size that holds, and the settings that give it.
Bound = Callable[[Any, int | None], tuple[int, Json]]


def _tiles(processor: Any, size: int | None) -> tuple[int, Json]:
    """It enlarges every image to its size, so the default is one tile."""
    tile = processor.max_image_size["longest_edge"]
    size = size or tile
    if size % tile:
        raise _unusable(size, f"cuts an image into tiles of {tile} pixels", f"{tile} or a multiple of it")
    return size, {"size": {"longest_edge": size}, "do_image_splitting": size > tile}


def _area(processor: Any, size: int | None) -> tuple[int, Json]:
    size = size or min(_USUAL_SIZE, math.isqrt(processor.size["longest_edge"]))
    least = min(processor.size["shortest_edge"], size**2)
    return size, {"size": {"shortest_edge": least, "longest_edge": size**2}, "min_pixels": least, "max_pixels": size**2}


def _edge(processor: Any, size: int | None) -> tuple[int, Json]:
    size = size or min(_USUAL_SIZE, processor.size["longest_edge"])
    return size, {"size": {"longest_edge": size}}


def _square(processor: Any, size: int | None) -> tuple[int, Json]:
    own = processor.size["height"]
    if size not in (None, own):
        raise _unusable(size, f"sees every image at {own} pixels", str(own))
    return own, {}


def _tokens(processor: Any, size: int | None) -> tuple[int, Json]:
    side = processor.patch_size * processor.pooling_kernel_size
    sizes = {math.ceil(math.sqrt(tokens) * side): tokens for tokens in _GEMMA_4_TOKENS}
    if size is not None and size < min(sizes):
        raise _unusable(size, f"needs {min(sizes)} pixels or more", f"one of {', '.join(map(str, sizes))}")
    fitting = [own for own, tokens in sizes.items() if (own <= size if size else tokens <= processor.max_soft_tokens)]
    return max(fitting), {"max_soft_tokens": sizes[max(fitting)]}


def _unusable(size: int | None, why: str, usable: str) -> UserError:
    return UserError(f"This model {why}, so {setting('data.image_size')} cannot be {size}. Give {usable}.")


BOUNDS: dict[str, Bound] = {
    **dict.fromkeys(("smolvlm", "idefics3"), _tiles),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5"), _area),
    "gemma3": _square,
    "gemma4": _tokens,
    "mistral3": _edge,
}
