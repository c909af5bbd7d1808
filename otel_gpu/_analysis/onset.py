"""Finds where a series of times rose, at once or gradually. It takes time in proportion to their number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from otel_gpu._analysis import odds

MIN_STRETCH = 4
#: How much likelier a rise must be than none, as a logarithm, beyond the number of places where one could be.
_SURE = 5


class Onset(NamedTuple):
    start: int  # the position of the first high value
    end: int  # past the last, which is the series' length if it never came down
    before: float  # the usual value until then
    after: float  # the usual value from then on, or the last level of a gradual rise
    gradual: bool


def find(values: Sequence[float]) -> Onset | None:
    """The largest rise that chance does not explain, however small. Spikes and a slow start are none."""
    smooth = [median(values[max(0, at - 2) : at + 3]) for at in range(len(values))]
    first, (start, end) = 0, _highest(smooth)
    if start < MIN_STRETCH and end < len(values):  # a slow start
        first = end
        start, end = (first + at for at in _highest(smooth[first:]))
    if min(start - first, end - start) < MIN_STRETCH or not _differ(values[first:start], values[start:end]):
        return None
    if len(values) - end < MIN_STRETCH:
        end = len(values)
    low, high = smooth[first:start], smooth[start:end]
    error, bend, before, after = _ramp(smooth[first:end])
    if before > 0 and error < 0.6 * (_squares(low) + _squares(high)):
        return Onset(first + bend, end, before, after, True)
    before, after = median(values[first:start]), median(values[start:end])
    while values[start] < (before + after) / 2:  # smoothing moves the edge if a spike is near
        start += 1
    return Onset(start, end, before, after, False)


def _highest(values: Sequence[float]) -> tuple[int, int]:
    """The stretch that is furthest above the level halfway between its own and the rest's."""
    best, level = (0, 0), fmean(values or [0])
    for _ in range(4):
        most, total, start = 0.0, 0.0, 0
        for at, value in enumerate(values):
            if total <= 0:
                total, start = 0, at
            if (total := total + value - level) > most:
                most, best = total, (start, at + 1)
        inside, outside = values[best[0] : best[1]], [*values[: best[0]], *values[best[1] :]]
        if inside and outside:
            level = (fmean(inside) + fmean(outside)) / 2
    return best


def _differ(low: Sequence[float], high: Sequence[float]) -> bool:
    """A G-test of how many on each side are above the level between them."""
    level = (median(low) + median(high)) / 2
    return median(high) > level and odds.more_above(level, high, low) > _SURE + math.log(len(low) + len(high))


def _squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


def _ramp(values: Sequence[float]) -> tuple[float, int, float, float]:
    """The best fit of a level and then a straight rise: its squared error, the rise's start, and both ends' values."""
    count, mean, squares = len(values), fmean(values), _squares(values)
    best, tail, moment = (squares, 0, mean, mean), 0.0, 0.0
    for length in range(1, count):
        tail += values[-length] - mean
        moment += tail
        total = length * (length + 1) / 2
        slope = moment / (total * (2 * length + 1) / 3 - total**2 / count)
        if slope > 0 and squares - slope * moment < best[0]:
            level = mean - slope * total / count
            best = squares - slope * moment, count - length, level, level + slope * length
    return best
