"""Decoding that follows a grammar, through llguidance."""

import math
from collections.abc import Collection
from functools import cached_property

import torch
from llguidance import LLMatcher, LLTokenizer, grammar_from
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from lightning_lora.errors import UserError


class Grammar:
    def __init__(self, gbnf: str, tokenizer: PreTrainedTokenizerBase, stops: Collection[int]) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError("Answers can follow a schema only with a tokenizer that has a tokenizer.json.")
        self._gbnf = gbnf
        self._tokenizer = tokenizer
        self._stops = sorted(stops)

    def guide(self) -> "Guide":
        """For one answer."""
        return Guide(self._start.deep_copy(), self._stops)

    @cached_property
    def _start(self) -> LLMatcher:
        tokens = LLTokenizer(self._tokenizer.backend_tokenizer.to_str(), eos_token=self._stops[0])
        matcher = LLMatcher(tokens, grammar_from("gbnf", self._gbnf), log_level=0)
        if matcher.is_error():
            raise UserError(f"The schema of the answers cannot be followed: {matcher.get_error()[:300]}")
        return matcher


class Guide(LogitsProcessor):
    """Leaves one greedy row only its likeliest token that the grammar allows."""

    def __init__(self, matcher: LLMatcher, stops: list[int]) -> None:
        self._matcher = matcher
        self._stops = stops
        self._log_prob = 0.0
        self._has_ended = False

    @property
    def confidence(self) -> float:
        """The product of each token's probability among those that were allowed."""
        return math.exp(self._log_prob)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_ended:  # a padded batch goes on until all of its rows have
            return scores
        bias = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        allowed = torch.zeros(scores.shape[-1], dtype=torch.bool)  # a head may have more rows than there are tokens
        allowed[: len(bias)] = bias[: len(allowed)] > 0
        allowed[self._stops] = self._matcher.is_accepting()
        log_prob, best = scores[0].cpu().masked_fill(~allowed, -math.inf).log_softmax(-1).max(-1)
        token = int(best)
        self._log_prob += float(log_prob)
        self._has_ended = token in self._stops
        if not (self._has_ended or self._matcher.consume_token(token)):
            raise UserError(f"The schema of the answers cannot be followed: {self._matcher.get_error()[:300]}")
        return torch.full_like(scores, -math.inf).index_fill_(1, best[None].to(scores.device), 0)
