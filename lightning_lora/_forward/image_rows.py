"""Giving each row of a batch its images. Nothing that a processor returns is dropped without an error."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from lightning_lora._chat.image_turns import PHOTOS
from lightning_lora._forward.batch import IGNORE_INDEX, Batch, Row
from lightning_lora._forward.photo_rows import BatchPhotos, with_keyed_images
from lightning_lora._models.vision import Image, find_family, split_images
from lightning_lora.errors import UserError

OTHER_MEDIA = ("pixel_values_videos", "input_features", "input_values", "audio_values", "flattened_patches")


def with_images(batch: Batch, model: nn.Module) -> Batch:
    """A placeholder never has a loss."""
    inputs: Mapping[str, Any] = batch.inputs
    refuse_media(inputs, OTHER_MEDIA, "LoRAModule trains on text and images only")
    if isinstance(photos := inputs.get(PHOTOS), BatchPhotos):
        keyed = map(photos.keyed, batch.all_rows)
        return batch.with_rows([with_keyed_images(row, photos.processing, model) for row in keyed])
    has_pixels = inputs.get("pixel_values") is not None
    is_ours = "lengths" in inputs and np.ndim(inputs["input_ids"]) == 1  # that loader has checked its rows
    if find_family(model) is not None and not is_ours:
        for kind in ("video", "audio") if has_pixels else ("image", "video", "audio"):
            _refuse_placeholders(batch.all_rows, kind, getattr(model.config, f"{kind}_token_id", None))
    if not has_pixels:
        return batch
    waiting = split_images(model, inputs)[::-1]
    placeholder: int = model.config.image_token_id  # type: ignore[union-attr, assignment]
    rows = [_with_its_images(row, waiting, placeholder) for row in batch.all_rows]
    if waiting:
        raise UserError(
            "The batch has more images than its rows have placeholders for. Was a row cut, or an image left out of its "
            "text? Run the processor without truncation, on texts from its chat template."
        )
    return batch.with_rows(rows)


def refuse_media(inputs: Mapping[str, object], keys: Sequence[str], why: str) -> None:
    for key in keys:
        if inputs.get(key) is not None:
            raise UserError(f"The batch has `{key}`, which would never reach the model: {why}.")


def _with_its_images(row: Row, waiting: list[Image], placeholder: int) -> Row:
    """`waiting` has the next image last."""
    is_image = row.ids == placeholder
    count = missing = int(is_image.sum())
    images = []
    while missing > 0 and waiting:
        images.append(waiting.pop())
        missing -= images[-1].tokens
    if missing:
        raise UserError(
            f"Row {row.index} of the batch has {count} image placeholders, but its images make {count - missing} "
            "tokens. Run the processor without truncation, and on the whole batch at once."
        )
    return replace(row, labels=np.where(is_image, IGNORE_INDEX, row.labels), images=tuple(images))


def _refuse_placeholders(rows: Sequence[Row], kind: str, placeholder: int | None) -> None:
    for row in rows if placeholder is not None else ():
        if (row.ids == placeholder).any():
            why = "LoRAModule trains on text and images only"
            if kind == "image":
                why = "the batch has no `pixel_values`. Pass on all that the processor returns"
            raise UserError(f"Row {row.index} of the batch has {kind} placeholders, but {why}.")
