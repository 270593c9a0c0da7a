"""What the attention layers of one pass did, for `execution_path()` and for attention matching."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora._forward.kernels.masks import RowMask
from lightning_lora._forward.kernels.row_attention import attention_scores
from lightning_lora._forward.packing import gather_tokens


class AttentionInputs(NamedTuple):
    """What one layer's attention was given, from which its attention weights can be computed."""

    query: Tensor  # (1, heads, tokens, d_head)
    key: Tensor
    mask: RowMask
    scaling: float | None
    softcap: float | None
    sinks: Tensor | None  # (heads,)

    def weights(self, queries: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
        """(queries, keys), as a mean over the heads. `keys` are a row's places, `positions` the queries' in it."""
        query, key = gather_tokens(self.query[0], 1, queries).float(), gather_tokens(self.key[0], 1, keys).float()
        key = key.repeat_interleave(len(query) // len(key), dim=0)
        scores = attention_scores(query, key, self.scaling, self.softcap)
        hidden = self.mask.hidden(positions, torch.arange(len(keys), device=keys.device))
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.float().view(-1, 1, 1).expand(-1, len(queries), 1)], dim=-1)
        return scores.softmax(-1)[..., : len(keys)].mean(0)


@dataclass
class AttentionLog:
    kernels: set[str] = field(default_factory=set)  # the names of those that ran
    inputs: list[AttentionInputs] | None = None  # where it is a list, each attention adds to it
