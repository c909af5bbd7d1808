"""The figures that a service's report opens with, and their curves over time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain, repeat
from statistics import median
from typing import Literal

from otel_gpu._analysis.phrases import number, percent
from otel_gpu._analysis.results import Curve
from otel_gpu._analysis.service.calls import SAMPLE, Call, Route, by_process
from otel_gpu._analysis.service.sizes import Fit
from otel_gpu._analysis.summary import Times, percentile, times_of
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_POINTS, _CALLS_IN_POINT = 120, 16
_SLOW_MS = 75  # more than a busy host pauses a process for


@dataclass(frozen=True)
class OverTime(Curve):
    """Its points are by milliseconds since the epoch. The curves of a route share their `axis`."""

    axis: tuple[int, int]


@dataclass(frozen=True)
class Traffic:
    """An entry of `requests[]`."""

    name: str
    count: int
    per_second: float
    errors: int
    cancelled: int
    latency_ms: Times | None
    first_token_ms: Times | None
    tokens_per_second: float | None
    notes: list[str]

    @property
    def sentence(self) -> str:
        parts = [counted(self.count, "call"), f"{number(self.per_second)} a second"]
        parts += [f"{self.errors:,} failed ({self.errors / self.count:.1%})" if self.errors else "no errors"]
        parts += [f"{self.cancelled:,} cancelled"] * bool(self.cancelled)
        latency = "latency of the others" if self.errors or self.cancelled else "latency"
        for title, times in ((latency, self.latency_ms), ("first token", self.first_token_ms)):
            parts += [f"{title} p50 {duration(times.p50)} and p95 {duration(times.p95)}"] if times else []
        parts += [f"{number(self.tokens_per_second)} tokens a second"] if self.tokens_per_second else []
        return f"{self.name}: {', '.join(parts)}."


def figures(route: Route, calls: Sequence[Call], fit: Fit) -> Traffic:
    """`calls` are an even sample of the route's."""
    seconds, weight = max(1e-3, route.last - route.first) / 1000, len(route.times) / max(1, len(calls))
    tokens = weight * sum(count for _, count in _values(calls, names.OUTPUT_TOKENS))
    return Traffic(
        route.name,
        route.count,
        round(route.count / seconds, 6),
        len(route.failed),
        len(route.cancelled),
        times_of(route.times),
        times_of(ms for _, ms in _values(calls, names.FIRST_TOKEN_MS)),
        round(tokens / seconds, 6) or None,
        list(_notes(route, calls, fit)) if calls else [],
    )


def _notes(route: Route, calls: Sequence[Call], fit: Fit) -> Iterator[str]:
    largest = sorted(calls, key=fit.expected, reverse=True)
    if fit.expected(largest[0]) >= 1.5 * median(map(fit.expected, calls)):
        side = "output" if all(names.OUTPUT_TOKENS in size for size in fit.rates) else "input"
        yield f"The tail of {route.name} follows the size of its {side}. Its work takes {fit}."
        for call in largest[:2]:
            yield f"Among the largest: {fit.sizes(call)}, {duration(call.work)}, trace {call.trace_id}."
        # Too few for a finding, these would hide among the large ones. A process's first call is warm-up.
        warm = (call for own in by_process(calls) for call in own[1:] if call.core_wait < _SLOW_MS)
        slow = (call for call in warm if call.work >= max(3 * call.expected, call.expected + _SLOW_MS))
        for call in nlargest(3, slow, key=lambda call: call.work - call.expected):
            yield (
                f"Slow for its size: {fit.sizes(call)}, {duration(call.work)} against {duration(call.expected)}, "
                f"trace {call.trace_id}."
            )
    share = sum(call.wait for call in calls) / max(1e-3, sum(call.ms for call in calls))
    if share >= 0.1 and calls[0].queue:
        yield f"{percent(share)} of the time of {route.name} is in {calls[0].queue}."
    if len(calls) < len(route.times):
        yield f"Slow calls and queues of {route.name} are those of its slowest {SAMPLE:,} calls in a row."


def curves(route: Route, calls: Sequence[Call]) -> Iterator[Curve]:
    points = max(2, min(_POINTS, route.count // _CALLS_IN_POINT))
    width = max(1e-3, route.last - route.first) / points

    def slot(moment: float) -> int:
        return min(points - 1, int((moment - route.first) / width))

    def curve(title: str, unit: Literal["ms", "plain"], values: Iterable[tuple[int, float]]) -> Curve:
        axis = int(route.first), int(route.first + (points - 1) * width)
        return OverTime(
            f"{route.name}: {title}", unit, [(int(route.first + at * width), y) for at, y in values], axis
        )

    def rate(title: str, amounts: Iterable[tuple[float, float]]) -> Iterator[Curve]:
        sums = [0.0] * points
        for moment, amount in amounts:
            sums[slot(moment)] += amount * 1000 / width
        if any(sums):
            yield curve(title, "plain", enumerate(sums))

    def spread(title: str, times: Iterable[tuple[float, float]]) -> Iterator[Curve]:
        slots: dict[int, list[float]] = defaultdict(list)
        for moment, ms in times:
            slots[slot(moment)].append(ms)
        for name, share in (("p50", 0.5), ("p95", 0.95)) if slots else ():
            yield curve(
                f"{title} {name}", "ms", ((at, percentile(sorted(ms), share)) for at, ms in slots.items())
            )

    weight = len(route.times) / max(1, len(calls))
    tokens = ((call.end, count * weight) for call, count in _values(calls, names.OUTPUT_TOKENS))
    yield from rate("requests a second", zip(chain(route.starts, route.failed, route.cancelled), repeat(1)))
    yield from rate("errors a second", zip(route.failed, repeat(1)))
    yield from spread("latency", zip(route.starts, route.times, strict=True))
    yield from spread("first token", ((call.start, ms) for call, ms in _values(calls, names.FIRST_TOKEN_MS)))
    yield from rate("tokens a second", tokens)


def _values(calls: Iterable[Call], key: str) -> Iterator[tuple[Call, float]]:
    return ((call, value) for call in calls if isinstance(value := call.traits.get(key), float))
