"""Histograms of every call, sampled or not, on whichever meter provider the process has."""

from __future__ import annotations

from collections.abc import Iterator

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Observation

from otel_gpu._compat import sdk
from otel_gpu._config import settings
from otel_gpu._core import losses, ranks
from otel_gpu._core.outputs import Output
from otel_gpu._cuda import allocator
from otel_gpu._cuda.devices import devices
from otel_gpu._model import names
from otel_gpu._model.finished import Card, FinishedSpan
from otel_gpu._model.rank import Rank
from otel_gpu._util.clock import monotonic_ns, time_ns
from otel_gpu._version import __version__

#: Span names, and error types, past these numbers share one series.
MAX_NAMES = 200
MAX_ERROR_TYPES = 20
OTHER = "_OTHER"
_MEMORY_BOUNDS = [float(round(2 ** (20 + n / 2))) for n in range(39)]  # 1 MiB to 512 GiB

_MINUTE_NS = 60 * 10**9


class _RecentPeaks:
    """Each card's highest peak in this minute and the last. The histogram is too coarse near a limit."""

    def __init__(self) -> None:
        self._highest: dict[tuple[Card, int], int] = {}

    def add(self, card: Card, peak: int) -> None:
        key = card, monotonic_ns() // _MINUTE_NS
        if key not in self._highest:
            self._highest = {old: high for old, high in self._highest.items() if old[1] >= key[1] - 1}
        self._highest[key] = max(peak, self._highest.get(key, 0))

    def observe(self, options: CallbackOptions) -> Iterator[Observation]:
        minute, highest = monotonic_ns() // _MINUTE_NS, self._highest
        for device in list(devices.values()):
            if peak := max(highest.get((device.card, minute - back), 0) for back in (0, 1)):
                yield Observation(peak, _card_labels(device.card))


class _Instruments:
    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(names.SCOPE, __version__)
        seconds = list(settings.DURATION_BUCKETS.read())

        def histogram(name: str, unit: str, description: str, bounds: list[float]) -> metrics.Histogram:
            return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=bounds)

        self.host = histogram(names.SPAN_DURATION, "s", "Host time of a span", seconds)
        self.gpu = histogram(names.SPAN_GPU_DURATION, "s", "CUDA stream time of a span", seconds)
        self.peak = histogram(names.SPAN_MEMORY_PEAK, "By", "Peak GPU memory of a span", _MEMORY_BOUNDS)
        meter.create_observable_gauge(
            names.MEMORY_ALLOCATED_GAUGE, [lambda _: _memory(1)], "By", "In tensors"
        )
        meter.create_observable_gauge(
            names.MEMORY_RESERVED_GAUGE, [lambda _: _memory(2)], "By", "Held by PyTorch"
        )
        meter.create_observable_gauge(names.MEMORY_POOLED_GAUGE, [_pooled], "By", "Held for CUDA graphs")
        self.recent_peaks = _RecentPeaks()
        meter.create_observable_gauge(
            names.MEMORY_PEAK_GAUGE, [self.recent_peaks.observe], "By", "Highest recent peak of a span"
        )
        meter.create_observable_gauge(names.MEMORY_LIMIT_GAUGE, [_limits], "By", "The device's memory")
        # A Collector goes on serving the last values of a process that has ended. This one then stops changing.
        meter.create_observable_gauge(names.HEARTBEAT, [_now], "s", "Unix time of this export")
        meter.create_observable_counter(names.SPANS_DROPPED, [_dropped], "{span}", "Spans not delivered")
        self.names: set[str] = set()
        self.error_types: set[str] = set()


class SpanMetrics(Output):
    _instruments: _Instruments | None = None
    _own_provider: metrics.MeterProvider | None = None
    recorded = 0

    def provider(self) -> metrics.MeterProvider | None:
        """Where all our metrics go. Under `otel-gpu run` our own provider is not the global one."""
        return self._own_provider or sdk.meter_provider()

    def use(self, own_provider: metrics.MeterProvider) -> None:
        self._own_provider = own_provider
        self.instruments()

    def wants_unsampled(self) -> bool:
        return self._instruments is not None or sdk.meter_provider() is not None

    def instruments(self) -> _Instruments | None:
        """Makes them once the process has a meter provider."""
        if self._instruments is None and (provider := self.provider()) is not None:
            self._instruments = _Instruments(provider)
        return self._instruments

    is_on = wants_unsampled

    def write(self, span: FinishedSpan) -> None:
        if (instruments := self.instruments()) is None or span.unfinished or span.cancelled:
            return
        self.recorded += 1
        labels = rank_labels(span.rank) | {
            names.SPAN_NAME_LABEL: folded(span.name, instruments.names, MAX_NAMES)
        }
        if span.error_type is not None:
            labels[names.ERROR_TYPE] = folded(span.error_type, instruments.error_types, MAX_ERROR_TYPES)
        # An exemplar must lead to a span that is exported.
        context = trace.set_span_in_context(span.exported or trace.INVALID_SPAN, Context())
        instruments.host.record((span.end_ns - span.start_ns) / 1e9, labels, context)
        if span.gpu.overlapped:
            labels = labels | {names.GPU_OVERLAPPED: True}
        if span.gpu.elapsed_ms is not None:
            instruments.gpu.record(span.gpu.elapsed_ms / 1e3, labels, context)
        if span.gpu.memory is not None and span.gpu.memory.peak is not None:
            instruments.peak.record(span.gpu.memory.peak, labels, context)
            if span.gpu.card is not None:
                instruments.recent_peaks.add(span.gpu.card, span.gpu.memory.peak)


span_metrics = SpanMetrics()


def rank_labels(rank: Rank | None) -> dict[str, str | int]:
    return {} if rank is None else {names.RANK: rank.rank}


def folded(value: str, seen: set[str], limit: int) -> str:
    if len(seen) < limit:
        seen.add(value)
    return value if value in seen else OTHER


def _card_labels(card: Card) -> dict[str, str | int]:
    return rank_labels(ranks.current()) | {names.GPU_DEVICE: card.label}


def _memory(which: int) -> Iterator[Observation]:
    for device in list(devices.values()):
        if (figures := allocator.read(device)) is not None:
            yield Observation(figures[which], _card_labels(device.card))


def _pooled(options: CallbackOptions) -> Iterator[Observation]:
    for device in list(devices.values()):
        if size := allocator.read_pooled(device):
            yield Observation(size, _card_labels(device.card))


def _limits(options: CallbackOptions) -> Iterator[Observation]:
    for device in list(devices.values()):
        yield Observation(device.card.total_bytes, _card_labels(device.card))


def _now(options: CallbackOptions) -> Iterator[Observation]:
    yield Observation(time_ns() / 1e9, rank_labels(ranks.current()))


def _dropped(options: CallbackOptions) -> Iterator[Observation]:
    for reason, count in losses.totals().items():
        yield Observation(count, rank_labels(ranks.current()) | {"reason": reason})
