"""A span that runs in turns, as a generator's does: it is current, and measures, only during its turns."""

from __future__ import annotations

import contextvars
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

from opentelemetry.context import Context

from otel_gpu._compat import event_loops
from otel_gpu._core import active, context
from otel_gpu._core.active import ActiveSpan
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import own_failure

T = TypeVar("T")


class _Reader:
    """Counts a task's cancellations. The loop closes a generator later, when the task that read it may be gone."""

    def __init__(self, task: Any) -> None:
        self._task, self._count = weakref.ref(task), 0
        task.add_done_callback(lambda _: self.cancellations(), context=contextvars.Context())

    def cancellations(self) -> int:
        if (task := self._task()) is not None:
            self._count = task.cancelled() + getattr(task, "cancelling", int)()  # from Python 3.11
        return self._count


_readers: weakref.WeakKeyDictionary[Any, _Reader] = weakref.WeakKeyDictionary()


def _reader() -> tuple[_Reader, int] | None:
    if not (task := event_loops.task_of(event_loops.running())):
        return None
    if (reader := _readers.get(task)) is None:
        reader = _readers[task] = _Reader(task)
    return reader, reader.cancellations()


class Turns:
    def __init__(self, span: ActiveSpan) -> None:
        self._span = span
        #: The context inside it, and the spans that were open there, innermost first.
        self._paused: tuple[Context, list[ActiveSpan]] | None = None
        #: The task that took the last item, and how often it had been cancelled by then.
        self._read_by: tuple[_Reader, int] | None = None

    def pause(self) -> None:
        """It yields. The blocks that are open inside it pause too."""
        own = self._span
        if own.entry is None:
            return
        try:
            inside = context.read()
            spans, span = [], active.innermost(inside)
            while span is not None and span is not own:
                spans.append(span)
                span = span.parent
            spans = [*spans, own] if span is own else [own]
            self._paused = inside, spans
            own.entry.step_out()
            for span in spans:
                if not span.end_ns:
                    span.gpu.close_segment()
                    span.pause()
            self._read_by = _reader()
        except Exception:
            own_failure()

    def thrown(self, error: BaseException) -> None:
        """A reader that is cancelled between two items closes the generator, just as one that has read enough."""
        if isinstance(error, GeneratorExit) and self._paused and self._read_by:
            reader, before = self._read_by
            for span in self._paused[1] if reader.cancellations() > before else ():
                span.cancelled = True

    def resume(self) -> None:
        if self._paused is None or self._span.entry is None:
            return
        try:
            inside, spans = self._paused
            self._span.entry.enter(context.read(), inside)
            self._paused = None
            for span in reversed(spans):
                if not span.end_ns:
                    span.resume()
                    if span.measured and not span.spec.host_only and span.gpu.segment is None:
                        span.gpu.open_segment(span.spec, monotonic_ns())
        except Exception:
            own_failure()


def first_step(inner: AsyncGenerator[T, None]) -> Awaitable[T]:
    """Starts the generator unknown to the event loop, which at shutdown would close it and its wrapper at once."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
