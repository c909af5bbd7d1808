"""Puts the batches that a trace is linked with under its spans, for a waterfall."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator

from otel_gpu._analysis.model import Span
from otel_gpu._analysis.spool import Spool

#: The attribute in which a span that was moved to another trace keeps its own trace's id.
LINKED_TRACE = "otel_gpu.linked_trace"
_BATCHES = 20  # of one trace, the longest


def with_batches(spool: Spool, trace_ids: Collection[str]) -> Iterator[Span]:
    """The spans of these traces and of their batches. Either end may have the link, and a batch begins later."""
    extents: dict[str, tuple[int, int]] = {}
    parents: dict[str, dict[tuple[str, int], int]] = defaultdict(dict)  # by trace and the link's other end
    for span in spool.spans_of(trace_ids, or_linking=True):
        for other in span.links:
            if other[0] in trace_ids:
                parents[other[0]].setdefault((span.trace_id, span.id), other[1])
            if span.trace_id in trace_ids:
                parents[span.trace_id][other] = span.id
        if span.trace_id in trace_ids:
            start, end = extents.get(span.trace_id, (span.start, span.end))
            extents[span.trace_id] = min(start, span.start), max(end, span.end)
            yield span
    others: dict[str, list[Span]] = defaultdict(list)
    for span in spool.spans_of({other for ends in parents.values() for other, _ in ends}):
        others[span.trace_id].append(span)
    for trace_id, (start, end) in extents.items():
        ends = parents[trace_id]
        later = {
            other for other, _ in ends if start < min((span.start for span in others[other]), default=0) < end
        }
        batches = (span for other in sorted(later) for span in others[other] if (other, span.id) in ends)
        moved: set[int] = set()
        for batch in heapq.nlargest(_BATCHES, batches, key=lambda span: span.host_ms):
            for span in sorted(others[batch.trace_id], key=lambda span: (span.start, -span.end)):
                if span.id not in moved and (span is batch or span.parent in moved):
                    moved.add(span.id)
                    if span is batch:
                        marked = span.attributes | {LINKED_TRACE: span.trace_id}
                        span = span._replace(parent=ends[span.trace_id, span.id], attributes=marked)
                    yield span._replace(trace_id=trace_id)
