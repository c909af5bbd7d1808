"""A span measures the device that its work is on, and says where the model's weights went."""

import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import otel_gpu
from otel_gpu.testing import capture
from tests.support import gpu

pytestmark = pytest.mark.usefixtures("automatic")
MIB = 2**20


def figures(spans, name, *keys):
    return [tuple(map(span.attributes.get, keys)) for span in spans if span.name == name]


@pytest.mark.simulator
def test_a_hooks_span_measures_its_modules_device():
    class Net(nn.Linear):
        def forward(self, x):
            scratch = torch.empty(64 * MIB, dtype=torch.uint8, device=x.device)
            with torch.cuda.device(scratch.device):
                gpu.work(30)
            return super().forward(x)

    gpu.start()
    model = Net(4, 1).to("cuda:1")
    optimizer = torch.optim.SGD(model.parameters())
    with capture() as spans:
        model(torch.ones(1, 4, device="cuda:1")).sum().backward()
        optimizer.step()
    assert {span.attributes.get("gpu.device") for span in spans} == {"cuda:1"}
    ((elapsed, peak),) = figures(spans, "forward Net", "gpu.elapsed_ms", "gpu.memory.peak_bytes")
    assert elapsed > 29 and peak >= 64 * MIB


@pytest.mark.simulator
def test_a_model_that_is_split_over_two_gpus_gets_no_time_of_one_of_them():
    class Split(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x).to("cuda:1")}

    gpu.start()
    model = Split(4, 1).to("cuda:0")
    with capture() as spans:
        model(torch.ones(1, 4, device="cuda:0"))
    assert figures(spans, "forward Split", "gpu.unmeasured", "gpu.elapsed_ms") == [("other_device", None)]


@pytest.mark.simulator
def test_a_step_is_timed_on_the_trained_models_gpu_although_a_teacher_runs_first():
    gpu.start()
    teacher, model = nn.Sequential(nn.Linear(4, 4)).to("cuda:1").eval(), nn.Linear(4, 1).to("cuda:0")
    optimizer = torch.optim.SGD(model.parameters())
    with capture() as spans:
        for x in DataLoader(torch.ones(4, 2, 4), batch_size=None):
            with torch.no_grad():
                x = teacher(x.to("cuda:1"))
            model(x.to("cuda:0")).sum().backward()
            optimizer.step()
    assert figures(spans, "step", "gpu.device") == [("cuda:0",)] * 4


@pytest.mark.simulator
def test_a_span_that_allocated_only_on_another_device_says_so(either_path):
    gpu.start()
    torch.empty(1, device="cuda:1")
    time.sleep(0.25)  # until it looks for devices again
    with capture() as spans:
        for devices in ([1], [0, 1], []):
            with otel_gpu.span("call"):
                for index in devices:
                    torch.empty(MIB, device=f"cuda:{index}")
    found = figures(spans, "call", "gpu.unmeasured", "gpu.device")
    assert found == [("other_device", None), (None, "cuda:0"), (None, "cuda:0")]
    assert figures(spans, "call", "gpu.elapsed_ms", "gpu.memory.peak_bytes")[0] == (None, None)


@pytest.mark.simulator
def test_so_does_one_that_turns_to_another_device_or_leaves_only_a_trifle_on_its_own():
    gpu.start()
    torch.empty(1, device="cuda:1")
    time.sleep(0.25)
    with capture() as spans, torch.cuda.device(0):
        with otel_gpu.span("call"):
            torch.empty(1, device="cuda:0"), torch.empty(MIB, device="cuda:1")
        with otel_gpu.span("call"):
            torch.cuda.set_device(1)
    assert figures(spans, "call", "gpu.unmeasured") == [("other_device",)] * 2


@pytest.mark.gpu
def test_moving_weights_is_a_span_with_their_bytes():
    gpu.start()
    model = nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(1))
    with capture() as spans:
        assert model.cuda() is model
        model.to("cuda").to(torch.float16)
        model.cpu()
    assert figures(spans, "model.move", "model.moved_bytes") == [(72 * 4,), (72 * 2,)]


def test_starting_a_loader_is_a_wait_for_data():
    class Slow(IterableDataset):
        def __iter__(self):
            time.sleep(0.05)
            return iter(range(2))

    with capture() as spans:
        assert list(DataLoader(Slow(), batch_size=None)) == [0, 1]
    assert figures(spans, "dataloader", "dataloader.start")[:3] == [(True,), (True,), (None,)]
    assert spans[0].end_time - spans[0].start_time >= 5 * 10**7
