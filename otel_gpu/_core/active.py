"""One run of a span: the little that happens on the caller's thread."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Protocol, TypeVar

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span

from otel_gpu._compat import event_loops
from otel_gpu._compat.dynamo import in_compiled_region
from otel_gpu._config import state
from otel_gpu._core import (
    components,
    context,
    failures,
    outputs,
    ranks,
    requests,
    resolver,
    sampling,
    tracers,
    watchdog,
)
from otel_gpu._core.context import ENTRY, SPAN, Entry
from otel_gpu._core.device import DeviceUsage
from otel_gpu._core.handle import Handle
from otel_gpu._core.policy import Policy
from otel_gpu._core.spec import Spec
from otel_gpu._cuda.segment import Segment
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util.clock import monotonic_ns, time_ns
from otel_gpu._util.log import own_failure
from otel_gpu._util.threads import get_ident

S = TypeVar("S", bound="ActiveSpan")


class Observation(Protocol):
    """Follows spans, on the thread that runs each. One may serve many."""

    def pause(self, span: ActiveSpan) -> None: ...
    def resume(self, span: ActiveSpan) -> None: ...
    def close(self, span: ActiveSpan) -> None: ...


Observer = Callable[["ActiveSpan"], Observation | None]

#: Each is offered every span that opens, sampled or not.
observers: list[Observer] = []
_open: dict[ActiveSpan, None] = {}


def is_wanted(spec: Spec) -> bool:
    """Whether to make a span with these settings, here and now."""
    try:
        if not components.prepared and state.threshold:
            components.prepare()
        return spec.level <= state.threshold and not in_compiled_region()
    except Exception:
        own_failure()
        return False


def begin(span: S) -> S | None:
    """Opens a span if it is wanted. Where one function opens and ends it, prefer `wrappers.run_in`."""
    try:
        return span if is_wanted(span.spec) and span.open() else None
    except BaseException as interrupt:
        span.leave(interrupt)
        raise


def current() -> ActiveSpan | None:
    """The innermost of our spans that is open in the current context."""
    span = innermost(context.read())
    while span is not None and _is_abandoned(span):  # the resolver is about to end it
        span = _nearest_open(span.parent)
    return span


def innermost(within: Context) -> ActiveSpan | None:
    entry = within.get(ENTRY)
    return _nearest_open(entry.span) if type(entry) is Entry else None


def _nearest_open(span: ActiveSpan | None) -> ActiveSpan | None:
    while span is not None and span.end_ns:
        span = span.parent
    return span


def _nearest_hidden(span: ActiveSpan | None) -> ActiveSpan | None:
    while span is not None and not span.hidden:
        span = span.parent
    return span


def _is_abandoned(span: ActiveSpan) -> bool:
    """A `with` block whose `__exit__` never ran, as when a signal handler raised just as that began."""
    return (scope := span.scope) is not None and scope() is None


def _under_abandoned(span: ActiveSpan | None) -> bool:
    """Whether it is such a block, or that of a generator which was suspended inside one."""
    while span is not None and span.in_generator and not _is_abandoned(span):
        span = span.parent
    return span is not None and _is_abandoned(span)


def _end_abandoned() -> None:
    for span in list(filter(_under_abandoned, open_spans())):
        if (entry := span.entry) is not None:
            entry.stale = True
    for span in filter(_is_abandoned, open_spans()):
        span.close()


#: For a weak reference to a block's scope. Written in Python, it would swallow a signal handler's exception.
on_scope_freed: Callable[[object], object] | None = None


def start() -> None:
    global on_scope_freed
    on_scope_freed = functools.partial(next, resolver.run_each(itertools.repeat(_end_abandoned)))


#: Gives those of all threads, oldest first. It runs no bytecode.
open_spans: Callable[[], list[ActiveSpan]] = functools.partial(list, _open)


def in_flight() -> list[tuple[ActiveSpan, Segment]]:
    """The spans that the GPU may not have finished: in the order in which they ended, then the open ones."""
    opened = [(span, each) for span in reversed(open_spans()) if (each := span.gpu.segment)]
    ended = [
        (span, each)
        for each in resolver.unsettled()
        if isinstance(each, Segment) and (span := getattr(each.owner, "span", None))
    ]
    return ended + [(span, each) for span, each in opened if not span.end_ns]


def after_fork() -> None:
    """The parent exports the spans that were open at the fork."""
    for span in _open:
        span.handle.owner, span.handle.inherited, span.end_ns = None, True, span.start_ns
    _open.clear()


class ActiveSpan:
    """Times are on the monotonic clock. No method raises, but for an interrupt of the program's."""

    # Slots make a span quicker to create, and for the garbage collector to look through.
    __slots__ = (
        "__weakref__", "_inner_failure", "cancelled", "end_ns", "entry", "failed", "failure", "function",
        "gpu", "handle", "has_paused", "hidden", "ids", "in_generator", "is_worker", "measured", "muted", "name",
        "observations", "outermost", "parent", "rank", "recording", "request", "role", "runner", "scope",
        "span", "spec", "start_ns", "step", "task", "thread", "tracer", "unfinished", "wall_offset_ns",
        "when_finished",
    )  # fmt: skip

    policy = Policy()

    def __init__(self, spec: Spec, name: str, function: str | None = None) -> None:
        self.spec = spec
        self.name = name
        self.role = spec.role
        self.function = function
        #: Its number, if it is a training step.
        self.step: int | None = None
        self.entry: Entry[ActiveSpan] | None = None
        self.in_generator = False
        #: It is the program's first span on a task or a thread that a request has started.
        self.is_worker = False
        #: The application's provider gets nothing of it, and it is never OpenTelemetry's current span.
        self.hidden = False
        #: For a `with` block: gives None once the program has let go of it, and so can't leave it any more.
        self.scope: Callable[[], object] | None = None
        self.end_ns = 0
        #: Exported only if it fails.
        self.muted = False
        self.measured = False
        self.failed = False
        self.failure: failures.Failure | None = None
        self.unfinished = self.cancelled = self.has_paused = False
        #: Called on the resolver's thread, after `on_finished`.
        self.when_finished: tuple[Callable[[], None], ...] = ()
        self.observations: tuple[Observation, ...] = ()
        self._inner_failure: failures.Failure | None = None

    # For subclasses

    def start_span(self, tracer: trace.Tracer, parent: Context) -> Span:
        spec, start = self.spec, self.start_ns + self.wall_offset_ns
        return tracer.start_span(self.name, parent, spec.kind, spec.attributes, spec.links, start)

    def end_time(self) -> int:
        return monotonic_ns()

    def on_finished(self, finished: FinishedSpan) -> None:
        """On the resolver's thread, before the outputs. `self.span` can still be changed."""

    # Opening

    def open(self, *, make_current: bool = True) -> bool:
        """Says whether it did. Call `leave` in any case, also after an interrupt."""
        try:
            self._open(make_current)
        except Exception:
            own_failure()
        return self in _open

    def _open(self, make_current: bool) -> None:
        spec, settings = self.spec, state.settings
        tracer = tracers.get()
        if tracers.apart is not None and spec.role is not None:
            tracer, self.hidden = tracers.apart, True
        self.tracer = tracer
        warn_after = spec.warn_after or settings.warn_after
        if tracer is None and not (warn_after or observers or self.policy.follows_without_provider()):
            return
        if not components.started:
            components.start()

        outer = context.read()
        if outer and _under_abandoned(innermost(outer)):
            _end_abandoned()  # before the resolver gets to it
            outer = context.read()
        #: Where it runs. `task` is 0 outside an event loop, and `thread` is 0 during a pause.
        self.thread, self.task = get_ident(), event_loops.current_task_id()
        #: Stands for the task that opened it, or else the thread.
        self.runner: int = self.task or self.thread
        self.parent: ActiveSpan | None = None
        within, request, left = outer if spec.context is None else spec.context, None, None
        if within:
            within, request, left = self._join(within)
        elif tracers.inherited_parent is not None and spec.context is None:
            within = trace.set_span_in_context(tracers.inherited_parent, within)
        parent = self.parent
        self.outermost: bool = parent is None or parent.spec.host_only
        self.gpu: DeviceUsage = DeviceUsage(None if parent is None else parent.gpu)
        self.rank = ranks.current()
        if settings.ranks is not None:
            self.muted = self.policy.mutes(self.rank)
        # Its start is by the wall clock, as other libraries' are. Its length is not: that clock can step.
        self.start_ns = now = monotonic_ns()
        self.wall_offset_ns = time_ns() - now
        span = self.span = INVALID_SPAN if tracer is None else self.start_span(tracer, within)
        self.recording = span.is_recording()
        if SPAN in within and parent is None:
            if sampling.watching and tracer is not None:
                sampling.note(tracer, self.recording)
            if left is not None and self.recording:
                span.add_link(left.get_span_context())
        self.measured = self.recording or self.policy.measures_unsampled()
        self.ids = shown = span.get_span_context()
        if tracer is None or self.muted:  # what hangs under it must hang under a span that will be exported
            shown = trace.get_current_span(within).get_span_context()
        self.handle = Handle(span, shown, self, spec.attribute_bytes)
        self.request: Span = self.handle if request is None else request
        current = trace.get_current_span(outer) if self.hidden else self.handle
        entry = self.entry = Entry(self, current, self.in_generator)
        _open[self] = None
        if make_current:
            entry.enter(outer, entry.over(outer if spec.context is None else outer | spec.context))

        if warn_after:
            self.observations += (watchdog.watch(self, warn_after),)
        for observer in observers:
            if (observation := observer(self)) is not None:
                self.observations += (observation,)
        if self.measured and not spec.host_only:
            self.gpu.open_segment(spec, now)

    def _join(self, within: Context) -> tuple[Context, Span | None, Span | None]:
        """Finds its parent. Gives the context to start in, the request that it is in, and one that it leaves."""
        above: Span = within.get(SPAN, INVALID_SPAN)  # type: ignore[assignment]
        top = within.get(ENTRY)
        if type(top) is Entry and top.shown is above:
            parent = _nearest_open(top.span)
        elif type(above) is Handle and isinstance(above.owner, ActiveSpan):
            parent = _nearest_open(above.owner)
        else:
            parent = innermost(within)
        request = None
        if self.spec.context is not None:
            pass
        elif above is INVALID_SPAN:
            if tracers.inherited_parent is not None:
                within = trace.set_span_in_context(tracers.inherited_parent, within)
        elif parent is not None and parent.runner == self.runner and not parent.is_worker:
            request = parent.request
        elif (request := requests.of(within)) is not None and self._leaves(request, above, parent, top):
            return trace.set_span_in_context(INVALID_SPAN, within), None, request
        if self.hidden and (hidden_parent := _nearest_hidden(parent)) is not None:
            within = hidden_parent.as_parent()
        self.parent = parent
        return within, request, None

    def _leaves(self, request: Span, above: Span, parent: ActiveSpan | None, top: object) -> bool:
        """Whether it is a job of a loop that has outlived the request."""
        in_worker = parent is not None and parent.is_worker
        self.observations += (jobs := requests.jobs_under(above),)
        # Any span above that is still open, other than the worker's own, is part of the request.
        holder = _nearest_open(parent.parent) if parent is not None and in_worker else parent
        if jobs.leaves(request if holder is None else holder.handle, self.name, self.runner, in_worker):
            return True
        is_first_here = type(top) is not Entry or top.span.runner != self.runner
        self.is_worker = is_first_here and self.role is None
        return False

    def pause(self) -> None:
        """Its code stops running for now, as a generator's does when it yields."""
        self.thread, self.has_paused = 0, True
        for observation in self.observations:
            observation.pause(self)

    def resume(self) -> None:
        self.thread, self.task = get_ident(), event_loops.current_task_id()
        for observation in self.observations:
            observation.resume(self)

    def discard(self) -> None:
        """It will end as usual, but go to no output."""
        self.measured = False

    def as_parent(self) -> Context:
        """A context in which this span is current, for work on another thread."""
        return Entry(self, self.handle).over(Context())

    # Ending. Each step can be repeated, so an interrupt is answered by starting over before passing it on.
    # One can also land before a method's `try`, so callers end a span inside their own, and again in `except`.

    def leave(self, error: BaseException | None = None) -> None:
        """Ends the span and gives the context back."""
        try:
            self._leave(error)
        except BaseException:
            self.leave(error)
            raise

    def _leave(self, error: BaseException | None) -> None:
        if (entry := self.entry) is None:
            return
        self._close(error, False)
        try:
            entry.leave(context.read())
        except Exception:
            own_failure()
        self.entry = None

    def close(self, error: BaseException | None = None, *, unfinished: bool = False) -> None:
        """Ends the span, once, from any thread. The context stays as it is."""
        try:
            self._close(error, unfinished)
        except BaseException:
            self.close(error, unfinished=unfinished)
            raise

    def _close(self, error: BaseException | None, unfinished: bool) -> None:
        if self not in _open and not self.unfinished:
            return
        gpu = self.gpu
        try:
            # One that is cut short may be running anywhere, so its own thread does this later.
            if not unfinished:
                gpu.close_segment()
        except Exception:
            own_failure()
        if self not in _open:
            return
        try:
            if error is not None and self.failure is None and failures.is_failure(error):
                self._fail(error)
            elif error is not None and failures.is_cancellation(error):
                self.cancelled = True
            if not self.end_ns:
                now = self.end_time()
                self.unfinished, self.end_ns = unfinished, now if now > self.start_ns else self.start_ns
            if not unfinished:
                for observation in self.observations:
                    observation.close(self)
            if self.rank is None and self.end_ns - self.start_ns > 200_000:
                self.rank = ranks.current()  # a process group may have started
        except Exception:
            own_failure()
        self.end_ns = self.end_ns or monotonic_ns()
        self.observations, self.handle.owner, self._inner_failure, self.scope = (), None, None, None
        # Skipping ancestors that have ended keeps a chain of tasks, each started by the last, from piling up.
        if (parent := self.parent) is not None and parent.end_ns:
            self.parent = parent = _nearest_open(parent)
            gpu.parent = None if parent is None else parent.gpu
        try:
            if self.measured or self.policy.always_followed:
                weight = self.handle.used_bytes + (self.failure.size if self.failure else 0)
                resolver.submit_span(gpu, weight, self._finish)
        except Exception:
            own_failure()
        _open.pop(self, None)

    def _fail(self, error: BaseException) -> None:
        self.failed, self.failure = True, failures.describe(error, self._inner_failure)
        if self.parent is not None and not self.parent.end_ns:
            self.parent._inner_failure = self.failure
        if self.recording and current() is self:
            components.tell_each(lambda component: component.span_failed(error))

    def _finish(self) -> None:
        exported = self.span if self.recording and (self.failed or not self.muted) else None
        failure, offset = self.failure, self.wall_offset_ns
        try:
            finished = FinishedSpan(
                self.name,
                self.start_ns,
                self.end_ns,
                offset,
                self.rank,
                self.tracer,
                self.role,
                self.function,
                failure and failure.type,
                self.unfinished,
                self.outermost,
                self.step,
                self.gpu.figures(self.unfinished),
                self.ids,
                exported,
                self.spec.attributes,
                self.cancelled,
            )
            try:
                if failure is not None and exported is not None:
                    failure.mark(exported, self.end_ns + offset)
                self.on_finished(finished)
                for action in self.when_finished:
                    action()
            finally:
                if exported is not None:
                    exported.set_attributes(finished.figures())
                outputs.write(finished)
        finally:
            if exported is not None:
                exported.end(self.end_ns + offset)
