"""Follows the folder: one thread notices sessions, and another writes the reports."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from otel_gpu._config.settings import PROFILE_DIR
from otel_gpu._core import active, components
from otel_gpu._util.background import BackgroundTask, Flush
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import own_failure, warn_once
from otel_gpu.profiling import _capture, _pools
from otel_gpu.profiling._run import Run
from otel_gpu.profiling._store.folder import configured
from otel_gpu.profiling._store.model import Plan, ProfilingError

_INTERVAL = 0.25
_TIMEOUT = 2.0  # for a folder that does not answer
_FLUSH_TIMEOUT = 30.0

#: The session that runs, if any.
run: Run | None = None
_follower: _Follower | None = None


class _Follower(components.Component):
    """Both threads start at once: Python starts none while it exits."""

    def __init__(self) -> None:
        self.runs: dict[Plan, Run] = {}  # also ended ones, whose calls may still be running
        self._prepared: Path | None = None
        self._jobs: deque[Callable[[], None]] = deque()
        self.writer = BackgroundTask("profile_writer", self._write)
        self.watcher = BackgroundTask("profile_watcher", lambda: _guarded(self._look), _INTERVAL)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        self.writer.request()

    def _write(self) -> bool:
        while self._jobs:
            _guarded(self._jobs.popleft())
        return True

    def _running(self) -> Run | None:
        if not PROFILE_DIR.text():
            return None
        folder = configured()
        plan = folder.running()
        if folder.path != self._prepared or (plan and plan not in self.runs):
            folder.prepare()  # also before any session, so that it belongs to the program's user
            self._prepared = folder.path
        if plan and plan not in self.runs:
            self.runs[plan] = Run(folder, plan, self.submit)
        return self.runs[plan] if plan else None

    def _look(self) -> None:
        global run
        try:
            run = current = self._running()
        except ProfilingError as error:
            run = current = None
            warn_once(str(error), "no profiling: %s.", str(error))
        for each in self.runs.values():
            each.tend()
        self.runs = {plan: each for plan, each in self.runs.items() if each is current or not each.is_idle()}
        if current is not None:
            _pools.follow()
            if self._offer not in active.observers:
                active.observers.append(self._offer)
            current.began_ns = min(current.began_ns, monotonic_ns())
        is_needed = current is not None or any(each.is_recording() for each in self.runs.values())
        if not is_needed or _follower is not self:  # a shutdown may come while the folder is being read
            self._leave_session()

    def _offer(self, span: active.ActiveSpan) -> active.Observation | None:
        return None if (current := run) is None else current.offer(span)

    def _leave_session(self) -> None:
        global run
        run = None
        if self._offer in active.observers:
            active.observers.remove(self._offer)
        _pools.unfollow()

    def _end(self) -> None:
        global _follower
        _follower = None
        components.registered.remove(self)
        self._leave_session()

    def flush(self, last: bool) -> Iterable[Flush]:
        self._jobs.extend([each.save for each in list(self.runs.values())])
        return [self.writer.request()]

    def shutdown(self) -> Iterable[Flush]:
        if components.started:  # spans that are open go on
            return ()
        self._end()
        return [*self.watcher.stop(), *self.writer.stop()]

    def after_fork(self) -> None:
        self._end()
        _capture.after_fork()
        if (operators := sys.modules.get(f"{__package__}._recorders.operators")) is not None:
            operators.after_fork()


def _guarded(action: Callable[[], None]) -> bool:
    try:
        action()
    except Exception:
        own_failure()
    return True


def start() -> None:
    """Begins to follow, and returns when a session that is already running applies to this process."""
    global _follower
    with components.lock:
        if _follower is None:
            components.registered.append(_follower := _Follower())
    look()


def look() -> None:
    """Makes a change to the folder apply to this process at once."""
    if _follower is not None:
        _follower.watcher.request().done.wait(_TIMEOUT)
    elif components.prepared and PROFILE_DIR.text():  # the variable was set after the first span
        start()


def drain() -> None:
    """Waits for the reports of the calls that have ended."""
    for request in _follower.flush(last=False) if _follower else ():
        request.done.wait(_FLUSH_TIMEOUT)
