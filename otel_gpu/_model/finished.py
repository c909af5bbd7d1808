"""A span once it has ended and its GPU work is done. Nothing here can be changed, and None is unknown."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opentelemetry.trace import INVALID_SPAN_CONTEXT, Span, SpanContext, Tracer
from opentelemetry.util.types import AttributeValue

from otel_gpu._model import names
from otel_gpu._model.rank import Rank, rank_attributes


class Card(NamedTuple):
    label: str  # such as cuda:0
    name: str
    uuid: str  # as nvidia-smi writes it
    total_bytes: int


class Memory(NamedTuple):
    """Bytes, and how often the allocator freed its cache and tried again."""

    peak: int | None
    start: int
    end: int
    reserved: int
    retries: int


class GpuFigures(NamedTuple):
    card: Card | None = None
    unmeasured: str | None = None
    overlapped: bool = False
    memory: Memory | None = None
    elapsed_ms: float | None = None
    queue_ms: float | None = None
    idle_ms: float | None = None
    #: When the GPU ran the span, on the monotonic clock.
    window_ns: tuple[int, int] | None = None
    #: The timed stream's id. The default stream has none.
    stream: int | None = None


class FinishedSpan(NamedTuple):
    name: str
    #: On the monotonic clock. Adding `wall_offset_ns` gives the times that the span is exported with.
    start_ns: int
    end_ns: int
    wall_offset_ns: int
    rank: Rank | None
    tracer: Tracer | None
    role: str | None = None
    function: str | None = None
    error_type: str | None = None
    unfinished: bool = False
    #: No span around it measures a device.
    outermost: bool = False
    #: Its number, if it is a training step.
    step: int | None = None
    gpu: GpuFigures = GpuFigures()
    ids: SpanContext = INVALID_SPAN_CONTEXT
    #: The provider's span, if it is to be exported. It ends after the last output.
    exported: Span | None = None
    #: Those that it was opened with, whether or not it is exported.
    attributes: Mapping[str, object] | None = None
    #: Its task was cancelled, so its times are not those of a whole call.
    cancelled: bool = False

    def figures(self) -> dict[str, AttributeValue]:
        """What was measured, as attributes. What is unknown is left out."""
        card, unmeasured, overlapped, memory, elapsed_ms, queue_ms, idle_ms, _, stream = self.gpu
        found: dict[str, AttributeValue] = {} if self.rank is None else dict(rank_attributes(self.rank))
        # `round` with a number of digits goes by way of text, and takes four times as long.
        if elapsed_ms is not None:
            found[names.GPU_ELAPSED_MS] = round(elapsed_ms * 1e4) / 1e4
        elif unmeasured is not None:
            found[names.GPU_UNMEASURED] = unmeasured
        if queue_ms is not None:
            found[names.GPU_QUEUE_MS] = round(queue_ms * 1e3) / 1e3
        if idle_ms is not None:
            found[names.GPU_IDLE_MS] = round(idle_ms * 1e3) / 1e3
        if memory is not None:
            peak, start, end, reserved, retries = memory
            if peak is not None:
                found[names.MEMORY_PEAK] = peak
            found[names.MEMORY_START] = start
            found[names.MEMORY_END] = end
            found[names.MEMORY_RESERVED] = reserved
            if retries > 0:
                found[names.MEMORY_RETRIES] = retries
        if card is not None:
            found[names.GPU_DEVICE] = card.label
            if stream is not None:
                found[names.GPU_STREAM] = stream
            if overlapped:
                found[names.GPU_OVERLAPPED] = True
            if self.outermost:
                found[names.GPU_NAME], found[names.GPU_UUID] = card.name, card.uuid
        if self.function is not None:
            found[names.FUNCTION] = self.function
        if self.error_type is not None:
            found[names.ERROR_TYPE] = self.error_type
        if self.unfinished:
            found[names.UNFINISHED] = True
        if self.cancelled:
            found[names.CANCELLED] = True
        if self.role is not None:
            found[names.ROLE] = self.role
        return found
