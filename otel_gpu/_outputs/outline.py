"""Under OTEL_GPU_RANKS, sums up each iteration on its step's span, which is all that most ranks export."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from otel_gpu._config import state
from otel_gpu._core.outputs import Output
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._outputs.waits import MAX_SPANS, is_wait, milliseconds, waited_ms

_MOST_NAMES = 12


class Outline(Output):
    """The listed ranks write it too, so that all are compared by one measure."""

    def __init__(self) -> None:
        self._spans: deque[FinishedSpan] = deque(maxlen=MAX_SPANS)

    def is_on(self) -> bool:
        return state.settings.ranks is not None

    def write(self, span: FinishedSpan) -> None:
        if span.rank is None:
            return
        if span.step is None:
            if span.role != names.PREFETCH_ROLE and not (span.attributes or {}).get(names.BACKGROUND):
                self._spans.append(span._replace(exported=None))
            return
        # The host runs ahead, so spans of later steps that need no GPU have come already.
        own, is_whole = (
            [one for one in self._spans if one.end_ns <= span.end_ns],
            len(self._spans) < MAX_SPANS,
        )
        self._spans = deque((one for one in self._spans if one.end_ns > span.end_ns), MAX_SPANS)
        waits = list(filter(is_wait, own))
        if not (span.exported and waits and is_whole) or (ms := waited_ms(waits, span.gpu.stream)) is None:
            return
        work = _own_times(span, own).most_common(_MOST_NAMES)
        span.exported.set_attribute(names.WAITED_MS, round(ms, 3))
        span.exported.set_attribute(names.WORK_SPANS, [name for name, _ in work])
        span.exported.set_attribute(names.WORK_MS, [round(max(0.0, each), 3) for _, each in work])
        peers = {peer for one in own if type(peer := (one.attributes or {}).get(names.PEER)) is int}
        if peers:
            span.exported.set_attribute(names.PEERS, sorted(peers))


def _own_times(step: FinishedSpan, spans: Iterable[FinishedSpan]) -> Counter[str]:
    """By name: the time outside waits and other spans. An evaluation keeps its own, or it would pass for training."""
    times: dict[str, float] = defaultdict(float)
    around: list[FinishedSpan] = []
    for span in sorted((step, *spans), key=lambda one: (one.start_ns, -one.end_ns)):
        while around and around[-1].end_ns < span.end_ns:
            around.pop()
        if around and around[-1].role == names.EVALUATION_ROLE and not is_wait(span):
            continue
        if span.gpu.stream in (step.gpu.stream, None) and not (around and is_wait(around[-1])):
            ms = milliseconds(span) or 0
            if around:
                times[around[-1].name] -= ms
            if not is_wait(span):
                times[span.name] += ms
            around.append(span)
    return Counter(times)
