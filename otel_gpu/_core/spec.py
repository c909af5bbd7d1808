"""A span's settings, checked once. They hold no state, so any number of calls can share them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanKind

from otel_gpu._config.state import LEVELS
from otel_gpu._cuda.facts import parse_target
from otel_gpu._model import values


class Spec:
    def __init__(
        self,
        name: str | None,
        attributes: Mapping[str, Any] | None = None,
        level: str = "info",
        device: object = None,
        stream: object = None,
        kind: SpanKind = SpanKind.INTERNAL,
        links: Iterable[Link] | None = None,
        context: Context | None = None,
        warn_after: float | None = None,
        role: str | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a span's name must be a string, not {type(name).__name__}")
        if name == "":
            raise ValueError("a span's name must not be empty")
        if level not in ("info", "debug"):
            raise ValueError(f"a span's level must be 'info' or 'debug', not {level!r}")
        if attributes is not None and not isinstance(attributes, Mapping):
            raise TypeError(f"attributes must be a mapping, not {type(attributes).__name__}")
        if type(kind) is not SpanKind:
            raise TypeError(f"kind must be an opentelemetry.trace.SpanKind, not {kind!r}")
        if context is not None and not isinstance(context, dict):
            raise TypeError(
                "context must be an OpenTelemetry Context, such as trace.set_span_in_context(span)"
            )
        if warn_after is not None:
            if isinstance(warn_after, bool) or not isinstance(warn_after, int | float):
                raise TypeError(f"warn_after must be a number of seconds, not {warn_after!r}")
            if math.isnan(warn_after) or warn_after <= 0:
                raise ValueError(f"warn_after must be above 0 seconds, not {warn_after!r}")
        self.name = name and values.text(name, values.MAX_NAME_BYTES)
        #: Every span of an instrumentation has one, and none that the program asks for itself.
        self.role = role
        self.level = LEVELS[level]
        self.attributes: dict[str, Any] | None
        self.attributes, self.attribute_bytes = (
            (None, 0) if attributes is None else values.clean_all(attributes)
        )
        is_default = device is None and stream is None
        self.host_only, self.device = (False, None) if is_default else parse_target(device, stream)
        self.stream: Any = stream
        self.kind = kind
        self.links = () if links is None else tuple(map(_clean_link, links))
        self.context = context
        self.warn_after = warn_after

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle from release 0.1 lacks some fields."""
        vars(self).update(vars(Spec(None)) | fields)

    def arguments(self) -> dict[str, Any]:
        """Those with which `otel_gpu.span` makes the same again."""
        return {
            "name": self.name,
            "attributes": self.attributes,
            "level": "debug" if self.level == LEVELS["debug"] else "info",
            "device": "cpu" if self.host_only else self.device,
            "stream": self.stream,
            "kind": self.kind,
            "links": self.links or None,
            "context": self.context,
            "warn_after": self.warn_after,
        }


def _clean_link(link: Link) -> Link:
    if not isinstance(link, Link):
        raise TypeError(f"links must hold opentelemetry.trace.Link objects, not {type(link).__name__}")
    return Link(link.context, values.clean_all(link.attributes or {}, 4096)[0] or None)
