"""A loss on the logits, a chunk of positions at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._forward.lm_head import Head
from lightning_lora._memory.estimate import chunk_positions
from lightning_lora._system.devices import matmul_dtype

_FP16_LIFT = 1024.0  # keeps small probabilities above fp16's smallest numbers on their way through the head

# Takes a chunk's place, its fp32 logits, and whether a gradient is wanted. Returns sums by name, "loss" among them,
# and then leaves the gradient of that loss in the logits.
Scorer = Callable[[slice, Tensor, bool], dict[str, Tensor]]


class Logits:
    """`states` is (positions, hidden), or the logits themselves where `head` is None."""

    def __init__(self, states: Tensor, head: Head | None) -> None:
        self.states, self.head = states, head
        self.weight = self.bias = None
        if head is not None:
            work = matmul_dtype(head.layer.weight)
            self.weight = head.layer.weight.to(work)  # (vocabulary, hidden)
            self.bias = None if head.layer.bias is None else head.layer.bias.to(work)
        self.vocabulary = states.shape[1] if self.weight is None else len(self.weight)

    def __getitem__(self, chunk: slice) -> Tensor:
        """(chunk, vocabulary) in fp32, for the caller to overwrite."""
        if self.head is None or self.weight is None:
            return self.states[chunk].to(torch.float32, copy=True)
        return self.head.finish_(F.linear(self.states[chunk].to(self.weight.dtype), self.weight, self.bias).float())


def chunked_loss(states: Tensor, head: Head | None, scorer: Scorer) -> dict[str, Tensor]:
    """The scorer's sums over all positions. Only "loss" has a gradient."""
    sums: dict[str, Tensor] = {}
    loss = _ChunkedLoss.apply(states, head, scorer, sums, torch.is_grad_enabled() and states.requires_grad)
    return sums | {"loss": loss}


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradient in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Head | None, scorer: Scorer, sums: Any, with_grad: bool) -> Tensor:
        source = Logits(states, head)
        work = torch.float32 if source.weight is None else source.weight.dtype
        lift, cap = _FP16_LIFT if work == torch.float16 else 1.0, head and head.cap
        grad = torch.empty_like(states, dtype=work) if with_grad else None
        size = chunk_positions(source.vocabulary, states.device)
        for start in range(0, max(1, len(states)), size):
            logits = source[chunk := slice(start, start + size)]
            slope = (logits / cap).square_().neg_().add_(1) if cap and with_grad else None
            for name, value in scorer(chunk, logits, with_grad).items():
                sums[name] = sums.get(name, 0) + value
            if grad is not None and source.weight is None:
                grad[chunk] = logits
            elif grad is not None and source.weight is not None:
                errors = logits if slope is None else logits.mul_(slope)
                torch.mm((errors if lift == 1 else errors.mul_(lift)).to(work), source.weight, out=grad[chunk])
                del errors
            del logits
        ctx.save_for_backward(grad)
        ctx.factor, ctx.dtype = (head.scale if head else 1) / lift, states.dtype
        return sums.pop("loss")

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.saved_tensors
        return (grad.float() * (grad_loss * ctx.factor)).to(ctx.dtype), None, None, None, None
