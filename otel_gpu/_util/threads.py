"""The library's threads. They are real also under gevent, take no signals, and `threading` does not list them.

A greenlet of ours would run only when the program yields, stop all of the program when it blocks in C, and
live on in a forked child.
"""

from __future__ import annotations

import _queue
import _thread
import contextlib
import functools
import signal
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_gpu._util.clock import monotonic

if TYPE_CHECKING:
    from queue import SimpleQueue as SimpleQueue
    from threading import RLock as RLock
else:
    SimpleQueue = _queue.SimpleQueue
    RLock = _thread.RLock

#: The names of our threads, by native id.
running: dict[int, str] = {}
#: Called by a thread of ours that has had to wait for the GIL, as soon as it has that. None of them may raise.
when_held_up: list[Callable[[], None]] = []
_HELD_UP = 0.004  # a thread asks for the GIL after 5 ms
_GREENLET_POLL = 0.002
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV")  # blocked, they would get past `faulthandler`


def _unpatched(module: str, name: str) -> Any:
    """The standard library's own function of that name. The module must be imported."""
    get_original = getattr(sys.modules.get("gevent.monkey"), "get_original", None)
    return get_original(module, name) if get_original else getattr(sys.modules[module], name)


_start_new_thread = _unpatched("_thread", "start_new_thread")
#: Under gevent, the usual ones would give the greenlet's id, and yield to other greenlets.
get_ident: Callable[[], int] = _unpatched("_thread", "get_ident")
sleep: Callable[[float], None] = _unpatched("time", "sleep")
local = _unpatched("_thread", "_local")
#: False under a library other than gevent that replaces threads, such as eventlet.
ARE_REAL = isinstance(_start_new_thread, types.BuiltinFunctionType)


def is_ours() -> bool:
    return _thread.get_native_id() in running


def _stay_unlisted() -> None:
    """`threading` lists any thread that has called `current_thread()`, as `logging` does."""
    if is_ours():
        getattr(threading, "_active", {}).pop(get_ident(), None)


class Wakeup:
    """For one waiting thread. A signal handler or a finalizer may call `notify`, which runs no bytecode."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[None] = SimpleQueue()
        self.notify: Callable[..., None] = functools.partial(self._queue.put, None)

    def wait(self, timeout: float | None) -> bool:
        """Says whether `notify` was called, now or since the last wait."""
        _stay_unlisted()
        began = monotonic()
        try:
            self._queue.get(timeout=timeout and min(max(timeout, 0), threading.TIMEOUT_MAX))
        except _queue.Empty:
            if monotonic() - began > (timeout or 0) + _HELD_UP and is_ours():
                for action in when_held_up.copy():
                    action()
            return False
        while not self._queue.empty():
            self._queue.get()
        return True


class Event:
    """On a thread of ours, gevent's would import its hub, which the program may be in the midst of."""

    def __init__(self) -> None:
        self._is_set = False
        self._queue: SimpleQueue[None] = SimpleQueue()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._queue.put(None)

    def wait(self, timeout: float) -> bool:
        if _thread.start_new_thread is not _start_new_thread and not is_ours():
            deadline = monotonic() + timeout
            while not self._is_set and monotonic() < deadline:
                time.sleep(_GREENLET_POLL)  # gevent's, so the other greenlets run on
        elif not self._is_set:
            with contextlib.suppress(_queue.Empty):
                self._queue.get(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))
                self._queue.put(None)  # for the next waiter
        return self._is_set


class Thread:
    """Starts at once, and does not keep the process alive. It must wait only on this module's classes."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        self._native_id: int | None = None
        self.ended = Event()
        if sys.platform == "win32":
            _start_new_thread(self._run, (name, target))
            return
        # A thread inherits the mask. One that took signals would defeat the program's own blocking of them.
        set_mask = sys.modules["_signal"].pthread_sigmask  # in C, so no interrupt comes before the call
        before = set_mask(signal.SIG_BLOCK, ())
        try:
            set_mask(signal.SIG_BLOCK, signal.valid_signals() - {signal.Signals[each] for each in _FAULTS})
            _start_new_thread(self._run, (name, target))
        finally:
            set_mask(signal.SIG_SETMASK, before)

    def is_current(self) -> bool:
        return self._native_id == _thread.get_native_id() and not self.ended.is_set()

    def _run(self, name: str, target: Callable[[], object]) -> None:
        self._native_id = _thread.get_native_id()
        running[self._native_id] = name
        try:
            target()
        finally:
            _stay_unlisted()
            del running[self._native_id]
            self.ended.set()
