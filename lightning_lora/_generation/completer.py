"""Whatever continues prompts of tokens: a model in this process, or a server."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from transformers import PreTrainedModel

from lightning_lora._chat.prompter import Prompter
from lightning_lora._generation.complete import Completion, OnCompletion, Prompts, complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling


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
            return complete(
                model,
                self.prompter,
                prompts,
                sampling,
                limits=limits,
                on_completion=on_completion,
                with_log_probs=with_log_probs,
            )
