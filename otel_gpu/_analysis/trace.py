"""One trace as a tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_gpu._analysis.model import Span
from otel_gpu._model import names

Interval = tuple[int, int]


class Node(NamedTuple):
    span: Span
    depth: int
    is_last: bool  # among its siblings
    gpu: Interval | None  # when the GPU ran it, if that is known


def tree(spans: list[Span]) -> list[Node]:
    """The spans in reading order, with each timeline child folded into its parent.

    A span whose parent is missing becomes a root. Of a process's heartbeats, only the last is kept.
    """
    beats = [
        span
        for span in spans
        if span.role == names.PROCESS_ROLE and span.parent and span.name == names.PROCESS_HEARTBEAT_SPAN
    ]
    earlier = set(map(id, sorted(beats, key=lambda span: span.end)[:-1]))
    spans = [span for span in spans if id(span) not in earlier]
    ids = {span.id for span in spans}
    timelines = {span.parent: span for span in spans if span.is_timeline and span.parent in ids}
    spans = [span for span in spans if timelines.get(span.parent) is not span]
    ranks = {span.id: span.rank for span in spans}

    def order(span: Span) -> tuple[int, int, int, int]:
        """A span's own children come first, then the other ranks' by rank."""
        elsewhere = span.rank is not None and span.rank != ranks.get(span.parent)
        return (span.rank or 0) + 1 if elsewhere else 0, span.start, -span.end, span.id

    children = defaultdict(list)
    for span in sorted(spans, key=order):
        children[span.parent if span.parent in ranks else None].append(span)

    def walk(roots: list[Span]) -> Iterator[Node]:
        stack = [(span, 0, True) for span in reversed(roots)]
        while stack:
            span, depth, is_last = stack.pop()
            yield Node(span, depth, is_last, gpu_interval(span, timelines.get(span.id)))
            below = children.pop(span.id, [])
            stack += [(child, depth + 1, child is below[-1]) for child in reversed(below)]

    nodes = list(walk(children.pop(None, [])))
    for parent in list(children):  # those that are left form a loop
        nodes += walk(children.pop(parent, []))
    return nodes


class Timeline:
    """Where a waterfall's bars go, in nanoseconds from the first start.

    Ranks take a step together, so a host whose step does not even overlap the first one has a wrong clock. It is
    moved so that the two end together.
    """

    def __init__(self, nodes: list[Node]) -> None:
        steps = [node.span for node in nodes if names.STEP in node.span.attributes]
        agreeing = {s.process.host for s in steps if s.start <= steps[0].end and steps[0].start <= s.end}
        self.moved = {s.process.host: steps[0].end - s.end for s in steps if s.process.host not in agreeing}
        self._origin = 0
        moments = [moment for node in nodes for bar in self.bars(node) if bar for moment in bar]
        self._origin = min(moments)
        self.length = max(moments) - self._origin

    def bars(self, node: Node) -> tuple[Interval | None, Interval | None]:
        """On the host, and on the GPU."""
        span, gpu = node.span, node.gpu
        shift = self.moved.get(span.process.host, 0) - self._origin
        host = None if span.is_timeline else (span.start + shift, span.end + shift)
        return host, gpu and (gpu[0] + shift, gpu[1] + shift)


def gpu_interval(span: Span, timeline: Span | None = None) -> Interval | None:
    if span.is_timeline:
        timeline = span
    if timeline:
        return timeline.start, timeline.end
    queue_ms = span.amount(names.GPU_QUEUE_MS)
    if queue_ms is None or span.gpu_ms is None:
        return None
    start = span.start + round(queue_ms * 1e6)
    return start, start + round(span.gpu_ms * 1e6)
