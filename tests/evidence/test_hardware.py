"""NVIDIA's bindings over the simulated NVML, in processes of their own: a card's errors stay."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, named, one

WATCHING = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from otel_gpu._instrumentation.hardware.watch import hardware, status

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
otel_gpu.configure()
seen = {}

def polls(count=2):
    '''Waits for that many whole readings. The second one began after this call.'''
    for _ in range(count):
        latest = lambda: [health and health._latest for health in list(hardware.cards.values())]
        before = latest()
        while latest() == before or None in latest():
            time.sleep(0.01)

def readings():
    scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return [
        [metric.name, metric.unit, point.value, dict(point.attributes)]
        for scope in scopes for metric in scope.metrics for point in metric.data.data_points
        if "hw.id" in point.attributes
    ]
"""
UUID_1 = "11111111-1111-1111-1111-111111111111"


def values(readings):
    """By name, unit and the label that tells a metric's series apart."""
    labels = ("error.type", "clock", "reason")
    return {(name, unit, *filter(None, map(own.get, labels))): value for name, unit, value, own in readings}


@pytest.mark.simulator
def test_the_used_card_gives_metrics_marks_slowed_spans_and_reports_its_errors(programs):
    code = """
cudasim.ecc(1, corrected=7, uncorrected=1)  # before our time
cudasim.throttle(0, 0x80)
torch.cuda.set_device(1)
held = gpu.allocate(100)
with otel_gpu.span("healthy"):
    polls()
cudasim.throttle(1, 0x44)
cudasim.ecc(1, corrected=2, uncorrected=1)
with otel_gpu.span("slowed"), otel_gpu.span("inner"), otel_gpu.step():
    polls()
seen["readings"] = readings()
cudasim.throttle(1, 0)
polls()
with otel_gpu.span("recovered"):
    pass
seen |= {"contexts": cudasim.contexts(), "asked of the other": cudasim.nvml_calls(0), "status": status()}
print(json.dumps(seen))
cudasim.xid(0, 31)
cudasim.xid(1, 79)
hardware.ask(60)
"""
    result = programs.run(WATCHING + code, RANK=2, WORLD_SIZE=4)
    seen, spans = result.value, result.spans
    assert (seen["contexts"], seen["asked of the other"]) == ([1], 0)
    assert seen["status"] == "read through NVML, with driver simulated"
    assert not result.warnings

    marks = {span["name"]: span["attributes"].get("gpu.throttled") for span in spans}
    assert {name for name, mark in marks.items() if mark} == {"slowed", "step"}
    assert marks["slowed"] == "power_cap,hw_thermal"
    assert one(spans, "healthy")["attributes"]["gpu.utilization"] == 0

    errors = named(spans, "otel_gpu.hardware_error")
    assert [span["attributes"]["error.type"] for span in errors] == ["uncorrected_ecc", "xid_79"]
    for span in errors:
        assert (span["status"], span["parent_id"]) == ("ERROR", None)
        assert (span["attributes"]["gpu.device"], span["attributes"]["distributed.rank"]) == ("cuda:1", 2)

    shared = {"hw.id": f"GPU-{UUID_1}", "hw.type": "gpu", "gpu.device": "cuda:1", "distributed.rank": 2}
    assert all(labels.items() >= shared.items() for *_, labels in seen["readings"])
    found = values(seen["readings"])
    assert 250 <= found.pop(("hw.energy", "J")) < 250 * 240
    assert found == {
        ("hw.gpu.utilization", "1"): 0,
        ("hw.gpu.memory.usage", "By"): 100 * 2**20,
        ("hw.gpu.memory.limit", "By"): (16384 + 256) * 2**20,
        ("hw.power", "W"): 250,
        ("hw.temperature", "Cel"): 61,
        ("hw.errors", "{error}", "corrected_ecc"): 2,
        ("hw.errors", "{error}", "uncorrected_ecc"): 1,
        ("otel_gpu.clock.frequency", "Hz", "sm"): 900e6,
        ("otel_gpu.clock.frequency", "Hz", "memory"): 2600e6,
        **{("otel_gpu.throttled", "", reason): 1 for reason in ("power_cap", "hw_thermal")},
        **{("otel_gpu.throttled", "", reason): 0 for reason in ("hw_slowdown", "sw_thermal", "power_brake")},
    }


@pytest.mark.simulator
def test_a_mig_instance_on_an_old_driver_that_then_is_lost_and_hangs(programs):
    code = """
NOT_SUPPORTED, FUNCTION_NOT_FOUND, GPU_IS_LOST = 3, 13, 15
cudasim.nvml_fail("nvmlDeviceGetPowerUsage", NOT_SUPPORTED)
for newer in ("TemperatureV", "CurrentClocksEventReasons", "MemoryInfo_v2"):
    cudasim.nvml_fail("nvmlDeviceGet" + newer, FUNCTION_NOT_FOUND)
cudasim.throttle(1, 0x20)
gpu.start("cuda:1")
with otel_gpu.span("slowed", device=1):
    polls()
cudasim.xid(1, 63, instance=2)
cudasim.xid(1, 43, instance=1)
cudasim.xid(1, 48, instance=1)
polls()
seen["readings"] = readings()
cudasim.nvml_fail("", GPU_IS_LOST)
polls()
cudasim.nvml_hang(3_600_000)
hardware.ask(0)
with otel_gpu.span("while it hangs", device=1):
    gpu.allocate(1, "cuda:1")
seen["flushed"] = otel_gpu.flush(60) and bool(readings())
print(json.dumps(seen))
"""
    result = programs.run(WATCHING + code, CUDASIM_MIG=1)
    found = values(result.value["readings"])
    assert {labels["hw.id"] for *_, labels in result.value["readings"]} == {f"MIG-{UUID_1}"}
    assert not {"hw.power", "hw.gpu.utilization"} & {name for name, *_ in found}
    assert (found["hw.temperature", "Cel"], found["hw.errors", "{error}", "xid_48"]) == (61, 1)
    assert ("hw.errors", "{error}", "xid_43") not in found
    assert one(result.spans, "otel_gpu.kernel_fault")["attributes"]["error.type"] == "xid_43"
    slowed = one(result.spans, "slowed")["attributes"]
    assert (slowed["gpu.throttled"], slowed.get("gpu.utilization")) == ("sw_thermal", None)
    errors = named(result.spans, "otel_gpu.hardware_error")
    assert [span["attributes"]["error.type"] for span in errors] == ["xid_48", "gpu_lost"]
    assert result.value["flushed"]
    assert "gpu.elapsed_ms" in one(result.spans, "while it hangs")["attributes"]


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ({"CUDASIM_NVML": 0}, "not available: Driver Not Loaded"),
        ({"OTEL_GPU_HARDWARE": "false"}, "off, by OTEL_GPU_HARDWARE"),
    ],
)
def test_without_nvml_it_is_silent_and_status_says_why(programs, setting, line):
    code = """
gpu.start()
with otel_gpu.span("call"):
    hardware.ask(60)
print(json.dumps([status(), cudasim.nvml_calls(0)]))
"""
    result = programs.run(WATCHING + code, **setting)
    assert (result.value, result.warnings) == ([line, 0], [])
    assert "gpu.elapsed_ms" in one(result.spans, "call")["attributes"]


@pytest.mark.simulator
def test_torch_counts_the_devices_through_nvml():
    import torch

    assert torch.cuda._raw_device_count_nvml() == torch._C._cuda_getDeviceCount() == 2


@pytest.mark.simulator
@pytest.mark.parametrize(("version", "usable"), [(11080, False), (99000, True)])
def test_the_suite_takes_a_driver_only_if_it_is_new_enough_for_torch(tmp_path, version, usable):
    source = f"int cuInit() {{ return 0; }} int cuDriverGetVersion(int* v) {{ *v = {version}; return 0; }}"
    build = ["g++", "-xc", "-shared", "-fPIC", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    ask = [sys.executable, "-c", "from tests import cudasim; print(cudasim.has_real_gpu())"]
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output(ask, cwd=ROOT, env=env, text=True).strip() == str(usable)
