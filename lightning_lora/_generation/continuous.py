"""Continuous batching: a finished row leaves the batch, a waiting one joins, and a shared prefix is computed once."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, cast

from transformers import PreTrainedModel

from lightning_lora._generation.attention import DECODING_ATTENTION
from lightning_lora._generation.batch import RunningBatch
from lightning_lora._generation.kv_cache import common_length
from lightning_lora._generation.request import OnAnswer, Request
from lightning_lora._generation.sampler import Answering, Sampler
from lightning_lora._models.attention_interface import attention_set
from lightning_lora._system.logging import quietly
from lightning_lora._system.types import Json

_MIN_PREFIX = 32  # a shorter one is cheaper to copy to each row than to attend to apart
_FULL_ENOUGH = 0.75
_PREFILL_TOKENS = 1024  # no more prompts join in one step than have this many, which bounds the activations


class Limits(NamedTuple):
    """On a batch, where each row counts as long as the longest. One row always fits."""

    rows: int
    prompt_tokens: float = math.inf
    cached_tokens: float = math.inf  # of prompts and answers
    continuous: bool = True  # False asks for padded batches, whose cache has no spare room


def decode_continuously(
    model: PreTrainedModel,
    requests: Sequence[Request],
    arguments: Json,
    limits: Limits,
    on_answer: OnAnswer,
    *,
    with_log_probs: bool = False,
    on_token: Callable[[int], object] | None = None,
) -> None:
    """They join in the order of `requests`. Each has the logits that `generate(**arguments)` would give it alone."""
    stops = set(arguments["eos_token_id"] or ())
    waiting = deque(requests)
    prompts = [request.ids for request in requests]
    prefix = shared_prefix(prompts) if len(prompts) > 1 else []
    size = _group_size(prompts, limits.rows)
    staying: list[Answering] = []
    joining: list[Request] = []
    with attention_set(model, DECODING_ATTENTION):
        with quietly():
            sampler = Sampler(model, requests[0], arguments, with_log_probs=with_log_probs)
            batch = RunningBatch(model, prefix, size)
        while staying or waiting:
            with quietly():
                # A step that takes in a prompt is no replay, so there prompts wait and join together.
                if joining or not batch.replayer.is_on or len(staying) <= _FULL_ENOUGH * limits.rows:
                    joining = _take_joining(waiting, [sequence.request for sequence in staying], len(prefix), limits)
                logits = batch.step(staying, [sampler.start(request) for request in joining])
                sequences = cast(list[Answering], batch.sequences)
                sampler.extend(sequences, logits)
            staying = []
            for sequence in sequences:
                if on_token is not None:
                    on_token(sequence.ids[-1])
                if sequence.ids[-1] in stops or len(sequence.answer) == sequence.request.budget:
                    on_answer(sequence.request, sequence.answer, sequence.log_probs if with_log_probs else None)
                else:
                    staying.append(sequence)


def shared_prefix(prompts: Sequence[list[int]]) -> list[int]:
    """It leaves each prompt its last token, whose logits begin the answer."""
    first, last = min(prompts), max(prompts)  # any other shares at least as much with both
    length = min(common_length(first, last), min(map(len, prompts)) - 1)
    return first[:length] if length >= _MIN_PREFIX else []


def _group_size(prompts: Sequence[list[int]], rows: int) -> int:
    """How often a prompt stands in a row, if most are repeated so. Each group costs as much attention as a full one."""
    repeats = [len(list(same)) for _, same in groupby(prompts)]
    mean = len(prompts) / len(repeats)
    return min(max(repeats), rows) if mean >= max(2, max(repeats) / 2) else 1


def _take_joining(waiting: deque[Request], staying: list[Request], shared: int, limits: Limits) -> list[Request]:
    joining: list[Request] = []
    longest = max((len(request.ids) - shared for request in staying), default=0)
    budget = max((request.budget for request in staying), default=0)
    to_compute = 0
    while waiting and (count := len(staying) + len(joining) + 1) <= limits.rows:
        request = waiting[0]
        longest = max(longest, len(request.ids) - shared)
        budget = max(budget, request.budget)
        if count > 1 and (count * longest > limits.prompt_tokens or count * (longest + budget) > limits.cached_tokens):
            break
        if not joining or request.ids != joining[-1].ids:
            to_compute += len(request.ids) - shared
            if joining and to_compute > _PREFILL_TOKENS:
                break
        joining.append(waiting.popleft())
    return joining
