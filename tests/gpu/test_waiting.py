"""No thread of the program's waits for a lock, or is misled by a clock, because of the library."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx

from otel_gpu import span
from otel_gpu._cuda import discovery
from otel_gpu._cuda.pending import PendingEvent, take_done
from otel_gpu.testing import capture
from tests.support import gpu
from tests.support.programs import named, one

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("native", [True, False])
def test_python_runs_on_while_the_drivers_lock_or_the_allocators_is_held(programs, native):
    result = programs.run(
        """
        import threading
        otel_gpu.configure()
        gpu.start()
        def ticks_during(action, *args, each=lambda: None):
            (thread := threading.Thread(target=action, args=args)).start()
            time.sleep(0.3)
            count = 0
            while thread.is_alive():
                each()
                time.sleep(0.01)
                count += 1
            return count

        with otel_gpu.span("pending", warn_after=0.5):
            gpu.work(1000)
        driver = ticks_during(cudasim.hold_driver_lock, 2000)
        gpu.allocate(256)
        gpu.work(2000)
        allocator = ticks_during(torch.cuda.empty_cache, each=otel_gpu.span("meanwhile")(os.getpid))
        otel_gpu.span("after")(gpu.allocate)(4)
        print([driver, allocator])
        """,
        OTEL_GPU_NATIVE=native,
    )
    assert min(result.value) > 10
    spans = result.spans
    assert one(spans, "pending")["attributes"]["gpu.elapsed_ms"] >= 1000
    assert len(named(spans, "otel_gpu.stall")) > 1  # also while the resolver was stuck in the driver
    assert "gpu.memory.peak_bytes" not in named(spans, "meanwhile")[0]["attributes"]
    assert one(spans, "after")["attributes"]["gpu.memory.peak_bytes"] == 4 << 20


def test_the_null_stream_needs_a_context_and_the_library_never_asks_about_it(programs):
    result = programs.run("""
        import ctypes
        from concurrent.futures import ThreadPoolExecutor
        from otel_gpu._cuda import driver
        gpu.start()
        def ask():
            error = driver.library().cuStreamIsCapturing(None, ctypes.byref(ctypes.c_int()))
            return [error, driver.is_capturing(0)]
        print(json.dumps([ask(), ThreadPoolExecutor().submit(ask).result()]))
    """)
    assert result.value == [[0, False], [201, False]]


def test_a_step_of_the_wall_clock_changes_no_duration_and_later_spans_follow_it(programs):
    code = """
        import time
        real, offset = time.time_ns, 0
        time.time_ns = lambda: real() + offset
        import json, otel_gpu
        from opentelemetry import trace
        from tests.support import gpu
        otel_gpu.configure()
        gpu.start()
        lengths = []
        for seconds in (5, -5, 3600):
            start = time.monotonic()
            with trace.get_tracer("other").start_as_current_span(f"theirs {seconds}"), otel_gpu.span(str(seconds)):
                gpu.work(300)
                offset += seconds * 10**9
                time.sleep(0.1)
            lengths.append((time.monotonic() - start) * 1e3)
            assert otel_gpu.flush(30)
        print(lengths)
    """
    result = programs.finish(programs.launch(programs.write(code, prelude=False)))
    for seconds, length in zip((5, -5, 3600), result.value, strict=True):
        span = one(result.spans, str(seconds))
        assert 100 <= (span["end"] - span["start"]) / 1e6 <= length
        assert 299 < span["attributes"]["gpu.elapsed_ms"] < 300 + length
        assert span["start"] == approx(one(result.spans, f"theirs {seconds}")["start"], abs=length * 1e6)


@pytest.mark.usefixtures("cuda", "either_path")
def test_an_event_is_not_taken_for_done_because_one_behind_it_in_the_queue_is():
    """Two threads on one stream can hand their events over in the other order than they recorded them."""
    with capture(), span("first use"):
        device = discovery.find_device(0)
    early, late = PendingEvent(), PendingEvent()
    early.record(device.stream(None), device.event())
    early.event.synchronize()
    gpu.work(1000)
    late.record(device.stream(None), device.event())
    waiting = deque([late, early])
    with ThreadPoolExecutor(1) as resolver:
        assert resolver.submit(take_done, device, waiting, 10**12, False).result()[0] == []
        torch.cuda.synchronize()
        assert resolver.submit(take_done, device, waiting, 10**12, False).result()[0] == [late, early]
    assert late.unmeasured is None
