"""Attention on one row at a time, through SDPA or, with a soft cap, through plain products."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._forward.kernels import sinks
from lightning_lora._forward.kernels.masks import QUERY_BLOCK, RowMask
from lightning_lora._forward.kernels.recompute import recomputed
from lightning_lora._system.heap import HEAP
from lightning_lora._system.types import AutogradContext


class Options(NamedTuple):
    dropout: float
    scaling: float | None
    softcap: float | None
    sink: bool = False  # whether the queries, keys and values have been widened for one


def attend_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: RowMask, options: Options, recompute: bool
) -> Iterator[Tensor]:
    """The output in pieces of (1, heads, tokens, d_head). `key` and `value` hold each row whole, with its prefix."""
    own, lengths = mask.packing.own, mask.packing.lengths
    for row in zip(_split(query, own), _split(key, lengths), _split(value, lengths), strict=True):
        for part in [row] if mask.chunk is None else _chunks(*row, mask.chunk):
            yield from _attend_row(*part, mask, options, recompute)


def _split(x: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return [x] if len(lengths) == 1 else x.split_with_sizes(lengths, 2)


def _chunks(query: Tensor, key: Tensor, value: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each attends like a row of its own."""
    start, length = key.shape[2] - query.shape[2], key.shape[2]
    for first in range(start // size * size, length, size):
        keys = slice(first, first + size)
        yield query[:, :, max(0, first - start) : first + size - start], key[:, :, keys], value[:, :, keys]


def _attend_row(
    query: Tensor, key: Tensor, value: Tensor, mask: RowMask, options: Options, recompute: bool
) -> Iterator[Tensor]:
    """The queries are the row's last; the keys are all of it. With `recompute`, no block keeps its weights."""
    is_causal = mask.sees_all(key.shape[2])
    if options.sink and is_causal:  # every query sees the row's first key, so that can be the sink
        key, value = sinks.prepend(key, value)
    start = key.shape[2] - query.shape[2]
    if is_causal and not recompute:
        if start == 0:
            yield attend(query, key, value, None, options)
            return
        if start == 1 or query.shape[2] > max(start, QUERY_BLOCK):  # a few idle queries cost less than explicit masks
            yield attend(F.pad(query, (0, 0, start, 0)), key, value, None, options)[:, :, start:]
            return
    blocks = query.split(QUERY_BLOCK, dim=2) if query.shape[2] > QUERY_BLOCK else [query]
    edges = list(pairwise(accumulate((block.shape[2] for block in blocks), initial=start)))
    spans = [slice(0 if is_causal else mask.first_key(start), end) for start, end in edges]
    parts = zip(_spans(key, spans), _spans(value, spans), strict=True)
    for block, (start, end), seen in zip(blocks, edges, parts, strict=True):
        if is_causal:
            given = block, *seen, mask.causal_bias(block.shape[2], end, block)
        else:
            given = block, *(sinks.prepend(*seen) if options.sink else seen), mask.bias(start, end, block, options.sink)
        if recompute and torch.is_grad_enabled():  # kept for every layer, they would grow with the length squared
            yield recomputed(_attend_block, *given, options)
        else:
            yield attend(*given, options)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options) -> Tensor:
    if query.is_cpu and key.shape[2] > QUERY_BLOCK:
        HEAP.trim_if_grown()
    return attend(query, key, value, mask, options)


def _spans(x: Tensor, spans: Sequence[slice]) -> Sequence[Tensor]:
    """Those of a causal mask all begin at 0. To hold their gradients together would take quadratic memory."""
    if len(spans) > 1 and spans[-1].start and x.requires_grad:
        return _Windows.apply(x, spans)
    return [x if span.stop - span.start == x.shape[2] else x[:, :, span] for span in spans]


class _Windows(torch.autograd.Function):
    """Overlapping slices of the tokens. Autograd would give each slice a gradient as long as the whole row."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, spans: Sequence[slice]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.spans = x.shape, spans
        return tuple(x[:, :, span] for span in spans)

    @staticmethod
    def backward(ctx: AutogradContext, *grads: Tensor) -> tuple[Tensor, None]:
        whole = grads[0].new_zeros(ctx.shape)
        for span, grad in zip(ctx.spans, grads, strict=True):
            whole[:, :, span] += grad
        return whole, None


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """Causal where there is no mask."""
    dropout, scaling, softcap, _ = options
    groups = query.shape[1] // key.shape[1]
    causal = mask is None and query.shape[2] > 1
    # On CUDA only the flash kernel takes grouped keys, and it takes no mask and no fp32.
    if groups > 1 and (softcap is not None or not query.is_cpu):
        key, value, groups = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1), 1
    if softcap is None:
        if mask is not None and query.is_cuda and (mask.storage_offset() or not mask.is_contiguous()):
            mask = mask.clone(memory_format=torch.contiguous_format)  # its kernels want it aligned
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=causal, scale=scaling, enable_gqa=groups > 1
        )
    scores = attention_scores(query, key, scaling, softcap)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril_()
    if mask is not None:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    return F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


def attention_scores(query: Tensor, key: Tensor, scaling: float | None, softcap: float | None) -> Tensor:
    scores = query @ key.mT * ((scaling or query.shape[-1] ** -0.5) / (softcap or 1))
    return scores if softcap is None else torch.tanh(scores) * softcap
