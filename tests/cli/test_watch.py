"""`otel-gpu watch`, on files that the tests write while a clock of theirs moves, and on one real program."""

import json
import os
import select
import signal
import subprocess
import sys
import time

import pytest

from benchmarks import live
from otel_gpu._analysis.live import crowd, followers, screen, window
from otel_gpu._analysis.live.watcher import Watcher
from otel_gpu._analysis.model import TraceError
from otel_gpu._analysis.readers.sources import Query
from otel_gpu._cli import watch
from otel_gpu._util.text import width
from tests.analysis.samples import EPOCH_NS, attributes, cli, ended, lines, report, request, span
from tests.analysis.serving import served

BEGAN = EPOCH_NS / 1e9
NEVER = 10**9


class Scene:
    """A folder that is watched. `kinds` has every finding that was ever shown."""

    def __init__(self, folder):
        self.folder, self.now, self.warnings, self.kinds = folder, BEGAN, [], set()
        self.watcher = Watcher(Query([str(folder)]), self.warnings.append)

    def write(self, *requests):
        self.folder.mkdir(exist_ok=True)
        for one in requests:
            host, pid = (pair["value"] for pair in one["resourceSpans"][0]["resource"]["attributes"][1:3])
            with (self.folder / f"{host['stringValue']}-{pid['intValue']}.jsonl").open("a") as file:
                file.write(lines(one))

    def look(self, at=None):
        self.now = self.now + 1 if at is None else BEGAN + at
        self.watcher.look()
        self.kinds |= {kind for kind, _ in self.watcher.findings}
        return [(one.kind, one.ranks) for one in self.watcher.findings.values()]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    scene = Scene(tmp_path / "traces")
    monkeypatch.setattr(time, "time", lambda: scene.now)
    monkeypatch.setattr(time, "time_ns", lambda: int(scene.now * 1e9))
    monkeypatch.setattr(window, "USUAL_SPANS", 100)
    return scene


def record(at_s, rank=None, age_s=None, **more):
    about = {"otel_gpu.role": "process", "otel_gpu.process.age_ms": 1000 * (age_s or at_s)}
    about |= {f"otel_gpu.process.{key}": value for key, value in more.items()}
    return span("otel_gpu.process.heartbeat", 1000 * at_s, 0, rank=rank, more=about)


def step(number, at_s, load_ms=5, save_ms=0, **more):
    """A step of one process, and when the next begins."""
    own = span("step", 1000 * at_s, load_ms + 95 + save_ms, more={"training.step": number, **more})
    spans = [span("dataloader", 1000 * at_s, load_ms, parent=own)]
    spans.append(span("forward", 1000 * at_s + load_ms, 95, parent=own))
    spans += [span("checkpoint.save", 1000 * at_s + load_ms + 95, save_ms, parent=own)] * bool(save_ms)
    return request([*spans, own]), at_s + (load_ms + 95 + save_ms) / 1000


def train(scene, steps, **planted):
    """The kinds that are shown after every fifth step."""
    at, shown = 0, {}
    for number in range(steps):
        written, at = step(number, at, **{name: ms(number) for name, ms in planted.items()})
        scene.write(written)
        if number % 5 == 4:
            shown[number] = {kind for kind, _ in scene.look(at)}
    return shown


def test_each_line_is_read_once_whatever_happens_to_its_file(tmp_path):
    warnings, path = [], tmp_path / "a.jsonl"
    files = followers.Files(str(tmp_path), warnings.append)

    def new(text="", mode="a"):
        with path.open(mode) as file:
            file.write(text)
        return sorted(one.name for spans, _ in files.read() for one in spans)

    a, b, c, d, e, f, g = (lines(request([span(name)])) for name in "abcdefg")
    assert new(a + b[:40]) == ["a"]
    assert new(b[40:-1]) == []
    assert new("\n") == ["b"]
    path.write_text(a + b + c)
    path.rename(tmp_path / "a.jsonl.1")
    assert new(d) == ["c", "d"]
    assert new(e + f, "w") == ["e", "f"]  # the same inode, and longer than before
    (tmp_path / "a.jsonl.1").unlink()
    assert new() == warnings == []
    assert new(a[:50] + "\n" + g) == ["g"]
    assert warnings == [f"{path}, from byte {len(e + f)}: skipped line 1, which is cut off"]


def test_a_straggler_is_named_and_clears_in_a_window_that_stays_small(scene):
    job, named = live.Job(4, 3, NEVER, BEGAN), []
    for number in range(75):
        job.onset = 0 if 40 <= number < 52 else NEVER
        scene.write(*job.step())
        named += [number] * (scene.look(job.elapsed_s) == [("straggler", [3])])
    assert scene.kinds == {"straggler"}
    assert 40 < named[0] <= 46 and named == list(range(named[0], named[-1] + 1)) and 52 <= named[-1] < 70
    assert sum(len(one.calls) for one in scene.watcher.kept(scene.watcher.lives)) <= 13 * 19
    assert (scene.watcher.run.steps, scene.watcher.run.state) == (75, "running")


def with_fault(fault, rank, number, written):
    """A rank's line of `live.Job`, with a fault from step 6 on."""
    spans = written["resourceSpans"][0]["scopeSpans"][0]["spans"]
    more = {"gpu.memory.end_bytes": 2**34 + number * 2**25} if fault == "memory_leak" else {}
    if number >= 6 and fault == "straggler" and 20 <= rank < 29:
        more = {"training.waited_ms": 50.0 + rank / 10}
    if number >= 6 and fault == "nonfinite" and rank == 26:
        more = {"training.nonfinite": True}
    spans[0]["attributes"] += attributes(more)
    if number >= 6 and fault in ("crash", "silent_rank"):
        spans[:] = [record(number, rank, lineage=f"elsewhere:{rank}:1", steps=6)] * (rank != 26)
        if (fault, rank, number) == ("crash", 26, 6):
            spans.append(ended(rank, 6000, "exception"))
            spans[0]["attributes"] += attributes({"otel_gpu.process.lineage": "elsewhere:26:1"})
    return written


@pytest.mark.parametrize(
    ("fault", "ranks"),
    [
        ("straggler", [*range(20, 29), 39]),
        ("nonfinite", [26]),
        ("memory_leak", None),
        ("crash", [26]),
        ("silent_rank", [26]),
    ],
)
def test_a_crowd_is_judged_by_a_sample_and_those_that_stand_out(scene, monkeypatch, fault, ranks):
    monkeypatch.setattr(crowd, "SAMPLE", 4)
    job = live.Job(40, 2, 6 if fault == "straggler" else NEVER, BEGAN)
    for number in range(50 if fault == "silent_rank" else 14):
        scene.write(*(with_fault(fault, rank, number, one) for rank, one in enumerate(job.step())))
        if number % 4 == 1:
            found = scene.look(job.elapsed_s)
        if number == 5:
            assert len(scene.watcher.lives) == 40 - len(scene.watcher.others)
            assert 26 in [one.rank for one in scene.watcher.others]
            assert screen.frame(scene.watcher, "", 79, 23)[-1].endswith(" 5  nothing that stands out")
    assert found == [(fault, ranks)] and scene.kinds == {fault}


def test_a_small_services_errors_clear_two_minutes_after_the_last(scene, monkeypatch):
    monkeypatch.setattr(window, "USUAL_SPANS", 1000)
    shown = []
    for at in range(0, 200, 20):
        status = {"status": {"code": 2, "message": "no"}} if at == 20 else {}
        scene.write(request(span("request", 1000 * (at + n), 10, **status) for n in range(20)))
        shown.append(bool(scene.look(at + 20)))
    assert shown == [False] + [True] * 6 + [False] * 3


def test_a_batch_that_was_fetched_before_its_step_is_not_code_with_no_span(scene):
    for number in range(3):
        own = span("step", 400 * number + 300, 100, more={"training.step": number})
        scene.write(request([span("dataloader", 400 * number, 299, parent=own), own]))
    scene.look()
    assert screen.frame(scene.watcher, "", 79, 23)[-1].endswith("mostly in dataloader")


def test_a_new_straggler_is_never_taken_for_a_slowdown(scene, monkeypatch):
    monkeypatch.setattr(window, "USUAL_SPANS", 1000)
    job = live.Job(4, 4, 15, BEGAN)
    for _ in range(21):
        scene.write(*job.step())
        scene.look(job.elapsed_s)
    assert scene.kinds == {"straggler"}


@pytest.mark.parametrize(
    ("planted", "kinds"),
    [
        ({"save_ms": lambda number: 1000 * (number == 150)}, set()),
        ({"load_ms": lambda number: 300 if 150 <= number < 153 else 5}, set()),
        ({"save_ms": lambda number: 300 * (number % 8 == 7)}, {"checkpoint"}),
        ({"load_ms": lambda number: 60}, {"input_bound"}),
    ],
)
def test_a_window_finds_what_the_whole_run_has(scene, planted, kinds):
    train(scene, 200, **planted)
    assert scene.kinds == kinds == {one["kind"] for one in report(scene.folder)["findings"]}


def test_a_slowdown_stays_until_it_ends_and_its_cause_is_named_once_it_is_the_runs(scene):
    shown = train(scene, 470, load_ms=lambda number: 5 + 60 * (250 <= number < 370))
    assert shown[249] == shown[469] == set()
    assert shown[264] == shown[284] == {"slowdown"}
    assert shown[369] == {"slowdown", "input_bound"}


def test_a_lasting_cost_is_found_in_the_end_of_a_long_file(scene, monkeypatch):
    monkeypatch.setattr(followers, "_BACKLOG_BYTES", 30_000)
    scene.write(request([record(0)]))
    at = 0
    for number in range(300):
        written, at = step(number, at, load_ms=60)
        spans = written["resourceSpans"][0]["scopeSpans"][0]["spans"]
        scene.write(*(request([one]) for one in spans))
    scene.write(request([record(at)]))
    assert scene.look(at) == [("input_bound", None)]
    [kept] = scene.watcher.kept(scene.watcher.lives)
    assert 0 < len(kept.calls) < 100 and len(kept.calls) % 3 == 0


def test_a_burst_that_overfills_the_window_leaves_each_rank_its_steps(scene, monkeypatch):
    monkeypatch.setattr(window, "MOST_SPANS", 400)
    job = live.Job(20, 0, NEVER, BEGAN)
    for _ in range(30):
        scene.write(*job.step())
    scene.look(job.elapsed_s)
    assert min(len(one.calls) for one in scene.watcher.kept(scene.watcher.lives)) >= 11


def test_a_bad_step_in_a_burst_is_judged_and_stays_the_first(scene):
    def write(numbers):
        scene.write(*(step(n, n / 10, **{"training.nonfinite": n >= 20 or None})[0] for n in numbers))
        return scene.look()

    assert write(range(10)) == []
    assert write(range(10, 200)) == write(range(200, 210)) == [("nonfinite", None)]
    assert [one.step for one in scene.watcher.findings.values()] == [20]


def test_a_service_that_has_long_been_idle_is_not_stuck_at_its_start(scene):
    calls = served(count=300)
    for first in range(0, len(calls), 50):  # which parts some requests
        scene.write(request(calls[first : first + 50]))
        scene.look()
    assert "calls of request took" in screen.pace(scene.watcher)
    for at in range(20, 600, 50):
        scene.write(request([record(at, still_ms=1000 * (at - 16))]))
        scene.look(at)
    assert not scene.kinds and scene.watcher.run.state == "running"


def test_timeouts_that_are_longer_than_the_window_are_found(scene):
    failure = {"status": {"code": 2, "message": "timed out"}}
    for second in range(40):
        calls = [span("request", 1000 * second + 20 * n, 10) for n in range(50)]
        calls += [
            span("request", 1000 * second + n - 30_000, 30_900, **failure) for n in range(5 * (second > 35))
        ]
        scene.write(request(calls))
        scene.look()
    assert scene.kinds == {"errors"}


def test_late_spans_are_no_fault_but_a_lasting_silence_is(scene):
    job, held = live.Job(9, 9, NEVER, BEGAN), []
    with pytest.raises(TraceError, match="is not there"):
        scene.look()
    for number in range(70):  # the second host's spans are a minute late
        written = list(job.step())
        held += written[8:] if number >= 10 else []
        scene.write(*written[: 8 if number >= 10 else 9])
        if number % 5 == 4:
            scene.look(job.elapsed_s)
    scene.write(*held)
    for at in (71, 120, 180):  # and then all are
        scene.look(at)
    assert not scene.kinds and scene.watcher.run.state == "running"
    scene.look(240)
    assert scene.look(310) == [("silent_rank", None)] and scene.watcher.run.state == "vanished"


def test_an_end_that_is_still_on_its_way_is_no_vanishing(scene, monkeypatch):
    monkeypatch.setattr("otel_gpu._util.processes.is_alive", lambda name: False)
    scene.write(request([record(0)]), step(0, 0)[0])
    scene.look(1)
    scene.write(request([ended(start=500)]))
    scene.look(2)
    assert not scene.kinds and scene.watcher.run.state == "finished"


@pytest.mark.parametrize(("columns", "rows"), [(79, 23), (39, 12)])
def test_many_ranks_fit_the_screen_with_the_culprit_first(scene, columns, rows):
    job = live.Job(100, 4, 0, BEGAN)
    for _ in range(8):
        scene.write(*job.step())
    scene.look(job.elapsed_s)
    drawn = screen.frame(scene.watcher, "\x1b[2J" + "語" * 30, columns, rows)
    assert len(drawn) <= rows and max(map(width, drawn)) <= columns and "\x1b" not in "".join(drawn)
    if rows > 20:
        assert [line.split(maxsplit=2) for line in drawn[-3:]] == [
            ["rank", "step", "doing"],
            ["99", "7", "mostly in forward"],
            ["0-98", "7", "mostly in backward"],
        ]


def test_fail_on_passes_over_an_earlier_run_and_ends_with_the_new_one(scene, monkeypatch):
    scene.write(request([ended(start=0, by="exception")]))
    scene.now, pauses = BEGAN + 10, []

    def sleep(seconds):
        pauses.append(seconds)
        scene.now += 1
        if len(pauses) == 5:
            scene.write(request([ended(start=15_000)], pid=2))

    monkeypatch.setattr(time, "sleep", sleep)
    status, out, err = cli("watch", scene.folder, "--fail-on", "any")
    assert (status, len(pauses), err) == (0, 5, "")
    assert [("crashed" in line, "finished" in line) for line in out.splitlines() if " Run " in line] == [
        (True, False),
        (False, True),
    ]
    assert "'hung' is none of: any, " in cli("watch", "--fail-on", "crash,hung").err


PROGRAM = """
    import otel_gpu
    otel_gpu.configure()
    for number in range(3):
        with otel_gpu.step():
            pass
    otel_gpu.flush()
    print(flush=True)
    input()
    raise KeyError("loss")
"""


def test_a_real_crash_is_drawn_in_a_terminal_and_printed_as_json(programs):
    pty = pytest.importorskip("pty")
    job = programs.start(PROGRAM, OTEL_GPU_RUN_ID="mine")
    job.stdout.readline()
    piped = programs.launch("-m", "otel_gpu", "watch", "--json", "--fail-on", "crash", "--run", "mine")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "otel_gpu", "watch"]
    drawing = subprocess.Popen(command, stdout=theirs, env=programs.environment(), start_new_session=True)
    programs.started.append(drawing)
    os.close(theirs)

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    wait_for(b"Run mine is running")
    print(file=job.stdin, flush=True)
    programs.finish(job, 1)
    wait_for(b"crash: The program crashed after step 2")
    drawing.send_signal(signal.SIGINT)
    assert drawing.wait(120) == 130
    os.close(ours)
    [line] = programs.finish(piped, 1).out.splitlines()
    assert [json.loads(line)] == report(programs.folder)["findings"]


def test_jaeger_is_followed_from_its_last_call(stack, scene):
    scene.now = BEGAN + (began_s := 10**7)  # no other test has spans of this time
    job = live.Job(3, 3, 8, scene.now)
    scene.watcher, read = Watcher(Query([stack.jaeger_url], live.SERVICE), pytest.fail), []
    for number in range(16):
        live.to_jaeger(stack, job.step())
        if number % 4 == 3:
            read.append(scene.look(began_s + job.elapsed_s))
    assert read[:2] == [[], []] and read[-1] == [("straggler", [2])]
    search = followers.Search(stack.jaeger_url, live.SERVICE, pytest.fail)
    first, second = (
        {one.trace_id for spans, _ in search.read() for one in spans if one.name == "step"} for _ in "12"
    )
    assert len(first) == 16 and len(second) <= 6


def test_a_run_that_gets_its_id_at_the_first_step_is_announced_once(scene, capsys):
    output = watch._Output(as_json=False)
    scene.write(request([record(1)]))
    scene.now += 1
    output.follow(scene.watcher)
    early = scene.watcher.run.id
    scene.write(step(0, 1, **{"training.run_id": "agreed"})[0])
    scene.now += 1
    output.follow(scene.watcher)
    said = [line.split(" ", 1)[1] for line in capsys.readouterr().out.splitlines() if " Run " in line]
    assert said[0].startswith(f"Run {early} is running")
    assert said[1:] == [f"Run {early} goes by agreed from now on."]
