import contextlib
import io
import signal

import pytest

from otel_gpu._cli import main
from otel_gpu._util.log import logger
from tests.support.backends import free_address


@pytest.fixture
def doctor(monkeypatch):
    def run(**settings):
        for name, value in settings.items():
            if value is not None:
                monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(logger, "handlers", [])
        with contextlib.redirect_stdout(io.StringIO()) as out:
            return main(["doctor"]), out.getvalue()

    return run


@pytest.mark.gpu
def test_all_is_well(programs, stack):
    result = programs.command(
        "doctor",
        OTEL_EXPORTER_OTLP_ENDPOINT=stack.http_endpoint,
        OTEL_EXPORTER_OTLP_HEADERS="api-key=hunter2",
        OTEL_GPU_PROFILE_TOKEN="hunter3",
        OTEL_GPU_MEMORY="passive",
    )
    rows = [line.split() for line in result.out.splitlines()]
    assert ["OTEL_GPU_MEMORY", "passive", "environment"] in rows
    assert ["OTEL_GPU_LEVEL", "info", "default"] in rows
    assert ["OTEL_EXPORTER_OTLP_HEADERS", "api-key=***", "environment"] in rows
    assert {"native", "NVML", "sigterm"} <= {row[0] for row in rows if row}
    assert "hunter" not in result.out + result.err
    assert "cuda:0" in result.out and "a test span was accepted" in result.out
    assert [span["name"] for span in stack.spans("otel-gpu-doctor", 1)] == ["otel_gpu.doctor"]


@pytest.mark.parametrize(
    ("endpoint", "protocol", "fix"),
    [
        ("http://{closed}", "http/protobuf", "Nothing is listening on"),
        ("http://{http}", "grpc", "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"),
        ("http://{grpc}", "http/protobuf", "Set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"),
        ("{http}", "http/protobuf", "begin it with http:// or https://"),
        ("https://{http}", "http/protobuf", "has no TLS"),
        ("http://{http}/wrong", "http/protobuf", "Check the port and the path"),
    ],
)
def test_a_usual_mistake_is_named_with_its_fix(doctor, stack, endpoint, protocol, fix):
    addresses = {"http": stack.http_endpoint[7:], "grpc": stack.grpc_endpoint[7:], "closed": free_address()}
    status, out = doctor(
        OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.format(**addresses),
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_SERVICE_NAME="mistakes",
    )
    assert status == 1
    assert fix in out.partition("Problems")[2]


def test_a_proxy_in_the_way_is_named(doctor, receiver, protocol):
    status, out = doctor(
        **receiver.settings(protocol), http_proxy=f"http://{free_address()}", no_proxy="", NO_PROXY=""
    )
    assert status == 1
    assert "http_proxy sends the request through a proxy. Add 127.0.0.1 to no_proxy" in out


def test_a_rejected_span_is_a_problem(doctor, receiver, protocol):
    receiver.rejects, receiver.message = bool, "over quota\x1b[2J"
    status, out = doctor(**receiver.settings(protocol))
    assert status == 1
    assert "The endpoint rejected the span: over quota\\x1b[2J" in out and "was accepted" not in out


def test_an_endpoint_that_asks_for_a_pause_is_a_problem(doctor, receiver, protocol):
    receiver.pauses = [30]
    status, out = doctor(**receiver.settings(protocol))
    assert status == 1 and "asks senders to wait 30 s" in out


def test_settings_without_effect_are_problems(doctor):
    status, out = doctor(
        OTEL_TRACES_EXPORTER="none", OTEL_GPU_TRACES_DIR="t", OTEL_GPU_TRACE_DIR_MAX_BYTES=1000
    )
    assert status == 1
    assert (
        "Did you mean OTEL_GPU_TRACE_DIR?" in out
        and "MAX_BYTES is ignored: OTEL_GPU_TRACE_DIR is not set" in out
    )


def test_it_says_when_spans_are_not_delivered_on_sigterm(doctor):
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert "off: the signal is ignored" in doctor(OTEL_TRACES_EXPORTER="none")[1]
    finally:
        signal.signal(signal.SIGTERM, before)
    assert "off, by OTEL_GPU_SIGTERM" in doctor(OTEL_GPU_SIGTERM="false")[1]


def test_a_bad_setting_and_a_bad_folder_are_problems(doctor, tmp_path):
    (tmp_path / "file").touch()
    status, out = doctor(OTEL_GPU_TRACE_DIR=tmp_path / "file" / "traces", OTEL_GPU_TIMELINE="\x1b[2J")
    assert status == 1
    assert "it must be auto, always or off" in out and "Correct OTEL_GPU_TRACE_DIR" in out
    assert "\x1b" not in out
