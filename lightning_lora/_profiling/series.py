"""Statistics of a stream of durations, in fixed memory."""

import random
from array import array

import numpy as np

_SAMPLE = 1024


class Series:
    """The mean is exact. The percentiles are exact up to 1,024 values, and then come from an even sample."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self._sample = array("d")
        self._random = random.Random(0)

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        if len(self._sample) < _SAMPLE:
            self._sample.append(seconds)
        elif (slot := self._random.randrange(self.count)) < _SAMPLE:
            self._sample[slot] = seconds

    def describe(self, wall: float) -> dict[str, float]:
        p50, p95, p99 = (1000 * np.percentile(self._sample or [0.0], [50, 95, 99])).tolist()
        return {
            "count": self.count,
            "total_seconds": self.total,
            "mean_ms": 1000 * self.total / max(1, self.count),
            "p50_ms": p50,
            "p95_ms": p95,
            "p99_ms": p99,
            "share": self.total / wall if wall else 0.0,
        }
