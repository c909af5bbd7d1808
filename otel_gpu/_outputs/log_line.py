"""One line of `logging` per span."""

from __future__ import annotations

import logging

from otel_gpu._config import state
from otel_gpu._core.outputs import Output
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util.log import announce
from otel_gpu._util.text import plain

_channel = logging.getLogger("otel_gpu.spans")


class LogLine(Output):
    def wants_unsampled(self) -> bool:
        return state.settings.log_spans

    is_on = wants_unsampled

    def write(self, span: FinishedSpan) -> None:
        gpu, parts = span.gpu, [plain(span.name)]
        if span.rank is not None:
            parts.append(f"rank={span.rank.rank}")
        parts.append(f"host={(span.end_ns - span.start_ns) / 1e6:.3f}ms")
        if gpu.elapsed_ms is not None:
            parts.append(f"gpu={gpu.elapsed_ms:.3f}ms")
        elif gpu.unmeasured is not None:
            parts.append(f"gpu={gpu.unmeasured}")
        if gpu.memory is not None and gpu.memory.peak is not None:
            parts.append(f"peak={gpu.memory.peak / 2**20:.1f}MiB")
        if gpu.overlapped:
            parts.append("overlapped")
        if span.error_type is not None:
            parts.append(f"error={plain(span.error_type)}")
        if span.unfinished or span.cancelled:
            parts.append("unfinished" if span.unfinished else "cancelled")
        if span.ids.trace_id:
            parts.append(f"trace_id={span.ids.trace_id:032x}")
        announce(_channel, " ".join(parts), asked_for=True)
