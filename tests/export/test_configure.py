import base64
import json
import socket
import textwrap

import pytest
import torch
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_gpu._export import otlp
from tests.support.programs import one

ONE_SPAN = """
    otel_gpu.configure()
    with otel_gpu.span("work"):
        pass
"""
TRACE_ID, SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_importing_and_decorating_start_nothing(programs):
    programs.run(
        """
        import signal, threading
        otel_gpu.span(print)
        assert threading.active_count() == 1
        assert not {"torch", "grpc", "opentelemetry.sdk.trace"} & set(sys.modules)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        """
    )


def test_headers_and_compression_reach_the_endpoint(programs, receiver, protocol):
    settings = {
        "OTEL_EXPORTER_OTLP_HEADERS": "api-key=a%20b, team=ml",
        "OTEL_EXPORTER_OTLP_COMPRESSION": " GZIP ",
    }
    assert programs.run(ONE_SPAN, **receiver.settings(protocol), **settings).err == ""
    assert receiver.names == ["work"]
    path, headers = receiver.requests[0]
    assert (headers["api-key"], headers["team"]) == ("a b", "ml")
    assert protocol == "grpc" or (path, headers["content-encoding"]) == ("/v1/traces", "gzip")


def test_tls_with_a_client_certificate(programs, receiver, protocol, certificate):
    files = {
        "CERTIFICATE": certificate[0],
        "CLIENT_CERTIFICATE": certificate[0],
        "CLIENT_KEY": certificate[1],
    }
    settings = {f"OTEL_EXPORTER_OTLP_{name}": path for name, path in files.items()}
    programs.run(ONE_SPAN, **receiver.settings(protocol, certificate), **settings)
    assert receiver.names == ["work"]


@pytest.mark.parametrize(
    ("variables", "url", "is_grpc"),
    [
        ("", "http://localhost:4318/v1/traces", False),
        ("PROTOCOL=GRPC", "http://localhost:4317", True),
        ("ENDPOINT=http://collector:4317", "http://collector:4317", True),
        ("ENDPOINT=https://collector/base/", "https://collector/base/v1/traces", False),
        ("ENDPOINT=http://collector:4318/v1/traces", "http://collector:4318/v1/traces", False),
        ("ENDPOINT=http://collector:4317 PROTOCOL=http/protobuf", "http://collector:4317/v1/traces", False),
        ("ENDPOINT=http://a:4317 TRACES_ENDPOINT=http://b:1/in", "http://b:1/in", False),
        ("ENDPOINT=http://a:1 PROTOCOL=http/protobuf TRACES_PROTOCOL=grpc", "http://a:1", True),
        ("ENDPOINT=localhost:4317", "http://localhost:4317", True),
        ("ENDPOINT=collector:4317", "https://collector:4317", True),
        ("ENDPOINT=collector:4317 INSECURE=true", "http://collector:4317", True),
        ("ENDPOINT=http://collector:port", "http://localhost:4318/v1/traces", False),
    ],
)
def test_the_endpoint_and_protocol_follow_the_variables(monkeypatch, variables, url, is_grpc):
    for pair in variables.split():
        monkeypatch.setenv(*f"OTEL_EXPORTER_OTLP_{pair}".split("="))
    to = otlp.destination("traces")
    assert (to.url, to.is_grpc) == (url, is_grpc)


def test_a_list_of_exporters_with_a_plug_in(programs, receiver, no_records):
    info = programs.home / "plug-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opentelemetry_traces_exporter]\nplug = plug:Plug\n")
    plug = """
        class Plug:
            def export(self, spans):
                print(" ".join(["plug got", *(span.name for span in spans)]))  # whole: the console writes too
            def shutdown(self):
                print("plug closed")
    """
    (programs.home / "plug.py").write_text(textwrap.dedent(plug))
    settings = receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder}
    result = programs.run(ONE_SPAN, **settings, OTEL_TRACES_EXPORTER="OTLP, console,plug,missing")
    assert receiver.names == [span["name"] for span in result.spans] == ["work"]
    assert all(text in result.out for text in ('"name": "work"', "plug got work", "plug closed"))
    assert ["'missing' in OTEL_TRACES_EXPORTER" in line for line in result.warnings] == [True]


@pytest.mark.parametrize(
    "setting",
    [
        "OTEL_TRACES_EXPORTER=none",
        "OTEL_SDK_DISABLED=True",
        "OTEL_GPU_LEVEL=OFF",
        "OTEL_TRACES_SAMPLER=always_off",
    ],
)
def test_export_can_be_switched_off(programs, receiver, setting, no_records):
    result = programs.run(ONE_SPAN, **receiver.settings("http/protobuf"), **dict([setting.split("=")]))
    assert (receiver.requests, result.err) == ([], "")


def test_a_ratio_sampler_keeps_whole_traces(programs):
    code = """
        otel_gpu.configure()
        for _ in range(1000):
            with otel_gpu.span("root"), otel_gpu.span("child"):
                pass
    """
    spans = programs.run(
        code, OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG=0.25
    ).spans
    assert 150 < len({span["trace_id"] for span in spans}) == len(spans) / 2 < 350


def test_the_resource_describes_the_process_and_the_environment_wins(programs):
    code = ONE_SPAN.replace("configure()", "configure(service_name='in-code')") + "    print(os.getpid())"
    result = programs.run(code, OTEL_RESOURCE_ATTRIBUTES="team=ml")
    resource = one(result.spans, "work")["resource"]
    expected = {
        "service.name": "in-code",
        "team": "ml",
        "process.pid": result.value,
        "host.name": socket.gethostname(),
    }
    expected |= {"torch.version": torch.__version__, "torch.cuda.version": torch.version.cuda}
    assert {key: resource.get(key) for key in expected} == expected
    assert resource["service.instance.id"]
    theirs = {
        "OTEL_SERVICE_NAME": "in-env",
        "OTEL_RESOURCE_ATTRIBUTES": "host.name=node7,service.instance.id=i",
    }
    resource = programs.run(code, **theirs).spans[-1]["resource"]
    assert [resource[key] for key in ("service.name", "host.name", "service.instance.id")] == [
        "in-env",
        "node7",
        "i",
    ]


def test_traceparent_is_the_parent_on_every_thread(programs):
    code = """
        import threading
        otel_gpu.configure()
        otel_gpu.span("main")(os.getpid)()
        threading.Thread(target=otel_gpu.span("thread")(os.getpid)).start()
    """
    spans = programs.run(code, TRACEPARENT=f"00-{TRACE_ID}-{SPAN_ID}-01").spans
    assert [(span["trace_id"], span["parent_id"]) for span in spans] == [(TRACE_ID, SPAN_ID)] * 2


def test_each_bad_setting_gets_one_warning_and_spans_still_arrive(programs, receiver, protocol):
    bad = {
        "OTEL_GPU_LEVEL": "loud",
        "OTEL_GPU_MEMORY": "max",
        "OTEL_GPU_EXIT_TIMEOUT": "nan",
        "OTEL_GPU_RANKS": "8-3",
        "OTEL_GPU_DURATION_BUCKETS": "1,0.5",
        "OTEL_GPU_TRACE_DIR": programs.write("", "a-file"),
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
        "OTEL_BSP_SCHEDULE_DELAY": "-1",
        "OTEL_TRACES_SAMPLER": "sometimes",
        "OTEL_RESOURCE_ATTRIBUTES": "team",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "5s",
        "OTEL_EXPORTER_OTLP_HEADERS": "Bearer hunter2",
        "OTEL_EXPORTER_OTLP_CERTIFICATE": "missing.pem",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json",
        "OTEL_METRICS_EXPORTER": "graphite",
        "TRACEPARENT": "00-0-0-01",
    }
    fine = {
        "OTEL_BSP_MAX_QUEUE_SIZE": 100,
        "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
        "OTEL_GPU_TIMELINE": " ",
    }
    code = ONE_SPAN + "    otel_gpu.configure()\n    print(json.dumps(os.environ['OTEL_TRACES_SAMPLER']))"
    result = programs.run(code, **(receiver.settings(protocol) | bad | fine))
    assert receiver.names == ["work"]
    assert {name: sum(name in line for line in result.warnings) for name in bad} == dict.fromkeys(bad, 1)
    assert len(result.err.splitlines()) == len(bad)
    assert "OTEL_GPU_LEVEL='loud' is ignored: it must be info, debug or off." in result.err
    assert "hunter2" not in result.err
    assert result.value == "sometimes"


def test_an_applications_provider_is_kept_and_gets_our_spans_when_it_flushes(programs, no_records):
    result = programs.run(
        """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        work = otel_gpu.span("work")(os.getpid)
        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        otel_gpu.configure()
        assert trace.get_tracer_provider() is provider
        for count, finish in enumerate([provider.force_flush, otel_gpu.flush, provider.shutdown], 1):
            work()
            finish()
            assert len(exporter.get_finished_spans()) == count
        """
    )
    assert (len(result.spans), result.err) == (3, "")


def test_configure_twice_exports_once_and_starts_again_after_shutdown(programs):
    result = programs.run(
        """
        for name in ("first", "second"):
            otel_gpu.configure()
            otel_gpu.configure()
            with otel_gpu.span(name):
                pass
            otel_gpu.shutdown()
        """
    )
    assert ([span["name"] for span in result.spans], result.err) == (["first", "second"], "")


def test_trace_files_hold_what_the_otlp_exporter_sends(programs, receiver, no_records):
    code = """
        from opentelemetry import trace
        otel_gpu.configure()
        values = {"text": "é", "int": 1, "float": 0.5, "bool": True, "list": [1, 2]}
        with otel_gpu.span("parent") as parent:
            try:
                link = trace.Link(parent.get_span_context(), {"why": "test"})
                with otel_gpu.span("child", attributes=values, links=[link], kind=trace.SpanKind.CLIENT):
                    1 / 0
            except ZeroDivisionError:
                pass
    """
    programs.run(code, **receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder})

    def as_base64(fields):  # OTLP's JSON differs from protobuf's in its ids alone
        ids = {
            key: base64.b64encode(bytes.fromhex(fields[key])).decode() for key in fields if key.endswith("Id")
        }
        return fields | ids

    (file,) = programs.folder.iterdir()
    written = []
    for line in file.read_text().splitlines():
        request = json_format.ParseDict(json.loads(line, object_hook=as_base64), ExportTraceServiceRequest())
        written += request.resource_spans[0].scope_spans[0].spans
    for span in (*written, *receiver.spans):
        span.status.SetInParent()
        for holder in (span, *span.links):
            holder.flags = 0
    assert written == receiver.spans
    assert len(written) == 2
