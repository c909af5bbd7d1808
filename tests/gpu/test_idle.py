import time

import pytest
import torch

from otel_gpu import span
from otel_gpu._cuda.devices import devices
from otel_gpu._cuda.native import Samples
from otel_gpu.testing import capture
from tests.support import gpu
from tests.support.programs import one

MS = 1_000_000


@pytest.fixture
def sampled(cuda, helper, monkeypatch):
    monkeypatch.setenv("OTEL_GPU_IDLE", "true")
    devices.pop(0, None)  # it may have been first used before the helper was built


def idle_share(work, **options):
    """A machine that is too busy to sample gives no figure, never a wrong one, so this takes those that came."""
    with capture() as spans:
        for _ in range(5):
            with span("work", **options):
                work()
            torch.cuda.synchronize()
    figures = [each.attributes for each in spans if each.name == "work"]
    return [(each["gpu.idle_ms"], each["gpu.elapsed_ms"]) for each in figures if "gpu.idle_ms" in each]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pieces", "gpu_ms", "host_ms"),
    [(1, 200, 0), (1, 200, 150), (1, 2, 200), (20, 5, 10)],
    ids=["queued at once", "busy", "starved", "half"],
)
def test_idle_time_is_the_gpu_time_less_the_kernels(sampled, pieces, gpu_ms, host_ms):
    def work():
        for _ in range(pieces):
            gpu.work(gpu_ms)
            time.sleep(host_ms / 1000)

    figures = idle_share(work)
    assert figures
    for idle, elapsed in figures:
        assert idle == pytest.approx(elapsed - pieces * gpu_ms, abs=0.1 * elapsed)


@pytest.mark.gpu
def test_the_sparser_samples_of_a_long_span_serve_it_and_a_short_one_that_follows(sampled):
    def half_busy(pieces):
        for _ in range(pieces):
            gpu.work(10)
            time.sleep(0.02)

    with capture() as spans:
        for _ in range(3):
            with span("long"):
                half_busy(40)
                span("short")(half_busy)(5)
    for name, busy_ms in (("long", 450), ("short", 50)):
        figures = [s.attributes for s in spans if s.name == name and "gpu.idle_ms" in s.attributes]
        assert figures
        for each in figures:
            elapsed = each["gpu.elapsed_ms"]
            assert each["gpu.idle_ms"] == pytest.approx(elapsed - busy_ms, abs=0.1 * elapsed)


@pytest.mark.gpu
def test_there_is_none_for_a_short_span_another_stream_or_by_default(sampled, monkeypatch):
    assert idle_share(lambda: None) == []
    assert idle_share(lambda: time.sleep(0.06), stream=torch.cuda.Stream()) == []
    monkeypatch.delenv("OTEL_GPU_IDLE")
    assert idle_share(lambda: gpu.work(60)) == []


def each_ms(open_ms, number, idle, variance=0):
    return Samples(open_ms * MS, number * MS, idle * MS, number * 1000**2, variance * 1000**2)


def test_samples_that_leave_a_gap_say_nothing():
    assert each_ms(200, 200, 50).idle_ms(200) == 50
    assert each_ms(200, 150, 50).idle_ms(200) is None
    assert each_ms(10, 10, 5).idle_ms(10) is None
    assert Samples(MS // 2).idle_ms(200) == 0


def test_a_stream_that_flickers_takes_more_samples_than_a_steady_one():
    assert each_ms(60, 60, 30).idle_ms(60) == 30
    assert each_ms(60, 60, 30, variance=15).idle_ms(60) is None
    assert each_ms(160, 160, 80, variance=80).idle_ms(160) == 80


@pytest.mark.simulator
def test_a_stream_that_flickers_faster_than_the_samples_has_no_figure_from_few_of_them(sampled):
    def lengths_with_a_figure(work):
        return [elapsed for _, elapsed in idle_share(work)]

    # On a busy machine a span can take far longer, and is then steady for the most part.
    assert len([ms for ms in lengths_with_a_figure(lambda: gpu.flicker(0.055)) if ms < 65]) <= 1
    assert lengths_with_a_figure(lambda: time.sleep(0.09))
    figures = idle_share(lambda: gpu.flicker(0.6))
    assert figures
    for idle, elapsed in figures:
        assert idle == pytest.approx(elapsed - 300, abs=0.1 * elapsed)


@pytest.mark.simulator
def test_the_sampler_rests_between_spans_and_survives_captures_forks_and_exit(programs, helper):
    result = programs.run(
        """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        otel_gpu.configure()
        gpu.start()
        def queries_during(wait):
            before = cudasim.calls("cudaStreamQuery")
            wait(0.2)
            return cudasim.calls("cudaStreamQuery") - before

        inside = queries_during(otel_gpu.span("open")(time.sleep))
        time.sleep(0.1)
        outside = queries_during(time.sleep)
        with otel_gpu.span("around"):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                gpu.work(1)
                time.sleep(0.1)
            graph.replay()
            if (child := os.fork()) == 0:
                otel_gpu.span("child")(time.sleep)(0.01)
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        threading.Thread(target=otel_gpu.span("at exit")(time.sleep), args=[60], daemon=True).start()
        time.sleep(0.1)
        print([inside, outside])
        """,
        OTEL_GPU_IDLE="true",
    )
    assert result.value[0] > 10
    assert result.value[1] == 0
    assert one(result.spans, "child")["attributes"]["gpu.unmeasured"] == "forked"
    assert result.err == ""


@pytest.mark.gpu
@pytest.mark.usefixtures("helper")  # the advice is another where this torch can have none
def test_without_the_helper_the_setting_is_not_ignored_silently(programs):
    code = "otel_gpu.configure(); gpu.start(); otel_gpu.span('work')(gpu.work)(100)"
    result = programs.run(code, OTEL_GPU_IDLE="true", XDG_CACHE_HOME=programs.home)
    (warning,) = result.warnings
    assert "OTEL_GPU_IDLE has no effect" in warning
    assert "otel-gpu native build" in warning
    assert "gpu.idle_ms" not in one(result.spans, "work")["attributes"]
    assert not (programs.home / "otel-gpu").exists()  # a traced program compiles nothing


@pytest.mark.gpu
def test_work_on_another_stream_is_not_idle_time(sampled):
    def work():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            gpu.work(100)
        side.synchronize()

    assert idle_share(work) == []
