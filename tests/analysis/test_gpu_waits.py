"""What a host that waits for its GPU between steps leaves in the trace."""

import pytest

from tests.analysis.samples import report
from tests.support.programs import named

pytestmark = pytest.mark.simulator


def test_waits_for_the_gpu_between_steps_are_told_from_the_hosts_own_code(programs):
    code = """
import threading
import torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
otel_gpu.configure()
otel_gpu.instrument(torch.nn.Identity())
side, value = torch.cuda.Stream(), torch.zeros(1, device="cuda")
def read(): value.item()
def log(): time.sleep(0.6)
def reduce():
    with torch.cuda.stream(side):
        torch.cuda._sleep(10_000_000)
        dist.all_reduce(value)

reduce()
torch.cuda.current_stream().wait_stream(side)
with otel_gpu.step():
    torch.cuda._sleep(600_000_000)
read()
log()
with torch.cuda.stream(side): torch.cuda._sleep(600_000_000)
side.synchronize()
reduce()
side.synchronize()
reduce()
(other := threading.Thread(target=side.synchronize)).start()
other.join()
with otel_gpu.step(): pass
dist.destroy_process_group()
"""
    spans = programs.run(code).spans
    frames = {
        (frame.split()[0], frame.endswith(", GPU busy"))
        for step in named(spans, "step")
        for frame in step["attributes"].get("otel_gpu.sampled.frames", ())
    }
    assert {("cuda.synchronize", True), ("log", False)} <= frames and ("log", True) not in frames
    first = named(spans, "step")[0]["start"]
    assert [span["start"] > first for span in named(spans, "collective_wait")] == [False, True]
    assert ("cuda.synchronize", False) in frames


@pytest.mark.parametrize(
    "line",
    [
        "str(value.item())",
        "torch.ones(1).to('cuda', torch.float32)",
        "if value > 9: pass",
        "print(float(value), value)",
        "torch.tensor([1], device='cuda')",
    ],
)
def test_a_copy_that_waits_for_work_in_no_span_is_not_the_hosts_code(programs, line):
    code = f"""
otel_gpu.configure()
value = torch.zeros(1, device="cuda")
for _ in range(12):
    with otel_gpu.step():
        torch.cuda._sleep(100_000_000)
    torch.cuda._sleep(200_000_000)  # as for an average of the weights
    {line}
"""
    programs.run(code)
    found = report(programs.folder)
    assert [one for one in found["findings"] if one["kind"] == "untraced_time"] == []
    assert found["budget"]["shares"]["compute"] > 0.75
