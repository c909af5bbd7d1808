"""Real jobs with planted faults, traced by `otel-gpu run`. Several run at once, so the machine is a noisy one."""

import re
from pathlib import Path

import pytest

from tests.analysis.samples import report
from tests.support.programs import Programs

SCRIPTS = Path(__file__).with_name("scripts")
TABLE = {
    "tp forward@1 log@0": [("straggler", [1]), ("straggler", [0])],
    "ddp forward@1 checkpoint@0": [("straggler", [1]), ("checkpoint", [0])],
    "single recompile": [("recompile", None)],
    "ddp skip@1": [("hang", [1])],
    "ddp stuck@2": [("hang", [2])],
    **{f"{layout} forward@1": [("straggler", [1])] for layout in ("ddp", "fsdp2", "tp", "pipeline")},
    "single gc": [("gc_pause", None)],
    "ddp loader@2": [("straggler", [2])],
    "single loader": [("input_bound", None)],
    "single untraced": [("untraced_time", None)],
    "single checkpoint": [("checkpoint", None)],
    "ddp kill@1": [("silent_rank", [1])],
    "single nan": [("nonfinite", None)],
    "pipeline": [],
    "ddp": [],
    "single": [],
}


def launch(programs, jobs, **settings):
    """Each job's report, by the job."""
    folder = programs.home / "jobs"
    programs.finish(programs.launch(SCRIPTS / "launcher.py", folder, *jobs, **settings), timeout=900)
    for number, job in enumerate(jobs):
        output, failed = (folder / str(number) / "output").read_text(), folder / str(number) / "failed"
        assert "internal error" not in output, output
        assert failed.exists() == bool(re.search("skip|stuck|kill", job)), (
            job,
            failed.exists() and failed.read_text(),
            output,
        )
    return [report(folder / str(number) / "traces") for number in range(len(jobs))]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    programs = Programs(tmp_path_factory.mktemp("planted"), with_gpu=False)
    programs.write((SCRIPTS / "planted.py").read_text(), "planted.py", prelude=False)
    jobs = [f"{1 if words.startswith('single') else 3} planted.py {words}" for words in TABLE]
    return dict(zip(TABLE, launch(programs, jobs), strict=True))


def verdicts(result):
    return [(finding["kind"], finding.get("ranks")) for finding in result["findings"]]


def line_of(text):
    lines = (SCRIPTS / "planted.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.mark.parametrize("words", TABLE)
def test_a_planted_fault_gives_its_finding_and_no_other(reports, words):
    found, expected = verdicts(reports[words]), TABLE[words]
    if "checkpoint@0" in words:  # their costs are close
        found, expected = sorted(found), sorted(expected)
    assert found == expected, reports[words]["findings"]


def test_each_culprit_has_its_own_cost(reports):
    found = [(one["rank"], one["delay_ms"]) for one in reports["tp forward@1 log@0"]["stragglers"][:2]]
    assert found == [(1, pytest.approx(450, rel=0.25)), (0, pytest.approx(150, rel=0.25))]
    assert reports["fsdp2 forward@1"]["stragglers"][0]["delay_ms"] == pytest.approx(450, rel=0.25)


def test_a_hang_names_the_collective_and_the_line(reports):
    skipped, stuck = (reports[words]["findings"][0] for words in ("ddp skip@1", "ddp stuck@2"))
    assert re.match(
        r"Rank 1 never entered all_reduce 5 of group 1, where ranks 0 and 2 have waited", skipped["summary"]
    )
    assert f"planted.py:{line_of('loss.backward()')}" in skipped["summary"]
    assert f"It is in `planted.py:{line_of('time.sleep(seconds)')}`" in stuck["summary"]
    assert (skipped["step"], stuck["step"]) == (4, 4)


def test_a_crash_and_a_nan_have_their_step(reports):
    assert reports["ddp kill@1"]["findings"][0]["step"] == 3
    assert reports["single nan"]["findings"][0]["step"] == 9


def test_the_budget_counts_time_between_steps(reports):
    budget = reports["single untraced"]["budget"]
    assert budget["iteration_ms"] >= 450
    assert budget["shares"]["untraced"] == pytest.approx(2 / 3, abs=0.15)


@pytest.mark.simulator
def test_a_leak_and_a_straggler_behind_a_held_stream(programs):
    programs.write((SCRIPTS / "planted.py").read_text(), "planted.py", prelude=False)
    leak = programs.launch("-m", "otel_gpu", "run", "planted.py", "single", "leak", OTEL_GPU_TRACE_DIR="leak")
    programs.torchrun(2, SCRIPTS / "held_stream.py")
    programs.finish(leak)
    (found,) = (one for one in report(programs.home / "leak")["findings"] if one["kind"] != "gpu_starved")
    assert (found["kind"], "grows by 64.0 MiB" in found["summary"]) == ("memory_leak", True)
    held = report(programs.folder)
    assert verdicts(held) == [("straggler", [1])]
    assert held["stragglers"][0]["delay_ms"] == pytest.approx(60, rel=0.25)


def test_a_rank_that_exports_only_its_steps_is_judged_by_them(programs):
    programs.write((SCRIPTS / "planted.py").read_text(), "planted.py", prelude=False)
    jobs = [f"3 planted.py {words}" for words in ("ddp loader@2", "tp forward@1", "ddp")]
    loader, forward, healthy = launch(programs, jobs, OTEL_GPU_RANKS=0)
    assert [row["name"] for row in loader["spans"] if row["ranks"][1:]] == ["step"]
    assert list(map(verdicts, (loader, forward, healthy))) == [[("straggler", [2])], [("straggler", [1])], []]
    assert loader["findings"][0]["span"] == "dataloader" and "shard" in loader["findings"][0]["advice"]
    assert forward["stragglers"][0]["delay_ms"] == pytest.approx(450, rel=0.25)
    assert healthy["ranks_compared"] == 3
