"""The summed log-probability of each row's answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightning_lora._chat.image_processing import ImageProcessing
from lightning_lora._forward.batch import Row, next_tokens
from lightning_lora._forward.microbatches import EMPTY_PASS, Splitter, as_many_on_each_rank
from lightning_lora._forward.photo_rows import with_keyed_images
from lightning_lora._forward.runner import Capture, Runner
from lightning_lora._forward.select_path import select_path
from lightning_lora._models.modes import evaluating
from lightning_lora._models.structure import device_of
from lightning_lora._objectives.chunked import Logits, token_scores

_PASS_TOKENS = 2048
_SHARING_PASS_TOKENS = 16_384  # a pass grows to this only so as not to compute a long prefix again


def row_sums(log_probs: Tensor, rows: Sequence[Row]) -> Tensor:
    """From (supervised tokens,) to (rows,)."""
    return torch.stack([own.sum() for own in log_probs.split([len(row.supervised) for row in rows])])


@torch.no_grad()
def score_rows(
    model: nn.Module, runner: Runner, splitter: Splitter, rows: Sequence[Row], *, share: bool
) -> dict[int, float]:
    """By each row's index, with no gradient. Every rank of a sharded model must call this."""
    indices: list[int] = []
    sums = []
    for one_pass in as_many_on_each_rank(splitter.split(rows, share=share) if rows else [], model):
        with torch.autocast(device_of(model).type, enabled=False):
            states = runner.run(model, one_pass, share=share)
            scores = token_scores(states, runner.head, next_tokens(one_pass, states.device))
        if one_pass is not EMPTY_PASS:
            indices += [row.index for row in one_pass]
            sums.append(row_sums(scores.log_probs, one_pass))
    return dict(zip(indices, torch.cat(sums).tolist() if sums else [], strict=True))


class InferenceScorer:
    """As `score_rows`, for a model that is not in training."""

    def __init__(self, model: PreTrainedModel, images: ImageProcessing | None = None) -> None:
        """`images` know the keys in the rows' ids."""
        self._model = model
        self._images = images
        self._runner = runner = select_path(model)
        self.layers = len(runner.blocks)
        self._shares = runner.layout == "packed"
        most = _SHARING_PASS_TOKENS if self._shares and not runner.has_mixers else _PASS_TOKENS
        self._splitter = Splitter(most, _PASS_TOKENS, runner.layout, runner.alone_above, runner.has_mixers)

    def score(self, rows: Sequence[Row]) -> dict[int, float]:
        with evaluating(self._model):
            return score_rows(self._model, self._runner, self._splitter, self._with_images(rows), share=self._shares)

    def next_log_probs(self, prompts: Sequence[Sequence[int]], tokens: Tensor) -> Tensor:
        """(prompts, tokens)"""
        rows = [Row.of(prompt, [0], index) for index, prompt in enumerate(prompts)]
        found = torch.empty(len(prompts), len(tokens))
        with evaluating(self._model), torch.no_grad():
            for one_pass in self._splitter.split(self._with_images(rows), share=self._shares):
                states = self._runner.run(self._model, one_pass, share=self._shares)
                logits = Logits(states, self._runner.head)[slice(None)]
                found[[row.index for row in one_pass]] = logits.log_softmax(-1).cpu()[:, tokens]
        return found

    def read(self, rows: Sequence[Row], layers: Sequence[int]) -> list[tuple[Row, Tensor, Tensor]]:
        """Each row, its log-probabilities (supervised,) and those layers' states (supervised, layers, hidden)."""
        found: list[tuple[Row, Tensor, Tensor]] = []
        with evaluating(self._model), torch.no_grad():
            for one_pass in self._splitter.split(self._with_images(rows), share=self._shares):
                capture = Capture(hidden_layers=layers)
                states = self._runner.run(self._model, one_pass, share=self._shares, capture=capture)
                log_probs = token_scores(states, self._runner.head, next_tokens(one_pass, states.device)).log_probs
                hidden = torch.stack([capture.hidden[layer] for layer in layers], 1) if layers else states[:, :0]
                sizes = [len(row.supervised) for row in one_pass]
                found += zip(one_pass, log_probs.cpu().split(sizes), hidden.cpu().split(sizes), strict=True)
        return found

    def _with_images(self, rows: Sequence[Row]) -> list[Row]:
        return [with_keyed_images(row, self._images, self._model) for row in rows]
