"""Follows the folder: one thread notices sessions, and another writes the reports."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

from otel_gpu._config.settings import PROFILE_DIR
from otel_gpu._core import active, components
from otel_gpu._util.background import BackgroundTask, Flush
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import own_failure, warn_once
from otel_gpu.profiling import _pools, _recorders, _threads
from otel_gpu.profiling._run import Run
from otel_gpu.profiling._store.folder import Folder, configured
from otel_gpu.profiling._store.model import ProfilingError

_INTERVAL = 0.25
_TIMEOUT = 2.0  # for a folder that does not answer
_FLUSH_TIMEOUT = 30.0

#: The session that runs, if any.
run: Run | None = None
_follower: _Follower | None = None


class _Follower:
    """Both threads start at once: Python starts none while it exits."""

    def __init__(self) -> None:
        self.runs: list[Run] = []  # also ended ones, whose calls may still be running
        self._ready: Folder | None = None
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

    def _look(self) -> None:
        global run
        plan = folder = None
        try:
            if PROFILE_DIR.text():
                folder = configured()
                if self._ready is None or self._ready.path != folder.path:
                    folder.prepare()  # now, so that it belongs to the program's user
                    self._ready = folder
                plan = folder.running()
                if plan and not (run and run.plan == plan):
                    folder.prepare()
        except ProfilingError as error:
            plan = None
            warn_once(str(error), "no profiling: %s.", str(error))
        if plan is None or folder is None:
            run = None
        elif run is None or run.plan != plan:
            known = [each for each in self.runs if each.plan == plan]  # the folder was away for a moment
            run = known[0] if known else Run(folder, plan, self.submit)
            self.runs = self.runs if known else [*self.runs, run]
        if run is None:
            _stop_observing()
        else:
            _pools.follow()
            run.tend()
            if _offer not in active.observers:
                active.observers.append(_offer)
            run.began_ns = min(run.began_ns, monotonic_ns())
        if run is None and not any(each.recording for each in self.runs):
            _pools.unfollow()
        for each in self.runs:
            if each is not run:
                each.tend()
        self.runs = [each for each in self.runs if each is run or not each.is_idle()]


def _offer(span: active.ActiveSpan) -> active.Observation | None:
    return None if (current := run) is None else current.offer(span)


def _stop_observing() -> None:
    if _offer in active.observers:
        active.observers.remove(_offer)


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
            _follower = _Follower()
        if _profiler not in components.registered:
            components.registered.append(_profiler)
    look()


def look() -> None:
    """Makes a change to the folder apply to this process at once."""
    if _follower is not None:
        _follower.watcher.request().done.wait(_TIMEOUT)
    elif components.prepared and PROFILE_DIR.text():  # the variable was set after the first span
        start()


def drain() -> None:
    """Waits for the reports of the calls that have ended."""
    for request in _profiler.flush(last=False):
        request.done.wait(_FLUSH_TIMEOUT)


class _Profiler(components.Component):
    def flush(self, last: bool) -> Iterable[Flush]:
        if _follower is not None:
            for each in _follower.runs:
                _follower.submit(each.save)
            yield _follower.writer.request()

    def shutdown(self) -> Iterable[Flush]:
        global run, _follower
        if (follower := _follower) is None or components.started:  # spans that are open go on
            return ()
        run = _follower = None
        _stop_observing()
        _pools.unfollow()
        return [*follower.watcher.stop(), *follower.writer.stop()]

    def after_fork(self) -> None:
        global run, _follower
        run = _follower = None
        _stop_observing()
        _pools.unfollow()
        _threads.after_fork()
        _recorders.after_fork()


_profiler = _Profiler()
