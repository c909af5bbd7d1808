"""Tells ranks that cause delays from ranks that had bad luck."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, islice

MIN_LATE_STEPS = 3
#: The odds at which luck is ruled out: by the count of delays alone, and with the help of their length.
_BY_COUNT = math.log(2e-4)
_WITH_LENGTH = math.log(0.05)
_FAR_LONGER = 3
_MIN_SHORT_DELAYS = 6


def outliers(
    delays: Mapping[int, Sequence[float]], ranks: Collection[int], least_ms: float, long_ms: float
) -> list[int]:
    """The ranks whose delays add up to `least_ms`, and are too many or too long to have fallen on them by luck.

    Slow ranks would hide each other, so the worst few are also tried as a set against the rest.
    A few delays are enough if they last `long_ms`.
    """
    ordered = {rank: sorted(delays.get(rank, ())) for rank in ranks}
    totals = {rank: sum(values) for rank, values in ordered.items()}
    rest = sorted(ranks, key=lambda rank: -totals[rank])
    everyone = sorted(ms for values in ordered.values() for ms in values)
    found: list[int] = []
    found_delays: list[float] = []

    def stand_out(suspects: list[int]) -> bool:
        def counts(threshold: float) -> tuple[list[int], int]:
            own = [_count(ordered[rank], threshold) for rank in suspects]
            return own, _count(everyone, threshold) - _count(found_delays, threshold) - sum(own)

        for share in (0.5, 0.8, 0.95):
            threshold = least_of_longest(ordered[suspects[-1]], share)
            own, others = counts(threshold)
            if min(own) < MIN_LATE_STEPS:
                continue
            odds = _log_odds(sum(own), others, len(suspects), len(rest))
            nearly_as_long = counts(threshold / _FAR_LONGER)[1]
            far_longer = nearly_as_long <= (min(own) - MIN_LATE_STEPS + 2) // 3
            lopsided = _log_odds(sum(own), nearly_as_long, len(suspects), len(rest)) < _WITH_LENGTH
            far_longer &= threshold >= long_ms or (min(own) >= _MIN_SHORT_DELAYS and lopsided)
            if odds < _BY_COUNT or (far_longer and (len(suspects) == 1 or odds < _WITH_LENGTH)):
                return True
        return False

    while size := next((n for n in islice(_sizes(rest, totals, least_ms), 20) if stand_out(rest[:n])), 0):
        found += rest[:size]
        found_delays = sorted([*found_delays, *(ms for rank in rest[:size] for ms in ordered[rank])])
        rest = rest[size:]
    return found


def least_of_longest(ordered: Sequence[float], share: float) -> float:
    """The shortest among the longest values that make up this share of the sum."""
    sums = list(accumulate(reversed(ordered)))
    return ordered[-1 - min(bisect_left(sums, share * sums[-1]), len(ordered) - 1)]


def _sizes(ranks: Sequence[int], totals: Mapping[int, float], least_ms: float) -> Iterator[int]:
    """The worst alone, and then each set after which the totals drop."""
    for size in range(1, len(ranks)):
        if totals[ranks[size - 1]] <= least_ms:
            return
        if size == 1 or totals[ranks[size]] < 0.7 * totals[ranks[size - 1]]:
            yield size


def _count(ordered: Sequence[float], threshold: float) -> int:
    return len(ordered) - bisect_left(ordered, threshold)


def _log_odds(own: int, others: int, suspects: int, ranks: int) -> float:
    """Chernoff's bound on the chance that some set of this size gets so many of the delays, if all are alike."""
    fair, got = suspects / ranks, own / (own + others)
    if got <= fair:
        return 0.0
    surprise = own * math.log(got / fair) + (others * math.log((1 - got) / (1 - fair)) if others else 0)
    sets = math.lgamma(ranks + 1) - math.lgamma(suspects + 1) - math.lgamma(ranks - suspects + 1)
    return sets - surprise
