"""What transformers' `generate` needs for prompts with images, beside their tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._forward.batch import Row
from lightning_lora._forward.image_inputs import encoder_outputs, features_of
from lightning_lora._forward.photo_rows import with_keyed_images
from lightning_lora._generation.request import Request
from lightning_lora._models.modes import evaluating
from lightning_lora._models.structure import device_of
from lightning_lora._models.vision import family_of
from lightning_lora._system.types import Json


def has_images(ids: Sequence[int]) -> bool:
    return min(ids) < 0


def image_arguments(model: Any, processing: ImageProcessing, batch: Sequence[Request]) -> tuple[list[Request], Json]:
    """The requests with the model's placeholders, and the arguments for them as one left-padded batch."""
    rows = [with_keyed_images(Row(np.array(one.ids), np.array(one.ids)), processing, model) for one in batch]
    images = [image for row in rows for image in row.images]
    family, device = family_of(model), device_of(model)
    with evaluating(model), torch.autocast(device.type, enabled=False):
        by_key = features_of(model).of(model, images, checkpointing=False)
    arguments: Json = {"mm_encoder_outputs": encoder_outputs(model, [by_key[image.key] for image in images])}
    if family.token_types is not None:
        width = max(len(row.ids) for row in rows)
        kinds = np.stack([np.pad(row.is_image, (width - len(row.ids), 0)) for row in rows])
        arguments[family.token_types] = torch.from_numpy(kinds).long().to(device)
    if family.has_grid_positions:
        arguments["image_grid_thw"] = torch.cat([image.inputs["image_grid_thw"] for image in images]).to(device)
    return [one._replace(ids=row.ids.tolist()) for one, row in zip(batch, rows, strict=True)], arguments
