"""From prompts' tokens to their answers' text, by the fastest way of decoding that is exact for the model."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

from lightning_lora._chat.prompter import Prompter
from lightning_lora._generation.continuous import Limits, decode_continuously, shared_prefix
from lightning_lora._generation.guided import Grammar
from lightning_lora._generation.images import has_images, image_arguments
from lightning_lora._generation.layers import decoding_layers
from lightning_lora._generation.padded import decode_padded, padded_batches
from lightning_lora._generation.replay import may_replay
from lightning_lora._generation.request import (
    OnAnswer,
    Request,
    Sampling,
    answer_budget,
    generate_arguments,
    seed_of_prompt,
)
from lightning_lora._generation.support import cache_bytes_per_token, may_pad
from lightning_lora._models.structure import device_of, stop_ids
from lightning_lora._models.traits import ModelTraits
from lightning_lora._system.devices import free_memory
from lightning_lora._system.types import Json

Prompts = Sequence[list[int]]
OnText = Callable[[str], object]


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool  # by a stop token, not by the length limit
    tokens: Sequence[int] = ()  # with the stop token. An answer that was read from a file has none
    log_probs: Sequence[float] | None = None  # of those, at temperature 1, where they were asked for
    confidence: float | None = None  # of a constrained answer


OnCompletion = Callable[[int, Completion], object]  # gets the prompt's index


def complete(
    model: PreTrainedModel,
    prompter: Prompter,
    prompts: Prompts,
    sampling: Sampling,
    *,
    limits: Limits | None = None,
    copy_weights: bool = True,
    grammar: Grammar | None = None,
    on_text: OnText | None = None,
    on_completion: OnCompletion | None = None,
    with_log_probs: bool = False,
    seeds: Sequence[int] | None = None,
) -> list[Completion]:
    """The answers, in the order of the prompts.

    For several samples of a prompt, give it several times in a row. It is then computed and stored once.

    Args:
        limits: Default: all prompts in one batch.
        copy_weights: Whether to keep a float copy of NF4 and DoRA weights meanwhile, if memory allows.
        grammar: What the answers must follow. They are then greedy.
        on_text: Gets a single prompt's answer piece by piece.
        on_completion: Gets each answer once it is ready, in any order.
        seeds: One for each prompt, so that its sample does not depend on its place among them.
    """
    if not prompts:
        return []
    stops = prompter.stops | set(() if prompter.on_bytes else stop_ids(model.generation_config))
    arguments = generate_arguments(sampling, stops)
    seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
    # With one seed for all, a repeated prompt would repeat its answer.
    seeds = seeds or [seed_of_prompt(seed, number) for number in range(len(prompts))]
    requests = [
        Request(number, ids, answer_budget(model, ids, sampling.max_new_tokens), seeds[number])
        for number, ids in enumerate(prompts)
    ]
    guides = {} if grammar is None else {request.number: grammar.guide() for request in requests}
    requests = [request._replace(guide=guides.get(request.number)) for request in requests]
    completions: dict[int, Completion] = {}

    def finish(request: Request, tokens: list[int], log_probs: list[float] | None) -> None:
        end = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        text = prompter.decode(tokens[:end], after=request.ids)
        confidence = guides[request.number].confidence if guides else None
        completions[request.number] = Completion(text, end < len(tokens), tokens[: end + 1], log_probs, confidence)
        if on_completion is not None:
            on_completion(request.number, completions[request.number])

    streamer = _Streamer(prompter, prompts[0], stops, on_text) if on_text and len(prompts) == 1 else None
    limits = limits or Limits(len(requests))
    with_images = [request for request in requests if has_images(request.ids)]
    for batch in (batch for group in _groups_to_pad(with_images, math.inf) for batch in padded_batches(group, limits)):
        assert prompter.images is not None and not with_log_probs
        plain, images = image_arguments(model, prompter.images, batch)  # on the layers that training has
        with decoding_layers(model, copy_weights=copy_weights):
            for request, tokens in zip(plain, decode_padded(model, plain, arguments, streamer, images), strict=True):
                finish(request, tokens, None)
    if len(with_images) == len(requests):
        return [completions[number] for number in range(len(prompts))]

    with decoding_layers(model, copy_weights=copy_weights):
        texts = [request for request in requests if not has_images(request.ids)]
        _decode(model, texts, arguments, limits, finish, with_log_probs, streamer)
        for number, found in completions.items():
            if with_log_probs and found.log_probs is None:
                completions[number] = replace(found, log_probs=_log_probs(model, prompts[number], found.tokens))
    return [completions[number] for number in range(len(prompts))]


def _decode(
    model: PreTrainedModel,
    requests: Sequence[Request],
    arguments: Json,
    limits: Limits,
    on_answer: OnAnswer,
    with_log_probs: bool,
    streamer: "_Streamer | None",
) -> None:
    rescaled_past = ModelTraits(model).longrope_limit  # dynamic RoPE's is the model's positions, where no answer goes
    short = [request for request in requests if len(request.ids) + request.budget <= rescaled_past]
    # With one prompt and no graph, transformers is as fast.
    gains = len(short) > 1 or (len(short) == 1 and may_replay(model))
    if limits.continuous and gains and (room := _room_in_cache(model, short)):
        within_room = limits._replace(cached_tokens=room)
        on_token = None if streamer is None else streamer.add
        decode_continuously(
            model, short, arguments, within_room, on_answer, with_log_probs=with_log_probs, on_token=on_token
        )
        if streamer is not None:
            streamer.end()
        requests = [request for request in requests if len(request.ids) + request.budget > rescaled_past]
    longest = max((len(request.ids) + request.budget for request in requests), default=0)
    if min(limits.rows, len(requests)) > 1 and not may_pad(model, longest):
        limits = Limits(rows=1)
    for group in _groups_to_pad(requests, rescaled_past):
        for batch in padded_batches(group, limits):
            for request, tokens in zip(batch, decode_padded(model, batch, arguments, streamer), strict=True):
                on_answer(request, tokens, None)


def _log_probs(model: PreTrainedModel, prompt: list[int], answer: Sequence[int]) -> list[float]:
    """For an answer from transformers' `generate`, which could only keep all of its logits."""
    ids = torch.tensor([*prompt, *answer], device=device_of(model))
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(-1).gather(-1, ids[len(prompt) :, None]).flatten().tolist()


def _room_in_cache(model: PreTrainedModel, requests: Sequence[Request]) -> int:
    """How many tokens the rows of a continuous batch may hold together, or 0 if there can be no such batch.

    Its cache keeps whole rows, so with sliding windows or latent attention it is larger than transformers' own.
    """
    if (token_bytes := cache_bytes_per_token(model)) is None:
        return 0
    room = free_memory(device_of(model)) // 3 // token_bytes  # rounded up, the cache takes about half at most
    if max(len(request.ids) for request in requests) >= room:
        return 0
    return room - len(shared_prefix([request.ids for request in requests]))


def _groups_to_pad(requests: Sequence[Request], rescaled_past: float) -> Iterator[list[Request]]:
    """Requests that do not change each other's answers: with one budget, and on one side of LongRoPE's limit."""
    groups: dict[tuple[int, bool], list[Request]] = {}
    for request in requests:
        length = len(request.ids)
        if length <= rescaled_past < length + request.budget:
            yield [request]
        else:
            groups.setdefault((request.budget, length > rescaled_past), []).append(request)
    yield from groups.values()


class _Streamer(BaseStreamer):
    """Sends pieces that add up to the completion. TextStreamer's lack the space before a continuation."""

    def __init__(self, prompter: Prompter, prompt: list[int], stops: set[int], send: OnText) -> None:
        self._prompter, self._prompt, self._stops, self._send = prompter, prompt, stops, send
        self._tokens: list[int] = []
        self._has_seen_prompt = False
        self._sent = 0

    def put(self, value: torch.Tensor) -> None:
        if self._has_seen_prompt:
            for token in value.flatten().tolist():
                self.add(token)
        self._has_seen_prompt = True

    def add(self, token: int) -> None:
        if token not in self._stops:
            self._tokens.append(token)
            self._send_new(self._prompter.decode(self._tokens, self._prompt).rstrip("\ufffd"))

    def end(self) -> None:
        self._send_new(self._prompter.decode(self._tokens, self._prompt))

    def _send_new(self, text: str) -> None:
        if len(text) > self._sent:
            self._send(text[self._sent :])
            self._sent = len(text)
