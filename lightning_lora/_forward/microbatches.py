"""Splitting a batch's rows into passes through the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_lora._forward.batch import IGNORE_INDEX, Row
from lightning_lora._forward.packing import shared_prefixes

Layout = Literal["packed", "padded", "rows"]
LAYOUTS: tuple[Layout, ...] = ("packed", "padded", "rows")  # from the quickest to the plainest

# For a rank with nothing to learn: it still goes through the model, so the other ranks never wait for it.
IDLE = [Row(np.zeros(2, np.int64), np.full(2, IGNORE_INDEX))]
SHARED_COST = 1 / 8  # a shared token's keys and values are copied for each row, and nothing else of it is
_SLIGHT = 1 / 8  # a prefix of this share of a pass is not worth a larger pass


@dataclass(frozen=True)
class Splitter:
    budget: int  # tokens in a pass; a longer row runs alone
    enough: int  # a larger pass is no quicker, so only a long shared prefix makes one grow past this
    share: bool = False
    layout: Layout = "packed"
    alone_above: float = math.inf

    def split(self, rows: Sequence[Row]) -> list[list[Row]]:
        passes = [[row] for row in rows if self.layout == "rows" or len(row.ids) > self.alone_above]
        rows = [row for row in rows if self.layout != "rows" and len(row.ids) <= self.alone_above]
        if self.layout == "padded":
            rows.sort(key=lambda row: -len(row.ids))
        else:
            rows = [row.trimmed() for row in rows]
        if self.share:
            rows.sort(key=lambda row: row.ids.tobytes())  # rows that begin alike become neighbours
        prefixes = self.prefixes(rows)
        total = sum(len(row.ids) for row in rows) - sum(prefixes)
        even = total / max(1, math.ceil(total / self.enough))
        current: list[Row] = []
        used = 0.0
        for row, shared in zip(rows, prefixes, strict=True):
            own = len(current[0].ids) if current and self.layout == "padded" else len(row.ids) - shared
            full = total > self.enough and used + own / 2 > even and shared < _SLIGHT * even
            if current and not full and used + own + shared * SHARED_COST <= self.budget:
                current.append(row)
                used += own + shared * SHARED_COST
            else:
                passes.append(current := [row])
                used = len(row.ids)
        return passes or [IDLE]

    def prefixes(self, rows: Sequence[Row]) -> list[int]:
        return shared_prefixes(rows, share=self.share)
