"""Attention within each row of a packed sequence, registered with transformers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_lora._forward.kernels import image_attention, padded_attention, sinks, varlen
from lightning_lora._forward.kernels.attention_log import AttentionInputs, AttentionLog
from lightning_lora._forward.kernels.masks import RowMask
from lightning_lora._forward.kernels.passes import running
from lightning_lora._forward.kernels.row_attention import Options, attend, attend_rows
from lightning_lora._forward.kernels.saving import SavedTensors
from lightning_lora._forward.packing import Packing, gather_tokens
from lightning_lora._models.attention_interface import OWN_MASK, refuse_unknown
from lightning_lora._models.trial import Unsupported
from lightning_lora._system.heap import HEAP
from lightning_lora._system.transformers_internals import eager_attention

NAME = "lightning_lora"  # outside a packed pass, it is transformers' SDPA attention
EAGER_NAME = "lightning_lora_eager"  # for a model that has no such form: there it is the model's own
_LARGE_OUTPUT = 2**16  # values
_LONG_PASS = 4096  # tokens. The gaps between such tensors cost more than the page faults of giving them back
_FEW_SHARED = 1 / 8  # of a pass's tokens


def _current_packing() -> Packing | None:
    """None outside a packed pass, where the model attends as usual, so that it can still be called and generate."""
    return None if running.current is None else running.current.packing


def _current_log() -> AttentionLog:
    return AttentionLog() if running.current is None else running.current.attention_log


def _mask(outside: str, /, **given: Any) -> RowMask | Tensor | None:
    """`outside` is the implementation whose mask the model gets outside a packed pass."""
    packing = _current_packing()
    if packing is None:
        # Gemma 4 may drop queries before the layers that share keys, which then cannot do without a mask.
        if getattr(given.get("config"), "num_kv_shared_layers", 0):
            given["allow_is_causal_skip"] = False
        return AttentionMaskInterface()[outside](**given)
    return RowMask.of(packing, given)


def _attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, d_head)
    key: Tensor,  # (1, kv_heads, tokens, d_head)
    value: Tensor,
    attention_mask: RowMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **rest: object,
) -> tuple[Tensor, None]:
    options = Options(dropout, scaling, softcap)
    if not isinstance(attention_mask, RowMask):
        if _current_packing() is not None:
            raise Unsupported(OWN_MASK)
        if softcap is None:
            stock = AttentionInterface()["sdpa"]
            return stock(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **rest)
        return attend(query, key, value, attention_mask, options).transpose(1, 2).contiguous(), None
    sink_scores = cast(Tensor | None, rest.pop("s_aux", None))
    refuse_unknown(rest)
    if sink_scores is not None and softcap is not None:
        raise Unsupported("its attention has both sinks and a soft cap")

    log = _current_log()
    if log.inputs is not None:
        log.inputs.append(AttentionInputs(query, key, attention_mask, scaling, softcap, sink_scores))
    if query.is_cpu and query.shape[2] > _LONG_PASS:
        _give_back_gaps(query)
    dtype, d_value = query.dtype, value.shape[-1]
    if query.is_cpu and dtype != torch.float32:  # faster than bf16 even where the CPU has instructions for it
        query, key, value = query.float(), key.float(), value.float()
    if sink_scores is None:
        return _attend_packed(query, key, value, attention_mask, options).to(dtype), None
    scaling = scaling or query.shape[-1] ** -0.5
    query, key, value = sinks.widen(query, key, value, sink_scores, scaling)
    output = _attend_packed(query, key, value, attention_mask, Options(dropout, scaling, None, sink=True))
    return output[..., :d_value].to(dtype).contiguous(), None


def _give_back_gaps(query: Tensor) -> None:
    """Once in each block, in the backward pass too."""
    HEAP.trim_if_grown()
    if query.requires_grad:
        query.register_hook(lambda _: HEAP.trim_if_grown())


def _attention_or_eager(module: nn.Module, *args: object, **kwargs: object) -> tuple[Tensor, Tensor | None]:
    packed: Callable[..., tuple[Tensor, None]] = _attention
    function = eager_attention(type(module)) if _current_packing() is None else packed
    return function(module, *args, **kwargs)


def _attend_packed(query: Tensor, key: Tensor, value: Tensor, mask: RowMask, options: Options) -> Tensor:
    """(1, tokens, heads, d_head)"""
    packing = mask.packing
    kernel = _choose_kernel(query, value, mask, options)
    if packing.is_fixed and kernel != "varlen":
        raise Unsupported("its attention runs row by row")
    _current_log().kernels.add(kernel)
    if kernel == "sdpa_batched":
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        return padded_attention.attend(query, key, value, packing, options.scaling, options.dropout, options.sink)[None]

    has_pieces = kernel == "sdpa_rows" and (len(packing.own) > 1 or not mask.sees_all(query.shape[2]))
    with _saving(packing, has_large_pieces=has_pieces and query.numel() >= _LARGE_OUTPUT) as saving:
        if (places := packing.whole_rows) is not None:
            key, value = (saving.copy(partial(_whole_rows, places), x) for x in (key, value))
        if kernel == "varlen":
            query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
            return varlen.attend(query, key, value, packing.spans, options.scaling, mask.window)[None]
        if kernel == "sdpa_images":
            return saving.join(list(image_attention.attend_rows(query, key, value, mask, options)))
        return saving.join(list(attend_rows(query, key, value, mask, options, recompute=kernel == "blockwise")))


def _saving(packing: Packing, *, has_large_pieces: bool) -> AbstractContextManager[SavedTensors]:
    """Collecting what is saved takes the host's time, so it is done only where the copies are large."""
    this_pass = running.current
    if this_pass is None or this_pass.checkpointing or torch.compiler.is_compiling():
        return nullcontext(SavedTensors())
    has_copies = has_large_pieces or sum(packing.shared) > _FEW_SHARED * sum(packing.own)
    return SavedTensors().collecting() if has_copies else nullcontext(SavedTensors())


def _whole_rows(places: Tensor, x: Tensor) -> Tensor:
    return gather_tokens(x.transpose(1, 2), 1, places).transpose(1, 2)


def materializes_weights(device: torch.device, *, dropout: bool, softcap: bool) -> bool:
    """Whether attention forms its whole matrix of weights in training. torch avoids that only on CUDA and the CPU."""
    return softcap or device.type not in ("cuda", "cpu") or (dropout and device.type == "cpu")


def _choose_kernel(query: Tensor, value: Tensor, mask: RowMask, options: Options) -> str:
    dropout, _, softcap, sink = options
    if mask.is_both_ways:
        return "sdpa_images"
    is_plain = softcap is None and not dropout and not sink
    if is_plain and mask.chunk is None and mask.allowed is None and varlen.is_usable(query, value):
        return "varlen"
    if mask.is_only_causal and softcap is None and padded_attention.is_usable(query, mask.packing):
        return "sdpa_batched"
    if materializes_weights(query.device, dropout=bool(dropout), softcap=softcap is not None):
        return "blockwise"
    return "sdpa_rows"


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, partial(_mask, "sdpa"))
AttentionInterface.register(EAGER_NAME, _attention_or_eager)
AttentionMaskInterface.register(EAGER_NAME, partial(_mask, "eager"))
