"""Finds where a process's GPU stands. Under NCCL the host may be steps ahead, so its stack does not tell."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._cuda import driver
from otel_gpu._cuda.devices import StreamState
from otel_gpu._cuda.segment import Segment
from otel_gpu._instrumentation.torch.issued import Communication, Issued
from otel_gpu._model import names


class Standing(NamedTuple):
    state: str  # one of names.GPU_WAITING, GPU_WORKING and GPU_BEHIND
    span: ActiveSpan
    collective: Issued | None
    #: When the host queued what the GPU has not got past, if that is known.
    queued_ns: int | None
    #: The last step that the GPU has finished, if the resolver has yet to see that.
    last_step: int | None = None


def find(main_stream: int) -> Standing | None:
    """None if the GPU has caught up. It asks the driver only whether events are done, and may still hang in it."""
    queues: dict[StreamState, list[tuple[ActiveSpan, Segment]]] = defaultdict(list)
    last_step = None
    try:
        for span, segment in active.in_flight():
            if (stream := segment.timed) is not None:
                driver.select(stream.device.index)
                if not span.end_ns or queues.get(stream) or _is_pending(segment, "event"):
                    queues[stream].append((span, segment))
                elif span.step is not None:
                    last_step = span.step
        heads = {stream: head for stream, queue in queues.items() if (head := _head(stream, queue))}
    except driver.DriverError:
        return None
    working = [head for head in heads.values() if head.state != names.GPU_WAITING]
    main = [head for stream, head in heads.items() if stream.stream.stream_id == main_stream]
    # Later collectives may only be queued behind the first, on another stream.
    waiting = sorted((head for head in heads.values() if head not in working), key=lambda h: h.queued_ns or 0)
    found = [head for head in main if head in working] + waiting + working
    return found[0]._replace(last_step=last_step) if found else None


def _is_pending(segment: Segment, which: str) -> bool:
    """Once the segment has been reached, its events serve other spans."""
    event = getattr(segment, which)
    return event is not None and not driver.event_is_done(event.cuda_event) and not segment.reached


def _head(stream: StreamState, queue: list[tuple[ActiveSpan, Segment]]) -> Standing | None:
    """`queue` has the spans whose work has not ended, each before those around it."""
    driver.select(stream.device.index)
    first, segment = queue[0]
    queued_ns = segment.recorded_ns or None
    begun = [span for span, each in queue if not _is_pending(each, "start_event")]
    for span in begun:
        if isinstance(span, Communication) and span.waits:
            issued = span.collective
            return Standing(names.GPU_WAITING, span, issued, issued.at_ns if issued else span.start_ns)
    if not begun:
        ahead = min(
            (span for span, _ in queue),
            key=lambda span: (isinstance(span, Communication), span.step is not None, span.start_ns),
        )
        return Standing(names.GPU_BEHIND, ahead, None, queued_ns)
    if first.end_ns or segment.stream_is_behind():
        return Standing(names.GPU_WORKING, begun[0], None, queued_ns)
    return None
