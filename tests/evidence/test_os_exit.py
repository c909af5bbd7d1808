"""Children that leave by `os._exit`."""

from tests.support.programs import named, spans_in

FORK = """
otel_gpu.configure()
from os import _exit

def child(status, before=int):
    if not (pid := os.fork()):
        otel_gpu.span("task")(dir)()
        before()
        _exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def test_a_child_delivers_its_spans_and_keeps_its_status(programs):
    result = programs.run(FORK + "with otel_gpu.span('parent'): print([child(0), child(155)])")
    assert (result.value, result.err) == ([0, 155], "")
    assert sorted(span["name"] for span in result.spans) == ["parent", "task", "task"]
    ends = named(spans_in(programs.folder, records=True), "otel_gpu.process.end")
    assert [end["attributes"]["process.exit.code"] for end in ends] == [0, 155, 0]


def test_a_child_leaves_although_it_holds_a_lock_that_the_delivery_needs(programs):
    code = """
import signal
from otel_gpu._instrumentation.runtime.life import life

def interrupted():
    life._lock.acquire()
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.3)

print([child(3, lambda: life._lock.acquire()), child(4, interrupted)])
"""
    assert programs.run(FORK + code, OTEL_GPU_EXIT_TIMEOUT=1).value == [3, 4]
