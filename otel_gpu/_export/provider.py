"""The tracer provider that `configure()` and `otel-gpu run` build. It gives way to one that the program sets."""

from __future__ import annotations

from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import sampling
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, Decision
from opentelemetry.trace import INVALID_SPAN, NonRecordingSpan, SpanContext, SpanKind, TraceFlags, TraceState

from otel_gpu._compat.sdk import QuietAtFork, quickest_span_context
from otel_gpu._config import standard, state
from otel_gpu._core import ids, lifecycle, tracers
from otel_gpu._core.context import SPAN
from otel_gpu._export import records, resource
from otel_gpu._export.pipeline import Pipeline
from otel_gpu._export.records import Record
from otel_gpu._model import names
from otel_gpu._util.clock import time_ns
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import warn_once
from otel_gpu._version import __version__

_RANDOM_ID = getattr(TraceFlags, "RANDOM_TRACE_ID", 0)
_FLAGS = [TraceFlags(bits) for bits in range(4)]
_NO_STATE = TraceState()
_span_context = quickest_span_context()


class _Processors(sdk.SynchronousMultiSpanProcessor):
    """Our pipeline, then those that the program adds."""

    has_others = False

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pipeline = pipeline

    def on_start(self, span: sdk.Span, parent_context: Context | None = None) -> None:
        if self.has_others:  # from SDK 1.46 the base class swallows a signal handler's exception
            super().on_start(span, parent_context)

    def on_end(self, span: sdk.ReadableSpan) -> None:
        self._pipeline.add(span)
        super().on_end(span)

    def deliver(self, record: Record) -> None:
        if self.has_others:  # one was added while the span was open
            self.on_end(records.readable(record, record.resource))
        else:
            self._pipeline.add(record)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return lifecycle.flush(timeout_millis / 1000) and super().force_flush(timeout_millis)

    def shutdown(self) -> None:
        lifecycle.shutdown(state.settings.exit_timeout)
        super().shutdown()


class Provider(QuietAtFork, sdk.TracerProvider, tracers.OwnProvider):
    def __init__(self, pipeline: Pipeline) -> None:
        generator: Any = ids.IdGenerator()
        self._processors, self._limits = _Processors(pipeline), sdk.SpanLimits()
        super().__init__(
            _sampler(), resource.of_this_process(), False, self._processors, generator, self._limits
        )

    def add_span_processor(self, span_processor: sdk.SpanProcessor) -> None:
        self._processors.has_others = True
        super().add_span_processor(span_processor)
        tracers.rebind()

    def get_tracer(self, *scope: Any, **named: Any) -> trace.Tracer:
        tracer = super().get_tracer(*scope, **named)
        return _FollowingTracer(tracer, scope, named) if isinstance(tracer, sdk.Tracer) else tracer

    def library_tracer(self) -> trace.Tracer:
        """Other processors are owed the SDK's own spans, and only those cut values to a length."""
        if self._processors.has_others or self._limits.max_span_attribute_length is not None:
            return super().get_tracer(names.SCOPE, __version__)
        return _RecordTracer(self.sampler, records.Sink(self._limits, self._processors.deliver))


class _FollowingTracer(sdk.Tracer):
    """Another library's tracer. Like the API's proxy, it turns to the program's provider once that is set."""

    def __init__(self, ours: sdk.Tracer, scope: tuple[Any, ...], named: dict[str, Any]) -> None:
        vars(self).update(vars(ours))
        self._scope, self._named = scope, named
        self._theirs: trace.Tracer | None = None

    def start_span(self, name: str, context: Context | None = None, *args: Any, **kwargs: Any) -> trace.Span:
        if self._theirs is None and (provider := tracers.applications_provider()) is not None:
            self._theirs = provider.get_tracer(*self._scope, **self._named)
        if self._theirs is not None:
            return self._theirs.start_span(name, context, *args, **kwargs)
        if tracers.own is None:  # it has been shut down
            return trace.NoOpTracer().start_span(name, context)
        if (
            context is None
            and tracers.inherited_parent is not None
            and trace.get_current_span() is INVALID_SPAN
        ):
            context = trace.set_span_in_context(tracers.inherited_parent)
        return super().start_span(name, context, *args, **kwargs)


class _RecordTracer(trace.NoOpTracer):
    """For the library alone, which needs nothing but `start_span`."""

    def __init__(self, sampler: sampling.Sampler, sink: records.Sink) -> None:
        self.sampler, self.id_generator, self._sink = sampler, ids.IdGenerator(), sink

    def start_span(  # type: ignore[override]
        self,
        name: str,
        context: Context,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Any = None,
        links: Any = (),
        start_time: int | None = None,
    ) -> trace.Span:
        above: Any = context.get(SPAN)
        parent: SpanContext | None = None if above is None else above.get_span_context()
        if parent is not None and parent.is_valid:
            trace_id, flags, trace_state = parent.trace_id, parent.trace_flags & 3, parent.trace_state
        else:
            parent, trace_id = None, self.id_generator.generate_trace_id()
            flags, trace_state = _RANDOM_ID | 1, _NO_STATE
        if self.sampler is DEFAULT_ON:  # which follows the parent
            recording = bool(flags & 1)
        else:
            verdict = self.sampler.should_sample(context, trace_id, name, kind, attributes, links)
            recording, trace_state = verdict.decision is not Decision.DROP, verdict.trace_state or _NO_STATE
            flags = flags & 2 | (verdict.decision is Decision.RECORD_AND_SAMPLE)
            attributes = {**(attributes or {}), **(verdict.attributes or {})}
        span_id = self.id_generator.generate_span_id()
        own = _span_context((trace_id, span_id, False, _FLAGS[flags], trace_state, True))
        if not recording:
            return NonRecordingSpan(own)
        record = Record(self._sink, name, own, parent, kind, start_time or time_ns())
        if attributes:
            record.set_attributes(attributes)
        if links:
            record.set_links(links)
        return record


def _sampler() -> sampling.Sampler:
    name = standard.SAMPLER.read()
    root = name.removeprefix("parentbased_")
    sampler: sampling.Sampler
    if root == "traceidratio":
        sampler = sampling.TraceIdRatioBased(standard.SAMPLER_RATIO.read())
    elif root in ("always_on", "always_off"):
        sampler = sampling.ALWAYS_ON if root == "always_on" else sampling.ALWAYS_OFF
    else:
        try:
            factory = standard.plug_in("opentelemetry_traces_sampler", name).load()
            return factory(standard.SAMPLER_ARG.read())  # type: ignore[no-any-return]
        except Exception as error:
            reraise_interrupt()
            warn_once(name, "%s=%s is ignored: %s", standard.SAMPLER.name, name, str(error))
            return sampling.DEFAULT_ON
    if root == name:
        return sampler
    return sampling.DEFAULT_ON if sampler is sampling.ALWAYS_ON else sampling.ParentBased(sampler)
