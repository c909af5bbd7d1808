"""The telling part of each of several traces. A span that is not drawn is kept as a few numbers."""

from __future__ import annotations

import heapq
import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from otel_gpu._analysis import stacks
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.phrases import cut
from otel_gpu._analysis.summary import module_class
from otel_gpu._analysis.trace import Interval, Node, gpu_interval, tree
from otel_gpu._model import names

_SAMPLED_PER_ROW = 3
_TEXT_CHARACTERS = 600
_STACK_CHARACTERS = 12_000


class Focus(NamedTuple):
    """What an excerpt must show: the slowest span of this name, and these ranks, of which the first lead."""

    trace_id: str
    name: str | None = None  # a span's, or a row's of the report
    ranks: Sequence[int] = ()
    leading: int = 0  # how many of `ranks` the named span is looked for on; 0 is any


class Excerpt(NamedTuple):
    trace_id: str
    nodes: list[Node]  # empty if the trace is not in the input
    marked: Span | None
    total: int  # of spans in the whole trace
    #: By a node's position: when its children that are not drawn ran, on the host or the GPU. Roots are under -1.
    left_out: dict[int, list[Interval]]


def gather(
    spans: Iterable[Span], foci: Collection[Focus], rows: int, attributes: Collection[str]
) -> list[Excerpt]:
    """An excerpt of about `rows` spans for each focus. The spans keep only `attributes`."""
    wanted = {(focus.trace_id, rank) for focus in foci for rank in (None, *focus.ranks)}
    named = {(focus.trace_id, focus.name) for focus in foci}
    samples: dict[tuple[str, int | None], list[tuple[bool, float, int, Span]]] = defaultdict(list)
    outlines: dict[tuple[str, int | None], array[int]] = defaultdict(lambda: array("Q"))  # ids and times
    slowest: dict[tuple[str, int | None, str], Span] = {}
    totals: Counter[str] = Counter()
    first_ranks: dict[str, int] = {}  # for a trace that is on none of the ranks that were expected

    def slim(span: Span) -> Span:
        kept = {key: _short(span.attributes[key]) for key in span.attributes.keys() & attributes}
        if span.role in stacks.ROLES:
            kept[names.STACKTRACE] = cut(stacks.of(span), _STACK_CHARACTERS)
        return span._replace(
            attributes=kept, events=(), links=(), message=cut(span.message, _TEXT_CHARACTERS)
        )

    for number, span in enumerate(spans):
        totals[span.trace_id] += not span.is_timeline
        key = span.trace_id, span.rank
        if span.rank is not None and span.trace_id not in first_ranks:
            first_ranks[span.trace_id] = span.rank
            wanted.add(key)
        if key not in wanted:
            continue
        if not span.is_timeline and span.role != names.PROCESS_ROLE:
            end = min(2**63, max(span.end, *gpu_interval(span) or [0]))
            outlines[key].extend((span.id, span.parent, span.start, end))
        for name in (span.name, f"{span.name} ({module_class(span)})"):
            if (span.trace_id, name) in named:
                best = slowest.get((*key, name))
                if best is None or span.longest_ms > best.longest_ms:
                    slowest[span.trace_id, span.rank, name] = slim(span)
        sample, weight = samples[key], _weight(span)
        if len(sample) < rows * _SAMPLED_PER_ROW:
            heapq.heappush(sample, (*weight, -number, slim(span)))
        elif weight > sample[0][:2]:
            heapq.heapreplace(sample, (*weight, -number, slim(span)))

    def excerpt(focus: Focus) -> Excerpt:
        present = [rank for rank in focus.ranks if (focus.trace_id, rank) in samples]
        ranks = (*focus.ranks, None) if present else (*focus.ranks, first_ranks.get(focus.trace_id), None)
        candidates = (slowest.get((focus.trace_id, rank, focus.name or "")) for rank in ranks)
        leading = filter(None, itertools.islice(candidates, focus.leading or None))
        marked = max(leading, key=lambda span: span.longest_ms, default=None)
        chosen = {_key(e[-1]): e[-1] for rank in ranks for e in samples.get((focus.trace_id, rank), ())}
        if marked:
            chosen[_key(marked)] = marked
        nodes = _pruned(tree(list(chosen.values())), rows, marked)
        left_out = _left_out(nodes, [outlines[focus.trace_id, rank] for rank in set(ranks)])
        return Excerpt(focus.trace_id, nodes, marked, totals[focus.trace_id], left_out)

    return list(map(excerpt, foci))


def _pruned(nodes: list[Node], rows: int, marked: Span | None) -> list[Node]:
    """At most `rows` nodes: a marked one, what went wrong and the longest, each with its ancestors."""
    parents: list[int | None] = []
    path: list[int] = []
    for position, node in enumerate(nodes):
        del path[node.depth :]
        parents.append(path[-1] if path else None)
        path.append(position)

    def priority(position: int) -> tuple[bool, bool, bool, float]:
        span, parent = nodes[position].span, parents[position]
        return span is marked, parent is not None and nodes[parent].span is marked, *_weight(span)

    order = sorted(range(len(nodes)), key=priority, reverse=True)
    # A marked span's many children must leave room for its surroundings.
    crowd = [position for position in order if priority(position)[1]][rows // 4 :]
    order.sort(key=set(crowd).__contains__)
    # The ranks take turns, or one with many long spans would make the others look idle.
    turns: dict[int | None, itertools.count[int]] = defaultdict(itertools.count)
    kept: set[int] = set()
    for first in sorted(order, key=lambda position: next(turns[nodes[position].span.rank])):
        at: int | None = first
        while at is not None and at not in kept and len(kept) < rows:
            kept.add(at)
            at = parents[at]
    return [nodes[position] for position in sorted(kept)]


def _left_out(nodes: list[Node], outlines: list[array[int]]) -> dict[int, list[Interval]]:
    places = {node.span.id: position for position, node in enumerate(nodes)}
    ids = {own for outline in outlines for own in outline[::4]}
    found = defaultdict(list)
    for outline in outlines:
        for own, parent, start, end in zip(*[iter(outline)] * 4, strict=True):
            if own not in places and (parent in places or parent not in ids):
                found[places.get(parent, -1)].append((start, end))
    return dict(found)


def _weight(span: Span) -> tuple[bool, float]:
    if span.role in stacks.ROLES:
        return True, span.end  # the latest says where the process was left
    return span.failed or span.is_unfinished, span.longest_ms


def _key(span: Span) -> tuple[int, int | None, int]:
    return span.id, span.rank, span.start


def _short(value: object) -> object:
    return value if isinstance(value, int | float) else cut(str(value), _TEXT_CHARACTERS)
