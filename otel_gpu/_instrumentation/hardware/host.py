"""What the host gave a step or an outermost span: memory, CPU time, and time waiting for a core."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import threading
import time
from dataclasses import dataclass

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
        self.last_step_end: _Reading | None = None
        self.latest = _Reading(self, 0, 0, None)
        #: A span that starts before then goes by the latest reading.
        self.fresh_until_ns = 0
        self.next_short_ns = 0
        self._off_core_ns = -sys.maxsize

    def read(self, now: int) -> _Reading:
        cpu, waited = _cpu_ns(), self.latest.waited_ns
        if now - cpu - self._off_core_ns > _OFF_CORE_NS:  # the wait can't grow while the thread runs
            self._off_core_ns = now - cpu
            waited = min(_numbers(b"/proc/thread-self/schedstat", _WAITED), default=None)
        self.latest = _Reading(self, now, cpu, waited)
        self.fresh_until_ns = min(now + _FRESH_NS, self.next_short_ns)
        return self.latest


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


@dataclass(slots=True, eq=False)
class _Reading:
    """A thread's CPU time and its wait for a core so far. It observes the spans that are measured from it."""

    thread: _Thread
    at_ns: int
    cpu_ns: int
    waited_ns: int | None

    def pause(self, span: ActiveSpan) -> None:
        """A step that was found ends at its last pause."""
        if span.step is not None:
            self._measure(span)

    def resume(self, span: ActiveSpan) -> None: ...

    def close(self, span: ActiveSpan) -> None:
        if span.step is None and span.end_ns - span.start_ns < _SHORT_NS:
            if span.start_ns < self.thread.next_short_ns:
                return
            self.thread.next_short_ns = span.end_ns + _SHORT_SPANS_NS
        if span.step is None or span.thread:
            self._measure(span)

    def _measure(self, span: ActiveSpan) -> None:
        found: dict[str, float] = {}
        # While a generator is suspended, its thread works for others.
        if host.local.thread is self.thread and (span.step is not None or not span.has_paused):
            now, earlier_ns = self.thread.read(monotonic_ns()), 0
            if span.step is not None:
                self.thread.last_step_end = now
            elif 0 < span.start_ns - self.at_ns < _FRESH_NS:  # for which the thread is taken to have run
                earlier_ns = span.start_ns - self.at_ns
            length = now.at_ns - self.at_ns - earlier_ns
            busy = max(0, min(now.cpu_ns - self.cpu_ns - earlier_ns, length))
            found[names.HOST_CPU_MS] = busy // 1000 / 1000
            if now.waited_ns is not None and self.waited_ns is not None:
                waited = min(now.waited_ns - self.waited_ns, length - busy)
                found[names.HOST_CORE_WAIT_MS] = waited // 1000 / 1000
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
        self.local = _Local()

    def start(self) -> None:
        self.observe(self._observe)

    def _observe(self, span: ActiveSpan) -> _Reading | None:
        if span.step is not None:
            return self.local.thread.last_step_end or self.local.thread.read(span.start_ns)
        if span.parent is not None or not span.recording:
            return None
        thread, now = self.local.thread, span.start_ns
        return thread.latest if thread.latest.at_ns <= now < thread.fresh_until_ns else thread.read(now)


host = Host()
