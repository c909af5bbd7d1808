"""A span for each long pause of Python's garbage collector."""

from __future__ import annotations

import contextvars
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, starmap
from typing import TypeVar

from opentelemetry import trace

from otel_gpu._config import state
from otel_gpu._core import active, context, outputs, past, resolver, tracers
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.handle import Handle
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util.clock import monotonic_ns

T = TypeVar("T")
_Report = Callable[[int, int, contextvars.Context, list[ActiveSpan]], None]


def _calls(function: Callable[..., T], *args: object) -> Iterator[T]:
    return starmap(function, repeat(args))


def _callback(min_pause_ns: int, report: _Report) -> Callable[[str, object], object]:
    """For `gc.callbacks`. After a long collection, it has the resolver call `report`.

    A callback written in Python would swallow the exception of a signal that arrived during the collection.
    So this one runs no bytecode: each phase takes one item from an iterator made of built-ins.
    """
    began = [sys.maxsize]
    now, start = _calls(monotonic_ns), _calls(began.__getitem__, 0)
    is_long = map(min_pause_ns.__le__, map(operator.sub, now, start))
    snapshots = _calls(contextvars.copy_context), _calls(active.open_spans)
    reports = map(partial, repeat(report), start, now, *snapshots)
    submit = resolver.run_each(reports)
    outcomes: dict[bool, Iterator[None]] = {True: submit, False: repeat(None)}

    class Phases:
        start = property(partial(next, map(began.__setitem__, repeat(0), now)))
        stop = property(partial(next, map(next, map(outcomes.__getitem__, is_long))))

    return partial(getattr, Phases())


def _held_up(own: trace.Span, open_spans: list[ActiveSpan]) -> trace.Span | None:
    """The parent for a collection. That pauses every thread, so a step comes before `own`, its own thread's span."""
    steps = [span for span in open_spans if span.step is not None]
    if steps:
        traces = {step.handle.get_span_context().trace_id for step in steps}
        open_spans = [span for span in open_spans if span.handle.get_span_context().trace_id in traces]
    handles = [span.handle for span in open_spans if span.handle.get_span_context().is_valid]
    ids = own.get_span_context()
    of_another_library = not isinstance(own, Handle) and ids.is_valid and not ids.is_remote
    if own in handles or (of_another_library and not steps):
        return own
    return handles[-1] if handles else None


class Collections(Instrumentation, outputs.Output):
    name = "gc"
    summary = "adds to gc.callbacks, for a span on each long collection"
    entries = EVERY_ENTRY
    min_pause_ns = 10_000_000
    _callback: Callable[[str, object], object] | None = None
    _training = False

    def start(self) -> None:
        if self._callback is None and self.patches is not None:
            self._callback = _callback(self.min_pause_ns, self._report)
            self.patches.append(gc.callbacks, self._callback)

    def write(self, span: FinishedSpan) -> None:
        if span.step is not None:
            self._training = True

    def uninstall(self) -> None:
        self._callback, self._training = None, False

    def after_fork(self) -> None:
        """The callback wakes the parent's resolver."""
        gc.callbacks[:] = [each for each in gc.callbacks if each is not self._callback]
        self.uninstall()

    def _report(
        self, start_ns: int, end_ns: int, variables: contextvars.Context, open_spans: list[ActiveSpan]
    ) -> None:
        parent = _held_up(trace.get_current_span(variables.run(context.read)), open_spans)
        # With no span open, it has held up nothing that is traced, unless it fell between two steps.
        if state.threshold and (parent is not None or open_spans or self._training):
            pause = past.describe(names.GC_SPAN, names.GC_ROLE, start_ns, end_ns)
            past.export(pause, parent or tracers.inherited_parent, counted=True)
