"""Statistics per span name, over all ranks and for each."""

from __future__ import annotations

import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from otel_gpu._analysis.levels import Device, Levels, device_of
from otel_gpu._analysis.model import Span, amount
from otel_gpu._model import names

_Key = tuple[str, str, bool]  # a span's name, its module's class, and whether it is in an evaluation
_HELD = struct.Struct("=32sq5d??")


@dataclass(frozen=True, slots=True)
class Times:
    count: int
    p50: float
    p95: float
    p99: float
    max: float
    total: float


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
    busy: float | None  # the share of its GPU time in which the stream had work
    span_name: str | None  # if `name` has the module's class, or `evaluation`, added to it


class _Calls:
    """The calls of one name and class on one rank."""

    __slots__ = ("count", "errors", "gpu", "host", "idle_ms", "peak", "slowest", "unfinished", "watched_ms")

    def __init__(self) -> None:
        self.count = self.errors = self.unfinished = 0
        self.host, self.gpu = array("d"), array("d")
        self.peak: int | None = None
        self.slowest = -1.0, ""
        self.idle_ms = self.watched_ms = 0.0


class Summary:
    def __init__(self) -> None:
        self._calls: dict[_Key, dict[int | None, _Calls]] = defaultdict(lambda: defaultdict(_Calls))
        self._levels: dict[_Key, dict[Device, Levels]] = defaultdict(lambda: defaultdict(Levels))

        # A model's calls wait here, since whether one is in an evaluation shows only once all spans are in.
        self._held: dict[tuple[_Key, Device], bytearray] = defaultdict(bytearray)
        self._evaluations: set[str] = set()

    def add(self, span: Span) -> None:
        get = span.attributes.get
        figures = (
            span.end,
            (span.end - span.start) / 1e6,
            -1 if span.gpu_ms is None else span.gpu_ms,
            _figure(get(names.GPU_IDLE_MS)),
            _figure(get(names.MEMORY_PEAK)),
            _figure(get(names.MEMORY_END)),
            span.failed,
            get(names.UNFINISHED) is True,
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
        peak: float, level: float, failed: bool, unfinished: bool,
    ) -> None:  # fmt: skip
        """A figure is negative if it is unknown."""
        calls = self._calls[key][device[1]]
        calls.count += 1
        calls.errors += failed
        if peak >= 0 and (calls.peak is None or peak > calls.peak):
            calls.peak = int(peak)
        if unfinished:
            calls.unfinished += 1
            return
        calls.host.append(ms)
        if gpu_ms >= 0:
            calls.gpu.append(gpu_ms)
            if gpu_ms > ms:
                ms = gpu_ms
            if idle_ms >= 0:
                calls.idle_ms += min(idle_ms, gpu_ms)
                calls.watched_ms += gpu_ms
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
        watched_ms = sum(calls.watched_ms for calls in everyone)
        return Row(
            name=name,
            count=sum(calls.count for calls in everyone),
            errors=sum(calls.errors for calls in everyone),
            unfinished=sum(calls.unfinished for calls in everyone),
            host_ms=_times(chain.from_iterable(calls.host for calls in everyone)),
            gpu_ms=_times(chain.from_iterable(calls.gpu for calls in everyone)),
            peak_bytes=max((calls.peak for calls in everyone if calls.peak is not None), default=None),
            growth_bytes_per_call=max((growth for growth in growths if growth is not None), default=None),
            ranks=[
                RankRow(rank, calls.count, _times(calls.host), _times(calls.gpu), calls.peak)
                for rank in sorted(rank for rank in by_rank if rank is not None)
                for calls in [by_rank[rank]]
            ],
            slowest_trace_id=max(calls.slowest for calls in everyone)[1] or None,
            busy=round(1 - sum(calls.idle_ms for calls in everyone) / watched_ms, 4) if watched_ms else None,
            span_name=None if name == key[0] else key[0],
        )


def _figure(raw: object) -> float:
    if type(raw) is int and raw < 2**62:  # the usual case, without a second call
        return raw
    return -1 if raw is None or (value := amount(raw)) is None else value


def module_class(span: Span) -> str:
    """What tells one model's unnamed `forward` from another's."""
    return str(span.attributes.get(names.MODULE_CLASS, "")) if span.name == names.FORWARD_SPAN else ""


def _times(values: Iterable[float]) -> Times | None:
    if not (ordered := sorted(values)):
        return None
    figures = *(_percentile(ordered, share) for share in (0.5, 0.95, 0.99)), ordered[-1], sum(ordered)
    return Times(len(ordered), *(round(figure, 6) for figure in figures))


def _percentile(ordered: Sequence[float], share: float) -> float:
    """Interpolates between neighbours, as NumPy does by default."""
    index, fraction = divmod(share * (len(ordered) - 1), 1)
    low = ordered[int(index)]
    return low + (ordered[int(index) + 1] - low) * fraction if fraction else low
