"""Private names of OpenTelemetry's API and SDK."""

from __future__ import annotations

import functools
import importlib
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import context, metrics, trace

from otel_gpu._compat import falls_back
from otel_gpu._model import names


def quickest_span_context() -> Callable[[tuple[Any, ...]], trace.SpanContext]:
    """Makes a valid one from its five arguments and True. It is a tuple of those, whose class checks them again."""
    fields = 1, 2, False, trace.TraceFlags(1), trace.TraceState()
    if tuple(trace.SpanContext(*fields)) == (*fields, True):
        return functools.partial(tuple.__new__, trace.SpanContext)
    return lambda given: trace.SpanContext(*given[:5])


@functools.cache
def _first_look() -> object:
    metrics.get_meter_provider()  # which loads one that the environment names
    return getattr(metrics, "_internal", None)


def meter_provider() -> metrics.MeterProvider | None:
    """The global one, if there is one. The API's stand-in for none has no public name."""
    if getattr(_first_look(), "_METER_PROVIDER", True) is None:  # the public call reads the environment
        return None
    provider = metrics.get_meter_provider()
    return None if type(provider).__name__ in ("_ProxyMeterProvider", "NoOpMeterProvider") else provider


@falls_back(None, "other libraries' spans are not exported")
def lend_tracer_provider(provider: trace.TracerProvider | None) -> None:
    """Sets the global provider, or unsets it. Unlike `set_tracer_provider`, it lets the program still set its own."""
    if trace._TRACER_PROVIDER is not provider:
        trace._TRACER_PROVIDER = provider


@falls_back(None, "other libraries' metrics are not exported")
def lend_meter_provider(provider: metrics.MeterProvider) -> None:
    """As `lend_tracer_provider`. The instruments that exist report to it."""
    metrics._internal._PROXY_METER_PROVIDER.on_set_meter_provider(provider)
    metrics._internal._METER_PROVIDER = provider


@falls_back(None, "other instrumentation may trace the exporters' own requests")
def suppress_instrumentation() -> None:
    """On this thread, for good."""
    if not context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY):
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))


@falls_back(False, "spans that wait for the GPU may miss the application's own flush")
def add_processor_first(provider: Any, processor: object) -> bool:
    chain = provider._active_span_processor
    chain._span_processors = (processor, *chain._span_processors)
    return True


@falls_back(None, "shutdown() leaves an idle span processor on the application's provider")
def remove_processor(provider: Any, processor: object) -> None:
    chain = provider._active_span_processor
    chain._span_processors = tuple(each for each in chain._span_processors if each is not processor)


@falls_back((), "an endpoint that the application exports to as well may get our spans twice")
def otlp_endpoints(provider: Any) -> tuple[str, ...]:
    """Where the provider's own processors send their spans."""
    exporters: list[Any] = [
        getattr(each, "span_exporter", None) for each in provider._active_span_processor._span_processors
    ]
    return tuple(str(each._endpoint) for each in exporters if type(each).__name__ == "OTLPSpanExporter")


@falls_back(False, "a flush after the application has shut its meters down may log a warning")
def meters_are_shut_down(provider: Any) -> bool:
    return bool(provider._shutdown)


@falls_back(None, "metrics are not exported from a forked child or after a second configure()")
def move_instruments(provider: Any, fresh: Any, readers: Sequence[object]) -> object:
    """Has `provider`'s instruments report to `fresh`'s readers. Gives the old state, which must be kept."""
    old, new = provider._measurement_consumer, fresh._measurement_consumer
    kept = vars(old)
    new._async_instruments.extend(old._async_instruments)
    old.__dict__ = vars(new)
    provider._metric_readers = readers
    return kept


@falls_back(None, "Prometheus may be served a forked child's metrics twice")
def unregister_collector(registry: Any, reader: Any) -> None:
    registry.unregister(reader._collector)


class QuietAtFork:
    """A base for our providers, before the SDK's.

    That one's hook starts threads in every forked child, and prints a traceback once the main thread has ended.
    """

    @falls_back(None, "a forked child's provider keeps its parent's resource")
    def _handle_fork(self: Any) -> None:
        for name in ("_tracers_lock", "_lock", "_meter_lock", "_all_metric_readers_lock"):
            for owner in (self, *type(self).__mro__):
                if name in vars(owner):
                    setattr(owner, name, threading.Lock())
        resource = importlib.import_module("opentelemetry.sdk.resources").Resource
        self._update_resource(resource({names.PID: os.getpid(), names.SERVICE_INSTANCE: str(uuid.uuid4())}))
