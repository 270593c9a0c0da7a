"""One attention kernel for all the rows of a pass, on CUDA."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lora._forward.packing import Spans
from lightning_lora._models.trial import agree, attempt
from lightning_lora._system.logging import notice

_QUERIES = [5, 3]  # in each row of the trial
_KEYS = [5, 9]


def is_usable(query: Tensor, value: Tensor) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or query.shape[-1] != value.shape[-1]:
        return False
    return is_exact(query.device, query.dtype, query.shape[-1])


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scaling: float | None, window: int | None
) -> Tensor:
    """Causal, on (tokens, heads, d_head). A row's queries are its last tokens. Each sees `window` keys at most."""
    from torch.nn.attention import varlen

    options = dict[str, Any](scale=scaling, window_size=(-1 if window is None else window - 1, 0))
    if query.shape[1] != key.shape[1] and _asks_about_groups(varlen.varlen_attn):
        options["enable_gqa"] = True
    return cast(Tensor, varlen.varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), *spans, **options))


@cache
def is_exact(device: torch.device, dtype: torch.dtype, d_head: int) -> bool:
    """The kernel is not built for every GPU and head size, so it is first compared with plain attention."""
    exact = attempt(_agrees_with_plain, device, dtype, d_head) is True
    if not exact:
        notice(
            "There is no usable variable-length attention here, so attention runs on padded batches or row by row, "
            "which is slower. It needs torch 2.11 and an Ampere or later GPU."
        )
    return exact


def _agrees_with_plain(device: torch.device, dtype: torch.dtype, d_head: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(_QUERIES), 4, d_head), (sum(_KEYS), 2, d_head), (sum(_KEYS), 2, d_head), (sum(_QUERIES), 4, d_head)]
    # Apart from the pass that asks, whose own saved tensors an activation checkpoint may be counting.
    own_graph = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), own_graph:
        *inputs, grad = (torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes)
        return all(_agrees_on(inputs, grad, window) for window in (None, 3))


def _agrees_on(inputs: list[Tensor], grad: Tensor, window: int | None) -> bool:
    query, key, value = inputs
    found = attend(query, key, value, Spans.of(_QUERIES, _KEYS, query.device), 0.1, window)
    rows = zip(query.split(_QUERIES), key.split(_KEYS), value.split(_KEYS), strict=True)
    expected = torch.cat([_plain(*row, window) for row in rows]).to(query.dtype)
    results = ((out, *torch.autograd.grad(out, inputs, grad)) for out in (found, expected))
    return all(agree(ours, plain, 0.03) for ours, plain in zip(*results, strict=True))


def _plain(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    start = len(key) - len(query)
    seen = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril(start)
    seen = seen if window is None else seen.triu(start - window + 1)
    query, key, value = (x.transpose(0, 1).float() for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, seen, scale=0.1, enable_gqa=True).transpose(0, 1)


@cache
def _asks_about_groups(kernel: Callable[..., object]) -> bool:
    """torch 2.11 takes grouped keys without being told."""
    return "enable_gqa" in inspect.signature(kernel).parameters
