"""A finished span's figures as attributes. What is unknown is left out."""

from __future__ import annotations

from opentelemetry.util.types import AttributeValue

from otel_gpu._core.outputs import Output
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._model.rank import rank_attributes


class Attributes(Output):
    def write(self, span: FinishedSpan) -> None:
        if span.exported is None:
            return
        card, unmeasured, overlapped, memory, elapsed_ms, queue_ms, idle_ms, _, stream = span.gpu
        found: dict[str, AttributeValue] = {} if span.rank is None else dict(rank_attributes(span.rank))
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
            if span.outermost:
                found[names.GPU_NAME], found[names.GPU_UUID] = card.name, card.uuid
        if span.function is not None:
            found[names.FUNCTION] = span.function
        if span.error_type is not None:
            found[names.ERROR_TYPE] = span.error_type
        if span.unfinished:
            found[names.UNFINISHED] = True
        span.exported.set_attributes(found)
