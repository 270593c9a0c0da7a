"""Generating answers from a live model."""

from collections.abc import Sequence
from dataclasses import fields
from typing import cast

from transformers import PreTrainedModel

from lightning_lora._chat.conversation import Conversation, Prompt, is_one_prompt
from lightning_lora._chat.prompter import Prompter
from lightning_lora._generation.complete import complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling
from lightning_lora._system.types import Json
from lightning_lora.errors import check_choice

_BATCH_SIZE = 8


def answer(
    model: PreTrainedModel, prompter: Prompter, given: Prompt | Sequence[Prompt], options: Json
) -> str | list[str]:
    """`options` are those of `LoRAModule.generate`. If the model is sharded, every rank must call this."""
    sampling = sampling_from(options, "system", "tools", "raw", "on_text")
    is_list = isinstance(given, list | tuple) and bool(given) and not is_one_prompt(given)
    prompts = cast(Sequence[Prompt], given if is_list else [given])
    system, tools = options.get("system"), options.get("tools")
    ids = [prompter.encode(Conversation(prompt, system=system, tools=tools)) for prompt in prompts]
    completions = complete(model, prompter, ids, sampling, limits=Limits(_BATCH_SIZE), on_text=options.get("on_text"))
    answers = [completion.text for completion in completions]
    return answers if is_list else answers[0]


def sampling_from(options: Json, *other_options: str) -> Sampling:
    names = [field.name for field in fields(Sampling)]
    for name in options:
        check_choice("option", name, [*names, *other_options])
    return Sampling(**{name: value for name, value in options.items() if name in names})
