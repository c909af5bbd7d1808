"""Endpoints that take less than they were sent, ask for a pause, or don't answer."""

import email.utils
import math
import subprocess
import time

import pytest

from otel_gpu._config import standard
from otel_gpu._export import otlp, over_http
from tests.support.backends import poll

TEN_SPANS = """
    from otel_gpu._core import losses
    otel_gpu.configure()
    for number in range(10):
        otel_gpu.span(str(number))(os.getpid)()
"""
REPORT = "    print(json.dumps([otel_gpu.flush(60), {k: n for k, n in losses.totals().items() if n}]))"


def test_rejected_spans_are_counted_and_the_message_is_shown(programs, receiver, protocol, no_records):
    receiver.rejects, receiver.message = lambda span: int(span.name) % 2, "too old\n\x1b[2J"
    result = programs.run(TEN_SPANS + REPORT, **receiver.settings(protocol))
    assert (result.value, receiver.names) == ([False, {"rejected": 5}], list("02468"))
    (line,) = result.err.splitlines()
    assert (
        line.startswith("otel_gpu: 5 spans lost: the endpoint rejected them.")
        and "too old\\n\\x1b[2J" in line
    )


def test_a_request_that_is_too_large_is_split_and_only_a_span_that_never_fits_is_lost(
    programs, receiver, protocol, no_records
):
    receiver.max_bytes = 20_000
    code = """
    from otel_gpu._core import losses
    otel_gpu.configure()
    for number in range(40):
        with otel_gpu.span(str(number)) as span:
            span.set_attribute("text", "x" * (30_000 if number == 7 else 3000))
"""
    result = programs.run(code + REPORT, **receiver.settings(protocol))
    assert result.value == [False, {"export_failed": 1}]
    assert receiver.names == [str(number) for number in range(40) if number != 7]
    assert ("RESOURCE_EXHAUSTED" if protocol == "grpc" else "HTTP 413") in result.err


def test_a_warning_from_the_endpoint_is_shown_and_loses_nothing(programs, receiver):
    receiver.message = "this path is deprecated"
    result = programs.run(TEN_SPANS + REPORT, **receiver.settings("http/protobuf"))
    assert result.value == [True, {}]
    assert [line.partition("warns: ")[2] for line in result.err.splitlines()] == [receiver.message]


def test_a_pause_longer_than_the_timeout_keeps_the_batch_and_no_flush_cuts_it_short(
    programs, receiver, protocol
):
    receiver.pauses = [2]
    code = TEN_SPANS + "    while not otel_gpu.flush(0.05): pass\n" + REPORT
    result = programs.run(code, **receiver.settings(protocol), OTEL_EXPORTER_OTLP_TIMEOUT=1.5)
    assert (result.value, receiver.names, result.err) == ([True, {}], list("0123456789"), "")
    assert receiver.times[1] - receiver.times[0] >= 2


@pytest.mark.parametrize("trouble", ["hang", "pause"])
def test_flush_and_exit_keep_their_deadlines(programs, receiver, protocol, trouble, no_records):
    receiver.answer, receiver.pauses = ("hang", []) if trouble == "hang" else (200, [600])
    code = TEN_SPANS + "    print(otel_gpu.flush(0.2)); sys.stdin.read(); print(otel_gpu.flush(0.2))"
    settings = receiver.settings(protocol) | {"OTEL_EXPORTER_OTLP_TIMEOUT": 0, "OTEL_GPU_EXIT_TIMEOUT": 0.5}
    process = programs.start(code, **settings)
    assert poll(lambda: receiver.requests, bool, 60)
    result = programs.finish(process, timeout=30)  # which closes its input
    assert (result.out, len(receiver.requests)) == ("False\nFalse\n", 1)
    (line,) = result.err.splitlines()
    assert line.startswith("otel_gpu: 10 spans lost: time ran out at exit.")
    assert ("wait 600 s" if trouble == "pause" else "no answer") in line


def test_a_step_of_the_wall_clock_does_not_end_the_retries(programs, receiver, protocol):
    receiver.answer = 503
    clock = "    import itertools; time.time = itertools.count(time.time(), 3600).__next__\n"
    process = programs.start(
        clock + TEN_SPANS + REPORT, **receiver.settings(protocol), OTEL_EXPORTER_OTLP_TIMEOUT=60
    )
    assert poll(lambda: len(receiver.requests), lambda count: count > 1, 60)
    receiver.answer = 200
    assert programs.finish(process).value == [True, {}]


def test_retry_after_is_seconds_or_a_date_on_the_servers_clock():
    def pause(value, **more):
        return over_http._retry_after({"Retry-After": value, **more})

    assert [pause(text) for text in (" 30", "1.5", "soon", "-1", "nan", "")] == [
        30,
        1.5,
        None,
        None,
        None,
        None,
    ]
    assert pause("Sun, 06 Nov 1994 08:50:07 GMT", Date="Sun, 06 Nov 1994 08:49:37 GMT") == 30
    assert 3000 < pause(email.utils.formatdate(time.time() + 3600, usegmt=True)) <= 3600


def test_a_timeout_of_zero_is_no_limit(monkeypatch, caplog):
    assert otlp.timeout("traces") == 10
    for name in ("OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_METRIC_EXPORT_TIMEOUT", "OTEL_BSP_EXPORT_TIMEOUT"):
        monkeypatch.setenv(name, "0")
    assert otlp.timeout("traces") == otlp.timeout("metrics") == standard.METRIC_TIMEOUT_MS.read() == math.inf
    monkeypatch.setenv("OTEL_BSP_EXPORT_TIMEOUT", "2500")
    assert (otlp.timeout("traces"), caplog.messages) == (2.5, [])


def test_spans_and_metrics_arrive_with_no_limit(programs, receiver):
    zeros = dict.fromkeys(
        ["OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_METRIC_EXPORT_TIMEOUT", "OTEL_BSP_EXPORT_TIMEOUT"], 0
    )
    result = programs.run(
        TEN_SPANS + REPORT, **receiver.settings("http/protobuf"), **zeros, OTEL_METRICS_EXPORTER="otlp"
    )
    assert (result.value, result.err) == ([True, {}], "")
    assert {path for path, _ in receiver.requests} == {"/v1/traces", "/v1/metrics"}


def test_a_token_that_the_endpoint_quotes_is_not_printed(programs, receiver, protocol):
    receiver.rejects, receiver.message = bool, "x" * 280 + " refused hush-hush-hush-hush"
    result = programs.run(
        "otel_gpu.configure(); otel_gpu.span('work')(os.getpid)()",
        **receiver.settings(protocol),
        OTEL_EXPORTER_OTLP_HEADERS="authorization=Bearer%20hush-hush-hush-hush",
    )
    assert "refused ***" in result.err and "hush" not in result.err


def test_an_encrypted_key_is_named_and_nothing_asks_for_its_pass_phrase(
    programs, receiver, protocol, certificate
):
    key = programs.home / "encrypted.pem"
    subprocess.run(
        ["openssl", "pkey", "-in", certificate[1], "-aes128", "-passout", "pass:hush", "-out", key],
        check=True,
    )
    result = programs.run(
        "otel_gpu.configure(); otel_gpu.span('work')(os.getpid)()",
        **receiver.settings(protocol, certificate),
        OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=certificate[0],
        OTEL_EXPORTER_OTLP_CLIENT_KEY=key,
    )
    assert (
        "export failed" in result.err and "key is encrypted" in result.err and "Enter PEM" not in result.err
    )


def test_no_connection_stays_open_while_no_spans_come(programs, receiver):
    code = """
        from pathlib import Path
        def sockets():
            return sum(each.is_socket() for each in Path("/proc/self/fd").iterdir())
        before = sockets()
        otel_gpu.configure()
        for name in "first", "second":
            otel_gpu.span(name)(os.getpid)()
            otel_gpu.flush(60)
            deadline = time.monotonic() + 60
            while sockets() > before:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    """
    assert programs.run(code, **receiver.settings("grpc"), OTEL_GPU_DISABLE="process").err == ""
    assert receiver.names == ["first", "second"]
