"""From the photos of our own rows to a model's images. Pixels are made only where the tower has to run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image as Pictures
from torch import Tensor

from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._chat.photos import Photo
from lightning_lora._forward.batch import IGNORE_INDEX, Row
from lightning_lora._models.vision import Image, split_images
from lightning_lora.errors import UserError

_GRID = "image_grid_thw"  # every pass needs it, and it depends on the size alone
_Tile = tuple[int, dict[str, Tensor]]  # its tokens, and any grid
_tiles_by_size = WeakKeyDictionary[ImageProcessing, dict[tuple[int, int], list[_Tile]]]()


class BatchPhotos:
    """Those of each row of a batch. Lightning would look inside a list or a dataclass."""

    def __init__(self, by_row: Sequence[Sequence[Photo]], processing: ImageProcessing) -> None:
        self.by_row = by_row
        self.processing = processing

    def keyed(self, row: Row) -> Row:
        return replace(row, ids=self.processing.keyed(row.ids, self.by_row[row.index]))


def with_keyed_images(row: Row, processing: ImageProcessing | None, model: Any) -> Row:
    """For a row whose ids may have keys. It gets their images, and the model's placeholders."""
    if processing is None or not (photos := processing.photos_in(row.ids[row.ids < 0])):
        return row
    images = tuple(image for photo in photos for image in _images_of(photo, processing, model))
    if sum(image.tokens for image in images) != (row.ids < 0).sum() or images[0].placeholder != processing.placeholder:
        raise UserError("The processor and the model disagree on an image's tokens. Are both from one repository?")
    labels = np.where(row.ids < 0, IGNORE_INDEX, row.labels)
    return replace(row, ids=processing.plain(row.ids), labels=labels, images=images)


def _images_of(photo: Photo, processing: ImageProcessing, model: Any) -> Iterator[Image]:
    known, size = _tiles_by_size.setdefault(processing, {}), (photo.width, photo.height)
    if size not in known:
        blank = split_images(model, processing.inputs(Pictures.new("RGB", size, "white")))
        known[size] = [
            (tile.tokens, {name: tile.inputs[name] for name in tile.inputs.keys() & {_GRID}}) for tile in blank
        ]
    tiles = cache(lambda: split_images(model, processing.inputs(photo.open())))
    for index, (tokens, grid) in enumerate(known[size]):
        key = -1 - abs(hash((photo.key, processing.format.size or 0, index)))
        yield Image(_LazyInputs(tiles, index, grid), tokens, model.config.image_token_id, key)


class _LazyInputs(Mapping[str, Tensor]):
    def __init__(self, tiles: Callable[[], list[Image]], index: int, known: Mapping[str, Tensor]) -> None:
        self._tiles = tiles
        self._index = index
        self._known = known

    def __getitem__(self, name: str) -> Tensor:
        return self._known[name] if name in self._known else self._tiles()[self._index].inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tiles()[self._index].inputs)

    def __len__(self) -> int:
        return len(self._tiles()[self._index].inputs)
