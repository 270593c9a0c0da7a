"""Laying rows end to end, with the tokens that they begin with in common only once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_lora._forward.batch import IGNORE_INDEX, Row


class Packing:
    """The rows of one pass as one flat sequence.

    A row adds only the tokens after the prefix that it shares with the row before it. With the rows sorted, every
    distinct prefix then stands once, be it a system prompt common to all or the early turns of one conversation.
    """

    def __init__(self, rows: Sequence[Row], device: torch.device, *, share: bool, multiple: int = 1) -> None:
        """A last row with no loss fills the sequence up to a `multiple` of tokens."""
        self.shared = shared_prefixes(rows, share=share)
        if spare := (sum(self.shared) - sum(len(row.ids) for row in rows)) % multiple:
            longest = max(rows, key=lambda row: len(row.ids)).ids  # the model is known to take that many positions
            for start in range(0, spare, len(longest)):
                filler = longest[: spare - start]
                rows, self.shared = [*rows, Row(filler, np.full_like(filler, IGNORE_INDEX))], [*self.shared, 0]
        self.lengths = [len(row.ids) for row in rows]
        self.own = [length - shared for length, shared in zip(self.lengths, self.shared, strict=True)]
        places = [np.empty(0, np.int64)]  # for each row, where its tokens stand in the flat sequence
        for shared, own, end in zip(self.shared, self.own, np.cumsum(self.own), strict=True):
            places.append(np.concatenate([places[-1][:shared], np.arange(end - own, end)]))

        def send(parts: list[np.ndarray]) -> Tensor:
            return to_device(np.concatenate(parts), device)

        self.input_ids = send([row.ids[shared:] for row, shared in zip(rows, self.shared, strict=True)])[None]
        self.position_ids = send([np.arange(*span) for span in zip(self.shared, self.lengths, strict=True)])[None]
        self.scored = send([place[row.scored] for row, place in zip(rows, places[1:], strict=True)])
        self.whole_rows = send(places) if any(self.shared) else None
        self.places = places[1:]
        self.listener: Callable[[Any], None] | None = None  # is told what the next attention is given
        self.attention_kernels: set[str] = set()  # the names of those that ran


def shared_prefixes(rows: Sequence[Row], *, share: bool) -> list[int]:
    """How many tokens each row shares with the one before it."""
    return [_shared_prefix(rows[i - 1], row) if share and i else 0 for i, row in enumerate(rows)]


def _shared_prefix(before: Row, row: Row) -> int:
    """Leaves the row at least one token of its own."""
    length = min(len(before.ids), len(row.ids) - 1)
    differing = np.flatnonzero(before.ids[:length] != row.ids[:length])
    return int(differing[0]) if len(differing) else length


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
