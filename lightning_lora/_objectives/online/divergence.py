"""KL(model || other) at each position of an answer, over the whole vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_lora._forward.batch import Row
from lightning_lora._objectives.base import Forward
from lightning_lora._objectives.chunked import Logits, Values, chunked_loss


def aside(forward: Forward) -> Forward:
    """For a pass of the reference or the teacher, which has no part in the routers' loss."""
    return replace(forward, router_losses=None)


def logits_now(forward: Forward, rows: Sequence[Row]) -> Logits:
    """Of the model as it is at this moment, such as with its adapter off. They are made a chunk at a time, later."""
    with torch.no_grad():
        return Logits(aside(forward).hidden_states(rows), forward.runner.head)


def reverse_kl(forward: Forward, states: Tensor, other: Logits, temperature: float) -> Tensor:
    """(supervised tokens,), from the model's `hidden_states`."""

    def chunk_loss(chunk: slice, logits: Tensor, with_grad: bool) -> Values:
        return {"loss": reverse_kl_(logits, other[chunk], temperature, with_grad)}

    with forward.phase("loss"):
        return chunked_loss(states, forward.runner.head, chunk_loss)["loss"]


def reverse_kl_(logits: Tensor, other_logits: Tensor, temperature: float, with_grad: bool) -> Tensor:
    """Overwrites both (chunk, vocabulary) logits: `with_grad`, the first by the gradient."""
    common = min(logits.shape[1], other_logits.shape[1])  # past it, one of the two has only padding
    log_q = logits[:, :common].div_(temperature).log_softmax(-1)
    log_ratio = other_logits[:, :common].div_(temperature).log_softmax(-1).neg_().add_(log_q)
    q = log_q.exp_()
    terms = log_ratio.mul_(q).masked_fill_(q == 0, 0)
    kl = terms.sum(-1)
    if with_grad:
        logits.zero_()[:, :common] = terms.sub_(q.mul_(kl[:, None])).div_(temperature)
    return kl
