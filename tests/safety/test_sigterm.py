import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.backends import poll
from tests.support.programs import one

TRACED = """
        import ctypes, signal
        {before}
        otel_gpu.configure()
        {after}
        otel_gpu.span("finished")(os.getpid)()
        with otel_gpu.span("open"):
            print("ready")
            {wait}
            print("went on")
"""
# A second lock of a mutex blocks for ever, and no signal ends the wait.
IN_C = "lock = ctypes.CDLL(None).pthread_mutex_lock; mutex = ctypes.create_string_buffer(64); lock(mutex); lock(mutex)"
UNTIL_ASKED = "while not globals().get('asked'): time.sleep(0.01)"


def terminate(programs, status, before="", after="", wait="time.sleep(600)", **settings):
    process = programs.start(TRACED.format(before=before, after=after, wait=wait), **settings)
    assert process.stdout.readline() == "ready\n"
    if wait == IN_C:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
    process.terminate()
    return programs.finish(process, status, timeout=30)


def unfinished(result):
    return {span["name"]: span["attributes"].get("otel_gpu.unfinished", False) for span in result.spans}


@pytest.mark.parametrize(
    "wait", ["time.sleep(600)", IN_C, "while True: pass"], ids=["asleep", "in C", "busy"]
)
def test_spans_are_delivered_and_the_process_dies_of_the_signal(programs, wait):
    result = terminate(programs, -signal.SIGTERM, wait=wait, OTEL_GPU_EXIT_TIMEOUT=60)
    assert unfinished(result) == {"finished": False, "open": True}
    assert (result.out, result.err) == ("", "")


def test_a_hung_collector_does_not_keep_the_process_alive(programs, receiver, no_records):
    receiver.answer = "hang"
    settings = receiver.settings("http/protobuf") | {"OTEL_EXPORTER_OTLP_TIMEOUT": 3_600_000}
    result = terminate(programs, -signal.SIGTERM, wait=IN_C, OTEL_GPU_EXIT_TIMEOUT=2, **settings)
    assert result.err.startswith("otel_gpu: 2 spans lost")


GRACEFUL = "signal.signal(signal.SIGTERM, lambda *_: globals().update(asked=True))"
CHAINING = (
    "old = signal.signal(15, lambda *args: (globals().update(asked=True), callable(old) and old(*args)))"
)
IF_DEFAULT = f"signal.getsignal(15) is signal.SIG_DFL and {GRACEFUL}"
ONCE = (
    "old = signal.signal(signal.SIGTERM, lambda *_: (signal.signal(15, old), globals().update(asked=True)))"
)


@pytest.mark.parametrize(
    "handler",
    [{"before": GRACEFUL}, {"after": GRACEFUL}, {"after": CHAINING}, {"after": ONCE}, {"after": IF_DEFAULT}],
    ids=["before ours", "after ours", "chains", "puts the default back", "only if there is none"],
)
@pytest.mark.parametrize("launcher", [{}, {"TORCHELASTIC_RUN_ID": "none"}])
def test_a_handler_of_the_programs_decides_to_go_on(programs, handler, launcher):
    result = terminate(programs, 0, **handler, **launcher, wait=f"exec({UNTIL_ASKED!r}); time.sleep(0.5)")
    assert result.out == "went on\n"
    assert unfinished(result) == {"finished": False, "open": False}


def test_after_a_lull_a_span_has_left_with_no_flush_whatever_the_batch_delay(programs):
    process = programs.start(
        TRACED.format(before="", after="", wait="time.sleep(600)"), OTEL_BSP_SCHEDULE_DELAY=600_000
    )
    assert poll(
        lambda: [file for file in programs.folder.glob("*") if file.read_text().endswith("\n")], bool, 60
    )
    process.kill()
    assert unfinished(programs.finish(process, -signal.SIGKILL)) == {"finished": False}


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_that_the_program_blocks_waits(programs, receiver, protocol, name):
    code = f"""
        import signal
        otel_gpu.configure()
        with otel_gpu.step(), otel_gpu.span("watched", warn_after=60):
            pass
        otel_gpu.flush(60)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{name}])
        os.kill(os.getpid(), signal.{name})
        time.sleep(1)
        print("written whole")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.{name}])
        time.sleep(60)
    """
    settings = receiver.settings(protocol) | {"OTEL_METRICS_EXPORTER": "otlp"}
    assert programs.run(code, -signal.Signals[name], **settings).out == "written whole\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_that_holds_the_gil_dies_when_it_is_terminated(programs, method):
    code = f"""
        import ctypes, multiprocessing

        def stuck(ready):
            otel_gpu.span("work")(os.getpid)()
            open(ready, "w").close()
            {IN_C.replace("CDLL", "PyDLL")}

        def wait_for(file):
            while not os.path.exists(file):
                time.sleep(0.01)
            time.sleep(0.3)

        if __name__ == "__main__":
            otel_gpu.configure()
            context = multiprocessing.get_context("{method}")
            (child := context.Process(target=stuck, args=["child"])).start()
            wait_for("child")
            child.terminate()
            child.join()
            with context.Pool(1) as pool:
                pool.apply(otel_gpu.span(os.getpid))
                pool.apply_async(stuck, ["worker"])
                wait_for("worker")
            print(child.exitcode)
    """
    assert programs.finish(programs.start(code), timeout=60).value == -signal.SIGTERM


def test_a_handler_that_puts_ours_back_and_raises_the_signal_again_ends_the_process(programs):
    again = "old = signal.signal(15, lambda *_: (signal.signal(15, old), signal.raise_signal(15)))"
    # Short sleeps: Python runs no handler for a signal that lands just before a sleep, until that ends.
    result = terminate(programs, -signal.SIGTERM, after=again, wait=UNTIL_ASKED)
    assert unfinished(result) == {"finished": False, "open": True}


def test_an_ignored_signal_stays_ignored(programs):
    result = terminate(programs, 0, before="signal.signal(15, signal.SIG_IGN)", wait="sys.stdin.read()")
    assert result.out == "went on\n"


@pytest.mark.parametrize("settings", [{"OTEL_GPU_SIGTERM": "false"}, {"OTEL_GPU_DISABLE": "gc, SIGTERM"}])
def test_it_can_be_switched_off(programs, settings):
    check = "assert ctypes.pythonapi.PyOS_getsig(15) == 0"
    assert "open" not in unfinished(terminate(programs, -signal.SIGTERM, after=check, **settings))


@pytest.mark.parametrize("launcher", [{}, {"TORCHELASTIC_RUN_ID": "none"}])
def test_terminating_a_child_never_ends_the_parent(programs, launcher):
    code = """
        import multiprocessing
        otel_gpu.configure()
        statuses = set()
        for _ in range(30):
            (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
            child.terminate()
            child.join()
            statuses.add(child.exitcode)
        print(list(statuses))
    """
    assert programs.run(code, **launcher).value == [-signal.SIGTERM]


@pytest.mark.simulator
def test_a_process_that_waits_for_a_hung_gpu_dies_with_its_spans_delivered(programs):
    hang = "gpu.start(); otel_gpu.span('queued')(gpu.work)(3_600_000)"
    result = terminate(
        programs, -signal.SIGTERM, after=hang, wait="torch.cuda.synchronize()", OTEL_GPU_EXIT_TIMEOUT=60
    )
    assert one(result.spans, "finished")["attributes"]["gpu.unmeasured"] == "timeout"
    assert unfinished(result) == {"queued": False, "finished": False, "open": True}


def test_a_daemon_threads_open_span_is_delivered_at_a_normal_exit(programs):
    code = """
        import threading
        otel_gpu.configure()
        opened = threading.Event()
        wait = otel_gpu.span("background")(lambda: (opened.set(), time.sleep(600)))
        threading.Thread(target=wait, daemon=True).start()
        opened.wait()
    """
    assert unfinished(programs.run(code)) == {"background": True}


RESTORED = "old = signal.signal(15, lambda *_: None); os.kill(os.getpid(), 15); signal.signal(15, old)"
ASYNCIO = "import asyncio; loop = asyncio.new_event_loop(); loop.add_signal_handler(signal.SIGHUP, print)"
TRIO = "import trio; trio.run(trio.sleep, 0)"
GEVENT = "from gevent import monkey; monkey.patch_all()"
CLOSE_IN_C = "[ctypes.CDLL(None).close(fd) for fd in range(3, 2000)]"


@pytest.mark.parametrize(
    "program",
    [
        {"after": RESTORED},
        {"after": ASYNCIO},
        {"after": f"{ASYNCIO}; {RESTORED}"},
        {"after": TRIO},
        {"after": "os.closerange(3, 2000)"},
        {"after": CLOSE_IN_C},
    ],
    ids=["handler restored", "asyncio", "asyncio and handler", "trio", "descriptors closed", "closed from C"],
)
def test_a_blocked_program_that_manages_signals_or_descriptors_dies_with_its_spans_delivered(
    programs, program
):
    result = terminate(programs, -signal.SIGTERM, **program, wait=IN_C, OTEL_GPU_EXIT_TIMEOUT=60)
    assert (unfinished(result), result.out, result.err) == ({"finished": False, "open": True}, "", "")


def test_more_sigterms_do_not_cut_the_delivery_short(programs, receiver):
    receiver.pauses = [1]
    code = TRACED.format(before="", after="", wait=IN_C)
    process = programs.start(code, **receiver.settings("http/protobuf"), OTEL_GPU_EXIT_TIMEOUT=60)
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert poll(lambda: Path(f"/proc/{process.pid}/status").read_text(), catches_sigterm, 60)
    while process.poll() is None:
        process.terminate()
        time.sleep(0.002)
    programs.finish(process, -signal.SIGTERM)
    assert sorted(receiver.names) == ["finished", "open"]


def test_a_rank_of_torchrun_that_is_blocked_in_c_outlasts_two_sigterms_at_once(programs):
    process = programs.start(TRACED.format(before="", after="", wait=IN_C), TORCHELASTIC_RUN_ID="none")
    assert process.stdout.readline() == "ready\n"
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    for _ in range(2):
        process.terminate()
        time.sleep(0.005)
    result = programs.finish(process, -signal.SIGTERM)
    assert (unfinished(result), result.err) == ({"finished": False, "open": True}, "")


def catches_sigterm(status):
    """After a first SIGTERM: whether the delivery has begun."""
    fields = dict(line.split(":", 1) for line in status.splitlines())
    return int(fields["SigCgt"], 16) >> 14 & 1 and not int(fields["ShdPnd"], 16)


def test_event_loops_get_their_signals_and_find_the_wakeup_descriptor_free(programs):
    code = """
        import asyncio, signal, trio
        otel_gpu.configure()

        async def with_trio():
            with trio.open_signal_receiver(signal.SIGTERM) as signals:
                os.kill(os.getpid(), signal.SIGTERM)
                print(await anext(signals))

        async def with_asyncio():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (asked := asyncio.Event()).set)
            os.kill(os.getpid(), signal.SIGTERM)
            print(await asked.wait())

        trio.run(with_trio)
        asyncio.run(with_asyncio())
        print(signal.set_wakeup_fd(-1))
    """
    result = programs.run(code)
    assert (result.out, result.err) == ("15\nTrue\n-1\n", "")


@pytest.mark.parametrize(
    "close",
    [
        "os.closerange(3, 256)",
        "os.closerange(3, 2000)",
        "[os.close(fd) for fd in range(3, 2000) if os.path.exists(f'/dev/fd/{fd}')]",
        CLOSE_IN_C,
    ],
    ids=["some", "all", "one by one", "from C"],
)
def test_a_daemon_that_closes_descriptors_keeps_its_next_files_to_itself(programs, close):
    code = f"""
        import ctypes, signal, tempfile
        otel_gpu.configure()
        {close}
        signal.signal(signal.SIGHUP, lambda *_: None)
        os.kill(os.getpid(), signal.SIGHUP)
        files = [tempfile.TemporaryFile(buffering=0) for _ in range(1010)]
        os.kill(os.getpid(), signal.SIGHUP)
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if os.fork() == 0:
            os._exit(any(not os.path.exists(f"/dev/fd/{{file.fileno()}}") for file in files))
        print([os.wait()[1], sum(file.tell() for file in files)])
        del files
        otel_gpu.span("work")(os.getpid)()
    """
    result = programs.run(code, PYTHONWARNINGS="ignore:This process")
    assert (result.value, unfinished(result), result.err) == ([0, 0], {"work": False}, "")


@pytest.mark.parametrize("send", ["signal.raise_signal(15)", "os.kill(os.getpid(), 15)"])
def test_a_handler_that_restores_the_default_and_sends_the_signal_again_loses_nothing(programs, send):
    again = f"signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), {send}))"
    # Short sleeps: Python runs no handler for a signal that lands just before a sleep, until that ends.
    result = terminate(programs, -signal.SIGTERM, after=again, wait=UNTIL_ASKED)
    assert unfinished(result) == {"finished": False, "open": True}


def test_a_default_set_from_c_is_not_taken_for_a_signal(programs):
    code = f"import ctypes, signal; otel_gpu.configure(); {ASYNCIO}; ctypes.CDLL(None).signal(15, None)"
    programs.run(code + "; time.sleep(0.4)")


def test_an_export_after_the_program_has_closed_its_connection_leaves_the_programs_files_alone(
    programs, stack
):
    code = """
        import tempfile
        otel_gpu.configure()
        otel_gpu.span("before")(os.getpid)()
        otel_gpu.flush(60)
        os.closerange(3, 256)
        files = [tempfile.TemporaryFile(buffering=0) for _ in range(20)]
        otel_gpu.span("after")(os.getpid)()
        print(json.dumps([otel_gpu.flush(60), sum(os.fstat(file.fileno()).st_size for file in files)]))
    """
    assert programs.run(code, OTEL_EXPORTER_OTLP_ENDPOINT=stack.http_endpoint).value == [True, 0]
