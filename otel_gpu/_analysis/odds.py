"""Whether two sets of calls differ by more than chance."""

from __future__ import annotations

import math
from collections.abc import Sequence

#: Evidence of this much comes by chance about once in 200 times.
SURE = 3.3


def more_often(hits: int, count: int, other_hits: int, other_count: int) -> float:
    """The evidence that the first rate is the higher: a G-test's log likelihood ratio, or 0."""

    def entropy(some: int, of: int) -> float:
        return -sum(n * math.log(n / of) for n in (some, of - some) if n)

    if hits * other_count <= other_hits * count:
        return 0
    apart = entropy(hits, count) + entropy(other_hits, other_count)
    return entropy(hits + other_hits, count + other_count) - apart


def more_above(level: float, values: Sequence[float], others: Sequence[float]) -> float:
    """The evidence that `values` pass this level more often than `others`."""
    hits, other_hits = (sum(value > level for value in each) for each in (values, others))
    return more_often(hits, len(values), other_hits, len(others))
