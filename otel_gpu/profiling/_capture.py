"""Keeps each recording to its own call, on a thread that also runs other tasks.

The context says whose code runs. A hook on the thread notices when that changes, and ends one call's
turn and begins another's. It also lets go of a call that was ended from another thread.
"""

from __future__ import annotations

import functools
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from inspect import CO_COROUTINE
from types import FrameType
from typing import Any

from otel_gpu._compat.dynamo import keep_dynamo_out
from otel_gpu._core.active import ActiveSpan
from otel_gpu._model import names
from otel_gpu._util import clock
from otel_gpu._util.finalizers import set_if_safe
from otel_gpu._util.log import own_failure
from otel_gpu.profiling._recorders.base import (
    Hook,
    Recorder,
    SkipError,
    Track,
    is_profiled,
    name_of,
    task_root,
)
from otel_gpu.profiling._request import REQUEST
from otel_gpu.profiling._store.model import Plan, Report

#: The recording that the running code belongs to.
OWNER: ContextVar[Capture | None] = ContextVar("otel_gpu.capture", default=None)


class Capture:
    """One profiled call. Any thread may end it. It is delivered when, after that, no thread is in a turn of it."""

    def __init__(
        self, plan: Plan, call: ActiveSpan, recorder: Recorder, deliver: Callable[[Capture], None]
    ) -> None:
        self._plan, self.call, self.recorder, self._deliver = plan, call, recorder, deliver
        self.deadline = clock.monotonic() + recorder.max_seconds
        self.over = False
        self.threads: set[ThreadState] = set()
        self.request = REQUEST.get()
        self.report: Report | None = None
        self._pid = os.getpid()
        self._in_turn: set[ThreadState] = set()
        self._outer: Capture | None = None
        # Taking from a dictionary is atomic, and a lock could deadlock when the collector closes a generator.
        self._once = {"finish": True, "deliver": True}
        self._finished = False
        recorder.interrupt = self.finish

    def resume(self, span: object) -> None:
        if not self.over and self._pid == os.getpid():
            self._outer = OWNER.get()
            set_if_safe(OWNER, self)
            here.state.join(self)

    def pause(self, span: object) -> None:
        self.recorder.pause()
        self._leave()

    def close(self, span: object) -> None:
        self._leave()
        self.finish()

    def _leave(self) -> None:
        outer, self._outer = self._outer, None
        if OWNER.get() is self:
            set_if_safe(OWNER, outer)
        here.state.settle(leaving=self)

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
            self._deliver(self)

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
        call, plan, request = self.call, self._plan, self.request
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


class ThreadState:
    """One thread."""

    def __init__(self) -> None:
        self.stale = False  # set from any thread: one of its calls is over
        self._tracks: dict[Capture, tuple[Track, bool]] = {}  # and whether the call runs in a task here
        self._active: Capture | None = None
        self._on_event: Hook | None = None
        self._slot: str | None = None
        self._hook: object = None  # outlives its use: the sampler must not be freed while it calls us
        self._inside = False

    def join(self, capture: Capture) -> None:
        """The current thread runs that call from here on. A failure spoils the call, and is not raised."""
        inside, self._inside = self._inside, True
        try:
            self._drop_ended()
            frame = sys._getframe(1)
            in_task = task_root(frame) is not None
            self._install(capture.recorder.slot, in_task)
            if capture is not self._active:
                self._tracks[capture] = capture.recorder.track(frame, in_task), in_task
            capture.threads.add(self)
        except Exception as error:
            capture.fail(error)
        finally:
            self._inside = inside
        self.settle()

    def in_task(self, capture: Capture) -> bool:
        return capture in self._tracks and self._tracks[capture][1]

    def settle(
        self,
        frame: FrameType | None = None,
        awaiting: list[str] | None = None,
        leaving: Capture | None = None,
        suspended: bool = False,
    ) -> None:
        """Gives the turn to the context's owner. `frame` is given by the hooks, which may fire anywhere."""
        if self._inside:
            return
        self._inside = True
        try:
            owner = None if suspended else OWNER.get()
            active = self._active
            if active is not None and (active is not owner or active is leaving or active.over):
                if not self._tracks[active][0].can_end():
                    return  # the hook tries again
                self._end_turn(active, awaiting)
            if leaving is not None:
                self._drop_ended()
                self._forget(leaving)
            if self.stale or not self._tracks or frame is None:
                self._drop_ended()
            if self._active is None and owner is not None and owner in self._tracks:
                track, in_task = self._tracks[owner]
                # The event loop's own callbacks run in a task's context too.
                if not (in_task and frame and self._slot == "profile" and task_root(frame) is None):
                    self._begin_turn(owner, track)
        except Exception:
            own_failure()
        finally:
            self._inside = False

    def _begin_turn(self, capture: Capture, track: Track) -> None:
        if capture.begin_turn(self):
            try:
                track.begin()
                self._active, self._on_event = capture, track.on_event
            except Exception as error:
                capture.fail(error)
                capture.end_turn(self)
                self._drop_ended()

    def _end_turn(self, capture: Capture, awaiting: list[str] | None) -> None:
        self._active = self._on_event = None
        try:
            self._tracks[capture][0].end(awaiting)
            if not self._intact():
                raise SkipError("own_profiler")
        except Exception as error:
            capture.fail(error)
        capture.end_turn(self)

    def _forget(self, capture: Capture) -> None:
        self._tracks.pop(capture, None)
        capture.threads.discard(self)

    def _drop_ended(self) -> None:
        self.stale = False
        displaced = not self._intact()
        for capture in list(self._tracks):
            if displaced:
                capture.fail(SkipError("own_profiler"))
            if capture.over:
                if capture is self._active:
                    if not displaced and not self._tracks[capture][0].can_end():
                        self.stale = True
                        continue
                    self._end_turn(capture, None)
                self._forget(capture)
        if not self._tracks:
            self._uninstall()

    def _intact(self) -> bool:
        return self._slot is None or self._hook is (
            sys.gettrace() if self._slot == "trace" else sys.getprofile()
        )

    def _install(self, slot: str, in_task: bool) -> None:
        if self._slot is not None:
            if slot != self._slot:
                raise SkipError("busy")
            return
        if self._active is None and is_profiled():
            raise SkipError("own_profiler")
        if "torch._C._dynamo.eval_frame" in sys.modules:
            _hide_from_dynamo()
        if slot == "trace":
            if sys.gettrace() is not None:  # a debugger, or coverage
                if in_task:
                    raise SkipError("own_profiler")
                return
            self._hook = hook = self._on_call
            sys.settrace(hook)
        elif slot == "profile":
            self._hook = self._on_profile
            sys.setprofile(self._hook)
        else:
            from pyinstrument.low_level.stat_profile import setstatprofile

            from otel_gpu.profiling._recorders.samples import INTERVAL

            # Its Profiler class would make the program's own raise an error, and can't follow a generator.
            setstatprofile(_on_sample, INTERVAL, OWNER, "walltime")  # type: ignore[arg-type]
            self._hook = sys.getprofile()
        self._slot = slot

    def _uninstall(self) -> None:
        if self._slot is not None and self._intact():
            (sys.settrace if self._slot == "trace" else sys.setprofile)(None)
        self._slot = None

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> None:
        if OWNER.get() is not self._active or self.stale:
            self.settle(frame)

    def _on_profile(self, frame: FrameType, event: str, arg: Any) -> None:
        try:
            if OWNER.get() is not self._active or self.stale:
                self.settle(frame)
            if self._on_event is not None:
                self._on_event(frame, event, arg)
            if (
                event == "return"
                and frame.f_code.co_flags & CO_COROUTINE
                and (active := self._active) is not None
                and not ((caller := frame.f_back) and caller.f_code.co_flags & CO_COROUTINE)
                and self.in_task(active)
                and task_root(caller) is None
            ):
                self.settle(suspended=True)  # an event loop that is written in C would give no other sign
        except Exception:
            own_failure()

    def on_sample(self, frame: FrameType, event: str, arg: Any) -> None:
        try:
            if event == "context_changed":
                self.settle(frame, arg[2])
            elif not self._inside:
                if self.stale:
                    self.settle(frame)
                if self._on_event is not None:
                    self._on_event(frame, event, arg)
        except Exception:
            own_failure()


class _Here(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


here = _Here()


def _on_sample(frame: FrameType, event: str, arg: Any) -> None:
    here.state.on_sample(frame, event, arg)


@functools.cache
def _hide_from_dynamo() -> None:
    """The hooks also fire between the graphs of compiled code, where Dynamo would compile them and their callees."""
    keep_dynamo_out(ThreadState._on_call, ThreadState._on_profile, _on_sample)


def after_fork() -> None:
    thread = here.state
    thread._inside = True
    if thread._active is not None and thread._active.recorder.slot == "trace":
        thread._active.recorder.discard()
    thread._uninstall()
    here.state = ThreadState()
    OWNER.set(None)
