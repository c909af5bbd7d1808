"""Every format gives the spans that a trace folder gives."""

import base64
import json
import re

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind

from otel_gpu._analysis.readers import sources
from otel_gpu._analysis.readers.spans import from_sdk
from tests.analysis.samples import attributes, cli, report, request, span, write

ROOT = span("serve", 0, 30, trace="fbff" * 8, spanId="fbefbe" * 2 + "ffff", gpu=25.0, rank=0, kind=2)
SHAPE = {"key": "shape", "value": {"arrayValue": {"values": [{"intValue": "8"}, {"intValue": "1000"}]}}}
FAILED = span(
    "decode",
    2,
    5,
    parent=ROOT,
    spanId="0000000000000001",
    more={"tokens": 1000, "cached": False, "note": ""},
    status={"code": 2, "message": "ValueError: no"},
    events=[{"name": "exception", "attributes": attributes({"exception.message": "no"})}],
)
FAILED["attributes"].append(SHAPE)
REQUEST = request([ROOT, FAILED])


def read(path):
    return list(sources.read(sources.Query([str(path)]), pytest.fail))


def changed(document, change):
    """`change` maps each key and value to new ones."""
    return json.loads(
        json.dumps(document), object_hook=lambda raw: dict(change(*pair) for pair in raw.items())
    )


def ids(encode):
    return lambda key, value: (key, encode(bytes.fromhex(value)).decode() if key.endswith("Id") else value)


def numbers(kinds, spell):
    return changed(STANDARD, lambda key, value: (key, spell(value) if key in kinds else value))


def snake(key):
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)


STANDARD = changed(REQUEST, ids(base64.b64encode))
MESSAGE = json_format.ParseDict(STANDARD, ExportTraceServiceRequest())
NULLS = {"links": None, "trace_state": None, "parentSpanId": None, "status": None, "events": None}
SPELLINGS = {
    "as printed": json_format.MessageToDict(MESSAGE),
    "field names": json_format.MessageToDict(MESSAGE, preserving_proto_field_name=True),
    "mixed names": changed(STANDARD, lambda key, value: (snake(key) if len(key) % 2 else key, value)),
    "unpadded ids": changed(REQUEST, ids(lambda data: base64.b64encode(data).rstrip(b"="))),
    "url-safe ids": changed(REQUEST, ids(base64.urlsafe_b64encode)),
    "quoted enums": numbers(("kind", "code"), str),
    "quoted doubles": numbers(("doubleValue",), str),
    "whole doubles": numbers(("doubleValue",), int),
    "exponents": numbers(("intValue",), lambda text: f"{int(text):e}"),
    "fractions": numbers(("intValue",), float),
    "nulls": numbers(("spans",), lambda spans: [NULLS | one for one in spans]),
}


def test_a_span_has_its_kind_events_message_and_plain_values(tmp_path):
    root, failed = read(write(tmp_path / "a.jsonl", REQUEST))
    assert (root.kind, root.events, root.message, failed.kind) == (2, (), "", 1)
    assert (failed.message, failed.events) == ("no", (("exception", {"exception.message": "no"}),))
    assert failed.attributes == {"tokens": 1000, "cached": False, "note": "", "shape": [8, 1000]}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_what_protobufs_parser_accepts_is_read_alike(spelling, tmp_path):
    assert json_format.ParseDict(SPELLINGS[spelling], ExportTraceServiceRequest()) == MESSAGE
    found = read(write(tmp_path / "b.json", SPELLINGS[spelling]))
    assert repr(found) == repr(read(write(tmp_path / "a.jsonl", REQUEST)))


def test_tempos_downloads_are_read(tmp_path):
    def as_grafana(key, value):
        if key.endswith("UnixNano"):
            return key, float(value)
        if key == "kind":
            return key, {1: "SPAN_KIND_INTERNAL", 2: "SPAN_KIND_SERVER"}[value]
        older = {"resourceSpans": "batches", "scopeSpans": "instrumentationLibrarySpans"}
        return (older | {"scope": "instrumentationLibrary"}).get(key, key), value

    exact = write(tmp_path / "a.jsonl", REQUEST)
    download = write(tmp_path / "grafana.json", changed(REQUEST, as_grafana))
    assert cli("show", "--attributes", download) == cli("show", "--attributes", exact)
    assert report(exact, download) == report(exact)
    assert read(write(tmp_path / "api.json", {"trace": STANDARD, "metrics": {}})) == read(exact)


def test_the_console_exporters_output_among_a_programs_own(programs, tmp_path, no_records):
    result = programs.run(
        r"""
        otel_gpu.configure()
        printed = ["epoch 1", "{'loss': 0.5}", '{"loss": 0.5}', "[1, 2]", "[", "{", '"open', "12 done", "[INFO] é"]
        for text in printed:
            for end in ("\n", ""):
                try:
                    with otel_gpu.span("step", attributes={"shape": [1, 2]}):
                        with otel_gpu.span("load", device="cpu"):
                            raise ValueError("no\nbatch")
                except ValueError:
                    print(text, end=end)
                otel_gpu.flush()
        """,
        OTEL_TRACES_EXPORTER="console",
    )
    (log := tmp_path / "train.log").write_bytes(result.out.encode() + b"caf\xe9\n")
    warnings = []
    printed = list(sources.read(sources.Query([str(log)]), warnings.append))
    written = read(result.folder)
    assert len(written) == 36
    for one, other in zip(sorted(printed), sorted(written), strict=True):
        assert max(abs(one.start - other.start), abs(one.end - other.end)) <= 1000
        assert one._replace(start=other.start, end=other.end) == other
    assert any("lines of other text, from line 1: 'epoch 1'" in warning for warning in warnings)
    assert report(result.folder, log) == report(result.folder)


def test_the_sdks_own_printing_has_no_scope_to_go_by(tmp_path):
    made = [("load", SpanKind.INTERNAL, {}), ("GET /", SpanKind.SERVER, {})]
    made.append(("GET / http send", SpanKind.INTERNAL, {"asgi.event.type": "http.response.start"}))
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("any")
    with (log := tmp_path / "train.log").open("w") as file:
        for name, kind, values in made:
            (one := tracer.start_span(name, kind=kind, attributes=values)).end()
            print(one.to_json(), file=file)
    assert [(one.name, one.ours) for one in read(log)] == [(name, name == "load") for name, _, _ in made]


# A span's name and attributes, and its role in release 0.1.
OLD_ROLES = [
    ("anything", {"training.step": 0}, "step"),
    ("dataloader", {}, "data"),
    ("prefetch", {}, "prefetch"),
    ("forward", {}, "forward"),
    ("forward Linear", {}, "forward"),
    ("recompute Linear", {}, "forward"),
    ("forward [cuda:0]", {"otel_gpu.timeline": True}, ""),
    ("forwarding", {}, ""),
    ("backward", {}, "backward"),
    ("optimizer.step", {}, "optimizer"),
    ("gradient_wait", {}, "wait"),
    ("collective_wait", {"distributed.operation": "all_reduce"}, "wait"),
    ("all_reduce", {"distributed.operation": "all_reduce"}, "collective"),
    ("compile", {}, "compile"),
    ("gc", {}, "gc"),
    ("checkpoint.save", {}, "save"),
    ("checkpoint.load", {}, "load"),
    ("evaluation", {}, "evaluation"),
    ("otel_gpu.stall", {}, "stall"),
    ("otel_gpu.stopped", {}, "stopped"),
    ("otel_gpu.hardware_error", {}, "hardware_error"),
]


@pytest.mark.parametrize("form", ["otlp", "jaeger", "console", "sdk"])
@pytest.mark.parametrize(
    ("version", "is_old"),
    [(None, True), ("0.1.0", True), ("0.2.0.dev1", False), ("0.10", False), ("1.0.0", False)],
)
def test_a_role_is_the_attribute_and_is_inferred_only_for_release_0_1(form, version, is_old, tmp_path):
    def role(name, values):
        if form == "otlp":
            document = request([span(name, more=values)])
            document["resourceSpans"][0]["scopeSpans"][0]["scope"]["version"] = version
        elif form == "jaeger":
            tags = values | {"otel.scope.name": "otel_gpu", "otel.scope.version": version}
            one = {"traceID": "a", "spanID": "b", "operationName": name, "startTime": 1, "duration": 1}
            one["tags"] = [{"key": key, "value": value} for key, value in tags.items()]
            document = {"data": [{"spans": [one]}]}
        else:
            (one := tracer.start_span(name, attributes=values)).end()
            if form == "sdk":
                return from_sdk(one).role
            document = json.loads(one.to_json())
            document["instrumentation_scope"] = {"name": "otel_gpu", "version": version}
        return read(write(tmp_path / "a.json", document))[0].role

    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("otel_gpu", version)
    assert role("compile", {"otel_gpu.role": "data"}) == "data"
    for name, values, old_role in OLD_ROLES:
        assert role(name, values) == (old_role if is_old else ""), name


def test_another_instrumentations_span_has_no_role(tmp_path):
    path = write(tmp_path / "a.jsonl", request([span("gc")]), request([span("gc")], scope="flask"))
    assert [one.role for one in read(path)] == ["gc", ""]
