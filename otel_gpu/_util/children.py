"""Whether this process is another's child, and how a forked one ends."""

import os
import sys
import threading
from collections.abc import Callable

from otel_gpu._util import threads

_forking = threads.local()


def is_of_multiprocessing() -> bool:
    """A spawned child has no parent yet while it imports the program, but its command line tells."""
    parent = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)
    return "--multiprocessing-fork" in sys.orig_argv or parent() is not None


class _AtThreadsEnd:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._pid, self._thread = action, os.getpid(), threading.current_thread()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._pid == os.getpid():
            threads.Thread("last", self._after_the_others)

    def _after_the_others(self) -> None:
        # A thread that `threading` has not started stays listed after its end.
        while any(
            each is not self._thread and "Dummy" not in type(each).__name__ for each in threading.enumerate()
        ):
            threads.sleep(0.1)
        self._action()


def after_the_programs_last(action: Callable[[], None]) -> None:
    """In a child that was forked off the main thread, no exit hook runs: it ends with its last thread, ours included.

    Call it right after any fork. In such a child, `action` is then called once only our threads are left.
    """
    _forking.end = _AtThreadsEnd(action)
