"""How long a rank waited for the others, from its own finished spans."""

from __future__ import annotations

from collections.abc import Iterable

from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan

#: A step with this many spans has an unknown wait. It bounds the memory of a program with no steps.
MAX_SPANS = 20_000


def is_wait(span: FinishedSpan) -> bool:
    attributes = span.attributes or {}  # as in the report, a program can mark a collective of its own
    blocking = names.OPERATION in attributes and not attributes.get(names.ASYNC)
    return blocking or span.role == names.WAIT_ROLE or names.UNTIMED in attributes


def milliseconds(span: FinishedSpan) -> float | None:
    """On a GPU the host does not wait, so its time cannot stand in for a measurement that failed."""
    if span.gpu.elapsed_ms is not None:
        return span.gpu.elapsed_ms
    on_host = span.gpu.unmeasured in (None, "no_device") and names.UNTIMED not in (span.attributes or ())
    return (span.end_ns - span.start_ns) / 1e6 if on_host else None


def waited_ms(waits: Iterable[FinishedSpan], stream: int | None) -> float | None:
    """How long they held up a step on this stream. A wait on a side stream, or inside another, adds nothing."""
    total, covered_ns = 0.0, None
    for wait in sorted(waits, key=lambda each: (each.start_ns, -each.end_ns)):
        if wait.gpu.stream in (stream, None) and (covered_ns is None or wait.end_ns > covered_ns):
            if (ms := milliseconds(wait)) is None:
                return None
            total, covered_ns = total + ms, wait.end_ns
    return total
