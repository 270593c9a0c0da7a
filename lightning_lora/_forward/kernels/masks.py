"""Which keys of its row a query sees. A sliding window or a chunk is kept as its size, never as a whole mask."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionMaskInterface

from lightning_lora._forward.packing import Packing
from lightning_lora._models.attention_interface import OWN_MASK, hidden_keys
from lightning_lora._models.trial import Unsupported
from lightning_lora._system.types import Json

QUERY_BLOCK = 512  # queries that share one explicit mask, which keeps masks small in long rows


class RowMask:
    """Takes the mask's place on its way to each layer, so a checkpointed layer still has it when it runs again.

    It is causal, and at most one of `window`, `chunk` and `allowed` limits it further.
    """

    def __init__(
        self, packing: Packing, *, window: int | None = None, chunk: int | None = None, allowed: Tensor | None = None
    ) -> None:
        self.packing = packing
        self.window = window  # a query sees this many keys, its own among them
        self.chunk = chunk  # a query sees the keys of its own chunk
        self.allowed = allowed  # (longest, longest), for any other pattern
        self.is_both_ways = False  # within an image. It then has a mask for each row
        self.of_rows: list[Tensor] = []
        self._causal: Tensor | None = None
        self._biases: dict[tuple[int, ...], Tensor] = {}

    @classmethod
    def of(cls, packing: Packing, given: Json) -> "RowMask":
        """`given` is what transformers passes to a mask function."""
        longest, size, config = max(packing.lengths), given.get("local_size"), given.get("config")
        size = None if size is None or longest < size else size
        limits = {"window": "sliding_window", "chunk": "attention_chunk_size"}
        kinds = [kind for kind, name in limits.items() if size is not None and size == getattr(config, name, None)]
        mask = cls(packing, chunk=size) if kinds == ["chunk"] else cls(packing, window=size)
        mask.is_both_ways = ("full" if given.get("local_size") is None else "sliding") in packing.both_ways
        # transformers allows the skip only for a mask with no pattern of the model's own laid over it.
        if given.get("allow_is_causal_skip", True) and (size is None or len(kinds) == 1):
            return mask
        if mask.is_both_ways:
            raise Unsupported(OWN_MASK)
        blocks = [range(start, min(start + QUERY_BLOCK, longest)) for start in range(0, longest, QUERY_BLOCK)]
        positions = torch.arange(longest, device=packing.input_ids.device)
        differences = [
            (mask.hidden(positions[queries.start : queries.stop], positions) == _own(given, queries, longest)).any()
            for queries in blocks
        ]
        return cls(packing, allowed=_own(given, range(longest), longest)) if torch.stack(differences).any() else mask

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 cuts its masks to the queries whose logits are wanted, which in a pass are all."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise Unsupported(OWN_MASK)
        return self

    @property
    def is_only_causal(self) -> bool:
        return self.window is None and self.chunk is None and self.allowed is None

    def sees_all(self, keys: int) -> bool:
        """Whether the mask is only causal within a row, or a row's chunk, of this length."""
        return self.allowed is None and (self.window is None or keys <= self.window)

    def first_key(self, query: int) -> int:
        return 0 if self.window is None else max(0, query - self.window + 1)

    def hidden(self, queries: Tensor, keys: Tensor) -> Tensor:
        """(queries, keys), from their positions in a row: whether the query does not see the key."""
        if self.allowed is not None:
            return ~self.allowed[queries][:, keys]
        hidden = hidden_keys(queries, keys, self.window)
        if self.chunk is None:
            return hidden
        return hidden | (keys // self.chunk != queries[:, None] // self.chunk)

    def causal_bias(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """The additive mask of the last queries over all the keys. Each is a corner of one, so memory stays linear."""
        longest = max(self.packing.lengths) + 1  # a sink counts as a row's first token
        longest = min(longest, (self.window or self.chunk or longest) + 1)
        height = min(longest, QUERY_BLOCK)
        if self._causal is None:
            self._causal = like.new_full((height, longest), -torch.inf).triu_(longest - height + 1)
        return self._causal[height - queries :, longest - keys :]

    def bias(self, start: int, end: int, like: Tensor, sink: bool) -> Tensor:
        """The additive mask of a row's queries start..end over its keys from `first_key(start)`, after any sink."""
        first = self.first_key(start)
        span = (start - first, end - first, sink)  # a window looks the same from every block
        if span not in self._biases:
            positions = torch.arange(first, end, device=like.device)
            hidden = F.pad(self.hidden(positions[start - first :], positions), (int(sink), 0))
            self._biases[span] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._biases[span]


def _own(given: Json, queries: range, keys: int) -> Tensor:
    """(queries, keys): what the model's own mask allows in a single row."""
    span = {"q_length": len(queries), "q_offset": queries.start, "kv_length": keys, "attention_mask": None}
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return AttentionMaskInterface()["sdpa"](**given | span | never_skip)[0, 0]
