"""Starting, narrowing and ending sessions, across processes."""

import os
import signal
import stat
import time

import pytest

from otel_gpu import profiling
from tests.profiling.conftest import tell

# For each line it is given, it runs that span, and says whether a session applied.
SERVANT = """
from otel_gpu.profiling import _follow
for line in sys.stdin:
    order, _, name = line.strip().partition(" ")
    if order == "await":
        until(lambda: bool(_follow.run) == (name == "session"))
        _follow.look()  # so that the look which found it has ended
    else:
        for _ in range(int(order)):
            with otel_gpu.span(name):
                slow_a(0.002)
    print(json.dumps(otel_gpu.flush(60)))
"""


def finish(profiled, *processes):
    return [profiled.programs.finish(process) for process in processes]


def test_unset_it_imports_starts_and_creates_nothing(programs):
    result = programs.run(
        """
        import threading
        with otel_gpu.span("plain"):
            pass
        print(json.dumps([*sys.modules, *(thread.name for thread in threading.enumerate())]))
        """,
        OTEL_GPU_TRACE_DIR=None,
    )
    assert not [name for name in result.value if "otel_gpu.profil" in name or "pyinstrument" in name]
    assert os.listdir(programs.home) == ["program.py"]


def test_processes_follow_a_start_and_a_stop_from_outside(profiled):
    ranks = [profiled.start(SERVANT, RANK=rank, WORLD_SIZE=3) for rank in range(3)]
    for process in ranks:
        tell(process, "1 before")
    assert "Started two ranks" in profiled.command("start", "two ranks", "--ranks", "0, 2")
    for process in ranks:
        tell(process, "await session")
        tell(process, "1 during")
    assert "stopped, 2 reports" in profiled.command("stop")
    for process in ranks:
        tell(process, "await end")
        tell(process, "1 after")
    finish(profiled, *ranks)
    session = profiled.session()
    assert [(report.span, report.rank) for report in session.reports] == [("during", 2), ("during", 0)]
    assert (session.processes, session.skipped) == (3, {})


def test_the_number_of_reports_holds_for_all_processes_together(profiled):
    profiled.command("start", "--max-reports", "7", "--profiler", "cprofile")
    workers = [profiled.start(SERVANT) for _ in range(2)]
    for process in workers:
        tell(process, "await session")
    for process in workers:
        process.stdin.write("30 busy\nawait end\n")
        process.stdin.flush()
    spans = finish(profiled, *workers)[-1].spans
    session = profiled.session()
    assert (session.state, len(session.reports)) == ("full", 7)
    named = [span["attributes"].get("otel_gpu.profile.id") for span in spans]
    assert len(list(filter(None, named))) == 7 + session.skipped.get("full", 0)
    assert {report.id for report in session.reports} <= set(named)


def test_a_session_ends_by_itself_in_time(profiled):
    profiled.run("""
        profiling.start(duration=0.05)
        time.sleep(0.06)
        with otel_gpu.span("too late"):
            pass
        assert profiling.stop() is None
        """)
    assert (profiled.session().state, profiled.session().reports) == ("expired", ())


def test_names_choose_the_outermost_spans_that_match(profiled):
    profiled.run("""
        profiling.start(span=["decode*", "a[0]"])
        with otel_gpu.span("request"):
            with otel_gpu.span("decode 1"), otel_gpu.span("decode 2"):
                pass
            with otel_gpu.span("a[0]"), otel_gpu.span("encode"):
                pass
        """)
    assert profiled.tables().keys() == {"decode 1", "a[0]"}


def test_starting_stopping_and_clearing_in_mid_call(profiled):
    result = profiled.run("""
        profiling.start("cleared")
        with otel_gpu.span("loses its folder"):
            profiling.clear()
        with otel_gpu.span("train"):
            profiling.start("first")
            with otel_gpu.span("step"), otel_gpu.span("forward"):
                profiling.stop()
                profiling.start("second", profiler="cprofile")
                with otel_gpu.span("layer"):
                    slow_a()
            with otel_gpu.span("next step"):
                slow_b()
        """)
    assert not result.warnings
    assert [session.name for session in profiled.folder.sessions()] == ["second", "first"]
    assert {span: "slow_a" in rows for span, rows in profiled.tables("first").items()} == {"step": True}
    assert {span: "slow_b" in rows for span, rows in profiled.tables("second").items()} == {"next step": True}


def test_the_callers_thread_touches_no_file(profiled):
    result = profiled.run("""
        touched = []
        def audit(event, args):
            if event.startswith(("open", "os.")) and threading.current_thread() is threading.main_thread():
                touched.append([event, str(args)])

        def work():
            with otel_gpu.span("work"):
                slow_a(0.005)

        work()
        profiling.start()
        sys.addaudithook(audit)
        for _ in range(5):
            work()
        print(json.dumps(touched))
        """)
    assert result.value == []
    assert len(profiled.session().reports) == 5


@pytest.mark.parametrize("settings", [{}, {"OTEL_GPU_TRACE_DIR": None}], ids=["provider", "no provider"])
def test_shutdown_writes_the_reports_and_undoes_the_patches(profiled, settings):
    profiled.run(
        """
        import anyio.to_thread, inspect
        from concurrent.futures import ThreadPoolExecutor

        def patched():
            return [ThreadPoolExecutor.submit, anyio.to_thread.run_sync]

        with otel_gpu.span("first"):
            before = patched()
        profiling.start(profiler="cprofile")
        assert not set(patched()) & set(before)
        assert list(map(inspect.signature, patched())) == list(map(inspect.signature, before))
        for number in range(5):
            with otel_gpu.span(f"call {number}"):
                slow_a(0.001)
        otel_gpu.shutdown(60)
        assert patched() == before
        os._exit(0)
        """,
        **settings,
    )
    assert len(profiled.tables()) == 5


def test_a_mocked_clock_is_left_to_the_program(profiled):
    profiled.run("""
        from unittest import mock

        profiling.start()
        clocks = dict.fromkeys(["time", "monotonic", "perf_counter"], clock := mock.Mock(return_value=4e9))
        with mock.patch.multiple(time, **clocks):
            with otel_gpu.span("work"):
                time.sleep(0.3)
            assert len(profiling.stop().reports) == 1
        assert not clock.called
        """)


def test_a_full_disk_is_said_once_and_spoils_no_other_report(profiled):
    result = profiled.run(
        """
        import resource, signal
        from otel_gpu.profiling import _follow

        def work(name):
            with otel_gpu.span(name):
                slow_a(0.005)
            otel_gpu.flush(60)

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        profiling.start()
        work("before")
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, resource.RLIM_INFINITY))
        work("lost")
        work("lost")
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        _follow.look()
        work("after")
        """,
        OTEL_GPU_TRACE_DIR=None,
    )
    assert [line.split(": ")[1:] for line in result.warnings] == [
        [f"can't write profiles to {profiled.path}", "File too large"]
    ]
    assert profiled.tables().keys() == {"before", "after"}
    assert profiled.session().skipped == {"write_failed": 2}
    assert not list(profiled.path.rglob("*.tmp"))


def test_a_folder_that_cannot_be_made_costs_one_warning(profiled):
    profiled.path.write_text("a file")
    result = profiled.run("""
        with otel_gpu.span("work"):
            time.sleep(0.6)
        """)
    assert len(result.spans) == len(result.warnings) == 1
    assert f"no profiling: can't read the profile folder {profiled.path}: Not a directory" in result.err


def test_a_killed_writer_spoils_no_other_report(profiled):
    profiled.command("start")
    doomed = profiled.start("""
        import signal
        def audit(event, args):
            if event == "os.rename" and str(args[1]).endswith(".rows.json"):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(audit)
        with otel_gpu.span("killed"):
            slow_a()
        """)
    profiled.programs.finish(doomed, status=-signal.SIGKILL)
    profiled.run("""
        with otel_gpu.span("whole"):
            slow_a()
        """)
    assert list(profiled.path.rglob("*.tmp"))
    assert profiled.tables().keys() == {"whole"}
    files = [profiled.path, *profiled.path.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o700, 0o600}
    assert profiled.command("clear") == "Removed 1 session and 1 report.\n"
    assert sorted(path.name for path in profiled.path.rglob("*")) == ["format.json", "sessions"]


def test_only_one_session_runs_at_a_time(profiled):
    words = ("-m", "otel_gpu", "profile", "start", "--dir", profiled.path)
    rivals = [profiled.programs.launch(*words) for _ in range(3)]
    results = [profiled.programs.finish(process, status=None) for process in rivals]
    assert sorted(result.status for result in results) == [0, 2, 2]
    assert sum("is still running: stop it first" in result.err for result in results) == 2
    assert time.time() - 600 < profiled.session().started <= time.time()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"profiler": "perf"}, ValueError, "pyinstrument, cprofile or torch, not 'perf'"),
        ({"max_reports": 0}, ValueError, "from 1 to 10,000, not 0"),
        ({"duration": float("nan")}, ValueError, "above 0 seconds"),
        ({"ranks": "3-1"}, ValueError, "such as 0,8-15, not '3-1'"),
        ({"ranks": []}, ValueError, "such as 0,8-15"),
        ({"span": len}, TypeError, "a span's name must be a string"),
        ({"name": "x" * 201}, ValueError, "at most 200 characters"),
        ({}, RuntimeError, "set OTEL_GPU_PROFILE_DIR"),
    ],
)
def test_a_bad_start_names_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        profiling.start(**arguments)


def test_a_process_that_lacks_the_profiler_says_so(profiled):
    profiled.command("start", "--profiler", "pyinstrument")
    profiled.programs.write("raise ImportError('not here')", "pyinstrument.py", prelude=False)
    result = profiled.run("""
        with otel_gpu.span("work"), otel_gpu.span("inner"):
            pass
        """)
    (warning,) = result.warnings
    assert "can't profile with pyinstrument" in warning and "otel-gpu[profiling]" in warning
    assert profiled.session().skipped == {"unavailable": 1}


def test_a_process_holds_only_so_many_recordings(profiled):
    profiled.run("""
        @otel_gpu.span
        def stream():
            yield

        profiling.start(profiler="cprofile", max_reports=1000)
        streams = [stream() for _ in range(103)]
        for _ in range(2):
            [next(each, None) for each in streams]
        otel_gpu.flush(60)
        """)
    assert (len(profiled.session().reports), profiled.session().skipped) == (100, {"backlog": 3})
