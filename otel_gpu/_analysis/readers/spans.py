"""Converts one span from OTLP, Jaeger's UI, the console exporter, or the SDK's own object."""

from __future__ import annotations

import base64
import re
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_gpu._analysis.model import Event, Process, Span, amount
from otel_gpu._analysis.readers import otlp
from otel_gpu._analysis.readers.roles import inferred_role
from otel_gpu._model import names

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

# For spans whose instrumentation scope was lost on the way.
_OUR_KEYS = frozenset(
    {names.GPU_ELAPSED_MS, names.GPU_UNMEASURED, names.MEMORY_PEAK, names.RANK, names.STEP}
    | {names.TIMELINE, names.STALLED_SPAN, names.ROLE}
)
_OTHERS_PREFIXES = ("asgi.", "db.", "http.", "messaging.", "rpc.")
_KINDS = {"internal": 1, "server": 2, "client": 3, "producer": 4, "consumer": 5}
_KINDS |= {str(number): number for number in _KINDS.values()}
_ERROR_CODES = (2, "2", "STATUS_CODE_ERROR")
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Scope(NamedTuple):
    """What a span's instrumentation scope says about it."""

    ours: bool = False
    writes_roles: bool = False


def scope_of(raw: dict[str, Any]) -> Scope:
    name = raw.get("name")
    if not isinstance(name, str) or name.partition(".")[0] not in (names.SCOPE, "otel-gpu"):
        return Scope()
    release = re.match(r"(\d{1,9})\.(\d{1,9})", str(raw.get("version")))
    return Scope(True, release is not None and (int(release[1]), int(release[2])) >= (0, 2))


def from_otlp(raw: Any, process: Process, scope: Scope) -> Span:
    span = raw if type(raw) is otlp.Span else otlp.convert(raw, otlp.Span)
    status, events = span.status or {}, span.events
    parent = span.parent_span_id or span.snake_case_parent
    return _span(
        _repeated_otlp_id(span.trace_id, 32),
        _otlp_id(span.span_id, 16),
        _repeated_otlp_id(parent, 16) if parent else 0,
        span.name or "",
        _time(span.start_time_unix_nano),
        _time(span.end_time_unix_nano),
        status.get("code") in _ERROR_CODES,
        scope,
        otlp.attributes(span.attributes),
        process,
        tuple((str(one.name or ""), otlp.attributes(one.attributes)) for one in events) if events else (),
        status.get("message"),
        span.kind,
    )


def otlp_process(raw: Any) -> Process:
    return process_of(otlp.attributes(otlp.convert(raw or {}, otlp.Named).attributes))


def from_jaeger(raw: Any, processes: dict[str, Process]) -> Span:
    tags = _jaeger_tags(raw)
    scope = {
        key: tags.get(f"otel.scope.{key}") or tags.get(f"otel.library.{key}") for key in ("name", "version")
    }
    parents = (
        _hex_id(reference["spanID"], 16)
        for reference in raw.get("references") or ()
        if reference["refType"] == "CHILD_OF" and reference["traceID"] == raw["traceID"]
    )
    start = _time(raw["startTime"]) * 1000
    logs = (_jaeger_tags(log, "fields") for log in raw.get("logs") or ())
    return _span(
        _hex_id(raw["traceID"], 32),
        _hex_id(raw["spanID"], 16),
        next(parents, 0),
        raw["operationName"],
        start,
        start + _time(raw["duration"]) * 1000,
        tags.get("error") is True or tags.get("otel.status_code") == "ERROR",
        scope_of(scope),
        tags,
        processes.get(str(raw.get("processID")), Process()),
        tuple((str(log.pop("event", "")), log) for log in logs),
        tags.get("otel.status_description"),
        tags.get("span.kind"),
    )


def jaeger_processes(raw: Any) -> dict[str, Process]:
    return {
        key: process_of(_jaeger_tags(one) | {names.SERVICE_NAME: one["serviceName"]})
        for key, one in (raw or {}).items()
    }


def _jaeger_tags(owner: Any, field: str = "tags") -> dict[str, Any]:
    return {tag["key"]: tag.get("value") for tag in owner.get(field) or ()}


def from_console(raw: Any) -> Span:
    """From `ReadableSpan.to_json`, whose times are whole microseconds."""
    attributes = dict(raw.get("attributes") or {})
    status = raw.get("status") or {}
    kind = str(raw.get("kind")).removeprefix("SpanKind.")
    if printed := raw.get("instrumentation_scope"):
        scope = scope_of(printed)
    else:  # the SDK prints no scope, and a span of ours with `gpu=False` may have no attribute
        scope = Scope(kind == "INTERNAL" and not any(key.startswith(_OTHERS_PREFIXES) for key in attributes))
    return _span(
        _hex_id(raw["context"]["trace_id"], 32),
        _hex_id(raw["context"]["span_id"], 16),
        _hex_id(raw.get("parent_id") or "0", 16),
        raw["name"],
        _nanoseconds(raw["start_time"]),
        _nanoseconds(raw["end_time"]),
        status.get("status_code") == "ERROR",
        scope,
        attributes,
        process_of((raw.get("resource") or {}).get("attributes") or {}),
        tuple((str(event["name"]), dict(event.get("attributes") or {})) for event in raw.get("events") or ()),
        status.get("description"),
        kind,
    )


def from_sdk(span: ReadableSpan) -> Span:
    assert span.context is not None
    scope = span.instrumentation_scope
    return _span(
        span.context.trace_id,
        span.context.span_id,
        span.parent.span_id if span.parent else 0,
        span.name,
        span.start_time or 0,
        span.end_time or 0,
        not span.status.is_ok,
        scope_of({"name": scope.name, "version": scope.version}) if scope else Scope(),
        dict(span.attributes or {}),
        process_of(span.resource.attributes),
        tuple((event.name, dict(event.attributes or {})) for event in span.events),
        span.status.description,
        span.kind.name,
    )


def _nanoseconds(text: str) -> int:
    return (datetime.fromisoformat(text.replace("Z", "+00:00")) - _EPOCH) // timedelta(microseconds=1) * 1000


def process_of(resource: Any) -> Process:
    keys = (names.SERVICE_NAME, names.HOST_NAME, names.PID, names.SERVICE_INSTANCE)
    return Process(*(str(resource.get(key, "")) for key in keys))


def _span(
    trace_id: int,
    span_id: int,
    parent: int,
    name: str,
    start: int,
    end: int,
    failed: bool,
    scope: Scope,
    attributes: dict[str, Any],
    process: Process,
    events: tuple[Event, ...],
    description: object,
    kind: object,
) -> Span:
    if type(name) is not str:
        raise ValueError("the name is not text")
    if not 0 <= start < 2**63 or not 0 <= end < 2**63:
        raise ValueError("a time is out of range")
    rank = attributes.get(names.RANK)
    if rank is not None and not (type(rank) is int and 0 <= rank < 2**63):
        rank = None if (number := amount(rank)) is None else int(number)
    ours = scope.ours or not _OUR_KEYS.isdisjoint(attributes)
    if type(role := attributes.get(names.ROLE)) is not str:
        role = inferred_role(name, attributes) if ours and not scope.writes_roles else ""
    fields = (
        trace_id.to_bytes(16, "big").hex(),
        span_id,
        parent,
        name,
        start,
        end,
        failed,
        ours,
        rank,
        amount(attributes.get(names.GPU_ELAPSED_MS)),
        attributes,
        process,
        events,
        _message(events, description) if failed else "",
        kind if type(kind) is int else _KINDS.get(str(kind).lower().removeprefix("span_kind_"), 0),
        role,
    )
    return tuple.__new__(Span, fields)  # in a third of the time of Span(...)


def _message(events: tuple[Event, ...], description: object) -> str:
    """The last exception's own message, since a status's description repeats its type."""
    for _, attributes in reversed(events):
        if message := attributes.get(names.EXCEPTION_MESSAGE):
            return str(message)
    return str(description or "")


def _otlp_id(text: str, digits: int) -> int:
    if len(text) == digits and text.isalnum():
        try:
            return int(text, 16)
        except ValueError:
            pass
    # Protobuf writes ids in base64, padded or not, where OTLP asks for hexadecimal.
    elif len(text.rstrip("=")) == (2 * digits + 2) // 3:
        text = base64.urlsafe_b64decode(text + "==").hex()
    return _hex_id(text, digits)


_repeated_otlp_id = lru_cache(1024)(_otlp_id)


def _hex_id(text: str, digits: int) -> int:
    try:
        number = int(text, 16)
    except ValueError:
        number = -1
    if number >> 4 * digits:
        raise ValueError(f"{text!r:.50} is not an id of {digits} hexadecimal digits")
    return number


def _time(value: Any) -> int:
    try:
        return int(value)
    except ValueError:
        pass
    try:
        number = Decimal(value)  # protobuf also takes "1e3" and "1000.0"
        if number.adjusted() > 19:
            raise ValueError(f"the time has {number.adjusted() + 1:,} digits")
        if number == number.to_integral_value():
            return int(number)
    except ArithmeticError:
        pass
    raise ValueError(f"the time {value!r:.50} is not a whole number")
