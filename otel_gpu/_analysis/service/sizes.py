"""How much of a call's work the size of its input explains."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, combinations, combinations_with_replacement, pairwise
from statistics import fmean, median
from typing import NamedTuple

from otel_gpu._analysis.phrases import number
from otel_gpu._analysis.service.calls import Call
from otel_gpu._util.text import duration

#: These follow a call's time, or name something, and are no size.
_NO_SIZE = re.compile(
    r"latency|elapsed|wait|queue|retr[yi]|attempt|timeout|status|(\b|_)(ms|id|port|index|seed)$", re.I
)
_FITTED, _SLOWEST, _KEYS, _TERMS = 300, 20, 6, 3
_Size = tuple[str, ...]  # an attribute, or several that are multiplied
_Pairs = Iterable[tuple[int, int]]  # of calls, by their positions


class Fit(NamedTuple):
    """The work of a call, as a time that all take and a rate for each size."""

    base: float
    rates: dict[_Size, float]

    def expected(self, call: Call) -> float:
        return max(1e-3, self.base + sum(rate * _value(call, size) for size, rate in self.rates.items()))

    def sizes(self, call: Call) -> str:
        keys = dict.fromkeys(key for size in self.rates for key in size)
        return " and ".join(f"{key}={exact(_value(call, (key,)))}" for key in keys)

    def __str__(self) -> str:
        terms = (f"{number(rate)} ms * {' * '.join(size)}" for size, rate in self.rates.items())
        return " + ".join([*[duration(self.base)] * (self.base > 0), *terms])


def fit(calls: Sequence[Call]) -> Fit:
    """Adds the size that explains the most, for as long as that is more than chance would. Slow calls don't bend it."""
    slowest = sorted(calls, key=lambda call: call.work)[-_SLOWEST:]
    some = list(dict.fromkeys([*calls[:: 1 + len(calls) // _FITTED], *slowest]))
    works = [call.work for call in some]
    in_order = sorted(range(len(some)), key=lambda at: (some[at].process, some[at].start))
    neighbours = [(a, b) for a, b in pairwise(in_order) if some[a].process == some[b].process]
    common = Counter(key for call in some for key in call.traits)
    keys = [key for key, count in common.items() if count >= 0.9 * len(some) and _is_size(key, calls)][:_KEYS]
    sizes: list[_Size] = [*((key,) for key in keys), *combinations_with_replacement(keys, 2)]
    sizes += combinations(keys, 3)
    values = {size: [_value(call, size) for call in some] for size in sizes}

    def error(one: Fit, nearby: bool) -> float:
        off = [math.log(call.work / one.expected(call)) for call in some]
        total = sum(
            min(1.2, abs(each)) for each in ([off[b] - off[a] for a, b in neighbours] if nearby else off)
        )
        return total * 1.15 ** sum(len(size) - 1 for size in one.rates)  # a product must be clearly better

    def refitted(rates: dict[_Size, float]) -> Fit:
        left = list(works)
        for size, rate in rates.items():
            left = [ms - rate * value for ms, value in zip(left, values[size], strict=True)]
        for size in [*reversed(rates)] * len(rates):
            change = max(-rates[size], _slope(values[size], left, neighbours))
            left = [ms - change * value for ms, value in zip(left, values[size], strict=True)]
            rates[size] += change
        return Fit(max(0, median(left)), {size: rate for size, rate in rates.items() if rate})

    best = Fit(median(call.work for call in calls), {})
    for nearby in False, True:  # a slow host's small calls can take as long as the others' large ones
        for _ in range(0 if best.rates else _TERMS):
            tried = (refitted({**best.rates, size: 0}) for size in sizes if size not in best.rates)
            better, before = min(tried, key=partial(error, nearby=nearby), default=best), error(best, nearby)
            if before - error(better, nearby) < max(1, 8 * before / len(some), before / 3 * nearby):
                break
            best = better
    return best


def exact(value: float) -> str:
    """All digits of a count or an id, and a few of a measure."""
    return f"{value:.{12 if value % 1 == 0 else 6}g}"


def _value(call: Call, size: _Size) -> float:
    return math.prod(value if isinstance(value := call.traits.get(key), float) else 0 for key in size)


def _is_size(key: str, calls: Sequence[Call]) -> bool:
    """A flag is none, nor is a counter, which would explain whatever grows with time."""
    values = [_value(call, (key,)) for call in calls]
    counts = fmean([after > before for before, after in pairwise(values)] or [0]) > 0.9 and "token" not in key
    return min(values) < max(values) >= 4 and median(values) > 0 and not counts and not _NO_SIZE.search(key)


def _slope(sizes: Sequence[float], times: Sequence[float], neighbours: _Pairs) -> float:
    """Pairs of a small and a large call tell it best, unless those that followed each other in a process say otherwise.

    Then the sizes only go along with something else, such as a slower host or a slower hour.
    """

    def slopes(pairs: _Pairs) -> list[tuple[float, float]]:
        steps = ((times[b] - times[a], sizes[b] - sizes[a]) for a, b in pairs)
        return sorted((up / along, abs(along)) for up, along in steps if along)

    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    far = _middle(slopes(zip(by_size, by_size[(len(sizes) + 1) // 2 :], strict=False)))
    near = slopes(neighbours)
    leaning = sum(math.copysign(weight, slope - far) for slope, weight in near if slope != far)
    return _middle(near) if abs(leaning) > 4 * math.hypot(*(weight for _, weight in near)) else far


def _middle(slopes: Sequence[tuple[float, float]]) -> float:
    """The median, in which a pair weighs by its distance."""
    weights = list(accumulate(weight for _, weight in slopes))
    return next((slope for (slope, _), sum in zip(slopes, weights, strict=True) if sum >= weights[-1] / 2), 0)
