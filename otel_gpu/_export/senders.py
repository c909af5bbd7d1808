"""What a batcher sends to, and what it learns from each attempt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_gpu._export import records
from otel_gpu._export.records import AnySpan
from otel_gpu._util.pacing import Pace

T = TypeVar("T")
_NO_SCOPE = InstrumentationScope("")


@dataclass(frozen=True)
class Batch:
    #: Each with the resource that it is exported under.
    spans: list[tuple[AnySpan, Resource]]
    #: Whether spans are piling up. Encoding then makes no pauses.
    hurry: Callable[[], bool] = lambda: True

    def encoded(self, encode: Callable[[AnySpan], T]) -> list[tuple[Resource, InstrumentationScope, list[T]]]:
        pace = Pace(self.hurry)
        groups: dict[tuple[int, int], tuple[Resource, InstrumentationScope, list[T]]] = {}
        for span, resource in self.spans:
            scope = span.instrumentation_scope or _NO_SCOPE
            if (group := groups.get(key := (id(resource), id(scope)))) is None:
                group = groups[key] = resource, scope, []
            group[2].append(encode(span))
            pace.pause_if_due()
        return list(groups.values())


@dataclass(frozen=True)
class Reply:
    #: Spans that were not taken.
    lost: int = 0
    #: Why, or the endpoint's warning if none was lost.
    message: str = ""
    #: The endpoint took the request, and refused those spans (OTLP's partial success).
    rejected: bool = False
    retryable: bool = False
    #: Seconds for which the endpoint asks to be left alone.
    pause: float | None = None
    #: The endpoint, or a proxy before it, takes only smaller requests.
    too_large: bool = False


class Sender:
    def send(self, batch: Batch, timeout: float) -> Reply:
        """Makes one attempt."""
        raise NotImplementedError

    def rest(self) -> None:
        """No span has come for a while."""

    def shutdown(self) -> None: ...


class ExporterSender(Sender):
    """For any of OpenTelemetry's exporters, which says only whether all went well."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def send(self, batch: Batch, timeout: float) -> Reply:
        spans = [records.readable(span, resource) for span, resource in batch.spans]
        failed = self._exporter.export(spans) is SpanExportResult.FAILURE
        return Reply(len(spans), "no reason given") if failed else Reply()

    def shutdown(self) -> None:
        self._exporter.shutdown()
