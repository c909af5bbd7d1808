"""What the Collector accepts reaches Jaeger, whole and once."""

import signal
import urllib.error

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace import Link, StatusCode

from tests.backends.sender import PROTOCOLS, request, send, span
from tests.support.backends import CONFIG, Collector, Jaeger, poll

MEGABYTE = 1_000_000


def send_spans(collector, service, requests=20, each=250):
    """Sends over both protocols in turn, and returns the ids of the spans, all accepted."""
    ids = []
    for number in range(requests):
        spans = [span("work", {"padding": "x" * 200}) for _ in range(each)]
        send(collector, request(service, spans), protocol=PROTOCOLS[number % 2])
        ids += [one.span_id.hex() for one in spans]
    return ids


def assert_has_each_once(jaeger, service, ids):
    found = jaeger.spans(service, len(ids), timeout=60, raw=True)
    assert sorted(one["span_id"] for one in found) == sorted(ids)


def wait_for_failed_export(collector):
    assert "Will retry" in poll(collector.log.read_text, lambda log: "Will retry" in log, timeout=30)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_sdks_spans_arrive_whole(stack, protocol):
    service = f"delivery-sdk-{protocol}"
    provider = TracerProvider(resource=Resource({"service.name": service, "process.pid": 7}))
    exporter = (
        GrpcExporter(stack.grpc_endpoint)
        if protocol == "grpc"
        else HttpExporter(f"{stack.http_endpoint}/v1/traces")
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    attributes = {"bytes": 2**40, "ms": 2.0, "device": "cuda:0", "overlapped": True, "shape": [0, 3]}
    start = 1_700_000_000_000_000_001
    with tracer.start_as_current_span("outer", start_time=start - 1) as outer:
        context = outer.get_span_context()
        inner = tracer.start_span("inner", attributes=attributes, links=[Link(context)], start_time=start)
        inner.add_event("retry", {"attempt": 2}, timestamp=start + 1)
        inner.set_status(StatusCode.ERROR, "out of memory")
        inner.end(start + 2)
    provider.shutdown()

    trace_id, outer_id = f"{context.trace_id:032x}", f"{context.span_id:016x}"
    root, child = stack.spans(service, 2)
    assert (root["name"], root["parent_id"], root["status"]) == ("outer", None, "UNSET")
    assert child == {
        "name": "inner",
        "trace_id": trace_id,
        "span_id": f"{inner.get_span_context().span_id:016x}",
        "parent_id": outer_id,
        "start": start,
        "end": start + 2,
        "attributes": attributes,
        "resource": {"service.name": service, "process.pid": 7},
        "links": [{"trace_id": trace_id, "span_id": outer_id, "attributes": {}}],
        "events": [{"name": "retry", "time": start + 1, "attributes": {"attempt": 2}}],
        "status": "ERROR",
        "status_message": "out of memory",
    }
    assert {one["operationName"] for one in stack.ui_trace(trace_id)["spans"]} == {"outer", "inner"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("count", "size"), [(10, MEGABYTE), (1, 10 * MEGABYTE)])
def test_a_ten_megabyte_request_arrives(stack, protocol, count, size):
    service = f"delivery-large-{protocol}-{count}"
    spans = [span("failed", {"code.stacktrace": "x" * size}) for _ in range(count)]
    send(stack, request(service, spans), protocol=protocol)
    assert [len(one["attributes"]["code.stacktrace"]) for one in stack.spans(service, count)] == [
        size
    ] * count


@pytest.mark.parametrize(("protocol", "refusal"), [("grpc", grpc.RpcError), ("http", urllib.error.URLError)])
def test_a_span_too_large_to_pass_on_is_refused_not_swallowed(stack, protocol, refusal):
    body = request("delivery-too-large", [span("failed", {"code.stacktrace": "x" * 32 * 2**20})])
    with pytest.raises(refusal):
        send(stack, body, protocol=protocol)


def test_a_raw_read_shows_a_span_that_was_sent_twice(stack):
    """The checks for "once" rest on this."""
    twice = span("work")
    send(stack, *[request("delivery-twice", [twice])] * 2)
    assert len(stack.spans("delivery-twice", 2, raw=True)) == 2
    assert len(stack.jaeger.trace(twice.trace_id.hex(), raw=True)) == 2


def test_spans_wait_while_jaeger_is_down(tmp_path):
    with Jaeger(tmp_path) as jaeger, Collector(tmp_path, jaeger.otlp_address) as collector:
        assert_has_each_once(jaeger, "before", send_spans(collector, "before", requests=1))
        jaeger.stop(signal.SIGKILL)
        ids = send_spans(collector, "during")
        wait_for_failed_export(collector)
        jaeger.start()
        assert_has_each_once(jaeger, "during", ids)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM], ids=lambda signum: signum.name)
def test_accepted_spans_outlive_the_collector(tmp_path, signum):
    jaeger = Jaeger(tmp_path)
    with Collector(tmp_path, jaeger.otlp_address) as collector:
        ids = send_spans(collector, "restart")
        wait_for_failed_export(collector)
        # These are acknowledged just before the end, with no time to fill or flush a batch.
        ids += send_spans(collector, "restart", requests=2, each=1)
        collector.stop(signum)
        with jaeger:
            collector.start()
            assert_has_each_once(jaeger, "restart", ids)


def test_a_full_queue_refuses_spans_and_keeps_what_it_has(tmp_path):
    jaeger = Jaeger(tmp_path)
    with Collector(tmp_path, jaeger.otlp_address, COLLECTOR_QUEUE_BYTES=str(MEGABYTE)) as collector:
        ids = send_spans(collector, "full", requests=10)
        with pytest.raises(urllib.error.HTTPError, match="503"):
            send(collector, request("full", [span("more", {"padding": "x" * 600_000})]), protocol="http")
        with jaeger:
            assert_has_each_once(jaeger, "full", ids)


def test_traces_on_disk_outlive_jaeger(tmp_path):
    with (
        Jaeger(tmp_path, CONFIG / "jaeger-disk.yaml", JAEGER_DATA_DIR=str(tmp_path / "data")) as jaeger,
        Collector(tmp_path, jaeger.otlp_address) as collector,
    ):
        ids = send_spans(collector, "disk", requests=2, each=20)
        assert_has_each_once(jaeger, "disk", ids)
        jaeger.stop()
        jaeger.start()
        assert_has_each_once(jaeger, "disk", ids)
