"""Choosing the next token of all rows at once. A sampled token depends on its row's seed and logits alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel

from lightning_lora._forward.batch import to_device
from lightning_lora._generation.batch import TokenSequence
from lightning_lora._generation.kv_cache import on_device, rounded_tokens
from lightning_lora._generation.request import Request, as_greedy
from lightning_lora._generation.support import padded_inputs
from lightning_lora._models.structure import device_of
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

# These treat every row alike, whatever its prompt and its length.
_FOR_ALL_ROWS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.LogitNormalization,
)
_NO_TOKEN = -1


def draw(scores: Tensor, seeds: Sequence[int], positions: Sequence[int]) -> Tensor:
    """A token from the softmax of each row of `scores`, or -1 where that is not finite.

    The vocabulary is a square. An exponential race picks a line, and another a token in it, so a row needs few random
    numbers. A rounding error seldom changes a race's winner, where it would shift all of a cumulative sum.
    """
    rows, vocabulary = scores.shape
    side = math.isqrt(vocabulary - 1) + 1
    times = np.ones((rows, 2, side), dtype=np.float32)
    for row, key in enumerate(zip(positions, seeds, strict=True)):
        times[row] = np.random.default_rng(key).standard_exponential((2, side))
    noise = to_device(times, scores.device).clamp_min(1e-30)

    square = F.pad(scores.softmax(-1), (0, side * side - vocabulary)).view(rows, side, side)
    best, line = (square.sum(-1) / noise[:, 0]).max(-1)
    within = square[torch.arange(rows, device=scores.device), line]
    tokens = line * side + (within / noise[:, 1]).argmax(-1)
    return tokens.masked_fill_(~best.isfinite(), _NO_TOKEN)


@dataclass(eq=False)
class Answering(TokenSequence):
    request: Request
    processors: LogitsProcessorList  # those that only this row can run
    log_probs: list[float] = field(default_factory=list)

    @property
    def answer(self) -> list[int]:
        return self.ids[len(self.request.ids) :]


class Sampler:
    """Applies the logits processors that `model.generate(**arguments)` would apply to each prompt alone."""

    def __init__(self, model: PreTrainedModel, example: Request, arguments: Json, *, with_log_probs: bool) -> None:
        self._model = model
        self._arguments = arguments
        self._with_log_probs = with_log_probs
        processors = _processors(model, example, arguments)
        own = [index for index, processor in enumerate(processors) if type(processor) not in _FOR_ALL_ROWS]
        self._own_count = own[-1] + 1 if own else 0
        self._shared = LogitsProcessorList(processors[self._own_count :])
        self._reads_ids = any(type(one) is transformers.RepetitionPenaltyLogitsProcessor for one in self._shared)

    def start(self, request: Request) -> Answering:
        own = _processors(self._model, request, self._arguments)[: self._own_count] if self._own_count else []
        return Answering(list(request.ids), request, LogitsProcessorList(own))

    def extend(self, sequences: Sequence[Answering], logits: Tensor) -> None:
        """Appends a token to each. The (rows, vocabulary) logits may have filler rows at their end."""
        tokens = self._choose(sequences, logits)
        log_probs = torch.zeros_like(tokens, dtype=torch.float32)
        if self._with_log_probs:
            log_probs = logits.log_softmax(-1).gather(1, tokens.clamp_min(0)[:, None])[:, 0]
        chosen = torch.stack([tokens.float(), log_probs], dim=1).tolist()  # the step's only wait for the device
        for sequence, (token, log_prob) in zip(sequences, chosen, strict=False):
            sequence.ids.append(_checked(int(token)))
            sequence.log_probs.append(log_prob)

    def _choose(self, sequences: Sequence[Answering], logits: Tensor) -> Tensor:
        scores = logits
        if self._own_count:
            scores = _row_by_row([sequence.processors for sequence in sequences], sequences, scores)
        if self._shared:
            scores = self._shared(self._ids(sequences, scores), scores)  # type: ignore[arg-type]
        if sequences[0].request.guide is not None:
            scores = _row_by_row([sequence.request.guide for sequence in sequences], sequences, scores)
        if not self._arguments["do_sample"]:
            return scores.argmax(-1)
        positions = [len(sequence.answer) for sequence in sequences]
        return draw(scores, [sequence.request.seed for sequence in sequences], positions)

    def _ids(self, sequences: Sequence[Answering], scores: Tensor) -> Tensor:
        """A row is padded with its own first token, which is penalised once however often it stands there."""
        if not self._reads_ids:
            return scores.new_zeros(len(scores), 0, dtype=torch.long)
        seen = [list(set(sequence.ids)) for sequence in sequences] + [[0]] * (len(scores) - len(sequences))
        width = rounded_tokens(max(map(len, seen)))
        return on_device([ids + ids[:1] * (width - len(ids)) for ids in seen], scores.device)


class PaddedSampler(LogitsProcessor):
    """Within a greedy `generate` on a padded batch, leaves each row only the token that a `Sampler` would draw."""

    def __init__(self, model: PreTrainedModel, batch: Sequence[Request], arguments: Json) -> None:
        applied = {type(processor) for processor in _processors(model, batch[0], as_greedy(arguments))}
        warpers = [processor for processor in _processors(model, batch[0], arguments) if type(processor) not in applied]
        self._warpers = LogitsProcessorList(warpers)
        self._seeds = [request.seed for request in batch]
        self._width = max(len(request.ids) for request in batch)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        positions = [input_ids.shape[1] - self._width] * len(self._seeds)
        tokens = draw(self._warpers(input_ids, scores), self._seeds, positions)  # type: ignore[arg-type]
        _checked(int(tokens.min()))
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0)


def _checked(token: int) -> int:
    if token == _NO_TOKEN:
        raise UserError("The model's logits are infinite or NaN, so nothing can be sampled. Try bfloat16 or float32.")
    return token


def _row_by_row(
    processors: Sequence[LogitsProcessor | LogitsProcessorList | None], sequences: Sequence[Answering], scores: Tensor
) -> Tensor:
    rows = list(scores.clone().split(1))
    for row, (processor, sequence) in enumerate(zip(processors, sequences, strict=True)):
        if processor is not None:
            rows[row] = processor(on_device([sequence.ids], scores.device), rows[row])  # type: ignore[arg-type]
    return torch.cat(rows)


def _processors(model: PreTrainedModel, request: Request, arguments: Json) -> LogitsProcessorList:
    """Those that transformers builds for this prompt, from the arguments and the model's generation config."""

    def in_place_of_decoding(*_: object, logits_processor: LogitsProcessorList, **__: object) -> LogitsProcessorList:
        return logits_processor

    inputs = {**padded_inputs([request.ids], 0, device_of(model)), "max_new_tokens": request.budget}
    return model.generate(**inputs, **arguments, custom_generate=in_place_of_decoding)  # type: ignore[operator]
