"""Answering in left-padded batches, with transformers' own `generate`."""

from collections.abc import Callable, Iterator, Sequence

import torch
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel
from transformers.generation import BaseStreamer

from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Request, as_greedy
from lightning_lora._generation.sampler import PaddedSampler
from lightning_lora._generation.support import decodes_as_usual, padded_inputs
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import device_of
from lightning_lora._models.traits import ModelTraits
from lightning_lora._system.devices import seed_device
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json


def padded_batches(requests: Sequence[Request], limits: Limits) -> Iterator[list[Request]]:
    batch: list[Request] = []
    for request in requests:
        width = max(len(one.ids) for one in [*batch, request])
        if batch and (len(batch) == limits.rows or (len(batch) + 1) * width > limits.prompt_tokens):
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


def decode_padded(
    model: PreTrainedModel,
    batch: Sequence[Request],
    arguments: Json,
    streamer: BaseStreamer | None = None,
    images: Json | None = None,
) -> list[list[int]]:
    """The new tokens of each row. The batch takes the budget of its first, and its seed if the model samples itself."""
    device = device_of(model)
    inputs = padded_inputs([request.ids for request in batch], arguments["pad_token_id"], device)
    if any(request.guide for request in batch):
        arguments = arguments | {"logits_processor": LogitsProcessorList([_EachRow(batch)])}
    with quietly():
        if arguments["do_sample"] and decodes_as_usual(model):
            sampler = PaddedSampler(model, batch, arguments)
            arguments = as_greedy(arguments) | {"logits_processor": LogitsProcessorList([sampler])}
        seed_device(device, batch[0].seed)
        output = model.generate(  # type: ignore[operator]
            **inputs,
            **images or {},
            max_new_tokens=batch[0].budget,
            synced_gpus=is_sharded(model),
            streamer=streamer,
            **arguments,
            **ModelTraits(model).extra_outputs_off,
        )
    return output[:, inputs["input_ids"].shape[1] :].tolist()


class _EachRow(LogitsProcessor):
    def __init__(self, batch: Sequence[Request]) -> None:
        self._guides: list[Callable[..., torch.Tensor] | None] = [request.guide for request in batch]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = zip(self._guides, input_ids.split(1), scores.split(1), strict=True)
        return torch.cat([own if guide is None else guide(ids, own) for guide, ids, own in rows])
