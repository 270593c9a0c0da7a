"""Continuous batching: a finished row leaves the batch, a waiting one joins, and a shared prefix is computed once."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from lightning_lora._generation.attention import DECODING_ATTENTION
from lightning_lora._generation.batch import RunningBatch, TokenSequence
from lightning_lora._generation.kv_cache import common_length
from lightning_lora._generation.request import OnAnswer, Request
from lightning_lora._models.attention_interface import attention_set
from lightning_lora._models.structure import device_of
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json

_MIN_PREFIX = 32  # a shorter one is cheaper to copy to each row than to attend to apart
_PREFILL_TOKENS = 1024  # no more prompts join in one step than have this many, which bounds the activations


class Limits(NamedTuple):
    """On a batch, where each row counts as long as the longest. One row always fits."""

    rows: int
    prompt_tokens: float = math.inf
    cached_tokens: float = math.inf  # of prompts and answers
    continuous: bool = True  # False asks for padded batches, whose cache has no spare room


class _AnsweringSequence(TokenSequence):
    def __init__(self, model: PreTrainedModel, request: Request, arguments: Json) -> None:
        super().__init__(list(request.ids))
        device = device_of(model)
        self.request = request
        self.history = torch.tensor([request.ids], device=device)  # the ids, for the processors
        self.processors = _logits_processors(model, self.history, arguments | {"max_new_tokens": request.budget})
        if request.guide is not None:
            self.processors.append(request.guide)
        self.generator = torch.Generator(device).manual_seed(request.seed) if arguments["do_sample"] else None

    @property
    def answer(self) -> list[int]:
        return self.ids[len(self.request.ids) :]

    def choose(self, logits: Tensor) -> Tensor:
        """The next token, from (1, vocabulary) logits."""
        scores = self.processors(self.history, logits)  # type: ignore[arg-type]
        if self.generator is None:
            token = scores.argmax(-1, keepdim=True)
        else:
            token = torch.multinomial(scores.softmax(-1), 1, generator=self.generator)
        self.history = torch.cat([self.history, token], dim=1)
        return token[0]


def decode_continuously(
    model: PreTrainedModel, requests: Sequence[Request], arguments: Json, limits: Limits, on_answer: OnAnswer
) -> None:
    """They join in the order of `requests`. Each gets the answer that `generate(**arguments)` would give it alone."""
    stops = set(arguments["eos_token_id"] or ())
    waiting = deque(requests)
    prefix = shared_prefix([request.ids for request in requests])
    staying: list[_AnsweringSequence] = []
    with attention_set(model, DECODING_ATTENTION):
        with quietly():
            batch = RunningBatch(model, prefix)
        while staying or waiting:
            with quietly():
                joining = _take_joining(waiting, [sequence.request for sequence in staying], len(prefix), limits)
                logits = batch.step(staying, [_AnsweringSequence(model, request, arguments) for request in joining])
                sequences = cast(list[_AnsweringSequence], batch.sequences)
                tokens = _next_tokens(sequences, logits).tolist()  # the step's only wait for the device
            staying = []
            for sequence, token in zip(sequences, tokens, strict=True):
                sequence.ids.append(token)
                if token in stops or len(sequence.ids) == len(sequence.request.ids) + sequence.request.budget:
                    on_answer(sequence.request, sequence.answer)
                else:
                    staying.append(sequence)


def shared_prefix(prompts: Sequence[list[int]]) -> list[int]:
    """It leaves each prompt its last token, whose logits begin the answer."""
    first, last = min(prompts), max(prompts)  # any other shares at least as much with both
    length = min(common_length(first, last), min(map(len, prompts)) - 1)
    return first[:length] if length >= _MIN_PREFIX else []


def _take_joining(waiting: deque[Request], staying: list[Request], shared: int, limits: Limits) -> list[Request]:
    joining: list[Request] = []
    while waiting and len(staying) + len(joining) < limits.rows:
        together = [*staying, *joining, waiting[0]]
        prompt_tokens = len(together) * (max(len(request.ids) for request in together) - shared)
        cached_tokens = prompt_tokens + len(together) * max(request.budget for request in together)
        if len(together) > 1 and (prompt_tokens > limits.prompt_tokens or cached_tokens > limits.cached_tokens):
            break
        if joining and sum(len(request.ids) - shared for request in together[len(staying) :]) > _PREFILL_TOKENS:
            break
        joining.append(waiting.popleft())
    return joining


def _next_tokens(sequences: Sequence[_AnsweringSequence], logits: Tensor) -> Tensor:
    if not any(sequence.processors or sequence.generator for sequence in sequences):
        return logits.argmax(-1)
    return torch.cat([sequence.choose(own) for sequence, own in zip(sequences, logits.split(1), strict=True)])


def _logits_processors(model: PreTrainedModel, prompt: Tensor, arguments: Json) -> LogitsProcessorList:
    """Those that transformers builds for this prompt, from the arguments and the model's generation config."""

    def in_place_of_decoding(*_: object, logits_processor: LogitsProcessorList, **__: object) -> LogitsProcessorList:
        return logits_processor

    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    return model.generate(**inputs, **arguments, custom_generate=in_place_of_decoding)  # type: ignore[operator]
