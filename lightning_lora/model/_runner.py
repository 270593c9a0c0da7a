"""Running a model on rows, pass by pass, as far as the supervised positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora.model._attention import packed
from lightning_lora.model._head import Head, head_input
from lightning_lora.model._packing import Packing, shared_prefix, to_device
from lightning_lora.model._recompute import recomputing
from lightning_lora.model._rows import NO_LOSS, Row

# For a rank with nothing to learn: it still goes through the model, so the other ranks never wait for it.
IDLE = [Row(np.zeros(2, np.int64), np.full(2, NO_LOSS))]


@dataclass
class Runner:
    layout: Literal["packed", "padded", "rows"]
    head: Head | None  # None where only the model can make its logits
    alone_above: float = float("inf")  # a longer row changes the whole pass, as with LongRoPE
    why_plain: str | None = None
    checkpointed: list[nn.Module] = field(default_factory=list)

    def plan(self, rows: Sequence[Row], budget: int, *, share: bool) -> list[list[Row]]:
        """Split the rows into passes of at most `budget` tokens. A longer row runs alone."""
        passes = [[row] for row in rows if self.layout == "rows" or len(row.ids) > self.alone_above]
        rows = [row for row in rows if self.layout != "rows" and len(row.ids) <= self.alone_above]
        if self.layout == "padded":
            rows.sort(key=lambda row: -len(row.ids))
        else:
            rows = [row.trimmed() for row in rows]
        if share:
            rows.sort(key=lambda row: row.ids.tobytes())  # rows that begin alike become neighbours
        current: list[Row] = []
        used = 0
        for row in rows:
            cost = self._added_tokens(current, row, share)
            if current and used + cost <= budget:
                current.append(row)
                used += cost
            else:
                passes.append(current := [row])
                used = len(row.ids)
        return passes or [IDLE]

    def run(self, model: Any, rows: Sequence[Row], device: torch.device, *, share: bool) -> tuple[Tensor, Tensor]:
        """For each supervised position, the head's input (the logits where `head` is None) and the next token."""
        targets = to_device(np.concatenate([row.labels[row.scored + 1] for row in rows]), device)
        with recomputing(self.checkpointed if torch.is_grad_enabled() else []):
            if self.layout == "packed":
                packing = Packing(rows, device, share=share)
                with packed(packing):
                    # With a mask of ones, transformers does not work the rows out again from the positions.
                    ones = torch.ones_like(packing.input_ids)
                    states = self._call(
                        model, packing.input_ids, attention_mask=ones, position_ids=packing.position_ids
                    )
                scored = packing.scored
            else:
                ids, mask, scored = _pad(rows, device)
                states = self._call(model, ids, attention_mask=mask)
        return states.flatten(0, 1).index_select(0, scored), targets

    def _call(self, model: Any, input_ids: Tensor, **inputs: Tensor) -> Tensor:
        forward = partial(model, input_ids=input_ids, use_cache=False, return_dict=True, **inputs)
        if self.head is None:
            return forward().logits
        with head_input(self.head.layer) as taken:
            forward()
        return taken[0]

    def _added_tokens(self, current: list[Row], row: Row, share: bool) -> int:
        if current and self.layout == "padded":
            return len(current[0].ids)
        return len(row.ids) - (shared_prefix(current[-1], row) if current and share else 0)


def _pad(rows: Sequence[Row], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """On the right, where a causal model's real tokens never see it."""
    width = max(len(row.ids) for row in rows)
    ids, mask = np.zeros((2, len(rows), width), np.int64)
    for line, row in enumerate(rows):
        ids[line, : len(row.ids)], mask[line, : len(row.ids)] = row.ids, 1
    scored = np.concatenate([row.scored + line * width for line, row in enumerate(rows)])
    return to_device(ids, device), to_device(mask, device), to_device(scored, device)
