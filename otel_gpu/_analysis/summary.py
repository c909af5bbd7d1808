"""Statistics per span name, over all ranks and for each."""

from __future__ import annotations

import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from otel_gpu._analysis.levels import Device, Levels, device_of
from otel_gpu._analysis.model import Span, amount
from otel_gpu._model import names

_Key = tuple[str, str, bool]  # a span's name, its module's class, and whether it is in an evaluation
_HELD = struct.Struct("=32sq5d4?")
_SAMPLE = 1000


@dataclass(frozen=True, slots=True)
class Times:
    count: int
    p50: float
    p95: float
    p99: float
    max: float
    total: float
    #: Up to a thousand of the times, evenly spread. The JSON leaves it out.
    sample: Sequence[float] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class RankRow:
    rank: int
    count: int
    host_ms: Times | None
    gpu_ms: Times | None
    peak_bytes: int | None


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    count: int
    errors: int
    unfinished: int
    host_ms: Times | None
    gpu_ms: Times | None
    peak_bytes: int | None
    growth_bytes_per_call: float | None
    ranks: list[RankRow]
    slowest_trace_id: str | None
    failed_trace_id: str = field(repr=False)
    busy: float | None  # the share of its GPU time in which the stream had work
    span_name: str | None  # if `name` has the module's class, or `evaluation`, added to it
    cancelled: int | None
    overlapped: int | None  # how many calls shared their device with another span
    #: True if most did. Only then are they in `gpu_ms`, `peak_bytes` and `busy`.
    includes_overlap: bool | None


@dataclass(slots=True)
class _Usage:
    """What some calls used of their devices."""

    count: int = 0
    times: array[float] = field(default_factory=lambda: array("d"))
    peak: float = -1
    idle_ms: float = 0.0
    watched_ms: float = 0.0


@dataclass(slots=True)
class _Calls:
    """The calls of one name and class on one rank."""

    count: int = 0
    errors: int = 0
    failed_trace_id: str = ""
    unfinished: int = 0
    cancelled: int = 0
    host: array[float] = field(default_factory=lambda: array("d"))
    alone: _Usage = field(default_factory=_Usage)
    overlapped: _Usage = field(default_factory=_Usage)
    slowest: tuple[float, str] = (-1.0, "")


class Summary:
    def __init__(self) -> None:
        self._calls: dict[_Key, dict[int | None, _Calls]] = defaultdict(lambda: defaultdict(_Calls))
        self._levels: dict[_Key, dict[Device, Levels]] = defaultdict(lambda: defaultdict(Levels))

        # A model's calls wait here, since whether one is in an evaluation shows only once all spans are in.
        self._held: dict[tuple[_Key, Device], bytearray] = defaultdict(bytearray)
        self._evaluations: set[str] = set()

    def add(self, span: Span) -> None:
        get = span.attributes.get
        steps = (span.role == names.ENGINE_ROLE and span.amount(names.ENGINE_STEPS)) or 1  # for their mean
        figures = (
            span.end,
            (span.end - span.start) / 1e6 / steps,
            -1 if span.gpu_ms is None else span.gpu_ms / steps,
            _figure(get(names.GPU_IDLE_MS, -1)),
            _figure(get(names.MEMORY_PEAK, -1)),
            _figure(get(names.MEMORY_END, -1)),
            span.failed,
            get(names.UNFINISHED) is True,
            get(names.CANCELLED) is True,
            get(names.GPU_OVERLAPPED) is True,
        )
        key, device = (span.name, module_class(span), False), device_of(span)
        if span.role == names.FORWARD_ROLE:
            self._held[key, device] += _HELD.pack(span.trace_id.encode(), *figures)
        else:
            self._count(key, device, span.trace_id, *figures)
            if span.role == names.EVALUATION_ROLE:
                self._evaluations.add(span.trace_id)

    def _count(
        self, key: _Key, device: Device, trace_id: str, end: int, ms: float, gpu_ms: float, idle_ms: float,
        peak: float, level: float, failed: bool, unfinished: bool, cancelled: bool, overlapped: bool,
    ) -> None:  # fmt: skip
        """A figure is negative if it is unknown."""
        calls = self._calls[key][device[1]]
        calls.count += 1
        if failed:
            calls.errors, calls.failed_trace_id = calls.errors + 1, max(calls.failed_trace_id, trace_id)
        usage = calls.overlapped if overlapped else calls.alone
        usage.count += peak >= 0 or gpu_ms >= 0
        if peak > usage.peak:
            usage.peak = peak
        if unfinished or cancelled:
            calls.unfinished += unfinished
            calls.cancelled += not unfinished
            return
        calls.host.append(ms)
        if gpu_ms >= 0:
            usage.times.append(gpu_ms)
            if gpu_ms > ms:
                ms = gpu_ms
            if idle_ms >= 0:
                usage.idle_ms += min(idle_ms, gpu_ms)
                usage.watched_ms += gpu_ms
        if ms >= calls.slowest[0]:
            calls.slowest = max(calls.slowest, (ms, trace_id))
        if level >= 0:
            self._levels[key][device].add(end, trace_id, int(level) if level < 2**62 else 2**62)

    def rows(self) -> list[Row]:
        """The names that took the most time come first."""

        def order(row: Row) -> tuple[float, str]:
            return -max(times.total if times else 0 for times in (row.host_ms, row.gpu_ms)), row.name

        while self._held:
            ((name, kind, _), device), packed = self._held.popitem()
            for trace, *figures in _HELD.iter_unpack(packed):
                trace_id = trace.rstrip(b"\0").decode(errors="replace")
                self._count((name, kind, trace_id in self._evaluations), device, trace_id, *figures)
        classes = Counter(name for name, _ in {key[:2] for key in self._calls})

        def title(name: str, kind: str, evaluating: bool) -> str:
            words = [kind] * bool(kind and classes[name] > 1)
            words += [names.EVALUATION_SPAN] * (evaluating and (name, kind, False) in self._calls)
            return f"{name} ({', '.join(words)})" if words else name

        return sorted((self._row(key, title(*key)) for key in self._calls), key=order)

    def _row(self, key: _Key, name: str) -> Row:
        by_rank = self._calls[key]
        everyone = by_rank.values()
        growths = (levels.growth_per_call() for levels in self._levels.get(key, {}).values())
        overlapped = sum(calls.overlapped.count for calls in everyone)
        shared = overlapped > sum(calls.alone.count for calls in everyone)

        def usages(some: Iterable[_Calls]) -> list[_Usage]:
            return [one for calls in some for one in (calls.alone, calls.overlapped)[: 1 + shared]]

        def figures(*some: _Calls) -> tuple[Times | None, Times | None, int | None]:
            host = times_of(chain.from_iterable(calls.host for calls in some))
            gpu = times_of(chain.from_iterable(one.times for one in usages(some)))
            peak = max(one.peak for one in usages(some))
            return host, gpu, int(peak) if peak >= 0 else None

        host_ms, gpu_ms, peak_bytes = figures(*everyone)
        idle_ms = sum(one.idle_ms for one in usages(everyone))
        watched_ms = sum(one.watched_ms for one in usages(everyone))
        return Row(
            name=name,
            count=sum(calls.count for calls in everyone),
            errors=sum(calls.errors for calls in everyone),
            unfinished=sum(calls.unfinished for calls in everyone),
            host_ms=host_ms,
            gpu_ms=gpu_ms,
            peak_bytes=peak_bytes,
            growth_bytes_per_call=max((growth for growth in growths if growth is not None), default=None),
            ranks=[
                RankRow(rank, by_rank[rank].count, *figures(by_rank[rank]))
                for rank in sorted(rank for rank in by_rank if rank is not None)
            ],
            slowest_trace_id=max(calls.slowest for calls in everyone)[1] or None,
            failed_trace_id=max(calls.failed_trace_id for calls in everyone),
            busy=round(1 - idle_ms / watched_ms, 4) if watched_ms else None,
            span_name=None if name == key[0] else key[0],
            cancelled=sum(calls.cancelled for calls in everyone) or None,
            overlapped=overlapped or None,
            includes_overlap=shared or None,
        )


def _figure(raw: object) -> float:
    if type(raw) is int and raw < 2**62:  # the usual case, without a second call
        return raw
    return -1 if (value := amount(raw)) is None else value


def module_class(span: Span) -> str:
    """What tells one model's unnamed `forward` from another's."""
    return str(span.attributes.get(names.MODULE_CLASS, "")) if span.name == names.FORWARD_SPAN else ""


def times_of(values: Iterable[float]) -> Times | None:
    if not (ordered := sorted(values)):
        return None
    p50, p95, p99, longest = (round(percentile(ordered, share), 6) for share in (0.5, 0.95, 0.99, 1))
    sample = array("d", ordered[:: 1 + len(ordered) // _SAMPLE])
    return Times(len(ordered), p50, p95, p99, longest, round(sum(ordered), 6), sample)


def percentile(ordered: Sequence[float], share: float) -> float:
    """Interpolates between neighbours, as NumPy does by default."""
    index, fraction = divmod(share * (len(ordered) - 1), 1)
    low = ordered[int(index)]
    return low + (ordered[int(index) + 1] - low) * fraction if fraction else low
