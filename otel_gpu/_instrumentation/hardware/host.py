"""What the host gave a step or an outermost span: memory, CPU time, and time waiting for a core."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import threading
import time

from otel_gpu._core.active import ActiveSpan
from otel_gpu._instrumentation.base import CONFIGURE, INSTRUMENT, RUN, Instrumentation
from otel_gpu._model import names
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.patching import Patches

#: Of the spans that are shorter than this, a thread measures one every `_SHORT_SPANS_NS`.
_SHORT_NS, _SHORT_SPANS_NS = 10_000_000, 100_000_000
#: A thread's wait for a core is read again once it has been off its core for this long.
_OFF_CORE_NS = 1_000_000
#: A span that starts so soon after a reading, and is measured only if it is long, goes by that reading.
_FRESH_NS = 500_000
_WAITED = re.compile(rb"\A[1-9]\d* (\d+)")  # a sandbox may give only zeros
_RESIDENT_KIB = re.compile(rb"\n(?:VmRSS|RssFile):\s*(\d+)")

_cpu_ns = functools.partial(time.thread_time_ns)
_libc = functools.cache(lambda: ctypes.PyDLL(None))


def _numbers(path: bytes, pattern: re.Pattern[bytes]) -> list[int]:
    """From a file in /proc. Python's own calls would give up the GIL, and might wait 5 ms for it each."""
    if sys.platform != "linux" or (file := _libc().open(path, os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return []
    try:
        _libc().read(file, text := ctypes.create_string_buffer(4096), ctypes.c_size_t(4095))
    finally:
        _libc().close(file)
    return list(map(int, pattern.findall(text.value)))


class _Thread:
    def __init__(self) -> None:
        self.last_step_end: tuple[int, int, int | None] | None = None
        self.latest: tuple[int, int, int | None] = 0, 0, None
        self.next_short_ns = 0
        self._off_core_ns = -sys.maxsize
        self._waited_ns: int | None = None

    def read(self, now: int) -> tuple[int, int, int | None]:
        """The time, its CPU time and its wait for a core. That wait can't grow while the thread runs."""
        cpu = _cpu_ns()
        if now - cpu - self._off_core_ns > _OFF_CORE_NS:
            self._off_core_ns = now - cpu
            self._waited_ns = min(_numbers(b"/proc/thread-self/schedstat", _WAITED), default=None)
        self.latest = now, cpu, self._waited_ns
        return self.latest


class _Usage:
    __slots__ = ("_began", "_paused", "_span", "_thread")

    def __init__(self, span: ActiveSpan, thread: _Thread) -> None:
        self._span, self._thread, self._paused = span, thread, False
        now, (then, cpu, waited) = span.start_ns, thread.latest
        if span.step is None and 0 <= now - then < _FRESH_NS and now + _SHORT_NS < thread.next_short_ns:
            self._began = now, cpu + now - then, waited
        else:
            self._began = (span.step is not None and thread.last_step_end) or thread.read(now)

    def pause(self) -> None:
        """A step that was found ends at its last pause."""
        if self._span.step is not None:
            self._measure(monotonic_ns())
            self._paused = True

    def resume(self) -> None:
        self._paused = False

    def close(self) -> None:
        span, thread = self._span, self._thread
        if span.step is None and span.end_ns - span.start_ns < _SHORT_NS:
            if span.end_ns < thread.next_short_ns:
                return
            thread.next_short_ns = span.end_ns + _SHORT_SPANS_NS
        if not self._paused:
            self._measure(monotonic_ns())

    def _measure(self, now: int) -> None:
        span, (began, cpu_before, waited_before) = self._span, self._began
        found: dict[str, float] = {}
        if getattr(host.local, "thread", None) is self._thread:  # a generator may end on another
            _, cpu, waited = reading = self._thread.read(now)
            if span.step is not None:
                self._thread.last_step_end = reading
            busy = max(0, min(cpu - cpu_before, now - began))
            found[names.HOST_CPU_MS] = busy // 1000 / 1000
            if waited is not None and waited_before is not None:
                found[names.HOST_CORE_WAIT_MS] = (
                    min(waited - waited_before, now - began - busy) // 1000 / 1000
                )
        if span.recording:
            sizes = (kib * 1024 for kib in _numbers(b"/proc/self/status", _RESIDENT_KIB))
            found.update(zip((names.HOST_MEMORY, names.HOST_FILES), sizes, strict=False))
        span.span.set_attributes(found)


class Host(Instrumentation):
    name = "host"
    summary = "reads /proc at the end of steps and outermost spans"
    entries = (CONFIGURE, INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self.local = threading.local()

    def start(self) -> None:
        self.observe(self._observe)

    def _observe(self, span: ActiveSpan) -> _Usage | None:
        if span.step is None and (span.parent is not None or not span.recording):
            return None
        if (thread := getattr(self.local, "thread", None)) is None:
            thread = self.local.thread = _Thread()
        return _Usage(span, thread)


host = Host()
