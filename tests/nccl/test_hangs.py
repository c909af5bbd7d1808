"""Jobs that NCCL's watchdog ends, with no setting of ours."""

import os
import signal

import pytest

from tests.analysis.samples import report
from tests.evidence.test_hangs import wait_for
from tests.support import nccl
from tests.support.programs import named, spans_in

pytestmark = pytest.mark.gpu


def line_of(text):
    lines = nccl.JOB.read_text().splitlines()
    return f"job.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


def only(findings):
    assert len(findings) == 1, "\n".join(f"{each['kind']}: {each['summary']}" for each in findings)
    return findings[0]


def ending(programs, arguments, **settings):
    """The only finding, the whole report and the spans."""
    result = nccl.run_job(programs, arguments, status=1, **nccl.PROMPT_ABORT | settings)
    found = report(programs.folder)
    return only(found["findings"]), found, result.spans


def test_a_rank_that_is_stuck_in_the_first_step_is_named_with_the_collective_and_both_lines(programs):
    finding, _, spans = ending(programs, "fsdp2 watchdog=9 at_once stuck@1", ranks=2)
    assert (finding["kind"], finding["ranks"]) == ("hang", [1])
    assert finding["summary"].startswith("Rank 1 never entered all_gather")
    assert finding["summary"].endswith(
        f"at {line_of('output = self.model(')}. It is in `{line_of('time.sleep(FOREVER)')}`."
    )
    stalls = [span["attributes"] for span in named(spans, "otel_gpu.stall")]
    assert {(one["distributed.rank"], one["otel_gpu.stall.gpu"]) for one in stalls} == {(0, "waiting")}


def test_a_gpu_that_hangs_is_named_although_every_launch_queue_is_full(programs):
    finding, found, _ = ending(programs, "ddp watchdog=9 steps=200 gpu_hang@0", ranks=2)
    assert (finding["kind"], finding["ranks"], finding["step"]) == ("hang", [0], 5)
    assert ("Its GPU is stuck" in finding["summary"], finding["span"]) == (True, "forward Sequential")
    assert found["runs"][0]["last_step"] <= 4  # the abort lets later steps end


def test_a_mismatch_is_named_with_the_line_that_the_host_has_left(programs):
    finding, *_ = ending(programs, "ddp watchdog=9 metrics mismatch@1")
    assert (finding["kind"], finding["ranks"]) == ("collective_mismatch", [1])
    assert f"rank 1 gave 8 bytes at {line_of('dist.all_reduce(')}" in finding["summary"]


def test_a_rank_that_comes_after_the_timeout_is_named_and_not_the_network(programs):
    finding, *_ = ending(
        programs, "ddp watchdog=6 late=10@1", ranks=2, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=15_000
    )
    assert (finding["kind"], finding["ranks"]) == ("hang", [1])
    assert "where rank 0 had timed out by then" in finding["summary"]
    assert line_of('faults["late"]') in finding["summary"]


def test_an_error_is_named_although_its_rank_then_waits_until_it_is_aborted(programs):
    finding, *_ = ending(programs, "ddp watchdog=9 raises@1", ranks=2)
    assert (finding["kind"], finding["ranks"]) == ("crash", [1])
    assert f"""at {line_of('["label"]')}: KeyError: 'label'. In handling that""" in finding["summary"]


def test_a_rank_that_keeps_the_gil_until_it_is_killed_hangs_and_has_not_vanished(programs):
    words = "-m", "otel_gpu", "run", nccl.JOB, "ddp", "watchdog=9", "frozen@0"
    with nccl.started(programs, 2, *words, **nccl.PROMPT_ABORT) as launcher:
        wait_for(programs, "otel_gpu.stall", 2)
        starts = named(spans_in(programs.folder, records=True), "otel_gpu.process.start")
        (frozen,) = (span for span in starts if span["attributes"]["distributed.rank"] == 0)
        os.kill(frozen["resource"]["process.pid"], signal.SIGKILL)  # as torchrun would, half a minute later
        programs.finish(launcher, 1)
    finding = only(report(programs.folder)["findings"])
    assert "holds the GIL" in finding["summary"]
    assert (finding["kind"], finding["ranks"]) == ("hang", [0])


@pytest.mark.simulator
def test_a_faulty_kernel_is_its_ranks_crash_and_no_hardware_error(programs):
    finding, _, spans = ending(programs, "ddp xid=31@1", ranks=2)
    assert (finding["kind"], finding["ranks"], "xid_31" in finding["summary"]) == ("crash", [1], True)
    assert named(spans, "otel_gpu.hardware_error") == []
