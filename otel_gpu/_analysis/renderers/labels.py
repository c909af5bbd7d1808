"""What a waterfall says about its spans, in the terminal and in HTML alike."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from otel_gpu._analysis import phrases, stacks
from otel_gpu._analysis.links import LINKED_TRACE
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.trace import Node, Timeline
from otel_gpu._model import names
from otel_gpu._util.text import ABSENT, duration, size

_STACKS = 4
_STALL = (names.STALLED_SPAN, names.STALL_SIDE)
# Every attribute that a waterfall reads.
ATTRIBUTES = frozenset(
    {names.STEP, names.NONFINITE, names.ERROR_TYPE, names.UNFINISHED, names.STALLED_SPAN, names.STALL_SIDE}
    | {names.GPU_UNMEASURED, names.GPU_OVERLAPPED, names.GPU_IDLE_MS, names.GPU_QUEUE_MS, names.TIMELINE}
    | {names.MEMORY_PEAK, names.OPERATION, names.ASYNC, names.GPU_THROTTLED, names.ENDED_BY, names.CANCELLED}
    | {LINKED_TRACE}
)


def remarks(span: Span) -> Iterator[str]:
    attributes = span.attributes
    if names.STEP in attributes:
        yield f"#{attributes[names.STEP]}"
    if span.is_stall:
        yield " on ".join(str(attributes[key]) for key in _STALL if key in attributes) or "outside any span"
    elif names.ENDED_BY in attributes:
        yield str(attributes.get(names.ERROR_TYPE) or attributes[names.ENDED_BY])
    elif span.failed:
        yield span.error_type or "error"
    if LINKED_TRACE in attributes:
        yield f"linked, trace {str(attributes[LINKED_TRACE])[:8]}"
    if span.is_unfinished:
        yield "unfinished"
    if attributes.get(names.CANCELLED) is True:
        yield "cancelled"
    if attributes.get(names.NONFINITE) is True:
        yield "not finite"
    if reasons := attributes.get(names.GPU_THROTTLED):
        yield f"throttled: {reasons}"


def rank(span: Span) -> str:
    return ABSENT if span.rank is None else str(span.rank)


def host_time(span: Span) -> str:
    return ABSENT if span.is_timeline else ">" * span.is_unfinished + duration(span.host_ms)


def gpu_time(span: Span) -> str:
    if span.gpu_ms is None:
        return str(span.attributes.get(names.GPU_UNMEASURED, ABSENT))
    return "~" * span.is_overlapped + duration(span.gpu_ms)


def busy_share(span: Span) -> str:
    idle_ms = span.amount(names.GPU_IDLE_MS)
    return ABSENT if idle_ms is None or not span.gpu_ms else f"{max(0, 1 - idle_ms / span.gpu_ms):.0%}"


def peak_memory(span: Span) -> str:
    peak = span.amount(names.MEMORY_PEAK)
    return "~" * (span.is_overlapped and peak is not None) + size(peak)


def errors(nodes: list[Node]) -> list[str]:
    """Each error's message once, with the innermost span that it passed through."""
    innermost: dict[tuple[int | None, str], Node] = {}
    for node in nodes:
        key = node.span.rank, node.span.message
        if node.span.message and node.depth > innermost.setdefault(key, node).depth:
            innermost[key] = node
    spans = (node.span for node in innermost.values())
    return [
        f"{one.name}{phrases.on_ranks(None if one.rank is None else [one.rank])}: {one.error}"
        for one in spans
    ]


def stacks_in(nodes: list[Node]) -> list[tuple[str, list[str]]]:
    """A title and lines for each process's last stack. Ranks that wait for others come last."""
    spans = sorted((node.span for node in nodes if node.span.role in stacks.ROLES), key=lambda span: span.end)
    alike: dict[str, list[Span]] = defaultdict(list)
    for span in {span.process: span for span in spans if stacks.of(span)}.values():
        alike[stacks.of(span)].append(span)
    found = []
    for text, same in sorted(
        alike.items(), key=lambda item: (names.OPERATION in item[1][0].attributes, len(item[1]))
    ):
        ranks = {span.rank for span in same if span.rank is not None}
        found.append(
            (f"Stack{phrases.on_ranks(ranks)}, the innermost call last:", textwrap.dedent(text).splitlines())
        )
    return found[:_STACKS]


def notes(nodes: list[Node], timeline: Timeline) -> Iterator[str]:
    if any(node.span.is_overlapped for node in nodes):
        yield "~ Another span was open on that device: time and memory may include its work."
    if any(node.span.attributes.get(names.GPU_UNMEASURED) == "no_device" for node in nodes):
        yield "no_device: the process was not using a CUDA device."
    if any(busy_share(node.span) != ABSENT for node in nodes):
        yield "busy: the share of the GPU time in which the stream had work queued."
    if timeline.moved:
        yield "The hosts' clocks disagree, so their steps are drawn ending together."
    elif len(hosts := {node.span.process.host for node in nodes} - {""}) > 1:
        yield f"Bars are placed by the clocks of {len(hosts)} hosts, which may differ."
