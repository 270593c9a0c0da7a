"""Successive halving: all trials train a little, and the best third of them go on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

VALIDATIONS = 5  # in a whole run
STOPS = (1, 2, VALIDATIONS)  # after so many of those, trials are compared
_ONE_IN = 3


@dataclass(frozen=True)
class Progress:
    scores: Mapping[int, float]  # by stop; lower is better
    has_failed: bool = False


def due_trials(rivals: Sequence[Sequence[int]], trials: Sequence[Progress]) -> dict[int, int]:
    """Each with the stop that it is to reach now. That depends on the scores alone, so all workers agree on it."""
    return {number: stop for group in rivals for number, stop in _due_in(group, trials).items()}


def _due_in(group: Sequence[int], trials: Sequence[Progress]) -> dict[int, int]:
    """Where one that went on has failed since, the next best takes its place."""
    alive = [number for number in group if not trials[number].has_failed]
    places = len(group)
    for stop in STOPS:
        if places == 1 and stop != STOPS[-1]:
            continue
        if due := [number for number in alive if stop not in trials[number].scores]:
            return dict.fromkeys(due, stop)
        places = math.ceil(places / _ONE_IN)
        scores = {number: trials[number].scores[stop] for number in alive}
        alive = sorted(scores, key=scores.__getitem__)[:places]
    return {}
