"""Builds the providers and the exporters from the environment, and closes them."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_gpu._compat import sdk
from otel_gpu._core import components, tracers
from otel_gpu._outputs.metrics import span_metrics
from otel_gpu._util.background import Flush

if TYPE_CHECKING:
    from otel_gpu._export.meters import Meters
    from otel_gpu._export.pipeline import Pipeline
    from otel_gpu._export.provider import Provider


def import_all() -> None:
    """Call it before taking `components.lock`."""
    from otel_gpu._config import standard
    from otel_gpu._export import otlp

    with standard.tidied():  # the SDK reads some variables as it is imported
        importlib.import_module("otel_gpu._export.provider")
        if standard.METRICS_EXPORTER.read():
            importlib.import_module("otel_gpu._export.meters")
    if any(otlp.destination(signal).is_grpc for signal in ("traces", "metrics")):
        importlib.import_module("otel_gpu._export.over_grpc")


class Export(components.Component):
    #: While it is open.
    pipeline: Pipeline | None = None
    service_name: str | None = None
    # Both providers outlast a shutdown, with the processors and the instruments that the program gave them.
    meters: Meters | None = None
    _provider: tuple[Provider, Pipeline] | None = None

    def open(self, service_name: str | None, *, through_theirs: bool) -> None:
        """With `through_theirs`, the application's provider exports our spans, and we add only the folder."""
        from otel_gpu._config import standard
        from otel_gpu._export import resource
        from otel_gpu._export.pipeline import Pipeline
        from otel_gpu._export.provider import Provider

        with standard.tidied():
            theirs = getattr(tracers.applications_provider(), "resource", None)
            resource.describe(service_name, theirs if through_theirs else None)
            if through_theirs:
                pipeline = Pipeline()
            else:
                self._provider = self._provider or (Provider(pipeline := Pipeline()), pipeline)
                tracers.own, pipeline = self._provider
            pipeline.open(only_folder=through_theirs)
            if standard.METRICS_EXPORTER.read():
                self._open_meters()
        if traceparent := standard.TRACEPARENT.read():
            carrier = {"traceparent": traceparent, "tracestate": standard.TRACESTATE.read() or ""}
            tracers.inherited_parent = trace.get_current_span(
                TraceContextTextMapPropagator().extract(carrier)
            )
        tracers.rebind()
        self.pipeline, self.service_name = pipeline, service_name
        if components.started:
            self.start()

    def _open_meters(self) -> None:
        from otel_gpu._export import meters

        if self.meters is not None:
            self.meters.reopen(in_child=False)
        elif sdk.meter_provider() is None and meters.exporter_names():
            self.meters = meters.Meters()
            span_metrics.use(self.meters.provider)

    def become_global(self) -> None:
        """Other libraries then find the SDK's classes, as if the program had set them."""
        if isinstance(own := tracers.own, trace.TracerProvider) and tracers.applications_provider() is None:
            sdk.lend_tracer_provider(own)
        if self.meters is not None and sdk.meter_provider() is None:
            sdk.lend_meter_provider(self.meters.provider)

    def start(self) -> None:
        if self.pipeline is not None:
            self.pipeline.start()
            if self.meters is not None:
                self.meters.start()

    def flush(self, last: bool) -> Iterable[Flush]:
        if self.pipeline is not None:
            yield from [batcher.flush() for batcher in self.pipeline.batchers.values()]
        if self.meters is not None and self.meters.task is not None:
            # Exit flushes twice. Totals that are sent again have no exemplars, and replace those that had.
            before, self.meters.last_sent = self.meters.last_sent, span_metrics.recorded if last else None
            if not last or before != span_metrics.recorded:
                yield self.meters.task.request()

    def shutdown(self) -> Iterable[Flush]:
        if (pipeline := self.pipeline) is None:
            return ()
        if trace.get_tracer_provider() is tracers.own:  # type: ignore[comparison-overlap]
            sdk.lend_tracer_provider(None)
        self.pipeline = tracers.own = tracers.inherited_parent = None
        tracers.rebind()
        return [*pipeline.close(), *(() if self.meters is None else self.meters.close())]

    def after_fork(self) -> None:
        for part in (self.pipeline, self.meters):
            if part is not None:
                part.after_fork()


export = Export()
