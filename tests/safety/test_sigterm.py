import signal
import subprocess

import pytest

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


def test_a_hung_collector_does_not_keep_the_process_alive(programs, receiver):
    receiver.answer = "hang"
    settings = receiver.settings("http/protobuf") | {"OTEL_EXPORTER_OTLP_TIMEOUT": 3_600_000}
    result = terminate(programs, -signal.SIGTERM, wait=IN_C, OTEL_GPU_EXIT_TIMEOUT=2, **settings)
    assert result.err.startswith("otel_gpu: 2 spans lost")


GRACEFUL = "signal.signal(signal.SIGTERM, lambda *_: globals().update(asked=True))"
CHAINING = "old = signal.signal(signal.SIGTERM, lambda *args: (globals().update(asked=True), old(*args)))"
ONCE = (
    "old = signal.signal(signal.SIGTERM, lambda *_: (signal.signal(15, old), globals().update(asked=True)))"
)


@pytest.mark.parametrize(
    "handler",
    [{"before": GRACEFUL}, {"after": GRACEFUL}, {"after": CHAINING}, {"after": ONCE}],
    ids=["before ours", "after ours", "calls ours", "puts ours back"],
)
def test_a_handler_of_the_programs_decides_to_go_on(programs, handler):
    result = terminate(programs, 0, **handler, wait=f"exec({UNTIL_ASKED!r}); time.sleep(0.5)")
    assert result.out == "went on\n"
    assert unfinished(result) == {"finished": False, "open": False}


def test_an_earlier_handler_that_ends_the_process_at_once_loses_no_finished_span(programs):
    result = terminate(programs, 7, before="signal.signal(signal.SIGTERM, lambda *_: os._exit(7))")
    assert unfinished(result) == {"finished": False}


def test_a_handler_that_puts_ours_back_and_raises_the_signal_again_ends_the_process(programs):
    again = "old = signal.signal(15, lambda *_: (signal.signal(15, old), signal.raise_signal(15)))"
    assert unfinished(terminate(programs, -signal.SIGTERM, after=again)) == {"finished": False, "open": True}


def test_an_ignored_signal_stays_ignored(programs):
    result = terminate(programs, 0, before="signal.signal(15, signal.SIG_IGN)", wait="sys.stdin.read()")
    assert result.out == "went on\n"


@pytest.mark.parametrize(
    ("before", "settings"),
    [
        ("", {"OTEL_GPU_SIGTERM": "false"}),
        ("fd = os.pipe()[1]; os.set_blocking(fd, False); signal.set_wakeup_fd(fd)", {}),
    ],
    ids=["switched off", "wakeup descriptor taken"],
)
def test_no_handler_is_installed(programs, before, settings):
    check = "assert signal.getsignal(15) == signal.SIG_DFL and signal.set_wakeup_fd(-1) == globals().get('fd', -1)"
    terminate(programs, -signal.SIGTERM, before=before, after=check, **settings)


def test_terminating_a_child_never_ends_the_parent(programs):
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
    assert programs.run(code).value == [-signal.SIGTERM]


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
