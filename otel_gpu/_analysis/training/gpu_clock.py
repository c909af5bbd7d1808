"""Puts spans where the main stream saw them.

The host runs ahead of the GPU, so its times mislead: a fetch may be hidden behind queued kernels, and a wait
for another rank is sat out in some later `.item()`. On the stream's clock each costs what it really cost.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from otel_gpu._analysis.store import Label, Record, Role

#: How closely two readings of one moment agree.
TOLERANCE_MS = 1.0


@dataclass(slots=True)
class Placed:
    record: Record
    label: Label
    start: float  # milliseconds from the clock's origin
    end: float
    on_side_stream: bool


def is_beside(label: Label, main_stream: tuple[str, str]) -> bool:
    return label.stream != main_stream and label.stream[0] == main_stream[0]


class GpuClock:
    def __init__(self, origin_ns: int, stream: tuple[str, str]) -> None:
        self._origin, self._stream = origin_ns, stream
        self._queued_until = -math.inf  # the latest moment of the stream for which the host has asked
        self._has_other_devices = False

    def place(self, records: Sequence[Record], labels: Sequence[Label]) -> list[Placed]:
        """The records are in order of their start, and follow those of the previous call."""
        placed: list[Placed] = []
        open_spans: list[tuple[int, int]] = []  # a heap, by their end on the host
        host_ends = {record.id: record.end for record in records}
        for record in reversed(records):  # a span stays open for as long as its children do
            if host_ends.get(record.parent, math.inf) < host_ends[record.id]:
                host_ends[record.parent] = host_ends[record.id]
        for record in records:
            host_start, host_end, gpu_ms, queue_ms = record[:4]
            while open_spans and open_spans[0][0] <= host_start:
                self._close(placed[-heapq.heappop(open_spans)[1]])
            label = labels[record.label]
            start, end = (host_start - self._origin) / 1e6, (host_end - self._origin) / 1e6
            side = False
            if math.isnan(gpu_ms):
                start = max(start, self._queued_until)
            else:
                side = is_beside(label, self._stream)
                self._has_other_devices |= label.stream[0] != self._stream[0]
                waits = label.role == Role.WAIT
                if math.isnan(queue_ms):
                    start = max(start, self._queued_until, end - gpu_ms if waits else start)
                else:
                    start += queue_ms
                if waits or start + gpu_ms > end:
                    end = start + gpu_ms
                if label.role in (Role.WAIT, Role.LAUNCH) and not side:  # readings must not swap two calls
                    start, end = max(start, self._queued_until), max(end, self._queued_until)
            if not side and label.role != Role.FOLDED:
                if start > self._queued_until:
                    self._queued_until = start
                heapq.heappush(open_spans, (host_ends[record.id], -len(placed)))
            placed.append(Placed(record, label, start, end, side))
        while open_spans:
            self._close(placed[-heapq.heappop(open_spans)[1]])
        return placed

    def _close(self, span: Placed) -> None:
        if span.end > self._queued_until:
            self._queued_until = span.end
        elif math.isnan(span.record.gpu_ms) or (self._has_other_devices and span.label.role == Role.STEP):
            span.end = self._queued_until  # a step lasts until each of its devices is done
