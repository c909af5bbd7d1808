"""What `_compat/exporters.py` relies on, and what happens when it is gone."""

import contextvars

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from otel_gpu._export.otlp_spans import OtlpSender

from otel_gpu._compat import exporters
from otel_gpu._export import otlp


def finished_span(provider=None):
    (span := (provider or TracerProvider(shutdown_on_exit=False)).get_tracer("test").start_span("work")).end()
    return span


def test_instrumentation_is_suppressed():
    from opentelemetry.instrumentation.utils import is_instrumentation_enabled

    inside = contextvars.copy_context()
    inside.run(exporters.suppress_instrumentation)
    assert is_instrumentation_enabled() and not inside.run(is_instrumentation_enabled)


@pytest.mark.parametrize("name_is_gone", [False, True])
def test_a_grpc_answer_is_read_or_else_spans_still_arrive(receiver, monkeypatch, name_is_gone):
    if name_is_gone:
        monkeypatch.setattr(exporters, "wrap_grpc_call", lambda *args: None)
    receiver.message = "noted"
    sender = OtlpSender(otlp.Destination("traces", receiver.grpc(), True))
    reply = sender.send([finished_span()], 30)
    sender.shutdown()
    assert (reply.lost, reply.message, receiver.names) == (0, "" if name_is_gone else "noted", ["work"])


def test_a_spans_resource_is_replaced():
    exporters.set_resource(span := finished_span(), resource := Resource({"a": 1}))
    assert span.resource is resource


def test_a_processor_goes_first_and_once():
    calls = []

    class Theirs(SpanProcessor):
        def on_end(self, span):
            calls.append(type(self).__name__)

    class Ours(Theirs): ...

    (provider := TracerProvider(shutdown_on_exit=False)).add_span_processor(Theirs())
    for _ in range(2):
        exporters.add_processor_first(provider, Ours())
    finished_span(provider)
    assert calls == ["Ours", "Theirs"]


def test_instruments_move_to_new_readers_and_start_from_zero():
    provider = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False)
    (counter := provider.get_meter("test").create_counter("calls")).add(5)
    fresh = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    assert exporters.move_instruments(provider, fresh, [reader]) is not None
    counter.add(2)
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert metric.data.data_points[0].value == 2
    assert not exporters.meters_are_shut_down(provider)
    provider.shutdown()
    assert exporters.meters_are_shut_down(provider)


def test_a_prometheus_reader_is_unregistered():
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import REGISTRY

    provider = MeterProvider([reader := PrometheusMetricReader()], shutdown_on_exit=False)
    provider.get_meter("test").create_counter("contract").add(1)
    assert any("contract" in family.name for family in REGISTRY.collect())
    exporters.unregister_collector(REGISTRY, reader)
    assert not any("contract" in family.name for family in REGISTRY.collect())


def test_each_missing_name_gets_one_warning(monkeypatch, caplog):
    gone = object()
    monkeypatch.setattr(exporters, "context", gone)
    for _ in range(2):
        exporters.suppress_instrumentation()
        exporters.wrap_grpc_call(gone, print)
        exporters.set_resource(gone, None)
        exporters.add_processor_first(gone, None)
        exporters.move_instruments(gone, gone, [])
        exporters.unregister_collector(gone, gone)
        assert exporters.meters_are_shut_down(gone) is False
    assert len(caplog.messages) == len(set(caplog.messages)) == 7
