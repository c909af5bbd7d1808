"""PyTorch's profiler. One program runs every case, each in a session of its own, since importing torch is slow."""

import json
from collections import Counter

import pytest

from otel_gpu.profiling._recorders import kineto
from tests import cudasim
from tests.profiling.conftest import Profiled
from tests.support.programs import Programs, one

CASES = """
import contextlib, multiprocessing, torch

x = torch.ones(64, 64)

@contextlib.contextmanager
def session(name, profiler="torch"):
    profiling.start(name, profiler=profiler)
    yield
    profiling.stop()
    assert not torch.autograd._profiler_enabled() and not torch.autograd.profiler._is_profiler_enabled

with session("labels"), otel_gpu.span('say "hi"'):
    for _ in range(3):
        with otel_gpu.span("layer"):
            torch.mm(x, x)
    x.sin()

async def steps(operator):
    with torch.profiler.record_function("across awaits"):
        for _ in range(3):
            operator(x)
            await asyncio.sleep(0.001)
    await asyncio.to_thread(torch.tanh if operator is torch.sin else torch.exp, x)

async def together():
    await asyncio.gather(otel_gpu.span("a")(steps)(torch.sin), otel_gpu.span("b")(steps)(torch.cos))

with session("tasks"):
    asyncio.run(together())

@otel_gpu.span
def tokens():
    with otel_gpu.span("decode"):
        for _ in range(2):
            yield x.sin()

with session("generator"):
    stream = tokens()
    next(stream).cos()
    thread = threading.Thread(target=lambda: [token.cos() for token in stream])
    thread.start()
    thread.join()

@contextlib.contextmanager
def own():
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        yield
        x.cos()
    assert "aten::cos" in [event.key for event in profile.key_averages()]

def profile_elsewhere():
    with own():
        pass
    elsewhere.append("worked")

elsewhere = []
with session("own"):
    with own(), otel_gpu.span("theirs first"):
        x.sin()
    with otel_gpu.span("ours first"), own():
        x.sin()
    with otel_gpu.span("theirs on another thread"):
        threading.Thread(target=profile_elsewhere).start()
        until(lambda: elsewhere)
    with otel_gpu.span("alone"):
        x.sin()

def child():
    assert not torch.autograd.profiler._is_profiler_enabled
    x.cos()

with session("fork"), otel_gpu.span("parent"):
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    x.sin()
assert process.exitcode == 0

def backward(hook):
    weight = torch.ones(3, requires_grad=True)
    weight.register_hook(hook)
    weight.sin().sum().backward()

def opens_a_span(gradient):
    with otel_gpu.span("opens inside"):
        pass

with session("autograd"):
    backward(opens_a_span)
    with otel_gpu.span("ends inside") as span:
        backward(lambda gradient: span.end())
        x.tanh()

graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph

@torch.compile(backend=backend)
def compiled(x):
    x = x.sin()
    torch._dynamo.graph_break()
    with torch.profiler.record_function("inside"):
        return x.cos()

expected = compiled(x)
frames = dict(torch._dynamo.utils.counters["frames"])
for profiler in ("torch", "cprofile", "pyinstrument"):
    with session(f"compiled {profiler}", profiler), otel_gpu.span("compiled"):
        for _ in range(200):
            assert torch.equal(compiled(x), expected)
assert len(graphs) == 2 and torch._dynamo.utils.counters["frames"] == frames

with session("scheduled"):
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profile:
        for _ in range(3):
            with otel_gpu.span("step"):
                x.cos()
            profile.step()
    assert "aten::cos" in [event.key for event in profile.key_averages()]
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    profiled = Profiled(Programs(tmp_path_factory.mktemp("torch"), with_gpu=False), None)
    assert not profiled.run(CASES).warnings
    return profiled


def test_operators_are_counted_under_our_span_names(cases):
    (report,) = cases.session("labels").reports
    rows = cases.rows(report)
    assert [(rows[name].where, rows[name].calls) for name in ('say "hi"', "layer", "aten::mm")] == [
        ("span", 1),
        ("span", 3),
        ("operator", 3),
    ]
    assert rows['say "hi"'].total_ms > rows["layer"].total_ms > rows["aten::mm"].total_ms
    assert sum(row.self_ms for row in rows.values()) == pytest.approx(rows['say "hi"'].total_ms, rel=0.01)
    events = json.loads(report.files["trace.json"].read_text())["traceEvents"]
    layers = [event for event in events if event["name"] == "layer"]
    for layer, product in zip(
        layers, (event for event in events if event["name"] == "aten::mm"), strict=True
    ):
        assert layer["ts"] <= product["ts"] <= layer["ts"] + layer["dur"]
    assert len(layers) == 3


def test_a_task_has_its_own_operators_and_its_pools_and_a_second_is_skipped(cases):
    rows = cases.tables("tasks")["a"]
    assert (rows["a"].calls, rows["aten::sin"].calls, rows["aten::tanh"].calls) == (1, 3, 1)
    assert not rows.keys() & {"aten::cos", "aten::exp"}
    assert cases.session("tasks").skipped == {"busy": 1}


def test_a_generator_is_followed_across_threads(cases):
    rows = cases.tables("generator")["tokens"]
    assert (rows["decode"].calls, rows["aten::sin"].calls) == (1, 2)
    assert "aten::cos" not in rows


def test_the_programs_own_profiler_wins(cases):
    assert cases.tables("own").keys() == {"alone"}
    assert cases.session("own").skipped == cases.session("scheduled").skipped == {"own_profiler": 3}


def test_a_fork_does_not_spoil_the_report(cases):
    assert cases.tables("fork")["parent"].keys() & {"aten::sin", "aten::cos"} == {"aten::sin"}


def test_the_profiler_neither_starts_nor_stops_inside_autograd(cases):
    assert cases.session("autograd").skipped == {"busy": 1}
    rows = cases.tables("autograd")["ends inside"]
    assert "SinBackward0" in rows and "aten::tanh" not in rows


def test_compiled_code_is_profiled_without_a_recompile(cases):
    assert cases.tables("compiled torch")["compiled"]["aten::sin"].calls == 200
    assert cases.tables("compiled cprofile")["compiled"]["compiled"].calls >= 200
    assert "compiled" in cases.tables("compiled pyinstrument")["compiled"]


@pytest.mark.gpu
def test_a_span_on_the_gpu_keeps_its_measurements(profiled):
    result = profiled.run("""
        if not cudasim.has_real_gpu():  # CUPTI crashes on the simulated runtime, with or without us
            torch.autograd._supported_activities = lambda: {torch.profiler.ProfilerActivity.CPU}
        gpu.start()
        with otel_gpu.span("first"):
            gpu.work(1)
        profiling.start(profiler="torch")
        with otel_gpu.span("on the gpu"):
            block = gpu.allocate(8)
            gpu.work(20)
        """)
    (report,) = profiled.session().reports
    attributes = one(result.spans, "on the gpu")["attributes"]
    assert attributes["otel_gpu.profile.id"] == report.id
    assert attributes["gpu.elapsed_ms"] > 15 and attributes["gpu.memory.peak_bytes"] >= 8 * 2**20
    assert "aten::empty" in profiled.rows(report)
    kernels = [row for row in profiled.rows(report).values() if row.where == "kernel"]
    assert len(kernels) == cudasim.has_real_gpu()


def test_a_process_without_torch_is_not_made_to_import_it(profiled):
    profiled.run("""
        profiling.start(profiler="torch")
        with otel_gpu.span("plain"):
            pass
        assert profiling.stop().skipped == {"unavailable": 1} and "torch" not in sys.modules
        """)


def test_kernels_count_for_what_launched_them_and_other_threads_kernels_are_left_out():
    def event(cat, name, tid, ts, dur, **args):
        return {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args}

    events = [
        event("user_annotation", "label", 10, 0, 1000),
        event("cpu_op", "aten::mm", 10, 100, 400),
        event("cuda_runtime", "cudaLaunchKernel", 10, 200, 100, correlation=1),
        event("kernel", "gemm", 7, 400, 5000, correlation=1),
        event("cuda_runtime", "cudaLaunchKernel", 11, 200, 100, correlation=2),
        event("kernel", "another thread's", 7, 5400, 9000, correlation=2),
    ]
    trace = kineto.join([{"traceEvents": events}], {"label": "step"})
    rows = kineto.rows(trace["traceEvents"], Counter(["step"]))
    assert {row.name: (row.calls, row.self_ms, row.total_ms, row.gpu_ms) for row in rows} == {
        "step": pytest.approx((1, 0.6, 1.0, 5.0)),
        "aten::mm": pytest.approx((1, 0.3, 0.4, 5.0)),
        "cudaLaunchKernel": pytest.approx((1, 0.1, 0.1, 5.0)),
        "gemm": (1, None, None, 5.0),
    }
