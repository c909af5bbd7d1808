import json
import signal
import subprocess
import time

import pytest

from tests.analysis.samples import report
from tests.compat.test_flight_recorder import needs_recorder
from tests.safety.test_sigterm import IN_C
from tests.support.backends import free_address
from tests.support.programs import named, one, spans_in

STEPS = """
from otel_gpu._instrumentation.runtime import hangs

hangs.MIN_STALL_S = 1
otel_gpu.configure()

def train(steps=3):
    for _ in range(steps):
        with otel_gpu.step():
            pass
"""


def wait_for(programs, name, count=1):
    deadline = time.monotonic() + 120
    while True:
        try:
            if len(found := named(spans_in(programs.folder), name)) >= count:
                return found
        except json.JSONDecodeError:  # a line that is being written
            pass
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_a_job_outside_any_span_reports_its_stall_which_is_no_hang_once_it_goes_on(programs):
    process = programs.start(STEPS + "train()\nsys.stdin.readline()\ntrain()")
    attributes = wait_for(programs, "otel_gpu.stall")[0]["attributes"]
    assert attributes["otel_gpu.stall.last_step"] == 2
    assert "sys.stdin.readline()" in attributes["code.stacktrace"]
    (finding,) = report(programs.folder)["findings"]
    assert (finding["kind"], finding["step"], "program.py:" in finding["summary"]) == ("hang", 3, True)
    result = programs.finish(process)
    assert "no step has ended for" in result.warnings[0]
    assert "hang" not in [finding["kind"] for finding in report(programs.folder)["findings"]]


def test_steps_in_one_capture_cause_no_stall_in_the_next(programs):
    result = programs.run(
        STEPS
        + """
from otel_gpu.testing import capture
with capture():
    train()
with capture() as spans:
    time.sleep(3)
print(json.dumps([span.name for span in spans]))
"""
    )
    assert (result.value, result.warnings) == ([], [])


def test_a_long_ending_after_the_last_step_is_no_hang(programs):
    process = programs.start(STEPS + "train()\nsys.stdin.readline()")
    wait_for(programs, "otel_gpu.stall")
    assert (
        one(programs.finish(process).spans, "otel_gpu.stopped")["attributes"]["otel_gpu.stopped.by"] == "exit"
    )
    assert report(programs.folder)["findings"] == []


def test_a_pause_under_ten_usual_steps_is_no_stall(programs):
    result = programs.run(STEPS + "with otel_gpu.step():\n    time.sleep(1)\ntime.sleep(2.5)")
    assert ([span["name"] for span in result.spans], result.warnings) == (["step"], [])


def test_a_rank_says_where_it_is_at_sigterm_even_if_it_is_blocked_in_c(programs):
    code = f"import ctypes\ntrain()\nprint(flush=True); {IN_C}"
    process = programs.start(STEPS.replace("= 1", "= 60") + code, RANK=1, WORLD_SIZE=2)
    process.stdout.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.send_signal(signal.SIGTERM)
    attributes = one(programs.finish(process, -signal.SIGTERM).spans, "otel_gpu.stopped")["attributes"]
    assert (attributes["otel_gpu.stopped.by"], attributes["distributed.rank"]) == ("SIGTERM", 1)
    assert "lock(mutex)" in attributes["code.stacktrace"]


@needs_recorder
def test_the_flight_recorder_names_a_collective_that_has_no_span_while_the_job_hangs(programs):
    code = """
import torch, torch.distributed as dist
from pathlib import Path
dist.init_process_group("gloo")
group = dist.new_group()
dist.barrier()
train()
while dist.get_rank() == 1 and not Path("go").exists(): time.sleep(0.1)
dist.all_reduce(torch.ones(1), group=group)
dist.destroy_process_group()
"""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_address().rsplit(":", 1)[1], "WORLD_SIZE": 2}
    job["TORCH_FR_BUFFER_SIZE"] = 100
    ranks = [programs.launch(programs.write(STEPS + code, f"rank{n}.py"), RANK=n, **job) for n in range(2)]
    while len({span["attributes"]["distributed.rank"] for span in wait_for(programs, "otel_gpu.stall")}) < 2:
        time.sleep(0.2)
    (finding,) = report(programs.folder)["findings"]
    assert finding["summary"].startswith(
        "Rank 1 never entered all_reduce of group 1, where rank 0 has waited"
    )
    assert (finding["kind"], finding["ranks"]) == ("hang", [1])
    (programs.home / "go").touch()
    for rank in ranks:
        programs.finish(rank)
    assert report(programs.folder)["findings"] == []


def test_a_slow_report_is_not_lost_at_sigterm(programs):
    code = """
import signal
from otel_gpu._core import watchdog

train()
otel_gpu.flush(60)
stack_of = watchdog.stack_of
watchdog.stack_of = lambda thread: time.sleep(1) or stack_of(thread)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""
    result = programs.run(STEPS.replace("= 1", "= 60") + code, -signal.SIGTERM, RANK=1, WORLD_SIZE=2)
    assert one(result.spans, "otel_gpu.stopped")["attributes"]["otel_gpu.stopped.by"] == "SIGTERM"


OWN_SPANS = """
import threading

def own_spans(seconds):
    for _ in range(10 * seconds):
        with otel_gpu.span("export"):
            time.sleep(0.1)
"""


def test_a_loop_of_the_programs_own_spans_after_training_is_no_stall(programs):
    result = programs.run(STEPS.replace("= 1", "= 2") + OWN_SPANS + "train()\nown_spans(4)")
    assert (named(result.spans, "otel_gpu.stall"), result.warnings) == ([], [])


def test_a_stall_is_over_once_any_span_finishes(programs):
    process = programs.start(STEPS + OWN_SPANS + "train()\nsys.stdin.readline()\nown_spans(600)")
    wait_for(programs, "otel_gpu.stall")
    print(file=process.stdin, flush=True)
    wait_for(programs, "export", 2)
    assert report(programs.folder)["findings"] == []


def test_another_threads_spans_do_not_hide_a_step_that_is_stuck(programs):
    code = "threading.Thread(target=own_spans, args=[600]).start()\ntrain()\nwith otel_gpu.step(): input()"
    programs.start(STEPS + OWN_SPANS + code)
    wait_for(programs, "otel_gpu.stall")
    wait_for(programs, "export", len(wait_for(programs, "export")) + 1)
    assert [finding["kind"] for finding in report(programs.folder)["findings"]] == ["hang"]
