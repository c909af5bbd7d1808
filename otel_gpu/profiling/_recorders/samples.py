"""pyinstrument: the stack every millisecond, as one timeline."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from pyinstrument.frame import AWAIT_FRAME_IDENTIFIER
from pyinstrument.frame_info import frame_info_get_identifier as identifier
from pyinstrument.low_level.stat_profile import get_frame_info
from pyinstrument.renderers import HTMLRenderer
from pyinstrument.session import Session

from otel_gpu._core import wrappers
from otel_gpu._core.active import ActiveSpan
from otel_gpu._util import clock
from otel_gpu._util.pacing import Pace
from otel_gpu.profiling._recorders.base import MAX_ROWS, Recorder, Track, task_root
from otel_gpu.profiling._store.model import Row

Stack = tuple[str, ...]  # outermost first

INTERVAL = 0.001
_MAX_DEPTH = 200  # the renderer recurses
# The folders whose frames are hidden, and the files that call the profiled code.
_PLUMBING = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(wrappers.__file__))
_CALLERS = (os.path.basename(wrappers.__file__), "_middleware.py", "_pools.py")
_ROOT = "[span]\0<span>\x000"
# The page runs in a sandbox, which has no storage. This one also makes it open on the timeline.
_STORAGE = """<script>Object.defineProperty(window, "localStorage", {value: {setItem() {}, removeItem() {},
getItem: key => key == "pyinstrument:viewOptions" ? '{"viewMode": "timeline"}' : null}})</script>"""


class _Sample(NamedTuple):
    until: float
    since: float
    kind: str  # "run" or "pool"; or, of no length, "await", "woke", "pause" or "resume"
    stack: Stack = ()
    task: int = 0


def _stack(frame: FrameType | None, root: FrameType | None) -> list[str]:
    stack = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            stack.append(get_frame_info(frame))
        frame = None if frame is root else frame.f_back
    return stack[::-1]


class _Sampled(Track):
    def __init__(self, recorder: Samples, frame: FrameType, in_task: bool) -> None:
        self._recorder, self._in_task = recorder, in_task
        self._base = list(map(identifier, _stack(frame, task_root(frame) if in_task else None)))
        # A decorated function is not yet on the stack. The one that holds a `with` block is, and belongs in it.
        self._keep = int(not _is_called_next(frame))
        self._last = clock.monotonic()
        self._task: asyncio.Task[Any] | None = None
        self.on_event = self._sample

    def begin(self) -> None:
        self._cpu = time.thread_time()
        # A sample stands for a whole interval, also in a turn that is shorter.
        self._last = max(self._last, clock.monotonic() - INTERVAL)
        if self._in_task:
            self._task = _current_task()
            self._add("woke", [], self._last)
            loop = asyncio._get_running_loop()
            if loop is not None and not isinstance(loop, asyncio.BaseEventLoop):
                # uvloop runs no Python code of its own, by which the sampler would see that the turn is over.
                loop.call_soon(lambda: None, context=contextvars.Context())

    def end(self, awaiting: list[str] | None) -> None:
        self._recorder.cpu += time.thread_time() - self._cpu
        if awaiting and not (self._task and self._task.done()):
            stack = [info for info in reversed(awaiting) if not info.partition("\0")[2].startswith(_PLUMBING)]
            self._add("await", stack, self._last)
        self._task = None

    def _sample(self, frame: FrameType | None, event: str, arg: Any) -> None:
        if event == "call" and frame is not None:
            frame = frame.f_back
        root = task_root(frame) if self._in_task else None
        now = clock.monotonic()
        if root is not None or not self._in_task:  # or else the time was the event loop's
            stack = _stack(frame, root)
            if event in ("c_return", "c_exception"):
                stack.append(f"{getattr(arg, '__qualname__', None) or arg.__name__}\0<built-in>\x000")
            self._add("run" if self._in_task or not self._recorder.in_task else "pool", stack, now)
        self._last = now

    def _add(self, kind: str, stack: list[str], until: float) -> None:
        shared = 0
        for info, base in zip(stack, self._base, strict=False):
            if identifier(info) != base:
                break
            shared += 1
        start = shared - self._keep if shared == len(self._base) else shared
        own = tuple(map(sys.intern, stack[max(start, 0) :][:_MAX_DEPTH]))
        own = self._recorder.stacks.setdefault(own, own)
        self._recorder.samples.append(_Sample(until, self._last, kind, own, id(self._task)))


def _current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # another kind of event loop
        return None


def _is_called_next(frame: FrameType | None) -> bool:
    while frame is not None and (file := frame.f_code.co_filename).startswith(_PLUMBING):
        if file.endswith(_CALLERS):
            return True
        frame = frame.f_back
    return False


class Samples(Recorder):
    slot = "sampler"

    def __init__(self, call: ActiveSpan) -> None:
        self.samples: list[_Sample] = []
        self.stacks: dict[Stack, Stack] = {}
        self.cpu = 0.0
        self.in_task = False
        self._date, self._began = clock.time_ns() / 1e9, clock.monotonic()

    def track(self, frame: FrameType, in_task: bool) -> Track:
        self.in_task |= in_task
        if in_task or not self.in_task:
            self._mark("resume")
        return _Sampled(self, frame, in_task)

    def pause(self) -> None:
        self._mark("pause")

    release = pause

    def _mark(self, kind: str) -> None:
        self.samples.append(_Sample(now := clock.monotonic(), now, kind))

    def _timeline(self) -> Iterator[tuple[Stack, float]]:
        """Each moment once. Where a task did not run it waited, and its pool's work hangs under that wait."""
        reached, paused = self._began, True
        waits: dict[int, Stack] = {}  # by task, the latest last
        samples = sorted(self.samples, key=lambda sample: sample.until)
        # A pool's thread may begin before the task that sent it has come to wait.
        coming = [sample.stack for sample in reversed(samples) if sample.kind == "await"]
        for until, since, kind, stack, task in samples:
            waiting = next(reversed(waits.values()), ())
            if self.in_task and not paused and since - reached > INTERVAL / 10:
                yield (*waiting, AWAIT_FRAME_IDENTIFIER), since - reached
            reached = max(reached, since)
            if kind in ("pause", "resume"):
                paused, waits = kind == "pause", {}
            elif kind == "await":
                waits[task] = coming.pop()
            elif kind == "woke":
                waits.pop(task, None)
            elif until > reached:
                above = (waiting or (coming[-1] if coming else ())) if kind == "pool" else ()
                yield above + stack, until - reached
                reached = until

    def render(self) -> tuple[list[Row], bytes]:
        pace = Pace()
        records: list[tuple[list[str], float]] = []
        own: Counter[str] = Counter()
        total: Counter[str] = Counter()
        names = functools.cache(lambda stack: list(map(identifier, stack)))
        for stack, seconds in self._timeline():
            pace.pause_if_due()
            records.append(([_ROOT, *stack], seconds))
            total.update(dict.fromkeys(names(stack), seconds))
            own.update(dict.fromkeys(names(stack)[-1:], seconds))
        rows = []
        for key, seconds in total.most_common(MAX_ROWS):
            name, file, line = (*key.split("\0"), "", "0")[:3]
            where = f"{file}:{line}" if line != "0" else ""
            rows.append(Row(name=name, where=where, self_ms=own[key] * 1000.0, total_ms=seconds * 1000.0))
        session = Session(
            frame_records=records,
            start_time=self._date,
            duration=sum(seconds for _, seconds in records),
            min_interval=INTERVAL,
            max_interval=INTERVAL,
            sample_count=sum(sample.kind in ("run", "pool") for sample in self.samples),
            start_call_stack=[_ROOT],
            target_description="One call",
            cpu_time=self.cpu,
            sys_path=[path for path in sys.path if isinstance(path, str) and path],
            sys_prefixes=Session.current_sys_prefixes(),
        )
        return rows, _self_contained(HTMLRenderer().render(session)).encode(errors="replace")


def _self_contained(page: str) -> str:
    """Keeps names in the data from ending the script, and the page from fetching fonts."""
    app, mark, rest = page.partition("const sessionData = ")
    data, newline, end = rest.partition("\n")
    app = re.sub(r"https://fonts\.googleapis\.com[^\"']*", "data:text/css,", app)
    return (
        app.replace("</head>", _STORAGE + "</head>", 1) + mark + data.replace("<", r"\u003c") + newline + end
    )
