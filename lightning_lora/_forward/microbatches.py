"""Splitting a batch into passes: the micro-batches that each go through the model once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np
import torch
from torch import nn

from lightning_lora._forward.batch import IGNORE_INDEX, Row
from lightning_lora._forward.packing import shared_prefixes
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import device_of

Layout = Literal["packed", "padded", "rows"]
LAYOUTS: tuple[Layout, ...] = ("packed", "padded", "rows")  # from the fastest to the most general

# For a rank with nothing to learn: it still goes through the model, so the other ranks never wait for it.
EMPTY_PASS = [Row(np.zeros(2, np.int64), np.full(2, IGNORE_INDEX))]
_SHARED_COST = 1 / 8  # of a computed token: only a shared token's keys and values are copied for each row
_SHORT_PREFIX = 1 / 8  # a prefix below this share of a pass is not worth a larger pass
_MAX_PADDING = 1 / 8  # of `target_tokens`, in a padded pass: past that, one more pass costs less


@dataclass(frozen=True)
class Splitter:
    max_tokens: int  # in a pass; a longer row or group runs alone
    target_tokens: int  # a larger pass is no faster, so only a long shared prefix makes one grow past this
    layout: Layout = "packed"
    alone_above: float = math.inf  # a longer row runs alone
    has_mixers: bool = False  # they compute a shared prefix for each row, so it takes its full memory
    trim: bool = True  # whether to drop the end of a row, which no supervised position attends to

    def split(self, rows: Sequence[Row], *, share: bool = False) -> list[list[Row]]:
        """With `share`, the tokens that a row shares with the one before it count as nearly free."""
        groups = _groups(rows)
        alone = [group for group in groups if self._runs_alone(group)]
        groups = [group for group in groups if not self._runs_alone(group)]
        if self.layout == "padded":
            groups.sort(key=_longest, reverse=True)
        elif self.trim:
            groups = [[row.trimmed() for row in group] for group in groups]
        if share:
            groups.sort(key=lambda group: group[0].content.tobytes())  # rows that begin alike become neighbours
        return alone + self._fill(groups, share) or [EMPTY_PASS]

    def split_whole(self, rows: Sequence[Row]) -> list[list[Row]]:
        """For a loss that counts every token of every row, supervised or not."""
        return replace(self, trim=False).split(rows)

    def _runs_alone(self, group: list[Row]) -> bool:
        return self.layout == "rows" or _longest(group) > self.alone_above

    def _fill(self, groups: list[list[Row]], share: bool) -> list[list[Row]]:
        """Passes of about equal size, with the groups in the order given."""
        rows = [row for group in groups for row in group]
        prefixes = shared_prefixes(rows, share=share)
        total = sum(len(row.ids) for row in rows) - sum(prefixes)
        even_size = total / max(1, math.ceil(total / self.target_tokens))
        remaining_prefixes = iter(prefixes)
        passes: list[list[Row]] = []
        used = 0.0
        shared_cost = 1 if self.has_mixers else _SHARED_COST
        for group in groups:
            shared = list(islice(remaining_prefixes, len(group)))
            if passes:
                computed = self._computed_tokens(group, shared, in_pass=passes[-1])
                cost = computed + sum(shared) * shared_cost
                is_full = total > self.target_tokens and used + computed / 2 > even_size
                has_long_prefix = shared[0] >= _SHORT_PREFIX * even_size
                has_room = used + cost <= self.max_tokens and not self._pads_too_much([*passes[-1], *group])
                if has_room and (has_long_prefix or not is_full):
                    passes[-1] += group
                    used += cost
                    continue
            passes.append(list(group))
            used = self._computed_tokens(group, shared[1:], in_pass=group) + sum(shared[1:]) * shared_cost
        return passes

    def _pads_too_much(self, rows: list[Row]) -> bool:
        if self.layout != "padded":
            return False
        return len(rows) * _longest(rows) - sum(len(row.ids) for row in rows) > _MAX_PADDING * self.target_tokens

    def _computed_tokens(self, group: list[Row], shared: list[int], in_pass: list[Row]) -> int:
        if self.layout == "padded":
            return len(group) * _longest(in_pass)
        return sum(len(row.ids) for row in group) - sum(shared)


def as_many_on_each_rank(passes: list[list[Row]], model: nn.Module) -> list[list[Row]]:
    """Each pass through a sharded model gathers its weights, for which all ranks must take part."""
    if not is_sharded(model):
        return passes
    most = torch.tensor(len(passes), device=device_of(model))
    torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
    return passes + [EMPTY_PASS] * (int(most) - len(passes))


def _groups(rows: Sequence[Row]) -> list[list[Row]]:
    groups: dict[tuple[str, int], list[Row]] = {}
    for number, row in enumerate(rows):
        groups.setdefault(("row", number) if row.group is None else ("group", row.group), []).append(row)
    return list(groups.values())


def _longest(rows: list[Row]) -> int:
    return max(len(row.ids) for row in rows)
