"""What the three profilers have in common."""

from __future__ import annotations

import sys
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from types import FrameType
from typing import Any, ClassVar, Literal

from otel_gpu._core.active import ActiveSpan, Observation
from otel_gpu.profiling._store.model import Row

Hook = Callable[[FrameType, str, Any], None]

_COROUTINE = CO_COROUTINE | CO_ASYNC_GENERATOR
MAX_ROWS = 2000


class SkipError(Exception):
    """This call gets no report. The reason is counted."""

    def __init__(self, reason: Literal["busy", "own_profiler", "unavailable"]) -> None:
        self.reason = reason


def task_root(frame: FrameType | None) -> FrameType | None:
    """The outermost coroutine on this stack."""
    root = None
    while frame is not None:
        if frame.f_code.co_flags & _COROUTINE:
            root = frame
        frame = frame.f_back
    return root


def name_of(call: ActiveSpan) -> str:
    """As in the trace. A request's call goes by another in the metrics."""
    return getattr(call.span, "name", None) or call.spec.name or call.name


def is_profiled() -> bool:
    """Whether some profiler has this thread, or from Python 3.12 on, the process."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.getprofile() is not None or bool(monitoring and monitoring.get_tool(monitoring.PROFILER_ID))


class Track:
    """A recorder's work on one thread. A turn is a stretch in which that thread runs the call."""

    #: Given the interpreter's events, or the sampler's, during a turn.
    on_event: Hook | None = None

    def begin(self) -> None:
        """A turn begins."""

    def end(self, awaiting: list[str] | None) -> None:
        """`awaiting` is the sampler's stack of the coroutines that wait, innermost first."""

    def can_end(self) -> bool:
        return True


class Recorder:
    """Records one call."""

    #: Where the hook that notices other tasks goes.
    slot: ClassVar[Literal["profile", "trace", "sampler"]] = "profile"
    #: How long one call is recorded, and how many recordings a process holds in memory.
    max_seconds: ClassVar[float] = 60
    max_held: ClassVar[int] = 100

    partial = False
    #: Why it has no report after all.
    spoiled: str | None = None
    #: Ends the recording early, from any thread.
    interrupt: Callable[[], None]

    def __init__(self, call: ActiveSpan) -> None:
        pass

    def track(self, frame: FrameType, in_task: bool) -> Track:
        """For the current thread, which joins the call at that frame."""
        raise NotImplementedError

    def pause(self) -> None:
        """The call is a generator, and yields."""

    def label(self, call: ActiveSpan) -> Observation | None:
        """A span opens inside the call."""
        return None

    def release(self) -> None:
        """No turn is in progress, and none will follow."""

    def discard(self) -> None:
        """On the writer's thread, in place of `render`."""

    def render(self) -> tuple[list[Row], bytes]:
        """On the writer's thread: the table, and the profiler's own file."""
        raise NotImplementedError
