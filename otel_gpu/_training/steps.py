"""`otel_gpu.step`: one trace per training step, which every rank finds by computing the same ids."""

from __future__ import annotations

import functools
import hashlib
import operator
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, SupportsIndex

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, TraceFlags
from opentelemetry.util.types import AttributeValue

from otel_gpu._compat.dynamo import compiling, stand_in
from otel_gpu._config import settings, state
from otel_gpu._core import active, tracers
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.components import Component
from otel_gpu._core.policy import Policy
from otel_gpu._core.span import Scope
from otel_gpu._core.spec import Spec
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._training import launch
from otel_gpu._training.values import Recorded
from otel_gpu._training.windows import training_log
from otel_gpu._util.log import own_failure

#: Called when the program asks for a step itself, and when any step has opened.
before_explicit_step: list[Callable[[], None]] = []
after_opening: list[Callable[[Step], None]] = []


class Counter:
    """Numbers the steps of one loop. Loops that run side by side, on threads, each have their own."""

    def __init__(self, loop: int) -> None:
        self.loop = loop
        self.expected: int | None = None
        #: How often the numbers have gone back. It tells a step from an earlier one with the same number.
        self.lap = 0
        #: Weakly, since a subclass of Thread may hold its model.
        self.thread = weakref.ref(threading.current_thread())
        #: The id of the model that it trains, or 0.
        self.subject = 0
        self.latest: Step | None = None

    def may_move_here(self, subject: int) -> bool:
        """Whether the loop goes on, on this thread, as it does in a pool."""
        is_running = self.latest is not None and not (self.latest.end_ns or self.latest.paused_ns)
        thread = self.thread()
        return thread is None or not thread.is_alive() or (subject == self.subject and not is_running)


class Number(NamedTuple):
    value: int
    lap: int
    counter: Counter


class _Thread(threading.local):
    #: While a CUDA graph is captured: the steps in it, which happen only when it is replayed.
    captured: list[Spec] | None = None


thread = _Thread()
_counters: dict[str, list[Counter]] = {}
_lock = threading.RLock()
_latest: Step | None = None


def take_number(name: str, number: int | None, subject: int = 0) -> Number:
    here = threading.current_thread()
    with _lock:
        counters = _counters.setdefault(name, [])
        usable = [each for each in counters if each.thread() is here]
        if not (usable := usable or [each for each in counters if each.may_move_here(subject)]):
            counters += (usable := [Counter(len(counters))])
        counter = usable[0]
        if number is None:
            number = counter.expected or 0
        elif counter.expected is not None and number < counter.expected:
            counter.lap += 1
        counter.expected, counter.thread, counter.subject = number + 1, weakref.ref(here), subject
        return Number(number, counter.lap, counter)


def count_anew(name: str) -> None:
    with _lock:
        for counter in _counters.get(name, ()):
            counter.expected, counter.lap = 0, counter.lap + 1


def in_use() -> bool:
    return bool(_counters)


class Step(ActiveSpan):
    #: Whether it is known from the start to be a training step.
    numbered_at_start = True
    #: Where it ends, unless it turns out to go on.
    paused_ns = 0

    def __init__(self, spec: Spec, number: Number) -> None:
        super().__init__(spec, spec.name or "")
        self.step = self.number = number.value
        self.lap, self.role = number.lap, names.STEP_ROLE
        #: It follows the run's id, and the name in the log, for each loop but the first.
        self._suffix = f".{number.counter.loop + 1}" if number.counter.loop else ""
        self.recorded = Recorded()
        number.counter.latest = self

    def open(self, *, make_current: bool = True) -> bool:
        global _latest
        opened = False
        try:
            measured = training_log.open_for_step()
            self.policy = Policy(always_followed=True, always_measured=measured, from_every_rank=True)
            if opened := super().open(make_current=make_current):
                _latest = self
                for callback in after_opening:
                    callback(self)
        except Exception:
            own_failure()
        return opened

    def start_span(self, tracer: trace.Tracer, parent: Context) -> Span:
        launch_id, shared = launch.identify()
        identity = launch_id + self._suffix, self.name, self.lap, self.number
        digest = hashlib.sha256(repr(identity).encode()).digest()
        trace_id, root_id = int.from_bytes(digest[:16], "big"), int.from_bytes(digest[16:24], "big")
        attributes: dict[str, AttributeValue] = {names.STEP: self.number} if self.numbered_at_start else {}
        alone = self.rank is None or self.rank.world_size == 1
        if run_id := settings.RUN_ID.read() or (launch_id[:12] if shared or alone else None):
            attributes[names.RUN_ID] = run_id + self._suffix
        enclosing = trace.get_current_span(parent).get_span_context()
        links = [Link(enclosing)] if enclosing.is_valid else []
        context = Context()
        if shared and self.rank is not None and self.rank.rank != 0:
            # Rank 0's sampler is asked the same question about the same id, and gives the same answer.
            sampler = getattr(tracer, "sampler", None)
            verdict = sampler and sampler.should_sample(
                context, trace_id, self.name, SpanKind.INTERNAL, attributes
            )
            flags = TraceFlags(TraceFlags.SAMPLED if not verdict or verdict.decision.is_sampled() else 0)
            root = SpanContext(trace_id, root_id, True, flags, verdict.trace_state if verdict else None)
            context = trace.set_span_in_context(NonRecordingSpan(root), context)
        else:
            tracer = tracers.with_ids(tracer, trace_id, root_id)
        start = self.start_ns + self.wall_offset_ns
        return tracer.start_span(self.name, context, attributes=attributes, links=links, start_time=start)

    def on_finished(self, finished: FinishedSpan) -> None:
        scalars = self.recorded.write_scalars(self.span)
        logged = finished._replace(name=finished.name + self._suffix) if self._suffix else finished
        training_log.add(self.number, self.lap, logged, scalars, self.recorded.take_images())


def enclosing() -> Step | None:
    """The step that the current span is in."""
    return around(active.current())


def around(span: ActiveSpan | None) -> Step | None:
    while span is not None and (span.end_ns or not isinstance(span, Step)):
        span = span.parent
    return span


def current() -> Step | None:
    """The enclosing step or, on a thread that has none, the latest one that is still open."""
    return enclosing() or (_latest if _latest is not None and not _latest.end_ns else None)


class StepScope(Scope):
    __slots__ = ("_number",)

    def __init__(self, spec: Spec, number: int | None) -> None:
        super().__init__(spec)
        self._level = 0  # it is counted even while tracing is off
        self._number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(step, self._number, name=self._spec.name or ""), ()

    def make_span(self, frame: FrameType) -> ActiveSpan | None:
        for callback in before_explicit_step:
            callback()
        if thread.captured is not None:
            thread.captured.append(self._spec)
            return None
        # Counted even while tracing is off, so that the ranks stay in step.
        number = take_number(self._spec.name or "", self._number)
        return Step(self._spec, number) if state.threshold and active.is_wanted(self._spec) else None


def step(number: SupportsIndex | None = None, *, name: str = "step") -> Scope:
    """One training step, as a `with` block. Step N of every rank lands in one trace.

    Args:
        number: By default, one more than the last of this name, from 0. Give it after a resume.
        name: Steps with different names, such as `"eval"`, are counted and logged apart.
    """
    if compiling():
        return stand_in()  # type: ignore[return-value]
    if not isinstance(name, str):
        raise TypeError(f"a step's name must be a string, not {type(name).__name__}")
    if number is None:
        return StepScope(Spec(name), None)
    if isinstance(number, bool) or not hasattr(number, "__index__") or getattr(number, "is_cuda", False):
        raise TypeError(f"a step's number must be an integer in host memory, not {type(number).__name__}")
    if not 0 <= (number := operator.index(number)) < 2**62:
        raise ValueError(f"a step's number must be from 0 to 2**62, not {number}")
    return StepScope(Spec(name), number)


class Steps(Component):
    def after_fork(self) -> None:
        global _lock, _latest
        _lock, _latest = threading.RLock(), None
        launch.after_fork()
