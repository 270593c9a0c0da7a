"""Attention for one step of continuous batching, registered with transformers.

The model sees one sequence and no cache: the prompts of the rows that join, and then the newest token of every row.
The attention function stores their keys and values, and keeps each token to its own row.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_lora._generation.kv_cache import KeysValues, KVCache
from lightning_lora._generation.seating import Prefill
from lightning_lora._models.attention_interface import OWN_MASK, hidden_keys, refuse_unknown
from lightning_lora._models.trial import Unsupported

DECODING_ATTENTION = "lightning_lora_decoding"  # it works only while `current_step` is set
_QUERY_BLOCK = 256  # a prompt's queries that share one mask, which keeps masks small


class Lanes(NamedTuple):
    """Where each row stands in its group. An empty lane names row 0, and a filler row names the first lane."""

    rows: Tensor  # (groups, lanes)
    group: Tensor  # (rows,)
    lane: Tensor  # (rows,)


@dataclass
class DecodeStep:
    cache: KVCache
    prefills: list[Prefill]  # into the groups' slots if there are lanes, and otherwise into the rows'
    starts: Tensor  # (rows,), the position of the first token in each row's slot
    newest: Tensor  # (rows,), the index there of its newest token
    lanes: Lanes | None
    layers_done: int = 0

    def __post_init__(self) -> None:
        self.slots = torch.arange(len(self.newest), device=self.newest.device)
        self.positions = self.starts + self.newest

    def key_positions(self) -> Tensor:
        """(rows, keys), for the prefix, the row's group and its own slot. An unused key is later than any query."""
        shared, starts = self.cache.prefix_length, self.starts[:, None]
        before = torch.arange(shared + self.cache.groups.width, device=starts.device)
        own = starts + torch.arange(self.cache.rows.width, device=starts.device)
        return torch.cat([torch.where(before < starts, before, self.positions[:, None] + 1), own], dim=1)


current_step = ContextVar[DecodeStep]("current_step")


class _Mask:
    """Takes the mask's place on its way to each layer. It is causal, within any sliding window."""

    def __init__(self, *, local_size: int | None = None, use_vmap: bool = False, **_: object) -> None:
        if use_vmap:
            raise Unsupported("it adds its own pattern to the attention mask")
        self._window = local_size
        self._newest: Tensor | None = None

    def __getitem__(self, _: object) -> Self:
        """Gemma 4 cuts its masks to the queries whose logits are wanted."""
        return self

    def allowed(self, positions: Tensor, key_count: int) -> Tensor:
        """(queries, keys)"""
        return ~hidden_keys(positions, torch.arange(key_count, device=positions.device), self._window)

    def of_newest(self, step: DecodeStep) -> Tensor:
        """(rows, 1, 1, keys), the same for all layers with this mask."""
        if self._newest is None:
            self._newest = ~hidden_keys(step.positions, step.key_positions(), self._window)[:, None, None]
        return self._newest


class _Shared(NamedTuple):
    """Tokens that several rows read in a single matmul: the prefix, or with `lanes` the groups' prompts."""

    stored: KeysValues
    lanes: Lanes | None = None


class _Options(NamedTuple):
    scaling: float
    softcap: float | None
    sinks: Tensor | None  # (heads,)


def _attention(
    _: nn.Module,
    query: Tensor,  # (1, heads, tokens, d_head)
    key: Tensor,  # (1, kv_heads, tokens, d_head)
    value: Tensor,
    attention_mask: object,
    *,
    dropout: float = 0.0,  # there is none in eval mode
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **rest: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise Unsupported(OWN_MASK)
    refuse_unknown(rest)
    step = current_step.get()
    options = _Options(scaling or query.shape[-1] ** -0.5, softcap, s_aux)
    rows = len(step.newest)
    cache, layer = step.cache, step.layers_done
    step.layers_done += 1
    dtype = cache.dtype or value.dtype  # under autocast, the rotation leaves queries and keys in fp32
    query = query[0].to(dtype)
    new = KeysValues(key[0].to(dtype), value[0].to(dtype))
    own = cache.rows.layer(layer, new)
    prompts = own if step.lanes is None else cache.groups.layer(layer, new)
    prefix = cache.prefixes[layer] if cache.prefixes else None

    outputs: list[Tensor] = []  # each (tokens, heads, d_head)
    first = 0
    for prefill in step.prefills:
        tokens = slice(first, first + len(prefill.ids) - prefill.start)
        first = tokens.stop
        _store_prompt(prompts, prefill, KeysValues(new.keys[:, tokens], new.values[:, tokens]))
        if query.shape[1] > rows:  # Gemma 4's last layers drop the queries whose logits are not wanted
            outputs += _attend_prompt(query[:, tokens], prompts, prefix, prefill, attention_mask, options)

    for stored, computed in zip(own, new, strict=True):
        stored[step.slots, :, step.newest] = computed[:, -rows:].transpose(0, 1)
    shared = [] if prefix is None else [_Shared(prefix)]
    if step.lanes is not None:
        shared.append(_Shared(cache.groups.in_use(layer), step.lanes))
    newest = query[:, -rows:].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # (rows, kv_heads, queries, d_head)
    allowed = attention_mask.of_newest(step)
    outputs.append(_attend(newest, cache.rows.in_use(layer), shared, allowed, options).flatten(1, 2))
    return torch.cat(outputs)[None].to(value.dtype), None


def _store_prompt(slots: KeysValues, prefill: Prefill, new: KeysValues) -> None:
    slot, source, start, ids = prefill
    for stored, computed in zip(slots, new, strict=True):
        if start and source != slot:
            stored[slot, :, :start] = stored[source, :, :start]
        stored[slot, :, start : len(ids)] = computed
        stored[slot, :, len(ids) :] = 0  # as `Slots.clear` does


def _attend_prompt(
    query: Tensor, slots: KeysValues, prefix: KeysValues | None, prefill: Prefill, mask: _Mask, options: _Options
) -> Iterator[Tensor]:
    """`query` is (heads, tokens, d_head)."""
    keys, values = (stored[prefill.slot, :, : len(prefill.ids)] for stored in slots)
    if prefix is not None:
        keys, values = torch.cat([prefix.keys, keys], dim=1), torch.cat([prefix.values, values], dim=1)
    heads, count = query.shape[:2]
    before = keys.shape[1] - count
    for start in range(0, count, _QUERY_BLOCK):
        end = min(start + _QUERY_BLOCK, count)
        allowed = mask.allowed(torch.arange(before + start, before + end, device=query.device), before + end)
        block = query[:, start:end].reshape(1, len(keys), -1, query.shape[-1])  # the heads of a group, one by one
        seen = KeysValues(keys[None, :, : before + end], values[None, :, : before + end])
        output = _attend(block, seen, (), allowed.repeat(heads // len(keys), 1), options)
        yield output.reshape(heads, end - start, -1).transpose(0, 1)


def _attend(query: Tensor, own: KeysValues, shared: Sequence[_Shared], allowed: Tensor, options: _Options) -> Tensor:
    """`query` is (rows, kv_heads, queries, d_head). The `shared` tokens come before a row's own."""
    scaling, softcap, sinks = options
    if not shared and softcap is None and sinks is None:
        return F.scaled_dot_product_attention(query, own.keys, own.values, allowed, scale=scaling)
    with torch.autocast(query.device.type, enabled=False):
        scaled = query.float() * scaling
        parts = [_times_shared(scaled, stored.keys.mT, lanes) for stored, lanes in shared]
        parts.append(scaled @ own.keys.float().mT)
        scores = torch.cat(parts, dim=-1)  # (rows, kv_heads, queries, keys)
        if softcap is not None:
            scores = scores.div_(softcap).tanh_().mul_(softcap)
        weights = _softmax(torch.where(allowed, scores, -torch.inf), sinks)
        *of_shared, of_own = weights.split([part.shape[-1] for part in parts], dim=-1)
        output = of_own @ own.values.float()
        for part, (stored, lanes) in zip(of_shared, shared, strict=True):
            output += _times_shared(part, stored.values, lanes)
    return output.to(query.dtype)


def _times_shared(x: Tensor, shared: Tensor, lanes: Lanes | None) -> Tensor:
    """(rows, kv_heads, queries, m) times (kv_heads, m, n), or with `lanes` times (groups, kv_heads, m, n).

    Broadcasting would copy `shared` for each row.
    """
    if lanes is None:
        product = x.transpose(0, 1).flatten(1, 2) @ shared.float()
        return product.unflatten(1, (len(x), -1)).transpose(0, 1)
    product = x[lanes.rows].transpose(1, 2).flatten(2, 3) @ shared.float()  # (groups, kv_heads, lanes * queries, n)
    return product.unflatten(2, (lanes.rows.shape[1], -1))[lanes.group, :, lanes.lane]


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A head's sink takes a share of the weight, and has no value."""
    if sinks is None:
        return scores.softmax(-1)
    rows, kv_heads, queries, _ = scores.shape
    by_query = sinks.float()[:, None].expand(-1, kv_heads * queries // len(sinks)).reshape(kv_heads, queries, 1)
    return torch.cat([scores, by_query.expand(rows, -1, -1, -1)], dim=-1).softmax(-1)[..., :-1]


AttentionInterface.register(DECODING_ATTENTION, _attention)
AttentionMaskInterface.register(DECODING_ATTENTION, _Mask)
