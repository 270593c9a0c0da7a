"""The time that is left, and how much of it one process may take."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

_SECONDS_TO_CLOSE = 15  # for killing a child and deleting 19 GB of models
_USUAL_SECONDS = 9 * 60


class Limit(NamedTuple):
    seconds: float
    is_deadline: bool  # true if the overall deadline set this limit; otherwise reaching it means a hang


@dataclass(frozen=True)
class Deadline:
    seconds: float
    began: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        reserve = min(_SECONDS_TO_CLOSE, self.seconds / 10)
        return max(0.0, self.seconds - reserve - self.elapsed)

    def limit(self, allowance: float) -> Limit:
        """Cap one process, so that a hang leaves time for the rest. A longer deadline scales the cap up."""
        allowance *= max(1.0, self.seconds / _USUAL_SECONDS)
        left = self.left
        return Limit(min(allowance, left), is_deadline=left < allowance)
