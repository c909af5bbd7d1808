"""Real jobs of several ranks on gloo: where their end began."""

import re
from pathlib import Path

import pytest

from tests.analysis.samples import cli, report
from tests.support.programs import Programs

SCRIPTS = Path(__file__).with_name("scripts")
SCRIPT = (SCRIPTS / "endings.py").read_text()


def at(code):
    return f"endings.py:{next(n for n, line in enumerate(SCRIPT.splitlines(), 1) if code in line)}"


# The ranks and the faults; then the state, and the finding's kind, ranks and words.
TABLE = {
    "2 lock": ("terminated", "hang", None, f"ranks 0 and 1 stood at {at('Event().wait')}"),
    "2 lock@1": (
        "terminated",
        "hang",
        [1],
        f"rank 1 stood at {at('Event().wait')} and rank 0 stood at {at('init_process')}",
    ),
    "3 operation@2": (
        "terminated",
        "collective_mismatch",
        [2],
        f"rank 2 called broadcast at {at('dist.broadcast')}",
    ),
    "2 forward@1": (
        "crashed",
        "crash",
        [1],
        f"Rank 1 crashed in step 5, in forward Net, at {at('x.view')}: RuntimeError: shape",
    ),
    "2 forward": ("crashed", "crash", None, "Ranks 0 and 1 crashed in step 5"),
    "3 key@2 wrap workers": (
        "crashed",
        "crash",
        [2],
        f"after step 5, at {at('val_loss')}: KeyError: 'val_loss'.",
    ),
    "2 abort@0": ("crashed", "crash", [0], f"Rank 0 died of SIGABRT after step 5, at {at('os.abort')}."),
    "2 kill@1 workers@0": ("vanished", "silent_rank", [1], "Rank 1 vanished after step 5"),
    "2 kill": ("vanished", "silent_rank", None, "vanished"),
    "2 leave@1": ("crashed", "crash", [1], "Rank 1 exited normally after step 5, while the others went on."),
    "3 late@1": ("crashed", "hang", [1], "where ranks 0 and 2 had timed out by then."),
    "3 late@2 miss@1": ("crashed", "hang", [2], "where ranks 0 and 1 had timed out by then."),
    "3 size@1": ("crashed", "collective_mismatch", [1], "rank 1 gave 640 bytes"),
    "2 size@1": ("crashed", "collective_mismatch", [1], f"aborted by gloo at {at('all_gather')}"),
    "3 type@0": ("finished", "collective_mismatch", [0], "rank 0 gave 512 bytes of int32, whereas"),
}
ENDINGS = {"crash", "hang", "silent_rank", "collective_mismatch"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    programs = Programs(tmp_path_factory.mktemp("endings"), with_gpu=False)
    programs.write(SCRIPT, "endings.py", prelude=False)
    jobs = [*TABLE, "2 workers"]
    commands = (job.replace(" ", " endings.py ", 1) for job in jobs)
    programs.finish(programs.launch(SCRIPTS / "launcher.py", programs.home / "jobs", *commands), timeout=600)
    for output in programs.home.glob("jobs/*/output"):
        assert "internal error" not in output.read_text()
    return {job: programs.home / "jobs" / str(number) / "traces" for number, job in enumerate(jobs)}


def endings(result):
    """A busy host can add a finding about speed."""
    return [finding for finding in result["findings"] if finding["kind"] in ENDINGS]


@pytest.mark.parametrize("job", TABLE)
def test_the_blame_goes_to_where_the_end_began(folders, job):
    state, kind, ranks, words = TABLE[job]
    result = report(folders[job])
    (finding,) = endings(result)
    assert ([run["state"] for run in result["runs"]], finding["kind"], finding.get("ranks")) == (
        [state],
        kind,
        ranks,
    ), finding
    assert words in finding["summary"]
    assert ("dmesg" in finding["advice"]) == (state == "vanished")


@pytest.mark.parametrize(
    ("job", "code"), [("2 lock@1", "Event().wait"), ("2 abort@0", "os.abort"), ("2 forward@1", "x.view")]
)
def test_a_finding_opens_the_culprits_stack(folders, tmp_path, job, code):
    (finding,) = endings(report(folders[job], "--html", tmp_path / "page.html"))
    shown = cli("show", folders[job], "--trace", finding["trace_id"]).out
    line = f"line {at(code).partition(':')[2]}, in"
    assert line in shown.partition(f"Stack on rank {finding['ranks'][0]}")[2]
    assert line in (tmp_path / "page.html").read_text()


def test_a_loaders_workers_are_no_ranks_and_a_healthy_job_leaves_only_its_spans(folders):
    result = report(folders["2 workers"])
    assert ([(run["state"], run["steps"]) for run in result["runs"]], endings(result)) == (
        [("finished", 8)],
        [],
    )
    assert [path.suffix for path in folders["2 workers"].iterdir()] == [".jsonl"] * 2


def test_the_jobs_of_one_folder_are_told_apart_although_they_ran_at_once(folders):
    root = folders["2 workers"].parents[1]
    runs = report(root)["runs"]
    assert sorted(run["state"] for run in runs) == sorted(["finished", *(row[0] for row in TABLE.values())])
    alone = report(folders["2 forward@1"])
    assert endings(report(root, "--run", alone["runs"][0]["id"][:8])) == endings(alone)


@pytest.mark.parametrize("skew_s", [-600, 600])
@pytest.mark.parametrize("job", ["2 forward@1", "2 leave@1", "2 kill@1 workers@0"])
def test_a_wrong_clock_changes_no_verdict(folders, tmp_path, job, skew_s):
    for number, path in enumerate(sorted(folders[job].glob("*.jsonl"))):
        text = re.sub(
            r'(UnixNano":")(\d+)',
            lambda m, n=number: f"{m[1]}{int(m[2]) + n * skew_s * 10**9}",
            path.read_text(),
        )
        (tmp_path / path.name).write_text(
            re.sub(r'(host.name","value":."stringValue":")', rf"\g<1>node{number}-", text)
        )
    skewed, plain = report(tmp_path), report(folders[job])
    assert [run["state"] for run in skewed["runs"]] == [plain["runs"][0]["state"]]
    assert skewed["runs"][0]["length_ms"] == pytest.approx(plain["runs"][0]["length_ms"], abs=2000)
    assert endings(skewed) == endings(plain)


def test_a_rank_that_dies_while_it_answers_sigterm_has_not_vanished(folders, tmp_path):
    for path in folders["2 lock"].glob("*.jsonl"):
        (tmp_path / path.name).write_text(path.read_text().replace("otel_gpu.process.ended_by", "lost"))
    assert [run["state"] for run in report(tmp_path)["runs"]] == ["terminated"]


def test_a_restart_is_one_run_with_its_cost(programs):
    code = """
    import torch
    first, rank = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", int(os.environ["RANK"])
    otel_gpu.configure()
    for number in range(0 if first else torch.load("step.pt"), 12):
        with otel_gpu.step():
            time.sleep(0.05)
        if number == 4:
            torch.save(5, "step.pt")
        if number == 8 and first:
            raise OSError("the disk is gone")
    """
    programs.torchrun(1, "--max-restarts=1", programs.write(code))
    result = report(programs.folder)
    (run,) = result["runs"]
    assert (run["state"], run["attempts"], run["repeated_steps"], run["steps"]) == ("finished", 2, 4, 12)
    assert 4 * 50 < run["lost_ms"] < run["length_ms"] - 12 * 50
    assert endings(result)[0]["summary"].startswith("In attempt 1 of 2: Rank 0 crashed after step 8")
    assert "2 attempts; 4 steps had to be done twice" in cli("report", programs.folder).out.splitlines()[0]
