"""Our own span object. The SDK's, with its locks and bounded lists, costs more than all our measuring.

It has the fields of the SDK's `ReadableSpan`, so the encoders take either.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode

from otel_gpu._config import state
from otel_gpu._export import queries, resource
from otel_gpu._model import names, values
from otel_gpu._util.clock import time_ns
from otel_gpu._version import __version__

SCOPE = InstrumentationScope(names.SCOPE, __version__, "")
UNSET = Status(StatusCode.UNSET)


class Sink(NamedTuple):
    limits: SpanLimits
    deliver: Callable[[Record], None]


class Record(trace.Span):
    """Its callers have cleaned the values, and end it once. Past a limit the oldest go, as in the SDK."""

    def __init__(
        self,
        sink: Sink,
        name: str,
        context: SpanContext,
        parent: SpanContext | None,
        kind: SpanKind,
        start_time: int,
    ) -> None:
        self._sink = sink
        self.name = name
        self.context = context
        self.parent = parent
        self.kind = kind
        self.start_time = start_time
        self.end_time: int | None = None
        self.attributes: dict[str, Any] = {}
        # Python reads a field much faster if the class has no default for it.
        self.instrumentation_scope, self.status = SCOPE, UNSET
        self.events: Sequence[Event] = ()
        self.links: Sequence[Link] = ()
        self.dropped_attributes = self.dropped_events = self.dropped_links = 0

    @property
    def resource(self) -> Resource:
        return resource.of_this_process()

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return self.end_time is None

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        own, limit = self.attributes, self._sink.limits.max_span_attributes
        own.update(attributes)
        if limit is not None and len(own) > limit:
            for key in list(own)[: len(own) - limit]:
                self.dropped_attributes += own.pop(key, None) is not None

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        limits = self._sink.limits
        event = Event(
            name, BoundedAttributes(limits.max_event_attributes, attributes), timestamp or time_ns()
        )
        dropped = int(len(self.events) == limits.max_events)
        self.events, self.dropped_events = [*self.events, event][dropped:], self.dropped_events + dropped

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        limits = self._sink.limits
        link = Link(context, BoundedAttributes(limits.max_link_attributes, attributes))
        dropped = int(len(self.links) == limits.max_links)
        self.links, self.dropped_links = [*self.links, link][dropped:], self.dropped_links + dropped

    def set_links(self, links: Sequence[Link]) -> None:
        """Those that it starts with. An engine's step has dozens."""
        limit = self._sink.limits.max_links
        if any(link.attributes for link in links) or (limit is not None and len(links) > limit):
            for link in links:
                self.add_link(link.context, link.attributes)
        else:
            self.links = links

    def update_name(self, name: str) -> None:
        self.name = name

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        status = status if isinstance(status, Status) else Status(status, description)
        if self.status.status_code is not StatusCode.OK and status.status_code is not StatusCode.UNSET:
            self.status = status

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("a Handle turns an exception into an event")

    def end(self, end_time: int | None = None) -> None:
        self.end_time = end_time or time_ns()
        self._sink.deliver(self)


AnySpan = Record | ReadableSpan


def readable(
    span: AnySpan, of: Resource, clean: Callable[..., Any] = lambda value, *_: value
) -> ReadableSpan:
    """A copy as the SDK's class, with each text and each value passed through `clean`."""
    return ReadableSpan(
        clean(span.name, values.MAX_NAME_BYTES),
        span.context,
        span.parent,
        of,
        clean(span.attributes),
        [Event(clean(event.name), clean(event.attributes), int(event.timestamp)) for event in span.events],
        [Link(link.context, clean(link.attributes)) for link in span.links],
        span.kind,
        status=Status(span.status.status_code, clean(span.status.description)),
        start_time=int(span.start_time or 0),
        end_time=int(span.end_time or 0),
        instrumentation_scope=span.instrumentation_scope,
    )


def repaired(span: ReadableSpan) -> ReadableSpan:
    """Another library's span, or a copy without what would lose its batch or break Jaeger's UI.

    Where the program has not asked for these spans to be exported, their queries go too.
    """
    room, changed = values.MAX_SPAN_BYTES, False

    def fix(value: Any, limit: int = values.MAX_TEXT_BYTES) -> Any:
        nonlocal room, changed
        if isinstance(value, Mapping):
            return {fix(key): fix(each) for key, each in value.items()}
        if isinstance(value, tuple):
            return tuple(fix(each) for each in value if room > 0)
        if not isinstance(value, str | int | float):
            return value
        fixed = values.clean(value, min(room, limit))
        room -= values.size(fixed)
        changed = changed or fixed != value
        return fixed

    def fix_and_hide(value: Any, *limit: int) -> Any:
        nonlocal changed
        hidden = queries.remove(fixed := fix(value, *limit))
        changed = changed or hidden != fixed
        return hidden

    copy = readable(span, span.resource, fix if state.configured else fix_and_hide)
    whole = not changed and room > 0 and isinstance(span.start_time, int) and isinstance(span.end_time, int)
    return span if whole else copy


def weigh(span: AnySpan) -> int:
    """At least the bytes that it takes on the wire, apart from unusually long keys."""
    if type(span) is Record and span.status is UNSET and not (span.events or span.links):
        return 200 + values.size_of_all(span.attributes.values())
    holders: tuple[Any, ...] = (span, *span.events, *span.links)
    sizes = (values.size_of_all(list(each.attributes.values())) for each in holders if each.attributes)
    return 200 + len(span.status.description or "") + sum(sizes)
