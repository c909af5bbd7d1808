"""One trace as a waterfall for the terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator

from otel_gpu._analysis.model import Span
from otel_gpu._analysis.phrases import moment
from otel_gpu._analysis.renderers import labels
from otel_gpu._analysis.trace import Interval, Node, Timeline
from otel_gpu._util.text import ABSENT, counted, duration, plain, table, width

# Bars for neither, host, GPU and both; then the branches of the tree.
_UNICODE = (" ▀▄█", ("├─ ", "└─ ", "│  "))
_ASCII = (" -=#", ("|- ", "`- ", "|  "))
_DEEPEST = 20


def render(nodes: list[Node], columns: int, *, unicode: bool, attributes: bool = False) -> Iterator[str]:
    marks, branches = _UNICODE if unicode else _ASCII
    spans = [node.span for node in nodes]
    timeline = Timeline(nodes)
    when = moment(min(span.start for span in spans) // 10**6)
    yield f"Trace {spans[0].trace_id}  {when}  {counted(len(spans), 'span')}"
    yield ""

    figures = {"rank": labels.rank, "host": labels.host_time, "GPU": labels.gpu_time}
    if any(labels.busy_share(span) != ABSENT for span in spans):
        figures["busy"] = labels.busy_share
    figures["peak memory"] = labels.peak_memory
    prefixes = list(_prefixes(nodes, branches))
    rows = [["span", *figures]]
    for (prefix, _), span in zip(prefixes, spans, strict=True):
        label = prefix + span.name + "".join(f" [{remark}]" for remark in labels.remarks(span))
        rows.append([label, *(figure(span) for figure in figures.values())])
    header, *lines = table(rows)
    cells = max(16, min(80, columns - width(header) - 3))

    def covered(interval: Interval | None) -> range:
        if interval is None:
            return range(0)
        first, last = (at * cells / max(1, timeline.length) for at in interval)
        first = max(0, min(cells - 1, math.floor(first)))
        return range(first, max(first + 1, round(last)))

    yield f"{header}  0{duration(timeline.length / 1e6):>{cells - 1}}"
    for line, node, (_, indent) in zip(lines, nodes, prefixes, strict=True):
        host, gpu = map(covered, timeline.bars(node))
        yield f"{line}  {''.join(marks[(i in host) + 2 * (i in gpu)] for i in range(cells))}".rstrip()
        if attributes:
            yield from (f"{indent}  {plain(text)}" for text in _attributes(node.span))
    errors = [line for error in labels.errors(nodes) for line in _hanging(error)]
    stacks = ([title, *(f"  {line}" for line in lines)] for title, lines in labels.stacks_in(nodes))
    for paragraph in (errors, *stacks, list(_notes(nodes, timeline, marks))):
        if paragraph:
            yield ""
            yield from map(plain, paragraph)


def _prefixes(nodes: list[Node], branches: tuple[str, str, str]) -> Iterator[tuple[str, str]]:
    """For each span, the branches before its name and those before further lines about it."""
    fork, last, trunk = branches
    above: list[str] = []
    for (_, depth, is_last, _), following in zip(nodes, [*nodes[1:], None], strict=True):
        del above[max(0, depth - 1) :]
        prefix = "".join(above[:_DEEPEST]) + (last if is_last else fork) if depth else ""
        if depth:
            above.append("   " if is_last else trunk)
        yield prefix, "".join(above[:_DEEPEST]) + (trunk if following and following.depth > depth else "   ")


def _attributes(span: Span) -> Iterator[str]:
    for key in sorted(span.attributes, key=str):
        yield from _hanging(f"{key} = {span.attributes[key]}")
    for trace_id, span_id in span.links:
        yield f"link to span {span_id:016x} in trace {trace_id}"
    for name, attributes in span.events:
        yield f"event {name}"
        for key, value in attributes.items():
            yield from _hanging(f"  {key} = {value}")


def _hanging(text: str) -> list[str]:
    """Further lines are indented, so that users' text cannot pass for a row."""
    first, *others = text.rstrip("\n").split("\n")
    return [first, *(f"    {line}" for line in others)]


def _notes(nodes: list[Node], timeline: Timeline, marks: str) -> Iterator[str]:
    if any(node.gpu for node in nodes):
        yield f"{marks[1]} host  {marks[2]} GPU  {marks[3]} both"
    yield from labels.notes(nodes, timeline)
    if orphans := sum(1 for node in nodes if node.span.parent and not node.depth):
        yield f"The parent of {counted(orphans, 'span')} is not in the input."
