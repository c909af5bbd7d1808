"""Work on threads of our own: loops, and calls that may never return, whose callers must keep a deadline."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from otel_gpu._util import threads
from otel_gpu._util.clock import monotonic
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure, warn_once

T = TypeVar("T")


@dataclass
class Flush:
    """A request to deliver, and its answer."""

    done: threads.Event = field(default_factory=threads.Event)
    ok: bool = True
    #: Called after the last flush's deadline, to count what is still undelivered.
    give_up: Callable[[], None] = field(default=lambda: None)

    def wait(self, deadline: float) -> bool:
        return self.done.wait(deadline - monotonic()) and self.ok


class Loop:
    """Calls `turn` again and again. That gives the seconds until the next call, or None to wait for `wake`."""

    def __init__(self, name: str, turn: Callable[[], float | None]) -> None:
        self._name, self._turn = name, turn
        self._wakeup = threads.Wakeup()
        self._lock = threads.RLock()
        self._thread: threads.Thread | None = None
        self.wake = self._wakeup.notify
        self.running = False

    def start(self) -> None:
        """It may be called again, also after `stop`."""
        with self._lock:
            if self._thread is None:
                self._thread = threads.Thread(self._name, self._run)
            self.running = True

    def stop(self) -> list[Flush]:
        """The thread ends after its turn."""
        with self._lock:
            self.running = False
            self.wake()
            return [] if self._thread is None or self.is_current() else [Flush(self._thread.ended)]

    def is_current(self) -> bool:
        return (thread := self._thread) is not None and thread.is_current()

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._thread is None or not self._thread.is_current():  # an interrupt cut `start` short
                    return
                if not self.running:
                    self._thread = None
                    return
            try:
                pause = self._turn()
            except Exception:
                own_failure()
                pause = 0.1
            self._wakeup.wait(pause)


class BackgroundTask(Loop):
    """Runs `action` on request, and every `interval` seconds if one is given.

    The thread starts at once: Python starts none while it exits.
    """

    def __init__(self, name: str, action: Callable[[], bool], interval: float | None = None) -> None:
        super().__init__(name, self._answer)
        self._action, self._interval = action, interval
        self._due = monotonic() + (interval or 0)
        self._requests: deque[Flush] = deque()
        self.start()

    def request(self) -> Flush:
        self._requests.append(request := Flush())
        self.wake()
        return request

    def _answer(self) -> float | None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        if requests or (self._interval and monotonic() >= self._due):
            try:
                ok = self._action()
            except Exception as error:
                warn_once(self._action, "a flush failed: %s", str(error))
                ok = False
            self._due = monotonic() + (self._interval or 0)
            for request in requests:
                request.ok = ok
                request.done.set()
        return self._interval and self._due - monotonic()


def call_within(timeout: float, name: str, action: Callable[[], T]) -> T | None:
    """Calls it on a new thread, which is left behind if it takes too long. Gives None then, or if it fails."""
    answers: list[T] = []
    answered = threads.Wakeup()  # not an Event: the caller may be gevent's hub, which must not yield

    def run() -> None:
        try:
            answers.append(action())
        except Exception:
            own_failure()
        answered.notify()

    try:
        threads.Thread(name, run)
    except RuntimeError:  # Python starts none while it exits
        reraise_interrupt()
        return None
    answered.wait(timeout)
    return answers[0] if answers else None
