"""What `_compat/sdk.py` relies on, and what happens when it is gone."""

import contextvars
import functools
import importlib

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from otel_gpu._compat import sdk
from otel_gpu._export import otlp
from tests.support.backends import free_address


def finished_span(provider=None):
    (span := (provider or TracerProvider(shutdown_on_exit=False)).get_tracer("test").start_span("work")).end()
    return span


@pytest.mark.parametrize("changed", [False, True])
def test_a_span_context_is_made_as_its_class_makes_it(monkeypatch, changed):
    class Longer(trace.SpanContext):
        def __new__(cls, *fields):
            return tuple.__new__(cls, (*super().__new__(cls, *fields), "new"))

    if changed:
        monkeypatch.setattr(trace, "SpanContext", Longer)
    fields = 7, 8, False, trace.TraceFlags(1), trace.TraceState([("a", "b")])
    made = (make := sdk.quickest_span_context())((*fields, True))
    assert (type(made), made) == (trace.SpanContext, trace.SpanContext(*fields))
    assert isinstance(make, functools.partial) != changed


def test_instrumentation_is_suppressed():
    from opentelemetry.instrumentation.utils import is_instrumentation_enabled

    inside = contextvars.copy_context()
    inside.run(sdk.suppress_instrumentation)
    assert is_instrumentation_enabled() and not inside.run(is_instrumentation_enabled)


def test_a_provider_that_is_lent_gives_way_to_one_that_is_set(programs):
    programs.run("""
        from opentelemetry import trace
        from otel_gpu._compat import sdk
        sdk.lend_tracer_provider(lent := trace.NoOpTracerProvider())
        assert trace.get_tracer_provider() is lent
        trace.set_tracer_provider(own := trace.NoOpTracerProvider())
        assert trace.get_tracer_provider() is own
    """)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_endpoint_of_an_applications_exporter_is_known(protocol):
    module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
    provider, url = TracerProvider(shutdown_on_exit=False), f"http://{free_address()}"
    provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter(url)))
    (found,) = sdk.otlp_endpoints(provider)
    provider.shutdown()
    assert otlp.same_collector(found, url) and not otlp.same_collector(found, "http://localhost:4318")


def test_a_processor_goes_first_and_can_be_taken_out():
    calls = []

    class Theirs(SpanProcessor):
        def on_end(self, span):
            calls.append(type(self).__name__)

    class Ours(Theirs): ...

    (provider := TracerProvider(shutdown_on_exit=False)).add_span_processor(Theirs())
    sdk.add_processor_first(provider, ours := Ours())
    finished_span(provider)
    sdk.remove_processor(provider, ours)
    finished_span(provider)
    assert calls == ["Ours", "Theirs", "Theirs"]


def test_instruments_move_to_new_readers_and_start_from_zero():
    provider = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False)
    (counter := provider.get_meter("test").create_counter("calls")).add(5)
    fresh = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    assert sdk.move_instruments(provider, fresh, [reader]) is not None
    counter.add(2)
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert metric.data.data_points[0].value == 2
    assert not sdk.meters_are_shut_down(provider)
    provider.shutdown()
    assert sdk.meters_are_shut_down(provider)


def test_a_prometheus_reader_is_unregistered():
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import REGISTRY

    provider = MeterProvider([reader := PrometheusMetricReader()], shutdown_on_exit=False)
    provider.get_meter("test").create_counter("contract").add(1)
    assert any("contract" in family.name for family in REGISTRY.collect())
    sdk.unregister_collector(REGISTRY, reader)
    assert not any("contract" in family.name for family in REGISTRY.collect())


def test_each_missing_name_gets_one_warning(monkeypatch, caplog):
    gone = object()
    monkeypatch.setattr(sdk, "context", gone)
    for _ in range(2):
        sdk.suppress_instrumentation()
        sdk.remove_processor(gone, None)
        sdk.otlp_endpoints(gone)
        sdk.add_processor_first(gone, None)
        sdk.move_instruments(gone, gone, [])
        sdk.unregister_collector(gone, gone)
        assert sdk.meters_are_shut_down(gone) is False
    assert len(caplog.messages) == len(set(caplog.messages)) == 7
