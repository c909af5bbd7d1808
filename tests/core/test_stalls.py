import asyncio
import threading
import time

import pytest
import torch

from otel_gpu import span
from otel_gpu.testing import capture
from tests.support import gpu
from tests.support.backends import poll


def stalls(spans):
    return [s for s in spans if s.name == "otel_gpu.stall"]


def wait_for_stalls(spans, count):
    return poll(lambda: stalls(spans), lambda found: len(found) >= count, 30)


def test_a_stuck_span_is_reported_again_and_again_while_it_is_stuck(caplog, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with capture() as spans, span("stuck", warn_after=0.1, device="cpu") as stuck:
        first, _ = wait_for_stalls(spans, 2)[:2]
    assert first.parent == stuck.get_span_context()
    attributes = dict(first.attributes)
    assert "in wait_for_stalls" in attributes.pop("code.stacktrace")
    assert attributes == {
        "otel_gpu.role": "stall",
        "otel_gpu.stall.span": "stuck",
        "otel_gpu.stall.side": "host",
        "distributed.rank": 3,
    }
    assert caplog.text.count("span 'stuck' of rank 3 is stalled on the host") >= 2


def test_the_setting_covers_every_span_and_the_innermost_is_named(monkeypatch):
    monkeypatch.setenv("OTEL_GPU_WARN_AFTER", "0.2")
    with capture() as spans, span("outer", device="cpu"), span("inner", device="cpu"):
        found = wait_for_stalls(spans, 3)
    # The outer one is due a moment earlier, so it may have been reported by itself first.
    assert "inner" in {s.attributes["otel_gpu.stall.span"] for s in found}
    assert [s.attributes["otel_gpu.stall.span"] for s in found].count("outer") <= 1


def test_a_task_is_reported_with_its_own_stack():
    async def never_answers():
        await asyncio.Event().wait()

    @span("request", warn_after=0.1, device="cpu")
    async def stream():
        yield await never_answers()

    async def consume():
        await anext(stream())

    async def main(spans):
        task = asyncio.create_task(consume())
        await asyncio.to_thread(wait_for_stalls, spans, 1)
        task.cancel()

    with capture() as spans:
        asyncio.run(main(spans))
    assert "in never_answers" in stalls(spans)[0].attributes["code.stacktrace"]


def test_a_generator_that_waits_for_its_consumer_is_not_stalled():
    @span("tokens", warn_after=0.3, device="cpu")
    def tokens():
        yield

    with capture() as spans:
        for _ in tokens():
            with span("consumer", warn_after=0.5, device="cpu"):
                wait_for_stalls(spans, 1)
    assert {s.attributes["otel_gpu.stall.span"] for s in stalls(spans)} == {"consumer"}


def test_watching_many_spans_takes_no_more_threads():
    with capture():
        before = threading.active_count()
        blocks = [span(f"open {n}", warn_after=60, device="cpu") for n in range(50)]
        for block in blocks:
            block.__enter__()
        assert threading.active_count() == before
        for block in reversed(blocks):
            block.__exit__(None, None, None)


@pytest.mark.gpu
@pytest.mark.parametrize("host_waits", [False, True])
def test_gpu_work_that_goes_on_is_reported_as_the_gpus(host_waits):
    gpu.start()
    with capture() as spans:
        with span("kernel", warn_after=0.2):
            gpu.work(1000)
            if host_waits:
                torch.cuda.synchronize()
        wait_for_stalls(spans, 1)
    assert stalls(spans)[0].attributes["otel_gpu.stall.side"] == "gpu"


@pytest.mark.gpu
def test_a_slow_host_beside_an_idle_gpu_is_reported_as_the_hosts():
    gpu.start()
    with capture() as spans, span("loading", warn_after=0.1):
        time.sleep(0.1)
        wait_for_stalls(spans, 1)
    assert stalls(spans)[0].attributes["otel_gpu.stall.side"] == "host"


@pytest.mark.gpu
def test_work_on_a_stream_that_cannot_be_asked_is_not_called_the_hosts():
    gpu.start()
    with capture() as spans, torch.cuda.stream(torch.cuda.Stream()), span("kernel", warn_after=0.2):
        gpu.work(1000)
        wait_for_stalls(spans, 1)
    torch.cuda.synchronize()
    assert "otel_gpu.stall.side" not in stalls(spans)[0].attributes
