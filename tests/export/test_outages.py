import re

import pytest

from tests.support.backends import free_address, poll

SPANS = """
    import gc
    gc.disable()  # a long collection would be one more span
    otel_gpu.configure()
    for _ in range(25):
        with otel_gpu.span("work"):
            pass
"""


@pytest.mark.parametrize("answer", ["refuse", "hang", 429, 503])
def test_a_failing_collector_gets_one_warning_and_does_not_hold_the_exit(
    programs, receiver, protocol, answer, no_records
):
    settings = receiver.settings(protocol)
    receiver.answer = answer
    if answer == "refuse":
        settings["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{free_address()}"
    # Left to itself, the exporter would try for an hour.
    process = programs.start(
        SPANS, **settings, OTEL_GPU_EXIT_TIMEOUT=0.7, OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000
    )
    (line,) = programs.finish(process, timeout=25).err.splitlines()
    assert line.startswith("otel_gpu: 25 spans lost")
    assert settings["OTEL_EXPORTER_OTLP_ENDPOINT"] in line


def test_export_resumes_when_the_collector_returns(programs, receiver, protocol, no_records):
    receiver.answer = 503
    code = """
        otel_gpu.configure()
        otel_gpu.span("lost")(os.getpid)()
        print(otel_gpu.flush(30))
        input()
        otel_gpu.span("delivered")(os.getpid)()
        print(otel_gpu.flush(30))
    """
    process = programs.start(code, **receiver.settings(protocol), OTEL_EXPORTER_OTLP_TIMEOUT=0.5)
    assert process.stdout.readline() == "False\n"
    receiver.answer = 200
    print(file=process.stdin, flush=True)
    result = programs.finish(process)
    assert (result.out, receiver.names) == ("True\n", ["delivered"])
    assert [line[:35] for line in result.err.splitlines()] == ["otel_gpu: 1 span lost: export faile"]


def test_a_hung_endpoint_holds_up_neither_the_caller_nor_the_trace_folder(programs, receiver):
    receiver.answer = "hang"
    settings = receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder}
    code = SPANS + "    input()" + SPANS + "    assert not otel_gpu.flush(0.5)"
    process = programs.start(code, **settings, OTEL_GPU_EXIT_TIMEOUT=1, OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000)
    poll(lambda: receiver.requests, bool, 30)
    print(file=process.stdin, flush=True)
    assert len(programs.finish(process, timeout=25).spans) == 50


def test_a_burst_of_ten_thousand_is_not_shed(programs, receiver, protocol):
    code = SPANS.replace("25", "10_000")
    assert programs.run(code, **receiver.settings(protocol), OTEL_GPU_EXIT_TIMEOUT=60).err == ""
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans) == 10_000


def test_what_a_full_queue_sheds_is_counted(programs, receiver, no_records):
    code = SPANS.replace("25", "3000")
    result = programs.run(
        code, **receiver.settings("http/protobuf"), OTEL_BSP_MAX_QUEUE_SIZE=5, OTEL_GPU_EXIT_TIMEOUT=60
    )
    (lost,) = re.findall(r"^otel_gpu: (\d+) spans lost: the export queue was full\.$", result.err, re.M)
    assert int(lost) + len(receiver.spans) == 3000


@pytest.mark.parametrize(("count", "text"), [(70_000, "''"), (1000, "str(number).rjust(200_000)")])
def test_spans_that_outrun_the_resolver_are_bounded_and_counted(programs, count, text):
    result = programs.run(
        f"""
        import gc, threading
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        gc.disable()  # a long collection would be one more span

        class Slow(SpanProcessor):
            ended, go = 0, threading.Event()
            def on_end(self, span):
                self.go.wait()
                Slow.ended += 1

        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(Slow())
        for number in range({count}):
            with otel_gpu.span("work", attributes={{"text": {text}}}):
                pass
        Slow.go.set()
        otel_gpu.flush(60)
        print(Slow.ended)
        """
    )
    (lost,) = re.findall(r"^otel_gpu: (\d+) spans lost: spans ended faster", result.err, re.M)
    assert int(lost) + result.value == count
    assert result.value <= (32_770 if count > 1000 else 128 * 2**20 // 200_000 + 1)
