"""The span that the user's code sees."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from opentelemetry.trace import Span, SpanContext, Status, StatusCode

from otel_gpu._core import failures
from otel_gpu._model import values
from otel_gpu._util.log import own_failure


class Owner(Protocol):
    name: str
    failed: bool

    def close(self) -> None: ...


class Handle(Span):
    """Passes everything on to the provider's span, with values cleaned, until the block ends.

    The provider's span stays open longer, while its GPU work runs.
    """

    #: It was open in the parent of this forked process, so its end can't be seen.
    inherited = False

    def __init__(self, span: Span, context: SpanContext, owner: Owner, used: int) -> None:
        self._span = span
        self._context = context
        self.owner: Owner | None = owner
        self.used_bytes = used  # of the user's values

    def __getattr__(self, name: str) -> Any:  # `name`, `attributes` and the like on the SDK's spans
        if name == "_span":
            raise AttributeError(name)
        return getattr(self._span, name)

    def _clean(self, attributes: Mapping[str, Any] | None) -> dict[str, Any]:
        if not isinstance(attributes, Mapping):
            return {}
        cleaned, used = values.clean_all(attributes, values.MAX_SPAN_BYTES - self.used_bytes)
        self.used_bytes += used
        return cleaned

    def get_span_context(self) -> SpanContext:
        return self._context

    def is_recording(self) -> bool:
        return self.owner is not None and self._span.is_recording()

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if self.is_recording():
            if self.used_bytes > values.MAX_TEXT_BYTES:  # a value that is replaced gives its room back
                held = getattr(self._span, "attributes", {})
                self.used_bytes -= sum(len(key) + values.size(held[key]) for key in attributes if key in held)
            self._span.set_attributes(self._clean(attributes))

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        if self.is_recording():
            name = values.text(str(name), values.MAX_NAME_BYTES)
            self._span.add_event(name, self._clean(attributes), None if timestamp is None else int(timestamp))

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        if self.is_recording():
            self._span.add_link(context, self._clean(attributes))

    def update_name(self, name: str) -> None:
        if (owner := self.owner) is not None:
            owner.name = values.text(str(name), values.MAX_NAME_BYTES)
            self._span.update_name(owner.name)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if isinstance(status, Status):
            description = status.description
            status = status.status_code
        if (owner := self.owner) is not None:
            owner.failed = status is StatusCode.ERROR
            self._span.set_status(Status(status, values.clean(description, failures.MAX_STATUS_BYTES)))

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        if not self.is_recording():
            return
        try:
            event = failures.describe(exception).event()
            self._span.add_event("exception", event | self._clean(attributes), timestamp and int(timestamp))
            self.used_bytes += sum(map(len, event.values()))
        except Exception:
            own_failure()

    def end(self, end_time: int | None = None) -> None:
        if (owner := self.owner) is not None:
            owner.close()
