"""The images of scored prompts: moved to other prompts, to see whether the model looks at them, and shown small."""

import copy
import random
from collections.abc import Sequence
from dataclasses import replace

from lightning_lora._chat.image_turns import image_parts
from lightning_lora._chat.prompter import Prompter
from lightning_lora._evaluation.cases import Case

_MOST_SHOWN = 4  # of one prompt


def with_shuffled_images(cases: Sequence[Case], prompter: Prompter) -> list[list[int]] | None:
    """Each case's prompt, with another image wherever it has one. None if there are not two."""
    paths = sorted({part["image"] for case in cases for part in image_parts(case.conversation.turns)})
    if len(paths) < 2:
        return None
    random.Random(0).shuffle(paths)
    following = dict(zip(paths, [*paths[1:], paths[0]], strict=True))
    prompts = []
    for case in cases:
        turns = copy.deepcopy(case.conversation.turns)
        for part in image_parts(turns):
            part["image"] = following[part["image"]]
        prompts.append(prompter.encode(replace(case.conversation, prompt=turns)) if image_parts(turns) else case.ids)
    return prompts


def thumbnails(ids: Sequence[int], prompter: Prompter) -> list[str]:
    photos = [] if prompter.images is None else prompter.images.photos_in(ids)
    return [photo.thumbnail() for photo in photos[:_MOST_SHOWN]]
