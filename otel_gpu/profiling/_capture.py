"""One profiled call, from its span's start until its recording is handed to the writer."""

from __future__ import annotations

import os
import secrets
import socket
from typing import Protocol

from otel_gpu._core.active import ActiveSpan
from otel_gpu._model import names
from otel_gpu._util import clock
from otel_gpu._util.finalizers import set_if_safe
from otel_gpu._util.log import own_failure
from otel_gpu.profiling import _threads
from otel_gpu.profiling._recorders.base import Recorder, SkipError, name_of
from otel_gpu.profiling._request import REQUEST
from otel_gpu.profiling._store.model import Plan, Report
from otel_gpu.profiling._threads import OWNER, ThreadState, here


class Run(Protocol):
    plan: Plan

    def deliver(self, capture: Capture) -> None: ...


class Capture:
    """Any thread may end it. It is delivered when, after that, no thread is in a turn of it."""

    def __init__(self, run: Run, call: ActiveSpan, recorder: Recorder) -> None:
        self.run, self.call, self.recorder = run, call, recorder
        self.deadline = clock.monotonic() + recorder.max_seconds
        self.over = False
        self.threads: set[ThreadState] = set()
        self.request = REQUEST.get()
        self.report: Report | None = None
        self._pid = os.getpid()
        self._in_turn: set[ThreadState] = set()
        self._outer: _threads.Capture | None = None
        # Taking from a dictionary is atomic, and a lock could deadlock when the collector closes a generator.
        self._once = {"finish": True, "deliver": True}
        self._finished = False
        recorder.interrupt = self.finish

    def resume(self) -> None:
        if not self.over and self._pid == os.getpid():
            self._outer = OWNER.get()
            set_if_safe(OWNER, self)
            here.state.join(self)

    def pause(self) -> None:
        self.recorder.pause()
        self._leave()

    def close(self) -> None:
        self._leave()
        self.finish()

    def _leave(self) -> None:
        outer, self._outer = self._outer, None
        if OWNER.get() is self:
            set_if_safe(OWNER, outer)
        here.state.leave(self)

    def begin_turn(self, thread: ThreadState) -> bool:
        self._in_turn.add(thread)
        if self.over:
            self.end_turn(thread)
            return False
        return True

    def end_turn(self, thread: ThreadState | None) -> None:
        self._in_turn -= {thread}
        if self._finished and not self._in_turn and self._once.pop("deliver", False):
            self.recorder.release()
            self.run.deliver(self)

    def fail(self, error: Exception) -> None:
        if not isinstance(error, SkipError):
            own_failure()
        if not self.over or self._in_turn:
            self.recorder.spoiled = error.reason if isinstance(error, SkipError) else "error"
        self.finish()

    def finish(self) -> None:
        if self._pid != os.getpid() or not self._once.pop("finish", False):
            return
        self.over = True
        try:
            if self.recorder.spoiled is None and not (self.request and self.request.is_own_page):
                self.report = self._describe()
                self.call.handle.set_attribute(names.PROFILE_ID, self.report.id)
        finally:
            for thread in list(self.threads):
                thread.stale = True
            self._finished = True
            self.end_turn(None)

    def _describe(self) -> Report:
        call, plan, request = self.call, self.run.plan, self.request
        ids = call.handle.get_span_context()
        exported = ids.is_valid and ids.trace_flags.sampled
        return Report(
            id=f"{plan.id}-{secrets.token_hex(4)}",
            session_id=plan.id,
            session_name=plan.name,
            profiler=plan.profiler,
            started=(call.start_ns + call.wall_offset_ns) / 1e9,
            duration_ms=(call.end_ns - call.start_ns) / 1e6 if call.end_ns else None,
            span=name_of(call),
            trace_id=f"{ids.trace_id:032x}" if exported else None,
            span_id=f"{ids.span_id:016x}" if exported and not call.muted else None,
            rank=call.rank.rank if call.rank else None,
            host=socket.gethostname(),
            pid=self._pid,
            method=request.method if request else None,
            path=request.path if request else None,
            query_names=request.query_names if request else (),
            partial=self.recorder.partial or not call.end_ns,
            error=self._error(),
        )

    def _error(self) -> str | None:
        if self.call.failure:
            return self.call.failure.type
        if self.request and self.request.status >= 500:  # frameworks answer so in place of raising
            return f"HTTP {self.request.status}"
        return "error" if self.call.failed else None
