"""A child span that shows when the GPU ran."""

from __future__ import annotations

from otel_gpu._config import state
from otel_gpu._core import past
from otel_gpu._core.outputs import Output
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan

_WORTH_DRAWING_NS = 2_000_000


class Timeline(Output):
    def write(self, span: FinishedSpan) -> None:
        window, card, mode = span.gpu.window_ns, span.gpu.card, state.settings.timeline
        if (
            window is None
            or mode == "off"
            or (mode == "auto" and window[1] - span.end_ns <= _WORTH_DRAWING_NS)
        ):
            return
        if card is None or span.exported is None or not span.ids.trace_flags.sampled:
            return
        start, end = window
        bar = FinishedSpan(
            f"{span.name} [{card.label}]", start, end, span.wall_offset_ns, span.rank, span.tracer
        )
        past.export(bar, span.exported, {names.TIMELINE: True, names.GPU_DEVICE: card.label}, always=True)
