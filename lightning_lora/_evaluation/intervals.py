"""95% intervals on the difference between two models' scores on the same rows."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_T_OF_FEW = {1: 12.7062, 2: 4.3027, 3: 3.1824}  # by degrees of freedom


def difference_of_shares(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Newcombe's score interval for paired scores of 0 or 1. It stays wide on few rows, even if they all agree."""
    count = len(first)
    both = sum(bool(one and other) for one, other in zip(first, second, strict=True))
    only_first, only_second = sum(first) - both, sum(second) - both
    neither = count - both - only_first - only_second
    margins = (both + only_first) * (only_second + neither) * (both + only_second) * (only_first + neither)
    excess = both * neither - only_first * only_second
    excess = max(0, excess - count / 2) if excess > 0 else excess
    correlation = excess / math.sqrt(margins) if margins else 0

    def combined(one: float, other: float) -> float:
        return math.sqrt(max(0, one**2 - 2 * correlation * one * other + other**2))

    (first_below, first_above), (second_below, second_above) = (_wilson(sum(s) / count, count) for s in (first, second))
    difference = (only_first - only_second) / count
    return difference - combined(first_below, second_above), difference + combined(first_above, second_below)


def jackknife(
    difference: Callable[[Sequence[int]], float], count: int, groups: int, *, is_share: bool
) -> Interval | None:
    """For any score of a set of rows. For a mean, with a group for each row, it is the paired t interval.

    `difference` takes the indices of the rows to use. None where there is only one row.
    """
    if (groups := min(groups, count)) < 2:
        return (-1.0, 1.0) if is_share else None
    whole = difference(range(count))
    without = [difference([row for row in range(count) if row % groups != group]) for group in range(groups)]
    mean = sum(without) / groups
    reach = _t_quantile(groups - 1) * math.sqrt((groups - 1) / groups * sum((value - mean) ** 2 for value in without))
    if not is_share:
        return whole - reach, whole + reach
    if reach < 1e-6:  # all rows agree, yet by the rule of three 3 in `count` others may not
        reach = 3 / count
    return max(-1.0, whole - reach), min(1.0, whole + reach)


def _wilson(share: float, count: int) -> Interval:
    """How far Wilson's interval reaches below and above the share."""
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return max(0, share - centre + reach), max(0, centre + reach - share)


def _t_quantile(freedom: int) -> float:
    """Student's, at 0.975, by the Cornish-Fisher series."""
    z = _Z
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return _T_OF_FEW.get(freedom) or sum(term / freedom**power for power, term in enumerate(terms))
