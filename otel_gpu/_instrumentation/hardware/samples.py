"""A card's recent samples, and what they support saying about a stretch of time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import NamedTuple

#: A sample speaks for this long after it was taken, if there is no later one.
FRESH_NS = 100_000_000
#: Two samples that agree speak for the time between them, if it is no longer than this.
MAX_GAP_NS = 2_500_000_000
_KEPT = 4096
_time = itemgetter(0)


class Sample(NamedTuple):
    at_ns: int  # on the monotonic clock
    reasons: int
    utilization: float | None = None


class Samples:
    """One thread adds while another reads."""

    def __init__(self) -> None:
        self._all: list[Sample] = []

    def add(self, sample: Sample) -> None:
        if len(self._all) >= 2 * _KEPT:
            self._all = self._all[-_KEPT:]
        self._all.append(sample)

    def needs_another(self, start_ns: int, end_ns: int) -> bool:
        """Whether the card was slowed shortly before, and nothing says yet if that lasted into the stretch."""
        if not (samples := self._all) or not (last := samples[-1]).reasons:
            return False
        return start_ns - MAX_GAP_NS < last.at_ns < min(start_ns, end_ns - FRESH_NS)

    def during(self, start_ns: int, end_ns: int) -> tuple[int, float | None]:
        """The reasons for which the card was slowed, and its mean utilization."""
        samples = self._all
        count = len(samples)  # more may be added meanwhile
        if count and (last := samples[count - 1]).at_ns < start_ns:  # as for most short spans
            return last.reasons if end_ns - last.at_ns <= FRESH_NS else 0, None
        first = bisect_left(samples, start_ns, hi=count, key=_time)
        past = bisect_right(samples, end_ns, hi=count, key=_time)
        if first < past:
            reasons, known = 0, []
            for sample in samples[first:past]:
                reasons |= sample.reasons
                if sample.utilization is not None:
                    known.append(sample.utilization)
            return reasons, sum(known) / len(known) if known else None
        if first == 0:
            return 0, None
        before, after = samples[first - 1], samples[past]
        return before.reasons & after.reasons if after.at_ns - before.at_ns <= MAX_GAP_NS else 0, None
