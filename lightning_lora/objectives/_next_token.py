"""Next-token cross-entropy, a chunk of positions at a time, so that the full logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._devices import product_dtype
from lightning_lora.model._head import Head
from lightning_lora.sizing._memory import chunk_positions

_FP16_LIFT = 1024.0  # keeps small probabilities above fp16's smallest numbers on their way through the head


def next_token_loss(states: Tensor, targets: Tensor, head: Head | None) -> tuple[Tensor, Tensor]:
    """The summed loss, and how many tokens were predicted right (counted only where no gradient is taken).

    `states` is (positions, hidden), or the logits themselves where `head` is None.
    """
    if head is None:
        return F.cross_entropy(states.float(), targets, reduction="sum"), (states.argmax(-1) == targets).sum()
    return _ChunkedLoss.apply(states, targets, head, torch.is_grad_enabled() and states.requires_grad)


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradient in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: Head, with_grad: bool) -> tuple[Tensor, Tensor]:
        work = product_dtype(head.layer.weight)
        weight = head.layer.weight.to(work)  # (vocabulary, hidden)
        bias = None if head.layer.bias is None else head.layer.bias.to(work)
        lift = _FP16_LIFT if work == torch.float16 else 1.0
        loss = hidden.new_zeros((), dtype=torch.float32)
        correct = targets.new_zeros(())
        grad = torch.empty_like(hidden, dtype=work) if with_grad else None
        size = chunk_positions(len(weight), hidden.device)
        for start in range(0, len(hidden), size):
            chunk, wanted = slice(start, start + size), targets[start : start + size, None]
            logits = head.finish_(F.linear(hidden[chunk].to(work), weight, bias).float())  # (chunk, vocabulary)
            if grad is None:
                correct += (logits.argmax(-1, keepdim=True) == wanted).sum()
            slope = None if head.cap is None or grad is None else (logits / head.cap).square_().neg_().add_(1)
            picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, wanted)
            total = logits.exp_().sum(-1, keepdim=True)
            loss += (total.log() - picked).sum()
            if grad is not None:
                errors = logits.scatter_add_(1, wanted, -total).mul_(lift / total)  # softmax minus one-hot
                torch.mm((errors if slope is None else errors.mul_(slope)).to(work), weight, out=grad[chunk])
            del logits
        ctx.save_for_backward(grad)
        ctx.factor, ctx.dtype = head.scale / lift, hidden.dtype
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.saved_tensors
        return (grad.float() * (grad_loss * ctx.factor)).to(ctx.dtype), None, None, None
