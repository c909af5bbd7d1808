"""What is in a report, with the two profilers of Python code."""

import pstats
import sys

import pytest

from tests.support.programs import one

both = pytest.mark.parametrize("profiler", ["pyinstrument", "cprofile"])


@both
def test_a_span_names_its_report_and_the_report_its_span(profiled, profiler):
    result = profiled.run(
        f"""
        @otel_gpu.span
        def handle():
            with otel_gpu.span("inner"):
                slow_a(0.05)

        handle()
        profiling.start("monday", profiler={profiler!r})
        handle()
        (report,) = profiling.stop().reports
        handle()
        assert profiling.report(report.id) == report
        print(json.dumps([os.getpid(), sys.getprofile() is sys.gettrace() is None]))
        """,
        RANK=3,
    )
    pid, unhooked = result.value
    (span,) = (span for span in result.spans if "otel_gpu.profile.id" in span["attributes"])
    (report,) = profiled.session().reports
    assert unhooked and not result.warnings
    assert span["attributes"]["otel_gpu.profile.id"] == report.id
    assert (report.span, report.trace_id, report.span_id) == ("handle", span["trace_id"], span["span_id"])
    assert (report.session_name, report.rank, report.pid, report.partial) == ("monday", 3, pid, False)
    assert report.started == pytest.approx(span["start"] / 1e9, abs=1e-3)
    assert report.duration_ms == pytest.approx((span["end"] - span["start"]) / 1e6, abs=1e-3)
    assert 40 < profiled.rows(report)["slow_a"].total_ms < report.duration_ms + 2


def test_the_prof_file_is_what_pstats_reads(profiled):
    profiled.run("""
        profiling.start(profiler="cprofile")
        with otel_gpu.span("seven"):
            for _ in range(7):
                slow_a(0.001)
                sorted([2, 1])
        """)
    (report,) = profiled.session().reports
    stats = {key[2]: value for key, value in pstats.Stats(str(report.files["prof"])).stats.items()}
    assert stats["slow_a"][1] == stats["<built-in method builtins.sorted>"][1] == 7
    assert [caller[2] for caller in stats["spin"][4]] == ["slow_a"]
    assert profiled.rows(report)["slow_a"].calls == 7


@both
def test_a_call_that_raises_has_a_report_and_leaves_nothing_to_the_next(profiled, profiler):
    profiled.run(f"""
        @otel_gpu.span("fails")
        def fails():
            slow_a()
            raise KeyError("theirs")

        profiling.start(profiler={profiler!r})
        try:
            fails()
        except KeyError as error:
            assert error.args == ("theirs",)
        slow_a()
        with otel_gpu.span("next"):
            slow_b()
        """)
    tables = profiled.tables()
    assert "slow_a" in tables["fails"] and "slow_b" not in tables["fails"]
    assert "slow_b" in tables["next"] and "slow_a" not in tables["next"]


@both
@pytest.mark.parametrize("loop", ["asyncio", "threads"])
def test_calls_at_the_same_time_stay_apart(profiled, profiler, loop):
    profiled.run(f"""
        def bystander(seconds):
            spin(seconds)

        async def steps(work):
            for _ in range(4):
                work(0.015)
                await asyncio.sleep(0.001)

        async def in_a_child_task(work):
            await asyncio.create_task(steps(work))

        calls = [
            otel_gpu.span("a")(steps)(slow_a), otel_gpu.span("b")(in_a_child_task)(slow_b), steps(bystander)
        ]
        async def together():
            await asyncio.gather(*calls)

        profiling.start(profiler={profiler!r})
        if {loop!r} == "asyncio":
            asyncio.run(together())
        else:
            threads = [threading.Thread(target=asyncio.run, args=(call,)) for call in calls]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        """)
    tables = profiled.tables()
    for span, own in (("a", "slow_a"), ("b", "slow_b")):
        assert tables[span].keys() & {"slow_a", "slow_b", "bystander"} == {own}
        assert tables[span][own].total_ms > 45
        assert tables[span][own].calls == (4 if profiler == "cprofile" else None)


def test_the_timeline_of_a_coroutine_adds_up_to_its_span(profiled):
    profiled.run("""
        async def fetch():
            await asyncio.sleep(0.1)

        async def done_at_once():
            pass

        @otel_gpu.span
        async def handle():
            await asyncio.gather(fetch(), done_at_once())
            await asyncio.to_thread(slow_a, 0.1)

        profiling.start(profiler="pyinstrument")
        asyncio.run(handle())
        """)
    (report,) = profiled.session().reports
    rows = profiled.rows(report)
    assert min(rows[name].total_ms for name in ("fetch", "[await]", "slow_a")) > 90
    assert rows["fetch"].total_ms + rows["slow_a"].total_ms <= report.duration_ms + 2
    assert sum(row.self_ms for row in rows.values()) == pytest.approx(report.duration_ms, rel=0.2)


@both
def test_a_generator_is_followed_across_threads_and_its_consumer_is_not(profiled, profiler):
    profiled.run(f"""
        @otel_gpu.span
        def tokens():
            for _ in range(3):
                slow_a(0.02)
                yield

        profiling.start(profiler={profiler!r})
        stream = tokens()
        next(stream)
        assert sys.getprofile() is None
        slow_b(0.3)
        thread = threading.Thread(target=lambda: [slow_b() for _ in stream])
        thread.start()
        thread.join()
        """)
    (report,) = profiled.session().reports
    rows = profiled.rows(report)
    assert "slow_b" not in rows
    assert 50 < rows["slow_a"].total_ms < report.duration_ms - 300


@both
def test_a_span_that_another_thread_ends_lets_go_of_its_thread(profiled, profiler):
    profiled.run(f"""
        profiling.start(profiler={profiler!r})
        with otel_gpu.span("ended early") as span:
            slow_a()
            thread = threading.Thread(target=span.end)
            thread.start()
            thread.join()
            slow_b()
            assert sys.getprofile() is sys.gettrace() is None
        """)
    assert profiled.tables()["ended early"].keys() & {"slow_a", "slow_b"} == {"slow_a"}


@both
def test_a_call_that_goes_on_and_on_is_cut(profiled, profiler):
    result = profiled.run(f"""
        from otel_gpu.profiling._recorders.base import Recorder
        Recorder.max_seconds = 0.1

        profiling.start(profiler={profiler!r})
        with otel_gpu.span("endless"):
            while sys.getprofile() is not None:
                slow_a(0.01)
            slow_b()
        """)
    (report,) = profiled.session().reports
    assert (report.partial, report.duration_ms) == (True, None)
    assert profiled.rows(report).keys() & {"slow_a", "slow_b"} == {"slow_a"}
    assert one(result.spans, "endless")["attributes"]["otel_gpu.profile.id"] == report.id


@both
@pytest.mark.parametrize("theirs", ["cProfile", "pyinstrument"])
def test_the_programs_own_profiler_wins(profiled, profiler, theirs):
    result = profiled.run(f"""
        import contextlib, cProfile, pstats, pyinstrument

        @contextlib.contextmanager
        def own():
            with cProfile.Profile() if {theirs!r} == "cProfile" else pyinstrument.Profiler() as profile:
                yield
                slow_b()
            seen = str(pstats.Stats(profile).stats) if {theirs!r} == "cProfile" else profile.output_text()
            assert "slow_b" in seen

        profiling.start(profiler={profiler!r})
        with own(), otel_gpu.span("theirs first"):
            slow_a()
        with otel_gpu.span("ours first"), own():
            slow_a()
        with otel_gpu.span("alone"):
            slow_a()
        """)
    side_by_side = theirs == "cProfile" and sys.version_info >= (3, 12)
    reported = {"alone", "ours first"} if side_by_side else {"alone"}
    assert profiled.tables().keys() == reported
    assert {s["name"] for s in result.spans if "otel_gpu.profile.id" in s["attributes"]} == reported
    assert profiled.session().skipped == {"own_profiler": 3 - len(reported)}


@both
def test_a_forked_child_leaves_its_parents_call_alone_and_follows_by_itself(profiled, profiler):
    profiled.run(f"""
        import multiprocessing

        def child():
            assert sys.getprofile() is sys.gettrace() is None
            with otel_gpu.span("child"):
                slow_b()

        profiling.start(profiler={profiler!r})
        with otel_gpu.span("parent"):
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            slow_a()
        assert process.exitcode == 0
        """)
    tables = profiled.tables()
    assert tables["parent"].keys() & {"slow_a", "slow_b"} == {"slow_a"}
    assert tables["child"].keys() & {"slow_a", "slow_b"} == {"slow_b"}


def test_no_provider_is_needed(profiled):
    profiled.run(
        """
        profiling.start()
        with otel_gpu.span("untraced"):
            slow_a()
        """,
        OTEL_GPU_TRACE_DIR=None,
    )
    (report,) = profiled.session().reports
    assert (report.profiler, report.trace_id, report.span_id) == ("pyinstrument", None, None)
    assert "slow_a" in profiled.rows(report)


def test_the_timeline_starts_at_the_profiled_code_and_hides_our_wrappers(profiled):
    profiled.run("""
        @otel_gpu.span
        def inner():
            slow_a()

        @otel_gpu.span
        def plain():
            inner()

        @otel_gpu.span
        def generator():
            yield inner()

        @otel_gpu.span
        async def coroutine():
            inner()

        def block():
            with otel_gpu.span("block"):
                inner()

        async def awaiting():
            await coroutine()

        profiling.start(profiler="pyinstrument")
        plain(), list(generator()), asyncio.run(awaiting()), block()
        profiling.stop()
        """)
    tables = profiled.tables()
    assert len(tables) == 4
    for name, rows in tables.items():
        around = {
            row.name for row in rows.values() if row.total_ms >= rows["slow_a"].total_ms and row.self_ms < 10
        }
        assert around - {"spin"} == {name, "inner", "slow_a"}


def test_a_program_under_gevent_is_followed_while_it_does_not_yield(profiled):
    program = profiled.programs.write(
        """
        from gevent import monkey; monkey.patch_all()
        import sys, time, otel_gpu
        from otel_gpu import profiling
        from otel_gpu.profiling._store import folder, model

        with otel_gpu.span("first"):
            pass
        plan = model.new_plan(None, "cprofile", None, None, 1, 600)
        folder.configured().start(plan)  # as another process would
        deadline = time.monotonic() + 60
        while not folder.configured().session(plan.id).reports and time.monotonic() < deadline:
            with otel_gpu.span("busy"):
                sum(range(100_000))
        print(len(folder.configured().session(plan.id).reports), profiling.stop())
        """,
        prelude=False,
    )
    process = profiled.programs.launch(program, OTEL_GPU_PROFILE_DIR=profiled.path, OTEL_GPU_TRACE_DIR=None)
    result = profiled.programs.finish(process)
    assert (result.out, result.err) == ("1 None\n", "")
