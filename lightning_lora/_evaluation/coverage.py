"""Accuracy against coverage: how good the answers are if those with a low confidence are left to someone else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

_COVERAGES = (1.0, 0.9, 0.75, 0.5, 0.25)
FEWEST_ROWS = 10  # above a threshold, for it to be chosen
_DIGITS = 4


class Judged(NamedTuple):
    confidence: float
    is_right: bool


@dataclass(frozen=True)
class Kept:
    """The answers whose confidence is at least `threshold`."""

    threshold: float
    rows: int
    coverage: float
    accuracy: float | None  # None where there are no rows


def kept_at(threshold: float, answers: Sequence[Judged]) -> Kept:
    verdicts = [answer.is_right for answer in answers if answer.confidence >= threshold]
    accuracy = sum(verdicts) / len(verdicts) if verdicts else None
    return Kept(threshold, len(verdicts), len(verdicts) / len(answers), accuracy)


def coverage_curve(answers: Sequence[Judged]) -> list[Kept]:
    ranked = sorted(answers, reverse=True)
    thresholds = (_printable(ranked[math.ceil(share * len(ranked)) - 1].confidence) for share in _COVERAGES)
    return [kept_at(threshold, answers) for threshold in dict.fromkeys(thresholds)]


def threshold_for(wanted: float, answers: Sequence[Judged]) -> Kept | None:
    """The lowest at which the accuracy is as `wanted`. It lies at a right answer: a wrong one earns no lower one."""
    ranked = sorted((Judged(_printable(answer.confidence), answer.is_right) for answer in answers), reverse=True)
    of_right_ones = {answer.confidence for answer in ranked if answer.is_right}
    found = None
    for rows, right in enumerate(accumulate(int(answer.is_right) for answer in ranked), 1):
        last = ranked[rows - 1]
        is_tied = rows < len(ranked) and ranked[rows].confidence == last.confidence
        has_right_one = last.confidence in of_right_ones
        if not is_tied and has_right_one and rows >= FEWEST_ROWS and right >= wanted * rows - 1e-9:
            found = last.confidence
    return None if found is None else kept_at(found, answers)


def _printable(confidence: float) -> float:
    """Rounded down, so that the threshold that is printed is the one that was measured."""
    return math.floor(confidence * 10**_DIGITS) / 10**_DIGITS
