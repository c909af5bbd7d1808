"""Converts one span from OTLP, Jaeger's UI, the console exporter, or the SDK's own object."""

from __future__ import annotations

import base64
import functools
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta, timezone
from decimal import Context, Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from otel_gpu._analysis.model import Process, Span, amount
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


class _Message(msgspec.Struct, rename="camel", gc=False, forbid_unknown_fields=True):
    """Part of OTLP, as we and the Collector spell it. Any other spelling fails, and is then respelled."""


class _Array(_Message):
    values: Sequence[_Value] = ()


class _Pairs(_Message):
    values: Sequence[_Pair] = ()


class _Value(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: str | None = None
    array_value: _Array | None = None
    kvlist_value: _Pairs | None = None

    def plain(self) -> Any:
        if self.array_value:
            return [item.plain() for item in self.array_value.values]
        if self.kvlist_value:
            return _attributes(self.kvlist_value.values)
        return next((one for one in msgspec.structs.astuple(self) if one is not None), None)


class _Pair(_Message):
    key: str = ""
    value: _Value = msgspec.field(default_factory=_Value)


class _Part(msgspec.Struct, gc=False):
    """An event, a status or a resource."""

    name: str = ""
    attributes: Sequence[_Pair] = ()
    code: int | str = 0
    message: str = ""


class _Span(_Message):
    trace_id: str
    span_id: str
    start_time_unix_nano: int
    end_time_unix_nano: int
    parent_span_id: str = ""
    name: str = ""
    kind: int | str = 0
    attributes: Sequence[_Pair] = ()
    events: Sequence[_Part] = ()
    links: Sequence[Any] = ()
    status: _Part | None = None
    trace_state: Any = None
    flags: Any = None
    dropped_attributes_count: Any = None
    dropped_events_count: Any = None
    dropped_links_count: Any = None


_FIELDS = {name for one in (_Span, _Part, _Pair, _Pairs, _Value) for name in one.__struct_encode_fields__}
_decode_span = msgspec.json.Decoder(_Span, strict=False).decode
_decode = msgspec.json.Decoder(float_hook=float).decode  # without the hook, 1e999 would cost its span


def _respelled(raw: Any, field: str = "") -> Any:
    """From any spelling that protobuf's JSON mapping allows."""
    if field.endswith("UnixNano") or field == "intValue":
        return _integer(raw, "attribute" if field == "intValue" else "time")
    if isinstance(raw, list):
        return [_respelled(item) for item in raw]
    if isinstance(raw, dict):
        pairs = ((_camel(key), value) for key, value in raw.items() if value is not None)
        return {key: _respelled(value, key) for key, value in pairs if key in _FIELDS}
    return raw


@functools.lru_cache(maxsize=256)
def _camel(key: str) -> str:
    return re.sub("_([a-z])", lambda found: found[1].upper(), key)


def from_otlp(raw: Any, process: Process, scope: Scope) -> Span:
    """`raw` is decoded JSON, or a `msgspec.Raw`."""
    try:
        one = _decode_span(raw) if type(raw) is msgspec.Raw else msgspec.convert(raw, _Span, strict=False)
    except msgspec.ValidationError:
        raw = _respelled(_decode(raw) if type(raw) is msgspec.Raw else raw)
        one = msgspec.convert(raw, _Span, strict=False)
    parent = _known_id(one.parent_span_id, 16) if one.parent_span_id else 0
    ids = _known_id(one.trace_id, 32), _otlp_id(one.span_id, 16), parent
    times = one.start_time_unix_nano, one.end_time_unix_nano
    error = one.status.message if one.status and one.status.code in _ERROR_CODES else None
    events = [(event.name, _attributes(event.attributes)) for event in one.events] if one.events else ()
    span = _span(ids, one.name, times, one.kind, error, _attributes(one.attributes), events, process, scope)
    return _linked(span, one.links) if one.links else span


@functools.lru_cache(maxsize=16_384)
def _known_process(text: bytes) -> Process:
    """A process repeats its resource on every line."""
    return otlp_process(_decode(text))


def otlp_process(raw: Any) -> Process:
    if type(raw) is msgspec.Raw:
        return _known_process(bytes(raw))
    return _process(_attributes(msgspec.convert(_respelled(raw or {}), _Part, strict=False).attributes))


def _attributes(pairs: Iterable[_Pair]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for pair in pairs:
        value = pair.value  # the usual kinds cost no call, since a large run has ten million attributes
        plain: Any = value.string_value or value.double_value or value.bool_value or value.int_value
        if plain is not None or (plain := value.plain()) is not None:
            attributes[pair.key] = plain
    return attributes


def _linked(span: Span, links: Iterable[Any]) -> Span:
    """Takes the links of every format. One that names no span is allowed, and left out."""
    found = []
    for link in links:
        ids = {key.lower().replace("_", ""): value for key, value in link.get("context", link).items()}
        if ids.get("traceid") and ids.get("spanid"):
            found.append((f"{_otlp_id(ids['traceid'], 32):032x}", _otlp_id(ids["spanid"], 16)))
    return span._replace(links=tuple(found))


def from_jaeger(raw: Any, processes: dict[str, Process]) -> Span:
    tags = _jaeger_tags(raw)
    references = (one for one in raw.get("references") or () if one["traceID"] == raw["traceID"])
    parent = next((one["spanID"] for one in references if one["refType"] == "CHILD_OF"), "0")
    ids = _hex_id(raw["traceID"], 32), _hex_id(raw["spanID"], 16), _hex_id(parent, 16)
    start = _integer(raw["startTime"]) * 1000
    times = start, start + _integer(raw["duration"]) * 1000
    failed = tags.get("error") is True or tags.get("otel.status_code") == "ERROR"
    error = (tags.get("otel.status_description") or "") if failed else None
    logs = (_jaeger_tags(log, "fields") for log in raw.get("logs") or ())
    events = [(log.pop("event", ""), log) for log in logs]
    prefix = "otel.scope" if tags.get("otel.scope.name") else "otel.library"
    scope = scope_of({"name": tags.get(f"{prefix}.name"), "version": tags.get(f"{prefix}.version")})
    process = processes.get(str(raw.get("processID")), Process())
    span = _span(ids, raw["operationName"], times, tags.get("span.kind"), error, tags, events, process, scope)
    return _linked(span, (one for one in raw.get("references") or () if one["spanID"] != parent))


def jaeger_processes(raw: Any) -> dict[str, Process]:
    return {
        key: _process(_jaeger_tags(one) | {names.SERVICE_NAME: one["serviceName"]})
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
    context, parent = raw["context"], raw.get("parent_id") or "0"
    ids = _hex_id(context["trace_id"], 32), _hex_id(context["span_id"], 16), _hex_id(parent, 16)
    times = _nanoseconds(raw["start_time"]), _nanoseconds(raw["end_time"])
    error = (status.get("description") or "") if status.get("status_code") == "ERROR" else None
    events = [(event["name"], dict(event.get("attributes") or {})) for event in raw.get("events") or ()]
    process = _process((raw.get("resource") or {}).get("attributes") or {})
    span = _span(ids, raw["name"], times, kind, error, attributes, events, process, scope)
    return _linked(span, raw.get("links") or ())


def from_sdk(span: ReadableSpan) -> Span:
    assert span.context is not None
    ids = span.context.trace_id, span.context.span_id, span.parent.span_id if span.parent else 0
    times = span.start_time or 0, span.end_time or 0
    error = None if span.status.is_ok else span.status.description or ""
    events = [(event.name, dict(event.attributes or {})) for event in span.events]
    scope = scope_of({key: getattr(span.instrumentation_scope, key, None) for key in ("name", "version")})
    attributes, process = dict(span.attributes or {}), _process(span.resource.attributes)
    return _span(ids, span.name, times, span.kind.name, error, attributes, events, process, scope)


def _nanoseconds(text: str) -> int:
    return (datetime.fromisoformat(text.replace("Z", "+00:00")) - _EPOCH) // timedelta(microseconds=1) * 1000


def _process(resource: Any) -> Process:
    keys = (names.SERVICE_NAME, names.HOST_NAME, names.PID, names.SERVICE_INSTANCE, names.SERVICE_VERSION)
    return Process(*(str(resource.get(key, "")) for key in keys))


def _span(
    ids: tuple[int, int, int],  # the trace's, the span's and the parent's
    name: str,
    times: tuple[int, int],
    kind: object,
    error: object,  # the status's description, or None unless the span failed
    attributes: dict[str, Any],
    events: Sequence[tuple[object, dict[str, Any]]],
    process: Process,
    scope: Scope,
) -> Span:
    (trace_id, span_id, parent), (start, end) = ids, times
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
    message = str(error or "")
    if events and error is not None:  # the last exception's own, since a description repeats its type
        messages = (values.get(names.EXCEPTION_MESSAGE) for _, values in reversed(events))
        message = str(next(filter(None, messages), message))
    named_events = tuple((str(event or ""), values) for event, values in events) if events else ()
    kind = kind if type(kind) is int else _KINDS.get(str(kind).lower().removeprefix("span_kind_"), 0)
    gpu_ms = amount(attributes.get(names.GPU_ELAPSED_MS))
    head = trace_id.to_bytes(16, "big").hex(), span_id, parent, name, start, end, error is not None, ours
    tail = rank, gpu_ms, attributes, process, named_events, message, kind, role, ()
    return tuple.__new__(Span, head + tail)  # in a third of the time of Span(...)


def _otlp_id(text: str, digits: int) -> int:
    # Protobuf writes ids in base64, padded or not, where OTLP asks for hexadecimal.
    if len(text) != digits and len(text.rstrip("=")) == (2 * digits + 2) // 3:
        text = base64.urlsafe_b64decode(text + "==").hex()
    return _hex_id(text, digits)


_known_id = functools.lru_cache(maxsize=256)(_otlp_id)


def _hex_id(text: str, digits: int) -> int:
    try:
        number = int(text, 16)
    except ValueError:
        number = -1
    if number >> 4 * digits:
        raise ValueError(f"{text!r:.50} is not an id of {digits} hexadecimal digits")
    return number


def _integer(value: Any, what: str = "time") -> int:
    try:
        return int(value)
    except ValueError:
        number = Decimal(value, Context(traps=[]))  # protobuf also takes "1e3" and "1000.0"
    if number.adjusted() > 19:
        raise ValueError(f"the {what} has {number.adjusted() + 1:,} digits")
    if not number.is_finite() or number != int(number):
        raise ValueError(f"the {what} {value!r:.50} is not a whole number")
    return int(number)
