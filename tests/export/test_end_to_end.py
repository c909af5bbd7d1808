"""A traced program, the real Collector and the real Jaeger, with the repository's own configuration."""

import pytest
from pytest import approx

from tests.support.backends import poll
from tests.support.programs import named, one


@pytest.fixture
def export(stack, protocol, request):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": stack.grpc_endpoint if protocol == "grpc" else stack.http_endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_SERVICE_NAME": request.node.name,
        "OTEL_GPU_TRACE_DIR": None,
        "OTEL_GPU_EXIT_TIMEOUT": 60,
    }


@pytest.mark.gpu
def test_cuda_time_peak_memory_and_rank_reach_jaeger(programs, stack, export):
    code = """
        @otel_gpu.span
        def generate():
            gpu.allocate(256)
            gpu.work(100)

        otel_gpu.configure()
        gpu.start()
        for _ in range(50):  # lets the timeline's clock settle
            otel_gpu.span("tick")(gpu.work)(1)
            time.sleep(0.003)
        gpu.work(200)
        generate()
    """
    assert programs.run(code, **export, RANK=5, LOCAL_RANK=1, WORLD_SIZE=8).err == ""
    spans = poll(lambda: stack.spans(export["OTEL_SERVICE_NAME"], 52), lambda got: named(got, "generate"), 30)
    attributes = one(spans, "generate")["attributes"]
    assert attributes["gpu.elapsed_ms"] == approx(100, rel=0.05)
    assert attributes["gpu.memory.peak_bytes"] == 256 * 2**20
    assert [attributes[f"distributed.{name}"] for name in ("rank", "local_rank", "world_size")] == [5, 1, 8]
    bar = one(spans, "generate [cuda:0]")
    assert bar["start"] > one(spans, "generate")["end"]
    assert not [key for key in bar["attributes"] if "warning" in key]


def test_values_that_break_jaeger_or_a_batch_arrive_as_text(programs, stack, export):
    code = """
        from opentelemetry import trace
        otel_gpu.configure()
        odd = {"nan": float("nan"), "infinite": [float("inf")], "big": 2**70, "broken": "\\ud800"}
        with otel_gpu.span("ours", attributes=odd):
            with trace.get_tracer("another.library").start_as_current_span("theirs", attributes=odd) as theirs:
                theirs.add_event("event", odd)
    """
    programs.run(code, **export)
    spans = stack.spans(export["OTEL_SERVICE_NAME"], 2)
    for span in spans:
        assert [span["attributes"][key] for key in ("nan", "big", "broken")] == ["NaN", str(2**70), "\\ud800"]
    assert len(stack.ui_trace(spans[0]["trace_id"])["spans"]) == 2


def test_ten_megabytes_of_long_texts_and_stack_traces_arrive(programs, stack, export):
    code = """
        otel_gpu.configure()
        for number in range(40):
            try:
                with otel_gpu.span("long", attributes={"prompt": os.urandom(100_000).hex()}):
                    raise ValueError(os.urandom(15_000).hex())
            except ValueError:
                pass
        with otel_gpu.span("huge") as huge:
            huge.set_attributes({str(number): "x" * 1_000_000 for number in range(10)})
    """
    assert programs.run(code, **export).err == ""
    spans = stack.spans(export["OTEL_SERVICE_NAME"], 41)
    assert [len(span["attributes"]["prompt"]) for span in named(spans, "long")] == [200_000] * 40
    assert one(spans, "huge")["attributes"]["9"].startswith("x")


@pytest.mark.gpu
def test_the_demo_prints_its_trace_and_exports_it(programs, stack):
    out = programs.command(
        "demo", OTEL_EXPORTER_OTLP_ENDPOINT=stack.http_endpoint, OTEL_GPU_TRACE_DIR=None
    ).out
    forward = named(stack.spans("otel-gpu-demo", 15), "forward")[0]
    assert forward["attributes"]["gpu.elapsed_ms"] > 0
    assert forward["trace_id"] in out
    assert "MiB" in next(line for line in out.splitlines() if "─ forward" in line)
