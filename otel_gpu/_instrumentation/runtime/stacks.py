"""Samples where Python is, a few times a second, so that time in no span of its own has a function and a line."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Collection

from opentelemetry import trace

from otel_gpu._compat import event_loops
from otel_gpu._config import state
from otel_gpu._core import active, watchdog
from otel_gpu._core.active import ActiveSpan
from otel_gpu._cuda.devices import devices
from otel_gpu._cuda.usage import Usage
from otel_gpu._instrumentation.base import CONFIGURE, INSTRUMENT, RUN, Instrumentation
from otel_gpu._instrumentation.runtime import blocks, gpu_waits
from otel_gpu._model import names, values
from otel_gpu._model.samples import GPU_BUSY, SYNCHRONIZE
from otel_gpu._training.steps import Step
from otel_gpu._util import frames, threads
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Patches
from otel_gpu._util.threads import get_ident

_INTERVAL_NS = 125_000_000
#: Once no span has opened for this long, it looks only once a second.
_QUIET_NS = 3_000_000_000
_MAX_FRAMES = 16
_MAX_UNSETTLED = 256


class _Samples:
    def __init__(self) -> None:
        self.by_frame: Counter[str] = Counter()  # microseconds
        #: Samples with their time, and each stream's last ended span, which the GPU may still have been running.
        self.unsettled: deque[tuple[str, int, int, list[Usage]]] = deque(maxlen=_MAX_UNSETTLED)

    def settled(self, stream: int | None) -> Counter[str]:
        """A line such as `loss.item()` only waits for work that was queued before it, so its samples are marked."""
        by_frame = self.by_frame.copy()
        for frame, microseconds, at_ns, usages in list(self.unsettled):
            if any(each.stream == stream and (each.end_ns or 0) > at_ns for each in usages):
                by_frame.update({frame: -microseconds, frame + GPU_BUSY: microseconds})
        return +by_frame


def _write(span: trace.Span, usage: Usage, own: _Samples | None, gap: _Samples | None) -> None:
    inside, between = (each.settled(usage.stream) if each else Counter() for each in (own, gap))
    if most := (inside + between).most_common(_MAX_FRAMES):
        places, times = zip(*most, strict=True)
        span.set_attribute(names.SAMPLED_FRAMES, places)
        span.set_attribute(names.SAMPLED_MS, tuple(each / 1000 for each in times))
        if between:
            span.set_attribute(names.SAMPLED_BETWEEN_MS, tuple(between[at] / 1000 for at in places))


def _frame(stack: list[frames.Place], trains: bool) -> str:
    """The program's line. A wait for the GPU goes by that name, since the function around it is not what is slow."""
    own, last = frames.own(stack), stack[-1]
    if gpu_waits.synchronizes(last) or (trains and devices and gpu_waits.may_read_a_tensor(last)):
        return SYNCHRONIZE + str(own).removeprefix(own.code.co_name)
    return str(own)


def _is_sampled(span: ActiveSpan) -> bool:
    return span.step is not None or (span.recording and not span.muted)


class Stacks(Instrumentation):
    name = "stacks"
    summary = "reads the threads' frames from a thread, and calls back on event loops to see them stand still"
    entries = (CONFIGURE, INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        self.after_fork()
        patches.append(watchdog.checks, self._check)
        patches.append(threads.when_held_up, self._look_at_once)

    def after_fork(self) -> None:
        #: By thread: when its last step ended and the samples since; and its event loop.
        self.gaps: dict[int, tuple[int, _Samples]] = {}
        self.loops: dict[int, blocks.Loop] = {}
        self.samples: weakref.WeakKeyDictionary[ActiveSpan, _Samples] = weakref.WeakKeyDictionary()
        self._random = random.Random()  # the program's own sequence must not change
        self._opened_ns = self._sampled_ns = self._due_ns = 0
        self._is_quiet = True

    def start(self) -> None:
        if "gevent.monkey" not in sys.modules:  # nothing says which of a thread's greenlets runs
            self.observe(self._observe)

    def _observe(self, span: ActiveSpan) -> Stacks | None:
        self._opened_ns = span.start_ns
        if self._is_quiet:
            self._is_quiet = False
            self._schedule(span.start_ns)
            watchdog.start()
        if span.task and _is_sampled(span):
            self._watch_loop()
        return None if span.step is None else self

    def _watch_loop(self) -> None:
        loop, known = event_loops.running(), self.loops.get(thread := get_ident())
        if known is None or known.get() is not loop:
            self.loops[thread] = blocks.Loop(loop, self._current_span)

    def _find_loop(self, busy: Collection[int]) -> None:
        """A server's loop may hand all that has a span to other threads."""
        main = threading.main_thread().ident
        if busy and main not in (*busy, *self.loops) and (loop := event_loops.running_on(main)):
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(self._watch_loop)

    def pause(self, span: ActiveSpan) -> None: ...

    def resume(self, span: ActiveSpan) -> None: ...

    def close(self, span: ActiveSpan) -> None:
        """A step gets the samples since the last one too."""
        own, gap = self.samples.get(span), None
        if span.step is not None:  # one that was found may turn out to be none
            _, gap = self.gaps.get(get_ident(), (0, None))
            self.gaps[get_ident()] = span.end_ns, _Samples()
        if own or (gap and gap.by_frame):
            span.when_finished += (functools.partial(_write, span.span, span.gpu, own, gap),)

    def _schedule(self, now: int) -> None:
        """At random, so that the samples don't keep time with the steps."""
        self._sampled_ns, self._due_ns = now, now + int(self._random.uniform(0.5, 1.5) * _INTERVAL_NS)

    def _look_at_once(self) -> None:
        """A call that kept the GIL is on the stack only for the first thread to get that, which may be any of ours."""
        try:
            for loop in list(self.loops.values()):
                if state.threshold and not self._is_quiet and loop.is_overdue():
                    loop.look(self._opened_ns)
        except Exception:
            own_failure()

    def _check(self) -> float | None:
        now = monotonic_ns()
        was_quiet, self._is_quiet = self._is_quiet, now - self._opened_ns > _QUIET_NS
        if not state.threshold or self._observe not in active.observers:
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

    def _running(self) -> dict[int, ActiveSpan]:
        """By thread, the innermost span of what runs there."""
        tasks = {thread: id(event_loops.task_of(loop.get())) for thread, loop in list(self.loops.items())}
        spans = filter(_is_sampled, active.open_spans())
        return {span.thread: span for span in spans if span.task in (0, tasks.get(span.thread))}

    def _current_span(self, thread: int) -> trace.Span | None:
        return span.handle if (span := self._running().get(thread)) else None

    def _samples_of(self, span: ActiveSpan) -> _Samples:
        if (samples := self.samples.get(span)) is None:
            samples = self.samples[span] = _Samples()
            if not isinstance(span, Step):
                span.when_finished += (functools.partial(_write, span.span, span.gpu, samples, None),)
        return samples

    def _sample(self, microseconds: int) -> None:
        running = self._running()
        self._find_loop(() if self.gaps else running)  # a training has no requests to hold up
        in_flight = active.in_flight() if self.gaps else ()  # only steps have a use for it
        queued = list[Usage]({each.stream: span.gpu for span, each in in_flight if span.end_ns}.values())
        for thread in {*running, *self.gaps}:
            if not (stack := frames.of_thread(thread)):
                self.gaps.pop(thread, None)
                continue
            since_ns, samples = self.gaps.get(thread, (0, None))
            if (span := running.get(thread)) and span.start_ns >= since_ns:  # not around the steps
                samples = self._samples_of(span)
            else:
                span = None
            if samples is not None:
                samples.by_frame[frame := values.text(_frame(stack, thread in self.gaps))] += microseconds
                if queued and (span is None or isinstance(span, Step)):
                    samples.unsettled.append((frame, microseconds, monotonic_ns(), queued))
