"""A collective's span. Past a number of them in one step, those that are alike are exported as one."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.util.types import AttributeValue

from otel_gpu._config import state
from otel_gpu._core import past
from otel_gpu._core.policy import Policy
from otel_gpu._core.spec import Spec
from otel_gpu._instrumentation.torch import common
from otel_gpu._instrumentation.torch.issued import Communication, Issued
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan, GpuFigures
from otel_gpu._training import steps

MAX_COLLECTIVES = 100
_ALIKE = (names.OPERATION, names.GROUP, names.PEER, names.ASYNC)
_FOLDED = Policy(always_followed=True, always_measured=True)


@dataclass
class _Fold:
    first: FinishedSpan
    parent: trace.Span
    attributes: dict[str, AttributeValue]
    count: int = 0
    host_ns: int = 0
    gpu_ms: float | None = 0.0
    payload_bytes: int | None = 0
    unmeasured: str | None = None

    def add(self, span: FinishedSpan, payload_bytes: object) -> None:
        self.count += 1
        self.host_ns += span.end_ns - span.start_ns
        gpu_ms, self.unmeasured = span.gpu.elapsed_ms, self.unmeasured or span.gpu.unmeasured
        self.gpu_ms = None if gpu_ms is None or self.gpu_ms is None else self.gpu_ms + gpu_ms
        if self.payload_bytes is not None:
            self.payload_bytes = (
                self.payload_bytes + payload_bytes if isinstance(payload_bytes, int) else None
            )

    def export(self) -> None:
        first, attributes = self.first, self.attributes | {names.FOLDED: self.count}
        attributes.pop(names.PAYLOAD_BYTES, None)
        attributes.pop(names.DTYPE, None)
        if self.payload_bytes is not None:
            attributes[names.PAYLOAD_BYTES] = self.payload_bytes
        gpu = GpuFigures(first.gpu.card, self.unmeasured, elapsed_ms=self.gpu_ms, stream=first.gpu.stream)
        past.export(first._replace(end_ns=first.start_ns + self.host_ns, gpu=gpu), self.parent, attributes)


class _StepFolds:
    """It holds no span, so that it goes with its step. But for `count`, it is the resolver's."""

    def __init__(self) -> None:
        self.count = 0
        self._folds: dict[Hashable, _Fold] | None = {}

    def add(self, span: FinishedSpan, parent: trace.Span, attributes: dict[str, AttributeValue]) -> bool:
        """Says whether it was in time."""
        if self._folds is None:
            return False
        above = parent.get_span_context().span_id
        key = (above, span.name, span.gpu.stream, *map(attributes.get, _ALIKE))
        if key not in self._folds:
            self._folds[key] = _Fold(span, parent, attributes)
        self._folds[key].add(span, attributes.get(names.PAYLOAD_BYTES))
        return True

    def export(self) -> None:
        folds, self._folds = self._folds or {}, None
        for fold in folds.values():
            fold.export()


_by_step: weakref.WeakKeyDictionary[steps.Step, _StepFolds] = weakref.WeakKeyDictionary()


class CollectiveSpan(Communication):
    """One that is folded is still timed and watched for stalls. If it fails or hangs, it goes by itself."""

    _folds: _StepFolds | None = None
    _shown = True
    #: The one that it was timed on.
    stream: object = None

    def __init__(
        self,
        name: str,
        attributes: dict[str, AttributeValue],
        device: int | None,
        awaited: Issued | None = None,
    ) -> None:
        role = names.COLLECTIVE_ROLE if awaited is None else names.WAIT_ROLE
        super().__init__(Spec(None, device=device, context=common.choose_parent(), role=role), name)
        #: It can be added to until the span ends.
        self.attributes = self.spec.attributes = attributes
        self.collective: Issued = awaited or Issued(attributes, device=device)
        #: A wait is folded if its collective was, so that the two stay together.
        self.folded = self.collective.folded

    @classmethod
    def wait_for(cls, awaited: Issued) -> CollectiveSpan:
        attributes = {names.OPERATION: "wait", **awaited.identity}
        return cls(names.COLLECTIVE_WAIT_SPAN, attributes, awaited.device, awaited)

    def open(self, *, make_current: bool = True) -> bool:
        if (opened := super().open(make_current=make_current)) and (segment := self.gpu.segment):
            self.stream = segment.timed and segment.timed.stream
        return opened

    def start_span(self, tracer: trace.Tracer, parent: Context) -> trace.Span:
        self._folds = self._find_folds()
        self.folded = self._folds is not None
        if self.role == names.COLLECTIVE_ROLE:
            self.collective.folded = self.folded
        if not self.folded:
            return super().start_span(tracer, parent)
        self._shown, self.muted, self.policy = not self.muted, True, _FOLDED
        self._above = trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())
        return trace.INVALID_SPAN

    def _find_folds(self) -> _StepFolds | None:
        step = steps.around(self.parent)
        if (
            self.folded is False
            or step is None
            or not step.recording
            or state.threshold > state.LEVELS["info"]
        ):
            return None
        if (folds := _by_step.get(step)) is None:
            folds = _by_step[step] = _StepFolds()
            step.when_finished += (folds.export,)
        folds.count += self.folded is None
        return folds if self.folded or folds.count > MAX_COLLECTIVES else None

    def on_finished(self, finished: FinishedSpan) -> None:
        if self.collective.on_device and finished.gpu.unmeasured == "no_device":
            self.attributes[names.UNTIMED] = True
        hangs = self.unfinished or finished.gpu.unmeasured == "timeout"
        if self._folds is None:
            self.span.set_attributes(self.attributes)
        elif self.failed or (
            self._shown and (hangs or not self._folds.add(finished, self._above, self.attributes))
        ):
            past.export(finished, self._above, self.attributes, failure=self.failure)
