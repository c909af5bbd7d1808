"""Samples where Python is, a few times a second, so that time in no span of its own has a function and a line."""

from __future__ import annotations

import random
import sys
from collections import Counter

from opentelemetry import trace

from otel_gpu._compat import event_loops
from otel_gpu._config import state
from otel_gpu._core import active, watchdog
from otel_gpu._core.active import ActiveSpan
from otel_gpu._instrumentation.base import CONFIGURE, INSTRUMENT, RUN, Instrumentation
from otel_gpu._instrumentation.runtime import blocks
from otel_gpu._model import names, values
from otel_gpu._util import frames
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.patching import Patches
from otel_gpu._util.threads import get_ident

_INTERVAL_NS = 125_000_000
#: Once no span has opened for this long, it looks only once a second.
_QUIET_NS = 3_000_000_000
_MAX_FRAMES = 16


class _Sampled:
    """A span, and the thread and the task that run it."""

    __slots__ = ("samples", "span", "task", "thread")

    def __init__(self, span: ActiveSpan) -> None:
        self.span = span
        #: Microseconds by frame.
        self.samples: Counter[str] | None = None
        self.resume()

    def resume(self) -> None:
        self.thread, self.task = get_ident(), 0
        if loop := event_loops.running():
            self.task = id(event_loops.task_of(loop))
            if (known := stacks.loops.get(self.thread)) is None or known.get() is not loop:
                stacks.loops[self.thread] = blocks.Loop(loop, stacks.current_span)

    def pause(self) -> None:
        self.thread = 0

    def close(self) -> None:
        span, samples, between = self.span, self.samples, None
        if span.step is not None:
            if gap := stacks.gaps.get(get_ident()):
                samples = Counter(samples) + (between := gap[1].copy())
            stacks.gaps[get_ident()] = span.end_ns, Counter()
        if samples:
            places, times = zip(*samples.copy().most_common(_MAX_FRAMES), strict=True)
            span.span.set_attribute(names.SAMPLED_FRAMES, places)
            span.span.set_attribute(names.SAMPLED_MS, tuple(each / 1000 for each in times))
            if between:
                span.span.set_attribute(names.SAMPLED_BETWEEN_MS, tuple(between[at] / 1000 for at in places))


class Stacks(Instrumentation):
    name = "stacks"
    summary = "reads the threads' frames from a thread, and calls back on event loops to see them stand still"
    entries = (CONFIGURE, INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        self.after_fork()
        patches.append(watchdog.checks, self._check)

    def after_fork(self) -> None:
        #: By thread: when its last step ended and the samples since; and its event loop.
        self.gaps: dict[int, tuple[int, Counter[str]]] = {}
        self.loops: dict[int, blocks.Loop] = {}
        self._random = random.Random()  # the program's own sequence must not change
        self._opened_ns = self._sampled_ns = self._due_ns = 0
        self._is_quiet = True

    def start(self) -> None:
        if "gevent.monkey" not in sys.modules:  # nothing says which of a thread's greenlets runs
            self.observe(self._observe)

    def _observe(self, span: ActiveSpan) -> _Sampled | None:
        self._opened_ns = span.start_ns
        if self._is_quiet:
            self._is_quiet = False
            self._schedule(span.start_ns)
            watchdog.start()
        return _Sampled(span) if span.step is not None or (span.recording and not span.muted) else None

    def _schedule(self, now: int) -> None:
        """At random, so that the samples don't keep time with the steps."""
        self._sampled_ns, self._due_ns = now, now + int(self._random.uniform(0.5, 1.5) * _INTERVAL_NS)

    def _check(self) -> float | None:
        now = monotonic_ns()
        was_quiet, self._is_quiet = self._is_quiet, now - self._opened_ns > _QUIET_NS
        if not state.threshold:
            return None
        for thread, loop in list(self.loops.items()):
            if not loop.look(None if was_quiet else self._opened_ns):
                del self.loops[thread]
        if now >= self._due_ns:
            if self.gaps or active.open_spans():
                self._sample((now - self._sampled_ns) // 1000)
            self._schedule(now)
        pause_ns = min([self._due_ns - now, *(loop.interval_ns(now) for loop in list(self.loops.values()))])
        return None if self._is_quiet else pause_ns / 1e9

    def _running(self) -> dict[int, _Sampled]:
        """By thread, the innermost span of what runs there."""
        tasks = {thread: id(event_loops.task_of(loop.get())) for thread, loop in list(self.loops.items())}
        observations = (each for span in active.open_spans() for each in span.observations)
        sampled = (each for each in observations if type(each) is _Sampled)
        return {each.thread: each for each in sampled if each.task in (0, tasks.get(each.thread))}

    def current_span(self, thread: int) -> trace.Span | None:
        return sampled.span.handle if (sampled := self._running().get(thread)) else None

    def _sample(self, microseconds: int) -> None:
        running = self._running()
        for thread in {*running, *self.gaps}:
            if not (stack := frames.of_thread(thread)):
                self.gaps.pop(thread, None)
                continue
            since_ns, samples = self.gaps.get(thread, (0, None))
            if (sampled := running.get(thread)) and sampled.span.start_ns >= since_ns:  # not around the steps
                sampled.samples = samples = sampled.samples or Counter()
            if samples is not None:
                samples[values.text(str(frames.own(stack)))] += microseconds


stacks = Stacks()
