"""Whatever continues prompts of tokens: a model in this process, or a server."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from transformers import PreTrainedModel

from lightning_lora._chat.prompter import Prompter
from lightning_lora._generation.complete import Completion, OnCompletion, Prompts, complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling
from lightning_lora._models.modes import evaluating
from lightning_lora._models.structure import device_of


class Completer(Protocol):
    def complete(
        self,
        prompts: Prompts,
        sampling: Sampling,
        *,
        limits: Limits | None = None,
        on_completion: OnCompletion | None = None,
        with_log_probs: bool = False,
    ) -> list[Completion]:
        """In the order of the prompts. `on_completion` gets each once it is ready, in any order."""


@dataclass(frozen=True)
class LocalCompleter:
    in_use: Callable[[], AbstractContextManager[PreTrainedModel]]  # it may load the model, or turn its adapter off
    prompter: Prompter

    def complete(
        self,
        prompts: Prompts,
        sampling: Sampling,
        *,
        limits: Limits | None = None,
        on_completion: OnCompletion | None = None,
        with_log_probs: bool = False,
    ) -> list[Completion]:
        with self.in_use() as model:
            completions = complete(model, self.prompter, prompts, sampling, limits=limits, on_completion=on_completion)
            if not with_log_probs:
                return completions
            return [_with_log_probs(model, *pair) for pair in zip(prompts, completions, strict=True)]


def _with_log_probs(model: PreTrainedModel, prompt: list[int], completion: Completion) -> Completion:
    ids = torch.tensor([*prompt, *completion.tokens], device=device_of(model))
    with evaluating(model):
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
    log_probs = logits.float().log_softmax(-1).gather(-1, ids[len(prompt) :, None])
    return replace(completion, log_probs=log_probs.flatten().tolist())
