import random
import time

import pytest
import torch

from otel_gpu import span
from otel_gpu._cuda.clock import Clock
from otel_gpu.testing import capture
from tests.support import gpu
from tests.support.programs import named

MS = 1_000_000


def bars(spans):
    return [s for s in spans if s.attributes.get("otel_gpu.timeline")]


def keep_time():
    """Gives the clock many chances of a close look, as a running program does."""
    for _ in range(40):
        with span("tick"):
            gpu.work(1)
        time.sleep(0.003)


@pytest.mark.gpu
def test_a_span_whose_work_runs_later_gets_a_child_where_the_gpu_ran_it(cuda):
    with capture() as spans:
        keep_time()
        gpu.work(150)
        with span("late") as late:
            gpu.work(100)
        with span("waited for"):
            torch.cuda.synchronize()
    (bar,) = [s for s in bars(spans) if not s.name.startswith("tick")]
    (parent,) = [s for s in spans if s.name == "late"]
    assert (bar.name, bar.parent) == ("late [cuda:0]", late.get_span_context())
    assert (bar.end_time - bar.start_time) / MS == pytest.approx(parent.attributes["gpu.elapsed_ms"], abs=1)
    assert 0 < parent.attributes["gpu.queue_ms"] <= (bar.start_time - parent.start_time) / MS + 0.001
    assert bar.start_time > parent.end_time


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "drawn"), [("always", True), ("off", False)])
def test_the_timeline_can_be_forced_or_switched_off(cuda, monkeypatch, mode, drawn):
    monkeypatch.setenv("OTEL_GPU_TIMELINE", mode)
    with capture() as spans:
        keep_time()
        with span("waited for"):
            gpu.work(5)
            torch.cuda.synchronize()
    assert ("waited for [cuda:0]" in [s.name for s in spans]) is drawn
    assert any("gpu.queue_ms" in s.attributes for s in spans) is drawn


@pytest.mark.simulator
def test_bars_end_within_a_millisecond_of_the_truth_on_a_drifting_device(programs):
    result = programs.run(
        """
        otel_gpu.configure()
        gpu.start()
        offset = max(time.time_ns() - time.monotonic_ns() for _ in range(100))
        ends = []
        for _ in range(60):
            gpu.work(20)
            with otel_gpu.span("kernel"):
                gpu.work(30)
            ends.append(cudasim.busy_until() + offset)
            torch.cuda.synchronize()
        print(ends)
        """,
        CUDASIM_DRIFT_PPM=50,
        OTEL_GPU_TIMELINE="always",
    )
    truth = {s["span_id"]: end for s, end in zip(named(result.spans, "kernel"), result.value, strict=True)}
    errors = [abs(bar["end"] - truth[bar["parent_id"]]) for bar in named(result.spans, "kernel [cuda:0]")]
    assert len(errors) > 30
    assert max(errors) < MS


@pytest.mark.parametrize("drift", [50e-6, -50e-6])
def test_the_clock_holds_for_ten_hours(drift):
    """Events at random, some watched closely, against a device clock whose truth is known."""
    rng, clock = random.Random(1), Clock()
    wall, placed, starts = 1_800_000_000 * 10**9, 0, []
    origin = wall
    while wall < origin + 10 * 3600 * 10**9:
        wall += int(rng.choice([0.01, 0.3, 5]) * rng.random() * 1e9)
        at = int((wall - origin) * (1 + drift))
        before, after = (
            (150_000, 150_000) if wall >= clock.stale_from else (rng.choice([20_000, 20 * MS]), 20 * MS)
        )
        earliest = wall - rng.randrange(before)
        clock.observe(at, earliest, wall + rng.randrange(after))
        assert abs(clock.place(at, earliest) - wall) < MS
        placed += 1
        starts.append((at, wall))
    assert placed > 10_000
    for at, wall in starts[-5000::50]:  # the starts of spans that were open for up to an hour
        assert abs(clock.place(at, 0) - wall) < MS


def test_the_clock_places_nothing_from_loose_bounds_and_recovers_when_the_time_is_set():
    clock = Clock()
    clock.observe(0, 100 * MS, 105 * MS)
    assert clock.place(0, 100 * MS) is None
    clock.observe(10 * MS, 112 * MS, 112 * MS + 200_000)
    assert clock.place(10 * MS, 0) == 112 * MS
    clock.observe(20 * MS, 9000 * MS, 9000 * MS + 200_000)
    assert clock.place(20 * MS, 0) == 9000 * MS


def test_a_clock_that_cannot_get_close_bounds_asks_less_often_but_keeps_asking():
    clock, asked = Clock(), []
    for now in range(10**12, 10**12 + 10_000 * MS, MS):
        if now >= clock.stale_from:
            asked.append(now)
            clock.note_reading(now)
            clock.observe(now, now - 2 * MS, now)
    assert asked[:8] == [10**12 + n * MS for n in range(8)]
    assert 40 <= len(asked) <= 50
