"""A span that runs in turns, as a generator's does: it is current, and measures, only during its turns."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Awaitable
from typing import TypeVar

from opentelemetry.context import Context

from otel_gpu._core import active, context
from otel_gpu._core.active import ActiveSpan
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import own_failure

T = TypeVar("T")


class Turns:
    def __init__(self, span: ActiveSpan) -> None:
        self._span = span
        #: The context inside it, and the spans that were open there, innermost first.
        self._paused: tuple[Context, list[ActiveSpan]] | None = None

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
                    for observation in span.observations:
                        observation.pause()
        except Exception:
            own_failure()

    def resume(self) -> None:
        if self._paused is None or self._span.entry is None:
            return
        try:
            inside, spans = self._paused
            self._span.entry.enter(context.read(), inside)
            self._paused = None
            for span in reversed(spans):
                if not span.end_ns:
                    for observation in span.observations:
                        observation.resume()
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
