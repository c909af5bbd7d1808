"""Captured spans as waterfalls in a notebook's cell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

from otel_gpu._analysis import excerpts
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.readers.spans import from_sdk
from otel_gpu._analysis.renderers import labels, markup

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

_TRACES = 10
_ROWS = 100


def render(captured: Iterable[ReadableSpan]) -> str:
    """Of many traces it draws those that failed and the slowest, in the order of their start."""
    traces: dict[str, list[Span]] = defaultdict(list)
    for span in map(from_sdk, captured):
        traces[span.trace_id].append(span)

    def weight(spans: list[Span]) -> tuple[bool, float]:
        return any(span.failed for span in spans), max(span.longest_ms for span in spans)

    chosen = sorted(traces.values(), key=weight, reverse=True)[:_TRACES]
    foci = [
        excerpts.Focus(spans[0].trace_id, ranks=sorted({one.rank for one in spans if one.rank is not None}))
        for spans in sorted(chosen, key=lambda spans: min(span.start for span in spans))
    ]
    shown = excerpts.gather(chain.from_iterable(chosen), foci, _ROWS, labels.ATTRIBUTES)
    return markup.render("notebook.html", excerpts=shown, traces=len(traces))
