"""The meter provider that `configure()` builds."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk import metrics as kinds
from opentelemetry.sdk.metrics import AlignedHistogramBucketExemplarReservoir, MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    ConsoleMetricExporter,
    MetricExporter,
    MetricExportResult,
    MetricReader,
    MetricsData,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View

from otel_gpu._compat import sdk
from otel_gpu._config import standard
from otel_gpu._core import ranks
from otel_gpu._export import otlp, resource, transports
from otel_gpu._util import threads
from otel_gpu._util.background import BackgroundTask, Flush
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import logger, warn_once

_PORTS_TRIED = 256
_DELTAS = {
    "delta": (kinds.Counter, kinds.Histogram, kinds.ObservableCounter),
    "lowmemory": (kinds.Counter, kinds.Histogram),
}


def exporter_names() -> list[str]:
    return [name for name in standard.exporters("metrics") if name != "none"]


class _OtlpExporter(MetricExporter):
    #: Whether the last export failed. A reader tells its caller nothing.
    failed = False

    def __init__(self) -> None:
        def option(name: str) -> str:
            return os.environ.get(f"OTEL_EXPORTER_OTLP_METRICS_{name}", "").strip().lower()

        exponential = "exponential" in option("DEFAULT_HISTOGRAM_AGGREGATION")
        super().__init__(
            dict.fromkeys(_DELTAS.get(option("TEMPORALITY_PREFERENCE"), ()), AggregationTemporality.DELTA),
            {kinds.Histogram: ExponentialBucketHistogramAggregation()} if exponential else None,
        )
        self._connection = transports.connect(otlp.destination("metrics"))
        self._timeout = otlp.timeout("metrics")

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **_: Any
    ) -> MetricExportResult:
        body = encode_metrics(metrics_data).SerializeToString()
        reply = self._connection.post(body, 1, min(self._timeout, timeout_millis / 1000))
        self._connection.close()  # it would be idle until the next time
        self.failed = reply.lost > 0
        if self.failed:
            warn_once("metrics", "metrics could not be sent (%s). Their totals are kept.", reply.message)
        return MetricExportResult.FAILURE if self.failed else MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **_: Any) -> None:
        self._connection.close()


class _Provider(sdk.QuietAtFork, MeterProvider): ...


class Meters:
    def __init__(self) -> None:
        self.task: BackgroundTask | None = None
        self._forked = self._is_parents = False
        self._inherited: list[Any] = []
        self._timeout_ms = min(standard.METRIC_TIMEOUT_MS.read(), otlp.NO_LIMIT * 1000)
        self._server: _PrometheusServer | None = None
        self.provider = self._build()

    def _build(self) -> MeterProvider:
        self._otlp: _OtlpExporter | None = None
        #: How many spans had been recorded, if the latest flush was a last one.
        self.last_sent: int | None = None
        readers = []
        for name in exporter_names():
            try:
                readers.append(self._reader(name))
            except Exception as error:
                reraise_interrupt()
                is_missing = name == "prometheus" and isinstance(error, ImportError)
                extra = ". Install otel-gpu with its `prometheus` extra." if is_missing else ""
                warn_once((name,), "no metrics will go to %s: %s%s", name, str(error), extra)
        self._pushed = [reader for reader in readers if isinstance(reader, PeriodicExportingMetricReader)]
        # By default a counter chooses its exemplars with the program's `random`. This keeps the latest.
        latest = functools.partial(AlignedHistogramBucketExemplarReservoir, [])
        views = [
            View(kind, exemplar_reservoir_factory=lambda _: latest)
            for kind in (kinds.Counter, kinds.UpDownCounter)
        ]
        return _Provider(readers, resource.of_this_process(), shutdown_on_exit=False, views=views)

    def reopen(self, *, in_child: bool) -> None:
        """Starts from zero with new exporters. The instruments that exist stay, the application's too."""
        self._forked, self._is_parents = in_child, False
        fresh = self._build()
        self._inherited += [sdk.move_instruments(self.provider, fresh, self._pushed), fresh]

    def start(self) -> None:
        if self._is_parents:
            self.reopen(in_child=True)
        self.task = self.task or BackgroundTask(
            "metrics", self._push, standard.METRIC_INTERVAL_MS.read() / 1000
        )

    def after_fork(self) -> None:
        self.task, self._is_parents = None, True
        if self._server is not None:  # the parent keeps its port
            self._server.socket.close()

    def close(self) -> list[Flush]:
        task, self.task = self.task, None
        closing = [] if task is None else task.stop()
        return closing if self._server is None or self._is_parents else [*closing, *self._server.stop()]

    def _reader(self, name: str) -> MetricReader:
        if name == "prometheus":
            if self._server is not None:
                self._server.unregister()
            self._server = _serve_prometheus(self._forked)
            return self._server.reader
        made: Any
        if name == "otlp":
            made = self._otlp = _OtlpExporter()
        elif name == "console":
            made = ConsoleMetricExporter(out=sys.stdout)
        elif isinstance(
            made := standard.plug_in("opentelemetry_metrics_exporter", name).load()(), MetricReader
        ):
            return made
        # With an interval, its own thread would start again in a forked child and send the parent's totals.
        return PeriodicExportingMetricReader(made, math.inf, self._timeout_ms)

    def _push(self) -> bool:
        sdk.suppress_instrumentation()
        for reader in self._pushed:
            reader.collect(self._timeout_ms)
        return self._otlp is None or not self._otlp.failed


def _ports(forked: bool) -> Iterator[int]:
    """The rank's own port, then those past all the ranks' of this host."""
    base, rank = standard.PROMETHEUS_PORT.read(), ranks.current()
    if not forked:
        yield base + ((rank and rank.local_rank) or 0)
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks_here = int(local) if local.isdecimal() else min((rank and rank.world_size) or 1, 16)
    yield from range(base + ranks_here, min(base + ranks_here + _PORTS_TRIED, 65_536))


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *args: Any) -> None: ...


class _PrometheusServer(WSGIServer):
    """The client library's own server would run on threads that `threading` lists."""

    def __init__(self, host: str, port: int) -> None:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from prometheus_client import REGISTRY, make_wsgi_app

        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((host, port), _QuietHandler)
        self.set_app(make_wsgi_app())
        self.reader = PrometheusMetricReader()
        self.unregister = functools.partial(sdk.unregister_collector, REGISTRY, self.reader)
        self._stopped = False
        self._thread = threads.Thread("prometheus", self._serve)

    def _serve(self) -> None:
        with self, contextlib.suppress(OSError, ValueError):  # the program may close all descriptors
            while not self._stopped:
                self.handle_request()

    def handle_error(self, *args: Any) -> None:
        """A client that goes away is nothing to print."""

    def stop(self) -> list[Flush]:
        self._stopped = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which ends the wait for a request
        return [Flush(self._thread.ended)]


def _serve_prometheus(forked: bool) -> _PrometheusServer:
    host = standard.PROMETHEUS_HOST.read()
    for port in _ports(forked):
        try:
            server = _PrometheusServer(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            continue
        logger.info("otel_gpu: metrics are served on %s:%d", host, port)
        return server
    raise OSError(f"no free port above {standard.PROMETHEUS_PORT.name}")
