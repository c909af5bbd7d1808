"""What the engines share, with no engine. tests/engines has the real ones."""

import pytest

from tests.support.programs import named, spans_in

STEPS = """
from otel_gpu._instrumentation.libraries import engines
otel_gpu.configure()
gpu.start()
steps, link = engines.Steps(), (1).to_bytes(16, "big") + (2).to_bytes(8, "big")

def step(number, ms, mib=1, prefill=0):
    steps.begin((number, link, (prefill, 4, 0, 0.5, 4, 0), link), 0)
    gpu.allocate(mib)
    gpu.work(ms)
    steps.end()
"""


@pytest.mark.gpu
def test_ordinary_steps_are_folded_with_their_gpu_time_and_peak(programs):
    code = """
step(1, 80, mib=30, prefill=100)
for number in range(2, 12):
    step(number, 900 if number == 7 else 60, mib=10 if number == 3 else 1)
torch.cuda.synchronize()
otel_gpu.flush(60)
steps.flush()
"""
    found = named(programs.run(STEPS + code).spans, "engine.step")
    figures = [each["attributes"] for each in found]
    assert [each["engine.steps"] for each in figures] == [1, 5, 1, 4]
    assert [each["engine.decode_tokens"] for each in figures] == [4, 20, 4, 16]
    assert [each["gpu.memory.peak_bytes"] // 2**20 for each in figures] == [30, 10, 1, 1]
    for each, ms in zip(figures, (80, 300, 900, 240), strict=True):
        assert ms * 0.95 <= each["gpu.elapsed_ms"] < ms * 1.9
    assert [[int(link["span_id"], 16) for link in each["links"]] for each in found] == [[2]] * 4


@pytest.mark.simulator
def test_a_step_that_is_stuck_on_the_gpu_is_reported_and_an_idle_engine_is_not(programs):
    code = """
engines.STALL_S = 0.5
step(1, 1)
otel_gpu.flush(60)
time.sleep(0.6)
steps.check()
step(2, 4000)
time.sleep(0.6)
steps.check()
steps.check()
torch.cuda.synchronize()
"""
    programs.run(STEPS + code)
    (stall,) = named(spans_in(programs.folder), "otel_gpu.stall")
    assert [stall["attributes"][f"otel_gpu.stall.{key}"] for key in ("last_step", "gpu")] == [1, "working"]


@pytest.mark.parametrize(
    "methods", ["add_request", "add_request schedule update_from_output finish_requests"]
)
def test_a_release_that_differs_runs_untouched_with_one_warning(programs, methods):
    folder = programs.home / "vllm/v1/core/sched"
    folder.mkdir(parents=True)
    body = "".join(f"    def {name}(self, *args):\n        return 'theirs'\n" for name in methods.split())
    (folder / "scheduler.py").write_text(f"class Scheduler:\n{body}")
    code = """
        from vllm.v1.core.sched.scheduler import Scheduler
        answers = [Scheduler().add_request(object()) for _ in range(2)]
        print(json.dumps([*answers, hasattr(Scheduler.add_request, "__wrapped__")]))
    """
    result = programs.command("run", programs.write(code))
    assert result.value == ["theirs", "theirs", False]
    assert ["vLLM is not traced" in line for line in result.warnings] == [True]
