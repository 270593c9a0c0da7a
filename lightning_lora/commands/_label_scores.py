"""Each label's probability among the labels. They share their prompt, and their own beginnings."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_lora._forward.batch import Row
from lightning_lora._generation.complete import Prompts
from lightning_lora._generation.kv_cache import common_length
from lightning_lora._objectives.preference.scoring import InferenceScorer
from lightning_lora._stored.adapter_record import Label

_TOKENS_TOGETHER = 1024  # of the prompts and labels in one pass
_PROMPTS_TOGETHER = 32
_LABELS_TO_PROMPT = 2  # in tokens, from which leaving labels out is worth a second pass over the prompt


class LabelScorer:
    """With a `tolerance`, labels are left out whose first tokens together are that unlikely beside the others.

    A label is no likelier than its first token. So the best stays the same, and no share is off by more than that.
    """

    def __init__(self, scorer: InferenceScorer, labels: Sequence[Label], tolerance: float = 0) -> None:
        self._scorer = scorer
        self._tokens = [label.tokens for label in labels]
        self._tolerance = tolerance
        self._first_tokens, self._groups = torch.tensor([own[0] for own in self._tokens]).unique(return_inverse=True)

    def shares(self, prompts: Prompts) -> Iterator[Tensor]:
        """For each prompt, (labels,)."""
        size = _PROMPTS_TOGETHER if self._tolerance else 1 + _TOKENS_TOGETHER // sum(map(len, self._tokens))
        for start in range(0, len(prompts), size):
            together = prompts[start : start + size]
            own_tokens = max(map(len, together)) - common_length(min(together), max(together))
            if self._tolerance and _LABELS_TO_PROMPT * own_tokens <= sum(map(len, self._tokens)):
                yield from self._of_the_likely(together).softmax(-1)
            else:
                every = torch.ones(len(together), len(self._tokens), dtype=torch.bool)
                yield from self._log_probs(together, every).softmax(-1)

    def _of_the_likely(self, prompts: Prompts) -> Tensor:
        first = self._scorer.next_log_probs(prompts, self._first_tokens).double().exp()  # (prompts, first tokens)
        rising, order = first.sort(-1)
        so_far = torch.empty_like(first).scatter_(1, order, rising.cumsum(-1))  # with all that are less likely
        is_left_out = so_far < self._tolerance * rising[:, -1:] / 2
        found = self._log_probs(prompts, ~is_left_out[:, self._groups])
        is_too_much = (first * is_left_out).sum(-1) > self._tolerance * found.exp().sum(-1)
        return found.maximum(self._log_probs(prompts, is_left_out[:, self._groups] & is_too_much[:, None]))

    def _log_probs(self, prompts: Prompts, is_wanted: Tensor) -> Tensor:
        """(prompts, labels), with -inf where it is not wanted."""
        found = torch.full(is_wanted.shape, -torch.inf, dtype=torch.float64)
        rows: list[Row] = []
        tokens = 0
        for number, prompt in enumerate(prompts):
            for label in is_wanted[number].nonzero().flatten().tolist():
                rows.append(Row.of(prompt, self._tokens[label], index=number * len(self._tokens) + label))
                tokens += len(self._tokens[label])
            tokens += len(prompt)
            is_last = number + 1 == len(prompts)
            if rows and (is_last or tokens + len(prompts[number + 1]) > _TOKENS_TOGETHER):
                for index, log_prob in self._scorer.score(rows).items():
                    found.view(-1)[index] = log_prob
                rows, tokens = [], 0
        return found
