"""`otel-gpu verify`: each check passes as things are, and fails once the library or the runtime is made wrong."""

import json

import pytest

from otel_gpu._cli._checks import processes
from otel_gpu._cli._checks.results import Outcome, in_rounds
from otel_gpu._cli.verify import CHECKS
from tests.support.programs import ROOT

NOT_SIMULATED = {"kernel_time"}


@pytest.fixture(scope="module")
def helper():
    """It is kept in the user's cache, as `otel-gpu native build` keeps it."""
    import torch

    from otel_gpu._native import compiler

    compiler.build(torch)


def results(record):
    return {check["name"]: check["result"] for check in record["checks"]}


@pytest.mark.parametrize(
    ("rounds", "result"),
    [("+-----", "fail"), ("-----+", "fail"), ("++----", "fail"), ("-+-+++", "pass"), ("+++", "pass")],
)
def test_a_check_passes_only_if_most_of_its_rounds_agree(rounds, result):
    outcomes = (Outcome("pass" if sign == "+" else "fail") for sign in rounds)
    assert in_rounds(outcomes.__next__).result == result


def test_with_no_gpu_there_is_nothing_to_check(programs):
    assert "no GPU here, so there is nothing to check" in programs.command("verify").out


@pytest.mark.simulator
def test_it_passes_whatever_the_users_settings_and_names_the_simulator(programs, helper):
    result = programs.command("verify", "--json", OTEL_GPU_LEVEL="off", OTEL_GPU_MEMORY="off")
    record = json.loads(result.out)
    assert results(record) == {name: "skipped" if name in NOT_SIMULATED else "pass" for name in CHECKS}
    for check in record["checks"]:
        assert check.keys() >= ({"reason"} if check["name"] in NOT_SIMULATED else {"ours", "reference"})
    assert (record["simulated"], record["devices"]) == (True, ["Simulated GPU"] * 2)
    assert record["versions"].keys() >= {"otel_gpu", "python", "torch", "cuda", "driver"}
    assert result.spans == []


@pytest.mark.simulator
def test_a_wrong_clock_gives_status_1_and_what_is_missing_is_skipped_with_the_reason(programs, tmp_path):
    wrong = {"CUDASIM_DRIFT_PPM": -300_000, "CUDASIM_DEVICES": 1, "CUDASIM_NVML": 0}
    out = programs.command("verify", status=1, XDG_CACHE_HOME=tmp_path / "no helper", **wrong).out
    rows = {name: rest for name, *rest in (line.split(None, 2) for line in out.splitlines() if line)}
    assert "the figures say nothing about a real GPU" in out
    assert (rows["gpu_time"][0], rows["timeline"][0], rows["nested_peaks_python"][0]) == (
        "fail",
        "fail",
        "pass",
    )
    assert rows["no_other_context"] == rows["straggler"] == ["skipped", "it needs two GPUs"]
    assert rows["nvml_card"] == ["skipped", "NVML is not available: Driver Not Loaded"]
    assert rows["idle_busy"][0] == "skipped"
    assert "otel-gpu native build" in rows["nested_peaks_native"][1]


@pytest.mark.simulator
def test_each_check_fails_when_the_library_is_wrong(programs, helper):
    code = """
        import contextlib
        from unittest.mock import patch
        from otel_gpu._cli._checks import cards, memory, timing
        from otel_gpu._cli._checks.results import in_rounds
        from otel_gpu._cli._checks.work import Products
        from otel_gpu._cuda import devices, driver, native, segment
        from otel_gpu._instrumentation.hardware import nvml

        def before(owner, name, action):
            original = getattr(owner, name)
            return patch.object(owner, name, lambda *args: (action(), original(*args))[1])

        def check(label, function, *args, wrong):
            with wrong:
                found[label] = function(*args).result

        found = {}
        torch.cuda.set_device(1)
        untraced, Segment = memory.run_untraced(), segment.Segment
        work = Products()
        touch_the_first = before(Segment, "close", lambda: torch.cuda.synchronize(0))
        check("no_other_context", cards.no_other_context, wrong=touch_the_first)
        tracker = devices.devices[1].tracker
        forgetful = patch.object(tracker, "since", lambda mark: tracker.now())
        check("nested_peaks", memory.nested_peaks, untraced, wrong=forgetful)
        check("own_counters", memory.own_counters, untraced, wrong=patch.object(tracker, "restore", id))
        check("no_waiting", timing.no_waiting, work, wrong=before(Segment, "close", torch.cuda.synchronize))
        check("span_cost", timing.span_cost, wrong=before(Segment, "close", lambda: time.sleep(0.005)))
        check("idle_busy", timing.idle_busy, work, wrong=patch.object(native.Samples, "idle_ms", lambda _, ms: ms))
        check("idle_starved", timing.idle_starved, work, wrong=patch.object(native.Samples, "idle_ms", lambda *_: 0.0))
        by_index = lambda uuid: nvml.library().nvmlDeviceGetHandleByIndex(1)
        check("nvml_card", cards.nvml_card, wrong=patch.object(nvml.library(), "nvmlDeviceGetHandleByUUID", by_index))

        # CUPTI does not run here, so the profiler sees the host alone, and its answer is given.
        host_only = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        timing.SIMULATED = None
        with patch("torch.profiler.profile", lambda **_: host_only):
            found["no kernels"] = timing.kernel_time(work).result
        with patch("torch.profiler.profile", lambda **_: contextlib.nullcontext()):
            check("kernel_time", timing.kernel_time, work, wrong=patch.object(timing, "_kernels_ms", lambda _: 50.0))

        unsafe = before(driver, "read_events", lambda: driver._exchange_capture_mode(driver.c_int(0)))
        check("graph_capture", cards.graph_capture, work, wrong=unsafe)
        print(json.dumps(found))
    """
    found = programs.run(code).value
    assert found.pop("no kernels") == "skipped"
    assert found == dict.fromkeys(found, "fail")
    assert len(found) == 10


def test_the_planted_straggler_is_named_and_a_wrong_name_fails(tmp_path, monkeypatch):
    """Over gloo. The whole command runs it over NCCL."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert processes.straggler(2, "gloo", tmp_path)[:2] == ("pass", "rank 1 named")
    monkeypatch.setattr(processes, "_run", lambda *args: None)  # the same traces, with rank 2 expected
    assert processes.straggler(3, "gloo", tmp_path)[:2] == ("fail", "rank 1 named")


def test_a_process_that_crashes_or_hangs_fails_its_checks(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.write(2, b'OSError: no driver')\nos._exit(3)")
    found, trouble = processes.on_one_card("first", tmp_path, {"PYTHONPATH": str(tmp_path)})
    assert (found, trouble) == ({}, "its process ended with status 3: OSError: no driver")
    (tmp_path / "sitecustomize.py").write_text("import time\ntime.sleep(600)")
    monkeypatch.setattr(processes, "TIMEOUT", 0)
    assert "had not ended" in processes.on_one_card("first", tmp_path, {"PYTHONPATH": str(tmp_path)})[1]
