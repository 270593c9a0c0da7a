"""One model's rewards in an evaluation, and how they compare with another's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lightning_lora._evaluation.intervals import difference_of_shares, jackknife

_GROUPS = 200  # for the jackknife


@dataclass(frozen=True)
class RewardScores:
    by_name: dict[str, list[float]]  # a value for each case, which is NaN where the reward does not apply

    @property
    def known(self) -> dict[str, list[float]]:
        found = {name: [one for one in values if not math.isnan(one)] for name, values in self.by_name.items()}
        return {name: values for name, values in found.items() if values}

    @property
    def values(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.known.items()}

    def of_row(self, index: int) -> dict[str, float]:
        return {name: values[index] for name, values in self.by_name.items() if not math.isnan(values[index])}

    def intervals(self, other: "RewardScores") -> dict[str, list[float] | None]:
        """On this model's means minus the other's, over the rows that both have a reward for."""
        shared = [name for name in self.known if name in other.known]
        return {name: _interval(self.by_name[name], other.by_name[name]) for name in shared}


def _interval(first: Sequence[float], second: Sequence[float]) -> list[float] | None:
    pairs = [pair for pair in zip(first, second, strict=True) if not any(map(math.isnan, pair))]
    if pairs and all(value in (0, 1) for pair in pairs for value in pair):
        return list(difference_of_shares(*zip(*pairs, strict=True)))

    def difference(rows: Sequence[int]) -> float:
        return fmean(pairs[row][0] - pairs[row][1] for row in rows)

    ends = jackknife(difference, len(pairs), _GROUPS, is_share=False)
    return None if ends is None else list(ends)
