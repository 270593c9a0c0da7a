"""The summed log-probability of each row's answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightning_lora._forward.batch import Row, next_tokens
from lightning_lora._forward.microbatches import EMPTY_PASS, Splitter, as_many_on_each_rank
from lightning_lora._forward.runner import Runner
from lightning_lora._forward.select_path import select_path
from lightning_lora._models.modes import evaluating
from lightning_lora._models.structure import device_of
from lightning_lora._objectives.chunked import token_scores

_PASS_TOKENS = 2048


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


def score_for_inference(model: PreTrainedModel, rows: Sequence[Row]) -> dict[int, float]:
    """As `score_rows`, for a model that is not in training."""
    runner = select_path(model)
    splitter = Splitter(_PASS_TOKENS, _PASS_TOKENS, runner.layout, runner.alone_above, runner.has_mixers)
    with evaluating(model):
        return score_rows(model, runner, splitter, rows, share=runner.layout == "packed")
