"""Real processes that end in every way, and what the report says of them."""

import json
import re
import signal
import textwrap
import time

import pytest

from tests.analysis.samples import cli, report, write
from tests.analysis.training import job, slow
from tests.support.programs import named, spans_in

START = """
otel_gpu.configure()
def train(steps=3):
    for _ in range(steps):
        with otel_gpu.step():
            pass
    otel_gpu.flush()
"""
FAST = "from otel_gpu._instrumentation.runtime import life\nlife.HEARTBEAT_S = 1\n"
# What follows three steps; then the exit status, the state, and words of the finding.
ENDINGS = {
    "pass": (0, "finished", None),
    "sys.exit()": (0, "finished", None),
    "raise SystemExit(0)": (0, "finished", None),
    "otel_gpu.shutdown()": (0, "finished", None),
    "try: sys.exit(3)\nexcept SystemExit: pass": (0, "finished", None),
    "try: sys.exit(3)\nexcept SystemExit: pass\nraise SystemExit": (0, "finished", None),
    "try:\n with otel_gpu.step(): 1 / 0\nexcept ZeroDivisionError as e: sys.last_value = e": (
        0,
        "finished",
        None,
    ),
    "import threading\nthreading.Thread(target=sys.exit, args=[3]).start()": (0, "finished", None),
    "{}['loss']": (1, "crashed", "The program crashed after step 2, at program.py:10: KeyError: 'loss'."),
    "with otel_gpu.step(), otel_gpu.span('decode'): 1 / 0": (
        1,
        "crashed",
        "in step 3, in decode, at program.py:10: Zero",
    ),
    "try: 1 / 0\nfinally: otel_gpu.shutdown()": (1, "crashed", "program.py:10: ZeroDivisionError"),
    "try: 1 / 0\nexcept Exception: sys.exit(2)": (2, "crashed", "program.py:10: ZeroDivisionError"),
    "raise ConnectionResetError('Connection reset by peer')": (1, "crashed", "ConnectionResetError"),
    "try: {}['a']\nfinally: open('missing')": (
        1,
        "crashed",
        "followed an earlier error at program.py:10: KeyError",
    ),
    "import threading\nthreading.Thread(target=lambda: 1 / 0).start()": (
        0,
        "finished",
        "A thread of the program died at program.py:11: ZeroDivisionError",
    ),
    "sys.exit(3)": (3, "crashed", "exited with status 3 after step 2, at program.py:10."),
    "sys.exit('no data')": (1, "crashed", "SystemExit: no data"),
    "raise SystemExit(4)": (4, "crashed", "exited with status 4 after step 2"),
    "os.kill(os.getpid(), 2); time.sleep(9)": (-2, "terminated", None),
    "os.kill(os.getpid(), 15); time.sleep(9)": (-15, "terminated", None),
    "import signal\nsignal.signal(15, lambda *_: sys.exit(0))\nos.kill(os.getpid(), 15); time.sleep(9)": (
        0,
        "terminated",
        None,
    ),
    "os.kill(os.getpid(), 9)": (-9, "vanished", "The program vanished after step 2"),
}


def records(folder):
    return [span for span in spans_in(folder, records=True) if span["name"].startswith("otel_gpu.process.")]


def wait_for_records(folder, count):
    deadline = time.monotonic() + 60
    while True:
        try:
            if len(found := records(folder)) >= count:
                return found
        except json.JSONDecodeError:  # a line that is being written
            pass
        assert time.monotonic() < deadline
        time.sleep(0.1)


def states(*words):
    return [run["state"] for run in report(*words)["runs"]]


@pytest.mark.parametrize("code", ENDINGS)
def test_the_state_and_the_cause(programs, code):
    status, state, words = ENDINGS[code]
    programs.run(START.lstrip() + "train()\n" + code, status)
    result, out = report(programs.folder), cli("report", programs.folder).out
    assert [(run["state"], run["steps"], run["last_step"]) for run in result["runs"]] == [(state, 3, 2)]
    assert [words in finding["summary"] for finding in result["findings"]] == [True] * bool(words), out
    assert (state in out.splitlines()[0], "No findings" in out) == (True, state == "finished" and not words)
    assert "otel_gpu.process" not in out


@pytest.mark.parametrize("code", ["import threading, concurrent.futures.thread, missing", "def"])
def test_a_crash_before_anything_is_imported_is_the_latest_run(programs, code):
    programs.run(START + "train()")
    programs.command("run", programs.write(code, prelude=False), status=1)
    result = report(programs.folder)
    assert [run["state"] for run in result["runs"]] == ["crashed", "finished"]
    assert ("SyntaxError" if code == "def" else "ModuleNotFoundError") in result["findings"][0]["summary"]


@pytest.mark.parametrize("block", ["if True", "with otel_gpu.step()"])
def test_ctrl_c_on_a_stuck_job_shows_where_it_stood(programs, block):
    programs.run(
        START.lstrip() + f"train()\n{block}: time.sleep(5.5); os.kill(os.getpid(), 2); time.sleep(9)", -2
    )
    assert [
        (each["kind"], "program.py:10" in each["summary"]) for each in report(programs.folder)["findings"]
    ] == [("hang", True)]


def test_a_pool_that_ends_its_idle_workers_has_finished(programs):
    programs.run(
        START + "import multiprocessing\nwith multiprocessing.Pool(2) as pool: pool.map(train, [3, 3])"
    )
    assert (set(states(programs.folder)), report(programs.folder)["findings"]) == ({"finished"}, [])


def test_sigterm_in_the_middle_of_the_last_record_does_not_lose_it(programs):
    code = """
train()
from otel_gpu._instrumentation.runtime.life import Life
record = Life._record
Life._record = lambda *args: (os.kill(os.getpid(), 15), record(*args))
"""
    programs.run(START + code, -15)
    assert states(programs.folder) == ["finished"]


def test_records_leave_whatever_the_sampler_and_share_one_trace(programs):
    process = programs.start(
        FAST + START + "train()\nsys.stdin.readline()\n1 / 0", OTEL_TRACES_SAMPLER="always_off"
    )
    heartbeat = wait_for_records(programs.folder, 2)[1]["attributes"]
    assert (heartbeat["otel_gpu.process.last_step"], "stdin.readline()" in heartbeat["code.stacktrace"]) == (
        2,
        True,
    )
    (run,) = report(programs.folder)["runs"]
    assert (run["state"], run["steps"], "ended" in run) == ("running", 3, False)
    assert "No findings." in cli("report", programs.folder).out
    programs.finish(process, 1)
    found = records(programs.folder)
    assert (found[0]["name"], found[-1]["name"]) == ("otel_gpu.process.start", "otel_gpu.process.end")
    assert len({span["trace_id"] for span in found}) == 1
    assert "after step 2" in report(programs.folder)["findings"][0]["summary"]


@pytest.mark.parametrize(("age_s", "state"), [(0, "running"), (120, "vanished"), (-600, "unknown")])
def test_a_process_on_another_host_is_judged_by_its_last_heartbeat(programs, age_s, state):
    programs.run(START + "train()\nos._exit(0)")
    (path,) = programs.folder.glob("*.jsonl")
    text = re.sub(r"[0-9a-f]{12}(?=:\d+:\d+)", "elsewhere", path.read_text())
    path.write_text(re.sub(r'(UnixNano":")(\d+)', lambda m: f"{m[1]}{int(m[2]) - age_s * 10**9}", text))
    assert states(programs.folder) == [state]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_that_fail_or_are_killed_are_neither_ranks_nor_crashes(programs, method):
    code = f"""
    import multiprocessing
    def work(how):
        with otel_gpu.span("work"): pass
        otel_gpu.flush()
        time.sleep(1.5)
        os.kill(os.getpid(), 9) if how == "kill" else 1 / 0
    if __name__ == "__main__":
        train()
        context = multiprocessing.get_context("{method}")
        children = [context.Process(target=work, args=[how]) for how in ("kill", "raise")]
        for child in children: child.start()
        for child in children: child.join()
    """
    programs.run(START + textwrap.dedent(code), RANK=1, WORLD_SIZE=2)
    result = report(programs.folder)
    assert ([run["state"] for run in result["runs"]], result["findings"]) == (["finished"], [])
    assert {row["name"]: row["count"] for row in result["spans"]}["work"] == 2


def test_an_idle_service_is_no_hang_but_a_stuck_script_is(programs):
    def start(name, code):
        return programs.start(START + code, OTEL_GPU_TRACE_DIR=programs.home / name)

    serving = "import asyncio\nasyncio.run(asyncio.sleep(99))"
    started = {"service": start("service", serving), "script": start("script", "time.sleep(99)")}
    for name in started:
        wait_for_records(programs.home / name, 1)
    time.sleep(8)
    for process in started.values():
        process.send_signal(signal.SIGTERM)
        programs.finish(process, -signal.SIGTERM)
    assert report(programs.home / "service")["findings"] == []
    assert "the program stood at program1.py:10" in report(programs.home / "script")["findings"][0]["summary"]


def test_the_latest_run_is_reported_and_another_can_be_chosen(programs, monkeypatch):
    programs.run(START + "train(50)\n1 / 0", 1)
    programs.run(START + "train(4)")
    result = report(programs.folder)
    mended, broken = result["runs"]
    assert (mended["state"], broken["state"], result["findings"]) == ("finished", "crashed", [])
    assert [row["count"] for row in result["spans"] if row["name"] == "step"] == [4]
    assert broken["id"] in cli("report", programs.folder).out.partition("Other runs")[2]
    assert report(programs.folder, "--run", broken["id"][:6])["findings"][0]["kind"] == "crash"
    assert f"no run nope; there are {mended['id']} and" in cli("report", programs.folder, "--run", "nope").err
    piped = programs.launch("-m", "otel_gpu", "report", "--json", "-")
    out, _ = piped.communicate("".join(path.read_text() for path in programs.folder.glob("*.jsonl")))
    assert json.loads(out)["spans"] == result["spans"]
    assert "otel_gpu.process" not in cli("show", programs.folder).out


def test_the_runs_of_an_old_folder_are_told_apart_and_their_state_is_unknown(tmp_path):
    monday = json.dumps(job(slow(1, "forward"), steps=30, run_id="monday"))
    earlier = json.loads(monday.replace('UnixNano": "1', 'UnixNano": "').replace('"node', '"old'))
    path = write(tmp_path / "a.jsonl", *earlier, *job(run_id="tuesday"))
    result = report(path)
    assert [(run["id"], run["state"]) for run in result["runs"]] == [
        ("tuesday", "unknown"),
        ("monday", "unknown"),
    ]
    assert (result["findings"], report(path, "--run", "monday")["findings"][0]["ranks"]) == ([], [1])


@pytest.mark.parametrize("theirs", [False, True])
def test_under_run_a_segfault_leaves_its_stack_unless_the_program_has_faulthandler(programs, theirs):
    code = (
        "import ctypes, faulthandler\n"
        + "faulthandler.enable()\n" * theirs
        + "otel_gpu.flush()\nctypes.string_at(0)"
    )
    result = programs.command("run", programs.write(code), status=-signal.SIGSEGV)
    (finding,) = report(programs.folder)["findings"]
    assert ("Segmentation fault" in result.err) == theirs
    assert finding["summary"].startswith(
        "The program vanished" if theirs else "The program died of SIGSEGV, at program.py:5."
    )


def test_an_errors_message_stays_text(programs):
    programs.run(START + r"raise ValueError('<script>x</script>\x1b[31m')", 1)
    out = cli("report", programs.folder, "--html", programs.home / "a.html").out
    out += cli("show", programs.folder, "--errors").out
    page = (programs.home / "a.html").read_text()
    assert ("\x1b" in out + page, "<script>" in page, "&lt;script&gt;x" in page) == (False, False, True)


@pytest.mark.simulator
def test_running_out_of_memory_outside_any_span_comes_with_the_growth_before_it(programs):
    code = """
    otel_gpu.configure()
    kept = []
    for _ in range(10):
        with otel_gpu.span("evaluate"):
            kept.append(torch.empty(16 << 20, dtype=torch.uint8, device="cuda"))
    torch.empty(1 << 50, dtype=torch.uint8, device="cuda")
    """
    programs.run(code, 1)
    (finding,) = (one for one in report(programs.folder)["findings"] if one["kind"] != "memory_leak")
    assert (finding["kind"], "outside any span, at program.py:12" in finding["summary"]) == (
        "out_of_memory",
        True,
    )
    assert "grew by 16.0 MiB with each call of evaluate" in finding["summary"]


@pytest.mark.parametrize(("ending", "state"), [("pass", "finished"), ("1 / 0", "crashed")])
def test_a_pools_process_that_is_killed_after_a_call_of_worker_has_not_vanished(programs, ending, state):
    code = f"""
    import multiprocessing
    def train():
        with otel_gpu.step(): pass
        {ending}
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pid = pool.apply(os.getpid)
            pool.apply_async(otel_gpu.worker(train)).wait()
            os.kill(pid, 9)
            os._exit(0)
    """
    programs.run(code)
    assert states(programs.folder) == [state]


def test_of_a_spawned_trainer_the_error_is_blamed_and_not_its_parents_exit(programs):
    code = """
    import multiprocessing
    def main():
        train()
        raise ValueError("bad batch")
    if __name__ == "__main__":
        (child := multiprocessing.get_context("spawn").Process(target=main)).start()
        child.join()
        sys.exit(child.exitcode)
    """
    programs.run(START + textwrap.dedent(code), 1)
    (finding,) = report(programs.folder)["findings"]
    assert finding["summary"] == "The program crashed after step 2, at program.py:14: ValueError: bad batch."


def test_a_child_whose_target_returns_has_exited(programs):
    code = """
        import multiprocessing
        otel_gpu.configure()
        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=dir)).start()
            child.join()
    """
    programs.run(code)
    ends = named(spans_in(programs.folder, records=True), "otel_gpu.process.end")
    assert [span["attributes"]["otel_gpu.process.ended_by"] for span in ends] == ["exit", "exit"]
