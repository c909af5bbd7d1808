"""Builds and sends raw OTLP. It never retries, so a call that returns means "accepted"."""

import secrets
import time
import urllib.request

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

PROTOCOLS = ("grpc", "http")

_FIELDS = {bool: "bool_value", int: "int_value", float: "double_value", str: "string_value"}


def new_trace_id():
    return secrets.token_hex(16)


def span(name, attributes=None, *, trace_id=None, parent=None, error=False, start=None, end=None):
    """A span with a new id. Times are nanoseconds since the epoch; by default it lasts 1 ms from now."""
    start = start or time.time_ns()
    return Span(
        name=name,
        trace_id=parent.trace_id if parent else bytes.fromhex(trace_id or new_trace_id()),
        span_id=secrets.token_bytes(8),
        parent_span_id=parent.span_id if parent else b"",
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=start,
        end_time_unix_nano=end or start + 1_000_000,
        attributes=_pairs(attributes or {}),
        status=Status(code=Status.STATUS_CODE_ERROR if error else Status.STATUS_CODE_UNSET),
    )


def request(service, spans, resource=None):
    """The encoded export request of one process."""
    group = {
        "resource": {"attributes": _pairs({"service.name": service} | (resource or {}))},
        "scope_spans": [{"scope": {"name": "otel_gpu"}, "spans": spans}],
    }
    return ExportTraceServiceRequest(resource_spans=[group]).SerializeToString()


def send(collector, *bodies, protocol="grpc"):
    """Sends encoded requests, one after the other. Raises unless every span of each is accepted."""
    replies = (
        _over_grpc(collector.grpc_endpoint, bodies)
        if protocol == "grpc"
        else _over_http(collector.http_endpoint, bodies)
    )
    for reply in replies:
        partial = ExportTraceServiceResponse.FromString(reply).partial_success
        if partial.rejected_spans:
            raise RuntimeError(f"{partial.rejected_spans} spans rejected: {partial.error_message}")


def _over_grpc(endpoint, bodies):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(endpoint.removeprefix("http://"), options) as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        for body in bodies:
            yield export(body, timeout=60)


def _over_http(endpoint, bodies):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for body in bodies:
        post = urllib.request.Request(
            f"{endpoint}/v1/traces", body, {"Content-Type": "application/x-protobuf"}
        )
        with direct.open(post, timeout=60) as reply:
            yield reply.read()


def _pairs(attributes):
    return [KeyValue(key=key, value=_value(value)) for key, value in attributes.items()]


def _value(value):
    if isinstance(value, list):
        return {"array_value": {"values": list(map(_value, value))}}
    return {_FIELDS[type(value)]: value}
