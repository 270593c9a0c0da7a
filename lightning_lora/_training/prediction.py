"""`Trainer.predict`: the prompts in a batch of any usual form, and the answers of all ranks in their order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DistributedSampler
from transformers import PreTrainedModel

from lightning_lora._chat.conversation import Conversation, Prompt
from lightning_lora._chat.image_processing import keyed
from lightning_lora._chat.image_turns import PHOTOS
from lightning_lora._chat.prompter import Prompter
from lightning_lora._forward.batch import IGNORE_INDEX, Row, read_rows
from lightning_lora._forward.image_rows import OTHER_MEDIA, refuse_media
from lightning_lora._forward.photo_rows import BatchPhotos
from lightning_lora._generation.complete import complete
from lightning_lora._generation.generate import sampling_from
from lightning_lora._system.types import Json
from lightning_lora.data._formats.images import possible_images
from lightning_lora.data._loader import PackedLoader
from lightning_lora.errors import UserError

Answers = list[str | list[str]]  # of one loader, with an item for each batch
_PROMPT_KEYS = ("prompt", "messages")
_SETTINGS = ("system", "tools")


def predict(model: PreTrainedModel, prompter: Prompter, batch: object, options: Json) -> str | list[str]:
    """One answer for one prompt, and a list for a batch. `options` are those of `LoRAModule.generate`."""
    sampling = sampling_from(options, "system", "tools", "raw")
    if isinstance(batch, Mapping) and "input_ids" in batch:
        refuse_media(batch, ("pixel_values", *OTHER_MEDIA), "give predict messages with images, or the data module")
        rows = read_rows(batch)
        if isinstance(photos := batch.get(PHOTOS), BatchPhotos):
            rows = [replace(row, ids=keyed(row.ids, photos.by_row[row.index], prompter.images)) for row in rows]
        prompts, is_single = [_prompt_ids(row, has_labels="labels" in batch) for row in rows], False
    else:
        _refuse_image_columns(batch, prompter)
        given, is_single = _prompts(batch)
        settings = [options | own for own in _own_settings(batch, len(given))]
        prompts = [
            prompter.encode(Conversation(one, system=own.get("system"), tools=own.get("tools")))
            for one, own in zip(given, settings, strict=True)
        ]
    answers = [completion.text for completion in complete(model, prompter, prompts, sampling)]
    return answers[0] if is_single else answers


def _refuse_image_columns(batch: object, prompter: Prompter) -> None:
    for row in batch if isinstance(batch, list | tuple) else [batch]:
        found = possible_images(row) if isinstance(row, Mapping) and prompter.format.images else []
        if unread := [name for name in found if name not in (*_PROMPT_KEYS, "content")]:
            raise UserError(
                f'predict would not read the image in "{unread[0]}". Give these rows to the data module as `test`, '
                "or put the image into the messages."
            )


def check_loaders(trainer: Trainer) -> None:
    """Lightning takes each item of a list of dicts for a loader, whose batches would be its keys."""
    if any(isinstance(loader, Mapping | str) for loader in _loaders(trainer)):
        raise UserError(
            "Trainer.predict takes a list of texts or a DataLoader. "
            "Give dicts or conversations as DataLoader(rows, batch_size=None), and one text as [text]."
        )


def _loaders(trainer: Trainer) -> list[Any]:
    given = trainer.predict_dataloaders
    return (given if isinstance(given, CombinedLoader) else CombinedLoader(given)).flattened


def gather_answers(trainer: Trainer, by_loader: Sequence[Answers]) -> None:
    """In place, give every rank all answers, batched as on one device. Ranks take turns at a loader's rows."""
    for loader, own in zip(_loaders(trainer), by_loader, strict=True):
        samplers = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
        if not (isinstance(loader, PackedLoader) or any(isinstance(one, DistributedSampler) for one in samplers)):
            continue  # every rank has answered all of it
        ranks: list[Answers] = [[]] * trainer.world_size
        torch.distributed.all_gather_object(ranks, own)
        rows = [[text for batch in rank for text in ([batch] if isinstance(batch, str) else batch)] for rank in ranks]
        answers = [text for text in chain(*zip_longest(*rows)) if text is not None][: len(loader.dataset)]
        if not answers or isinstance(ranks[0][0], str):
            own[:] = answers
        else:
            size = len(ranks[0][0])
            own[:] = [answers[start : start + size] for start in range(0, len(answers), size)]


def _prompts(batch: object) -> tuple[Sequence[Prompt], bool]:
    """And whether the batch is a single one."""
    if isinstance(batch, Mapping):
        batch = next((batch[key] for key in _PROMPT_KEYS if key in batch), None)
    if isinstance(batch, str):
        return [batch], True
    if not isinstance(batch, Sequence):
        raise UserError(
            "To predict, a batch must be a text, a list of messages, a list of either, "
            "or a dict with `prompt`, `messages` or `input_ids`."
        )
    if not batch or not all(isinstance(turn, Mapping) and "role" in turn for turn in batch):
        return [prompt for item in batch for prompt in _prompts(item)[0]], False
    if isinstance(batch[0]["role"], str):
        return [batch], True
    count = len(batch[0]["role"])  # torch's default collation has made each value a list
    return [[{key: values[row] for key, values in turn.items()} for turn in batch] for row in range(count)], False


def _own_settings(batch: object, count: int) -> list[Json]:
    """Each prompt's `system` and `tools`, where the batch is a row, a list of rows, or rows that were collated."""
    if not isinstance(batch, Mapping):
        rows = batch if isinstance(batch, list | tuple) and len(batch) == count else [None] * count
        return [_own_settings(row, 1)[0] if isinstance(row, Mapping) else {} for row in rows]
    own = {name: batch[name] for name in _SETTINGS if batch.get(name)}
    if not own or _prompts(batch)[1]:
        return [own] * count
    if "tools" in own:
        raise UserError("torch's collation scrambles `tools`. Give the DataLoader batch_size=None or collate_fn=list.")
    systems = own.get("system")
    return [
        {"system": one} if one else {} for one in (systems if isinstance(systems, list | tuple) else [systems] * count)
    ]


def _prompt_ids(row: Row, *, has_labels: bool) -> list[int]:
    """What comes before the row's last answer."""
    has_loss = row.labels != IGNORE_INDEX
    if not (has_labels and has_loss.any()):
        return row.ids.tolist()
    starts = np.flatnonzero(has_loss[1:] & ~has_loss[:-1]) + 1
    if not len(starts) or (starts[-1] == 1 and has_loss[1:].all()):
        raise UserError("This row has a loss on every token, so it has no prompt to answer. Give predict the prompts.")
    return row.ids[: starts[-1]].tolist()
