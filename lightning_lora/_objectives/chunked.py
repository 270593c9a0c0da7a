"""A loss for each token, computed a chunk of positions at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._forward.kernels.compiling import EAGER, Compiler
from lightning_lora._forward.lm_head import LMHead, scale_and_cap_
from lightning_lora._memory.estimate import chunk_positions
from lightning_lora._system.devices import matmul_dtype
from lightning_lora._system.heap import HEAP
from lightning_lora._system.products import linear, linear_backward
from lightning_lora._system.types import AutogradContext

_FP16_SCALE = 1024.0  # keeps small probabilities from underflowing on their way back through an fp16 head
_FEW_CHUNKS = 4

Values = dict[str, Tensor]  # each (positions,), "loss" among them
# Takes a chunk's positions, its fp32 logits, and whether to overwrite those with the gradient of the loss.
ChunkLoss = Callable[[slice, Tensor, bool], Values]
# Returns a chunk's values, and if asked the gradient of its loss by the logits before any cap, times `gradient_scale`.
_Score = Callable[["Logits", slice, bool], tuple[Values, Tensor]]


class TokenScores(NamedTuple):
    log_probs: Tensor  # (tokens,): of each target, with a gradient
    correct: Tensor | None  # (tokens,): whether the target is the likeliest token; only where no gradient is taken


def token_scores(states: Tensor, head: LMHead | None, targets: Tensor, compiler: Compiler = EAGER) -> TokenScores:
    def fused(source: Logits, chunk: slice, with_grad: bool) -> tuple[Values, Tensor]:
        raw, scale, cap = source.raw(chunk), source.scale, source.cap
        loss, grad = compiler(_fused_cross_entropy)(raw, targets[chunk], scale, cap, source.gradient_scale)
        return {"loss": loss}, grad

    if compiler.is_on and head is not None and states.requires_grad and len(states):
        values = _in_chunks(states, head, fused)
    else:
        values = chunked_loss(states, head, lambda chunk, logits, grad: cross_entropy_(logits, targets[chunk], grad))
    return TokenScores(-values["loss"], values.get("correct"))


def cross_entropy_(logits: Tensor, targets: Tensor, with_grad: bool) -> Values:
    """Overwrites the (chunk, vocabulary) logits: `with_grad`, by the gradient."""
    values = {} if with_grad else {"correct": logits.argmax(-1) == targets}
    picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets[:, None])
    total = logits.exp_().sum(-1, keepdim=True)
    if with_grad:
        logits.scatter_add_(1, targets[:, None], -total).div_(total)  # softmax minus one-hot
    return values | {"loss": (total.log() - picked)[:, 0]}


def _fused_cross_entropy(
    raw: Tensor, targets: Tensor, scale: float, cap: float | None, gradient_scale: float
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient in the dtype of `raw`. Once this is compiled, no logit is stored in fp32."""
    logits = scale_and_cap_(raw.to(torch.float32, copy=True), scale, cap)
    picked = scale_and_cap_(raw.gather(1, targets[:, None]).float(), scale, cap)
    slope, picked_slope = (gradient_scale * (_cap_slope(x, cap) if cap else 1) for x in (logits, picked))
    largest = logits.amax(-1, keepdim=True)
    total = logits.sub_(largest).exp_().sum(-1, keepdim=True)
    loss = total.log() - (picked - largest)
    grad = logits.div_(total).mul_(slope).to(raw.dtype)
    at_target = torch.expm1(-loss) * picked_slope  # its probability, less one
    return loss[:, 0], grad.scatter_(1, targets[:, None], at_target.to(raw.dtype))


def _cap_slope(logits: Tensor, cap: float) -> Tensor:
    return (logits / cap).square_().neg_().add_(1)


def chunked_loss(states: Tensor, head: LMHead | None, chunk_loss: ChunkLoss) -> Values:
    """The values for all positions. Only "loss" has a gradient."""

    def score(source: Logits, chunk: slice, with_grad: bool) -> tuple[Values, Tensor]:
        logits = source[chunk]
        slope = _cap_slope(logits, source.cap) if source.cap and with_grad else None
        values = chunk_loss(chunk, logits, with_grad)
        if slope is not None:
            logits.mul_(slope)
        return values, logits.mul_(source.gradient_scale) if with_grad and source.gradient_scale != 1 else logits

    return _in_chunks(states, head, score)


def _in_chunks(states: Tensor, head: LMHead | None, score: _Score) -> Values:
    others: Values = {}
    rows = head.token_rows.values if head and head.token_rows else None
    with_grad = torch.is_grad_enabled() and (states.requires_grad or (rows is not None and rows.requires_grad))
    loss = _ChunkedLoss.apply(states, rows, head, score, others, with_grad)
    return others | {"loss": loss}


class Logits:
    """`states` is (positions, hidden), or the logits themselves where `head` is None."""

    def __init__(self, states: Tensor, head: LMHead | None) -> None:
        self.states, self.head = states, head
        self.dtype, self.vocabulary = torch.float32, states.shape[1]
        if head is not None:
            self.dtype, self.vocabulary = matmul_dtype(head.layer.weight), len(head.layer.weight)
            self.weight = head.layer.weight.to(self.dtype)  # (vocabulary, hidden)
            self.bias = None if head.layer.bias is None else head.layer.bias.to(self.dtype)
        self.scale, self.cap = (head.scale, head.cap) if head else (1.0, None)
        self.gradient_scale = _FP16_SCALE if self.dtype == torch.float16 else 1.0
        self.ids: Tensor | None = None  # of the tokens with trained rows
        if head is not None and (trained := head.token_rows) is not None:
            self.ids, self.rows = trained.index, trained.values.detach().to(head.layer.weight.dtype).to(self.dtype)

    def __getitem__(self, chunk: slice) -> Tensor:
        """(chunk, vocabulary) in fp32, for the caller to overwrite."""
        if self.head is None:
            return self.states[chunk].to(torch.float32, copy=True)
        return self.head.scale_and_cap_(self.raw(chunk).float())

    def raw(self, chunk: slice) -> Tensor:
        """The output of the head's layer."""
        states = self.states[chunk].to(self.dtype)
        raw = linear(states, self.weight, self.bias)
        if self.ids is not None:
            raw.index_copy_(
                1, self.ids, F.linear(states, self.rows, None if self.bias is None else self.bias[self.ids])
            )
        return raw

    def backward_(self, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """From a chunk's gradient to that of its states, and to its columns of the trained rows."""
        if self.ids is None:
            return linear_backward(grad.to(self.dtype), self.weight), None
        columns = grad[:, self.ids].float()
        grad_states = linear_backward(grad.index_fill_(1, self.ids, 0).to(self.dtype), self.weight)
        return grad_states.addmm_(columns.to(self.dtype), self.rows), columns


class _ChunkedLoss(torch.autograd.Function):
    """Takes each position's gradient in the forward pass, while its logits are at hand.

    A position's loss depends on its own state alone, so the backward pass only weights those gradients.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        states: Tensor,
        rows: Tensor | None,
        head: LMHead | None,
        score: _Score,
        others: Values,
        with_grad: bool,
    ) -> Tensor:
        source = Logits(states, head)
        grad = torch.empty_like(states, dtype=source.dtype) if with_grad else None
        size = chunk_positions(source.vocabulary, states.device)
        values, columns = [], []
        for start in range(0, max(1, len(states)), size):
            chunk = slice(start, start + size)
            chunk_values, grad_logits = score(source, chunk, with_grad)
            values.append(chunk_values)
            if grad is not None and head is None:
                grad[chunk] = grad_logits
            elif grad is not None:
                grad[chunk], found = source.backward_(grad_logits)
                columns += [] if found is None else [found]
            del grad_logits
            if states.is_cpu and len(values) > _FEW_CHUNKS:  # or each chunk's logits may take new memory
                HEAP.trim_if_grown()
        others.update({name: torch.cat([chunk[name] for chunk in values]) for name in values[0]})
        ctx.save_for_backward(grad, *((torch.cat(columns), states) if columns else ()))
        ctx.factor, ctx.dtype = source.scale / source.gradient_scale, states.dtype
        return others.pop("loss")

    @staticmethod
    def backward(ctx: AutogradContext, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad, *for_rows = ctx.saved_tensors  # (positions, hidden)
        weights, grad_rows = (grad_loss * ctx.factor)[:, None], None
        if for_rows:
            columns, states = for_rows  # (positions, trained tokens) and (positions, hidden)
            with torch.autocast(grad.device.type, enabled=False):
                grad_rows = (columns * weights).T @ states.float()
        return torch.mul(grad, weights, out=torch.empty_like(grad, dtype=ctx.dtype)), grad_rows, None, None, None, None
