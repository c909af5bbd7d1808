"""One trace in the Trace Event format, for ui.perfetto.dev: a process per rank, with host and GPU tracks."""

from __future__ import annotations

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.trace import Node
from otel_gpu._model import names

_Slice = tuple[int, int, Span]
_GPU_SLACK_NS = 50_000


def render(nodes: list[Node]) -> str:
    processes: dict[tuple[float, Process], dict[str, list[_Slice]]] = defaultdict(lambda: defaultdict(list))
    ranks = {node.span.process: node.span.rank for node in nodes if node.span.rank is not None}
    for span, _, _, gpu in nodes:
        rank = ranks.get(span.process) if span.rank is None else span.rank
        tracks = processes[math.inf if rank is None else rank, span.process]
        if not span.is_timeline:
            tracks["host"].append((span.start, span.end, span))
        if gpu:
            tracks[f"GPU {span.attributes.get(names.GPU_DEVICE, '')}".strip()].append((*gpu, span))

    # As a double, microseconds since 1970 would lose their fraction.
    origin = min(min(node.span.start, node.gpu[0]) if node.gpu else node.span.start for node in nodes)
    events: list[dict[str, Any]] = []
    tid = len(processes)  # Perfetto takes a thread whose id is a process's for that process's main thread
    for pid, ((position, process), tracks) in enumerate(sorted(processes.items()), 1):
        title = (process.service or "process") if position == math.inf else f"rank {position}"
        events += _metadata("process", title, pid, pid=pid)
        for track in sorted(tracks, key=lambda track: (track != "host", track)):
            slices = tracks[track] if track == "host" else _trimmed(tracks[track])
            for number, lane in enumerate(_lanes(slices), 1):
                tid += 1
                events += _metadata("thread", track + f" ({number})" * (number > 1), tid, pid=pid, tid=tid)
                events += (
                    {
                        "ph": "X",
                        "name": span.name + " [overlapped]" * (span.is_overlapped and track != "host"),
                    }
                    | {"pid": pid, "tid": tid, "args": _finite(span.attributes)}
                    | {"ts": (start - origin) / 1000, "dur": (end - start) / 1000}
                    for start, end, span in lane
                )
    about = {"trace_id": nodes[0].span.trace_id, "start_unix_nano": str(origin)}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about})


def _metadata(kind: str, name: str, position: int, **ids: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": f"{kind}_name", **ids, "args": {"name": name}}
    yield {"ph": "M", "name": f"{kind}_sort_index", **ids, "args": {"sort_index": position}}


def _outermost_first(item: _Slice) -> tuple[int, int]:
    return item[0], -item[1]


def _trimmed(slices: list[_Slice]) -> Iterator[_Slice]:
    """GPU times are placed on the host's clock one by one, so neighbours can overlap by microseconds."""
    open_ends: list[int] = []
    for start, end, span in sorted(slices, key=_outermost_first):
        while open_ends and open_ends[-1] < end and open_ends[-1] <= start + _GPU_SLACK_NS:
            start = max(start, open_ends.pop())
        if open_ends and end - _GPU_SLACK_NS <= open_ends[-1] < end:
            end = open_ends[-1]
        open_ends.append(end)
        yield start, end, span


def _lanes(slices: Iterable[_Slice]) -> list[list[_Slice]]:
    """Perfetto drops slices that overlap on one track without nesting, so those go to further tracks.

    A slice goes under its parent, or on the first track, or else on the lowest track that is empty.
    """
    lanes: list[list[_Slice]] = [[]]
    open_ends: list[list[int]] = [[]]
    lane_of: dict[int, int] = {}
    empty: list[int] = []  # a heap of lanes
    taken: list[tuple[int, int]] = []  # a heap of further lanes, by the end of their outermost slice

    def fits(lane: int, start: int, end: int) -> bool:
        ends = open_ends[lane]
        while ends and ends[-1] <= start:
            ends.pop()
        return end <= ends[-1] if ends else lane == 0

    for item in sorted(slices, key=_outermost_first):
        start, end, span = item
        while taken and taken[0][0] <= start:
            heapq.heappush(empty, heapq.heappop(taken)[1])
        lane = lane_of.get(span.parent, 0)
        if not fits(lane, start, end) and not fits(lane := 0, start, end):
            lane = heapq.heappop(empty) if empty else len(lanes)
            if lane == len(lanes):
                lanes.append([])
                open_ends.append([])
            heapq.heappush(taken, (end, lane))
        lanes[lane].append(item)
        open_ends[lane].append(end)
        lane_of[span.id] = lane
    return lanes


def _finite(value: Any) -> Any:
    """JSON has no NaN, and Perfetto refuses a file with one."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
