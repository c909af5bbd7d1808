from pathlib import Path

import pytest

from tests.support.programs import one

SCRIPT = Path(__file__).with_name("stress.py")


def stress(programs, *words, **settings):
    result = programs.finish(programs.launch(SCRIPT, *words, OTEL_GPU_TIMELINE="off", **settings))
    seen, spans = result.value, result.spans
    made, lost = set(seen.pop("made")), seen.pop("lost")
    assert seen == {"open": [], "current": False, "swallowed": 0, "adopted": 0}
    delivered = [int(span["span_id"], 16) for span in spans]
    assert len(delivered) == len(set(delivered))
    assert len(made) > 1000
    assert len(made) == len(made.intersection(delivered)) + lost
    assert not [span["name"] for span in spans if "otel_gpu.unfinished" in span["attributes"]]
    assert "Traceback" not in result.err
    return spans


@pytest.mark.parametrize("seed", range(3))
def test_no_mix_of_spans_and_interruptions_crashes_leaks_or_loses_one(programs, seed):
    stress(programs, seed, 400)


@pytest.mark.gpu
@pytest.mark.parametrize("native", [True, False])
def test_the_same_on_a_device_whose_figures_stay_right(programs, native):
    alone = one(stress(programs, 3, 300, "cuda", OTEL_GPU_NATIVE=native), "alone")["attributes"]
    assert alone["gpu.memory.peak_bytes"] - alone["gpu.memory.start_bytes"] == 1 << 20
    assert "gpu.overlapped" not in alone


@pytest.mark.gpu
def test_a_span_arrives_though_two_threads_close_it_at_once(programs):
    result = programs.run("""
        from otel_gpu._core import active
        otel_gpu.configure()
        gpu.start()
        with otel_gpu.span("work"):
            usage = active.current().gpu
            segment = usage.segment  # as the slower thread has read it
            gpu.work(1000)
        while not usage.waiting:
            time.sleep(0.01)
        usage.segment = segment
        usage.close_segment()
    """)
    assert "gpu.elapsed_ms" in one(result.spans, "work")["attributes"]
