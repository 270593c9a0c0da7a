"""Attention within each row of a packed sequence, registered with transformers."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_lora._forward.kernels import padded_attention, sinks, varlen
from lightning_lora._forward.kernels.patching import running
from lightning_lora._forward.packing import Packing, gather_tokens
from lightning_lora._system.transformers_internals import eager_attention

NAME = "lightning_lora"  # outside a packed pass, it is transformers' SDPA attention
EAGER_NAME = "lightning_lora_eager"  # for a model that has no such form: there it is the model's own
_QUERY_BLOCK = 512  # queries that share one explicit mask, which keeps masks small in long rows
# What models pass to an attention function that does not bear on its result here.
_IGNORED = {"position_ids", "cache_position", "use_cache", "sliding_window", "is_causal", "position_embeddings"}
_IGNORED |= {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"}


class Unsupported(Exception):
    """The architecture asks for something that packed attention does not compute."""


class _RowMask:
    """Takes the mask's place on its way to each layer, so a checkpointed layer still has it when it runs again."""

    def __init__(self, packing: Packing, allowed: Tensor | None, window: int | None) -> None:
        self.packing = packing
        self.allowed = allowed  # (longest, longest), as the model masks a single row; None if simply causal
        self.window = window  # no query looks further back than this
        self._causal: Tensor | None = None
        self._biases: dict[tuple[int, int, int, bool], Tensor] = {}

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 cuts its masks to the queries whose logits are wanted, which in a pass are all."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise Unsupported("it builds its attention mask itself")
        return self

    @cached_property
    def spans(self) -> varlen.Spans:
        return varlen.Spans.of(self.packing.own, self.packing.lengths, self.packing.input_ids.device)

    def bias(self, first_key: int, start: int, end: int, like: Tensor, sink: bool) -> Tensor:
        """The additive mask of a row's queries start..end over its keys first_key..end, after any sink."""
        if self.allowed is None:  # every causal mask is a corner of one, which keeps their memory linear
            longest = max(self.packing.lengths) + 1  # a sink counts as a row's first token
            height = min(longest, _QUERY_BLOCK)
            if self._causal is None:
                self._causal = like.new_full((height, longest), -torch.inf).triu_(longest - height + 1)
            return self._causal[height - (end - start) :, longest - end :]
        if (span := (first_key, start, end, sink)) not in self._biases:
            hidden = F.pad(~self.allowed[start:end, first_key:end], (int(sink), 0))
            self._biases[span] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._biases[span]


class AttentionInputs(NamedTuple):
    """What one layer's attention was given, from which its attention weights can be computed."""

    query: Tensor  # (1, heads, tokens, d_head)
    key: Tensor
    mask: _RowMask
    scaling: float | None
    softcap: float | None
    sinks: Tensor | None  # (heads,)

    def weights(self, queries: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
        """(queries, keys), as a mean over the heads. `keys` are a row's places, `positions` the queries' in it."""
        query, key = gather_tokens(self.query[0], 1, queries).float(), gather_tokens(self.key[0], 1, keys).float()
        scores = _scores(query, key.repeat_interleave(len(query) // len(key), dim=0), self.scaling, self.softcap)
        if self.mask.allowed is None:
            hidden = torch.arange(len(keys), device=keys.device) > positions[:, None]
        else:
            hidden = ~self.mask.allowed[positions, : len(keys)]
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.float().view(-1, 1, 1).expand(-1, len(queries), 1)], dim=-1)
        return scores.softmax(-1)[..., : len(keys)].mean(0)


class _Options(NamedTuple):
    dropout: float
    scaling: float | None
    softcap: float | None


def _current_packing() -> Packing | None:
    """None outside a packed pass, where the model attends as usual, so that it can still be called and generate."""
    return None if running.current is None else running.current.packing


def _mask(outside: str, /, **given: Any) -> _RowMask | Tensor | None:
    """`outside` is the implementation whose mask the model gets outside a packed pass."""
    if (packing := _current_packing()) is None:
        # Gemma 4 may drop queries before the layers that share keys, which then cannot do without a mask.
        if getattr(given.get("config"), "num_kv_shared_layers", 0):
            given["allow_is_causal_skip"] = False
        return AttentionMaskInterface()[outside](**given)
    longest = max(packing.lengths)
    one_row = {"q_length": longest, "kv_length": longest, "attention_mask": None, "allow_is_bidirectional_skip": False}
    allowed = AttentionMaskInterface()["sdpa"](**given | one_row)
    return _RowMask(packing, None if allowed is None else allowed[0, 0], given.get("local_size"))


def _attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, d_head)
    key: Tensor,  # (1, kv_heads, tokens, d_head)
    value: Tensor,
    attention_mask: _RowMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **rest: object,
) -> tuple[Tensor, None]:
    options = _Options(dropout, scaling, softcap)
    if not isinstance(attention_mask, _RowMask):
        if _current_packing() is not None:
            raise Unsupported("it builds its attention mask itself")
        if softcap is None:
            stock = AttentionInterface()["sdpa"]
            return stock(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **rest)
        return _attend(query, key, value, attention_mask, options).transpose(1, 2).contiguous(), None
    sink_scores = cast(Tensor | None, rest.pop("s_aux", None))
    if unknown := [name for name, given in rest.items() if given is not None and name not in _IGNORED]:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    if sink_scores is not None and softcap is not None:
        raise Unsupported("its attention has both sinks and a soft cap")

    if (log := attention_mask.packing.attention_log) is not None:
        log.append(AttentionInputs(query, key, attention_mask, scaling, softcap, sink_scores))
    dtype, d_value = query.dtype, value.shape[-1]
    if query.is_cpu:  # faster than bf16 even where the CPU has instructions for it
        query, key, value = query.float(), key.float(), value.float()
    if sink_scores is None:
        return _attend_packed(query, key, value, attention_mask, options, sink=False).to(dtype), None
    scaling = scaling or query.shape[-1] ** -0.5
    query, key, value = sinks.widen(query, key, value, sink_scores, scaling)
    output = _attend_packed(query, key, value, attention_mask, _Options(dropout, scaling, None), sink=True)
    return output[..., :d_value].to(dtype).contiguous(), None


def _attention_or_eager(module: nn.Module, *args: object, **kwargs: object) -> tuple[Tensor, Tensor | None]:
    packed: Callable[..., tuple[Tensor, None]] = _attention
    function = eager_attention(type(module)) if _current_packing() is None else packed
    return function(module, *args, **kwargs)


def _attend_packed(query: Tensor, key: Tensor, value: Tensor, mask: _RowMask, options: _Options, sink: bool) -> Tensor:
    """(1, tokens, heads, d_head). With `sink`, the three have been widened for one."""
    packing, kernel = mask.packing, _choose_kernel(query, value, mask, options, sink)
    packing.attention_kernels.add(kernel)
    if kernel == "sdpa_batched":
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        return padded_attention.attend(query, key, value, packing, options.scaling, options.dropout, sink)[None]
    if packing.whole_rows is not None:
        key, value = (gather_tokens(x.transpose(1, 2), 1, packing.whole_rows).transpose(1, 2) for x in (key, value))
    if kernel == "varlen":
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        return varlen.attend(query, key, value, mask.spans, options.scaling)[None]
    rows = zip(_split(query, packing.own), _split(key, packing.lengths), _split(value, packing.lengths), strict=True)
    recompute = kernel == "blockwise"
    pieces = [piece.transpose(1, 2) for row in rows for piece in _attend_row(*row, mask, options, recompute, sink)]
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, dim=1)


def materializes_weights(device: torch.device, *, dropout: bool, softcap: bool) -> bool:
    """Whether attention forms its whole matrix of weights in training. torch avoids that only on CUDA and the CPU."""
    return softcap or device.type not in ("cuda", "cpu") or (dropout and device.type == "cpu")


def _choose_kernel(query: Tensor, value: Tensor, mask: _RowMask, options: _Options, sink: bool) -> str:
    dropout, _, softcap = options
    simply_causal = mask.allowed is None and softcap is None
    if simply_causal and not dropout and not sink and varlen.is_usable(query, value):
        return "varlen"
    if simply_causal and padded_attention.is_usable(query, mask.packing):
        return "sdpa_batched"
    if materializes_weights(query.device, dropout=bool(dropout), softcap=softcap is not None):
        return "blockwise"
    return "sdpa_rows"


def _split(x: Tensor, lengths: list[int]) -> list[Tensor]:
    return [x] if len(lengths) == 1 else [part.transpose(1, 2) for part in x.transpose(1, 2).split(lengths, dim=1)]


def _attend_row(
    query: Tensor, key: Tensor, value: Tensor, mask: _RowMask, options: _Options, recompute: bool, sink: bool
) -> Iterator[Tensor]:
    """The queries are the row's last; the keys are all of it. With `recompute`, no block keeps its weights."""
    if sink and mask.allowed is None:  # every query sees the row's first key, so that can be the sink
        key, value = sinks.prepend(key, value)
    start = key.shape[2] - query.shape[2]
    if mask.allowed is None and not recompute:
        if start == 0:
            yield _attend(query, key, value, None, options)
            return
        if start == 1 or query.shape[2] > max(start, _QUERY_BLOCK):  # a few idle queries cost less than explicit masks
            yield _attend(F.pad(query, (0, 0, start, 0)), key, value, None, options)[:, :, start:]
            return
    for block in query.split(_QUERY_BLOCK, dim=2) if query.shape[2] > _QUERY_BLOCK else [query]:
        end = start + block.shape[2]
        first = max(0, start - mask.window) if mask.allowed is not None and mask.window else 0
        seen = key[:, :, first:end], value[:, :, first:end]
        if sink and mask.allowed is not None:
            seen = sinks.prepend(*seen)
        given = (block, *seen, mask.bias(first, start, end, block, sink))
        if recompute and torch.is_grad_enabled():  # kept for every layer, they would grow with the length squared
            yield checkpoint(_attend, *given, options, use_reentrant=False)
        else:
            yield _attend(*given, options)
        start = end


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    """Causal where there is no mask."""
    dropout, scaling, softcap = options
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
    scores = _scores(query, key, scaling, softcap)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril_()
    if mask is not None:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    return F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


def _scores(query: Tensor, key: Tensor, scaling: float | None, softcap: float | None) -> Tensor:
    scores = query @ key.mT * ((scaling or query.shape[-1] ** -0.5) / (softcap or 1))
    return scores if softcap is None else torch.tanh(scores) * softcap


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, partial(_mask, "sdpa"))
AttentionInterface.register(EAGER_NAME, _attention_or_eager)
AttentionMaskInterface.register(EAGER_NAME, partial(_mask, "eager"))
