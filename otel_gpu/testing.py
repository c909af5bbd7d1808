"""For your own tests. It needs no test framework, no exporter and no `configure()`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import DEFAULT_ON

from otel_gpu._config import state
from otel_gpu._core import components, lifecycle, resolver, tracers
from otel_gpu._instrumentation import table
from otel_gpu._instrumentation.base import CAPTURE

__all__ = ["capture"]


class _Tap(SpanProcessor):
    def __init__(self) -> None:
        self.lists: list[list[ReadableSpan]] = []
        self.providers: list[Any] = []

    def on_end(self, span: ReadableSpan) -> None:
        for spans in self.lists:
            spans.append(span)


_tap = _Tap()


class _Captured(list[ReadableSpan]):
    """A list that a notebook draws."""

    def _repr_html_(self) -> str | None:
        from otel_gpu._analysis.renderers import notebook  # jinja2 is slow to import

        return notebook.render(self) if self else None


@contextlib.contextmanager
def capture(timeout: float = 30.0) -> Iterator[list[ReadableSpan]]:
    """Collects the spans of a block, from all threads. The list is complete, and in start order, after it.

    The `OTEL_GPU_*` settings are read again on the way in and out. otel_gpu's spans go to the list instead
    of the exporters; other libraries' spans are in it too if the process has an SDK provider. As the last
    value of a notebook's cell, the list draws itself as waterfalls.

    Raises:
        TimeoutError: If the spans' GPU work has not ended `timeout` seconds after the block.
    """
    components.prepare()
    resolver.drain(timeout)
    components.tell_each(lambda component: component.start_over())
    theirs = trace.get_tracer_provider()
    if isinstance(theirs, TracerProvider) and theirs not in _tap.providers:
        _tap.providers.append(theirs)
        theirs.add_span_processor(_tap)
    provider = TracerProvider(DEFAULT_ON, shutdown_on_exit=False)
    provider.add_span_processor(_tap)
    spans = _Captured()
    _tap.lists = [*_tap.lists, spans]
    before = tracers.capture(provider)
    try:
        table.turn_on(CAPTURE)
        if state.threshold:
            components.start()
            tracers.get()  # now, since the SDK swallows an exception that interrupts it while it makes a tracer
        yield spans
    finally:
        lifecycle.wrap_up()
        tracers.capture(before)
        complete = resolver.drain(timeout)
        if before is None:
            table.turn_off(CAPTURE)
        components.tell_each(lambda component: component.start_over())
        _tap.lists = [each for each in _tap.lists if each is not spans]
        spans.sort(key=lambda span: span.start_time or 0)
        state.read_settings()
    if not complete:
        raise TimeoutError(f"the spans' GPU work had not ended {timeout} s after the block")
