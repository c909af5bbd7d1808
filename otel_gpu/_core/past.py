"""The one way to make a span after the fact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.util.types import AttributeValue

from otel_gpu._config import state
from otel_gpu._core import outputs, ranks, tracers
from otel_gpu._core.failures import Failure
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util.clock import monotonic_ns, time_ns


def describe(name: str, role: str, start_ns: int, end_ns: int) -> FinishedSpan:
    """Something that happened in this process, between two times on the monotonic clock."""
    offset = time_ns() - monotonic_ns()
    return FinishedSpan(name, start_ns, end_ns, offset, ranks.current(), tracers.for_instrumentation(), role)


def export(
    span: FinishedSpan,
    parent: trace.Span | None = None,
    attributes: Mapping[str, AttributeValue] | None = None,
    *,
    failure: Failure | str | None = None,
    always: bool = False,
    counted: bool = False,
    links: Sequence[trace.Link] = (),
) -> trace.Span:
    """Exports it as any other span, from any thread.

    Args:
        failure: The exception, or a description of the error.
        always: Export it whatever the sampler and the rank.
        counted: Give it to the outputs too, such as the metrics. Only the resolver's thread may.
    """
    exported: trace.Span = trace.INVALID_SPAN
    if span.tracer is not None and (
        always or failure or span.unfinished or state.settings.exports(span.rank)
    ):
        tracer = tracers.always_sampling(span.tracer) if always else span.tracer
        within = trace.set_span_in_context(parent or trace.INVALID_SPAN, Context())
        figures = {**(attributes or {}), **span.figures()}
        start = span.start_ns + span.wall_offset_ns
        exported = tracer.start_span(span.name, within, attributes=figures, links=links, start_time=start)
    end = max(span.end_ns, span.start_ns) + span.wall_offset_ns
    if isinstance(failure, str):
        exported.set_status(trace.Status(trace.StatusCode.ERROR, failure))
    elif failure is not None:
        failure.mark(exported, end)
    if counted:
        recorded = exported if exported.is_recording() else None
        outputs.write(span._replace(ids=exported.get_span_context(), exported=recorded))
    exported.end(end)
    return exported
