"""A cheaper way through the provider that `configure()` builds, for our own spans.

Most hold only attributes, and go straight to our exporters. The SDK's span, with its locks and bounded
lists, costs more than all our measuring, so it is made only for those that need more.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping
from time import time_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, Decision, SamplingResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, TraceFlags

from otel_gpu._core import ids, tracers
from otel_gpu._model import names, values
from otel_gpu._version import __version__

SCOPE = InstrumentationScope(names.SCOPE, __version__, "")
_RANDOM_ID = getattr(TraceFlags, "RANDOM_TRACE_ID", 0)
_FLAGS = [TraceFlags(bits) for bits in range(4)]
_lock = threading.RLock()


class _Processors(sdk.SynchronousMultiSpanProcessor):
    """From SDK 1.46 the base class swallows what is raised in `on_start`, a signal handler's exception too."""

    wants_starts = False  # our own processor does not

    def on_start(self, span: sdk.Span, parent_context: Context | None = None) -> None:
        if self.wants_starts:
            super().on_start(span, parent_context)


class Provider(sdk.TracerProvider, tracers.OwnProvider):
    def __init__(self, sampler: Any, resource: Any, only: sdk.SpanProcessor) -> None:
        generator: Any = ids.IdGenerator()
        limits = sdk.SpanLimits()
        self._processors = _Processors()  # type: ignore[no-untyped-call]
        super().__init__(
            sampler, resource, False, self._processors, id_generator=generator, span_limits=limits
        )
        super().add_span_processor(only)
        self.only = only
        self.max_attributes = limits.max_span_attributes or 0
        self.allows_light_spans = limits.max_span_attribute_length is None

    def add_span_processor(self, span_processor: sdk.SpanProcessor) -> None:
        self.allows_light_spans = False  # it is owed the SDK's own spans, from their start
        self._processors.wants_starts = True
        super().add_span_processor(span_processor)

    def lighten(self, tracer: trace.Tracer) -> trace.Tracer:
        """For the library alone. Whoever calls `get_tracer` has the SDK's, under any name."""
        return _Tracer(tracer, self) if isinstance(tracer, sdk.Tracer) else tracer


class _Tracer(sdk.Tracer):
    def __init__(self, original: sdk.Tracer, provider: Provider) -> None:
        for name, value in vars(original).items():
            setattr(self, name, value)
        self.provider = provider

    def start_span(  # type: ignore[override]
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Any = None,
        links: Any = (),
        start_time: int | None = None,
    ) -> trace.Span:
        if links or not self.provider.allows_light_spans:
            return super().start_span(name, context, kind, attributes, links, start_time)
        above = None if context == {} else trace.get_current_span(context).get_span_context()
        if above is not None and above.is_valid:
            parent, trace_id, flags, state = above, above.trace_id, above.trace_flags & 3, above.trace_state
        else:
            parent, trace_id, flags, state = None, self.id_generator.generate_trace_id(), _RANDOM_ID | 1, None
        if self.sampler is DEFAULT_ON:  # which follows the parent
            recording = bool(flags & 1)
        else:
            verdict = self.sampler.should_sample(context, trace_id, name, kind, attributes, links)
            recording, state = verdict.decision is not Decision.DROP, verdict.trace_state
            flags = flags & 2 | (verdict.decision is Decision.RECORD_AND_SAMPLE)
            attributes = {**(attributes or {}), **(verdict.attributes or {})}
        own = SpanContext(trace_id, self.id_generator.generate_span_id(), False, _FLAGS[flags], state)
        if not recording:
            return NonRecordingSpan(own)
        return _LightSpan(self, name, own, parent, kind, attributes, start_time or time_ns())


class _Decided(ids.FixedIds):
    """A sampler and an id generator that repeat what was decided for one span."""

    def __init__(self, context: SpanContext) -> None:
        super().__init__(context.trace_id, context.span_id)
        self._context = context

    def should_sample(self, *args: object, **kwargs: object) -> SamplingResult:
        sampled = self._context.trace_flags.sampled
        decision = Decision.RECORD_AND_SAMPLE if sampled else Decision.RECORD_ONLY
        return SamplingResult(decision, None, self._context.trace_state)


class PlainSpan(sdk.ReadableSpan):
    """A light span that has ended. The encoder reads its fields directly."""

    fields: tuple[str, SpanContext, SpanContext | None, SpanKind, int, int, dict[str, Any]]
    #: At least its bytes on the wire.
    weight: int


def _passed_on(name: str) -> Any:
    return property(lambda self: getattr(self._full_span(), name))


class _LightSpan(trace.Span):
    """Its callers have cleaned the values, and end it once."""

    def __init__(
        self,
        tracer: _Tracer,
        name: str,
        context: SpanContext,
        parent: SpanContext | None,
        kind: SpanKind,
        attributes: Mapping[str, Any] | None,
        start_ns: int,
    ) -> None:
        self._tracer = tracer
        self._name = name
        self._parent = parent
        self._kind = kind
        self._start_ns = start_ns
        self._context = context
        self._attributes = dict(attributes) if attributes else {}
        self._full: trace.Span | None = None

    def _full_span(self) -> trace.Span:
        with _lock:
            if self._full is None:
                twin: Any = copy.copy(self._tracer)
                twin.sampler = twin.id_generator = _Decided(self._context)
                above = Context()
                if self._parent is not None:
                    above = trace.set_span_in_context(NonRecordingSpan(self._parent), above)
                self._full = sdk.Tracer.start_span(
                    twin, self._name, above, self._kind, start_time=self._start_ns
                )
            if self._attributes:  # an ended span would log even an empty call
                # Key by key, so that one which another thread sets meanwhile stays for the next time.
                self._full.set_attributes({key: self._attributes.pop(key) for key in list(self._attributes)})
            return self._full

    add_event = _passed_on("add_event")
    record_exception = _passed_on("record_exception")
    set_status = _passed_on("set_status")
    update_name = _passed_on("update_name")

    def get_span_context(self) -> SpanContext:
        return self._context

    def is_recording(self) -> bool:
        return True

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._attributes.update(attributes)
        if len(self._attributes) > self._tracer.provider.max_attributes:
            self._full_span()

    def end(self, end_time: int | None = None) -> None:
        provider = self._tracer.provider
        attributes = self._attributes.copy()  # first: a reader on another thread may empty it at any time
        if (
            self._full is not None
            or len(attributes) > provider.max_attributes
            or not provider.allows_light_spans
        ):
            self._full_span().end(end_time)
            return
        name, context, parent, kind = self._name, self._context, self._parent, self._kind
        start_ns, end_ns = self._start_ns, end_time or time_ns()
        finished = PlainSpan(
            name,
            context,
            parent,
            self._tracer.resource,
            attributes,
            kind=kind,
            start_time=start_ns,
            end_time=end_ns,
            instrumentation_scope=SCOPE,
        )
        finished.fields = name, context, parent, kind, start_ns, end_ns, attributes
        finished.weight = 200 + values.size_of_all(attributes.values())
        provider.only.on_end(finished)


# `name`, `attributes` and the like. A `__getattr__` would slow down the reading of every field.
for _name in dir(sdk.Span):
    if not _name.startswith("_") and _name not in vars(_LightSpan):
        setattr(_LightSpan, _name, _passed_on(_name))


def after_fork() -> None:
    global _lock
    _lock = threading.RLock()
