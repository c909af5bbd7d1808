"""Writes OTLP's protobuf straight to bytes. The SDK's encoder builds each value apart and copies it four times.

The numbers are the fields' in opentelemetry/proto/trace/v1/trace.proto and common/v1/common.proto.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import SpanContext

from otel_gpu._export.records import UNSET, AnySpan
from otel_gpu._export.senders import Batch

_double = struct.Struct("<d").pack
_times = struct.Struct("<BQBQ").pack
_fixed32, _fixed64 = struct.Struct("<I").pack, struct.Struct("<Q").pack
_PARENT_IS_LOCAL, _PARENT_IS_REMOTE = 0x100, 0x300
_SPAN_ATTRIBUTE = 9
_MAX_REMEMBERED, _MAX_REMEMBERED_BYTES = 4096, 512


def _varint(number: int) -> bytes:
    number, made = number & (2**64 - 1), bytearray()
    while number > 0x7F:
        made.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*made, number))


def _field(number: int, content: bytes | str | int | None) -> bytes:
    if content is None:
        return b""
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return _prefix(number, len(data)) + data


@functools.lru_cache(maxsize=2048)
def _prefix(number: int, size: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(size)


def _value(value: Any) -> bytes:
    for number, kind in ((1, str), (2, bool), (3, int), (7, bytes), (0, type(None))):
        if isinstance(value, kind):
            return _field(number, value)
    if isinstance(value, float):
        return b"\x21" + _double(value)
    if isinstance(value, Mapping):
        return _field(6, _attributes(1, value))
    return _field(5, b"".join(_field(1, _value(each)) for each in value))


def _attribute(number: int, key: str, value: object) -> bytes:
    return _field(number, _field(1, key) + _field(2, _value(value)))


def _attributes(number: int, attributes: Mapping[str, Any] | None) -> bytes:
    return b"".join(_attribute(number, *pair) for pair in attributes.items()) if attributes else b""


#: A span's attributes, by key, value and type. A float rarely comes twice, so its key alone gives all but its bytes.
_remembered: dict[object, bytes] = {}


def _remember(key: str, value: Any) -> bytes:
    made, kind = _attribute(_SPAN_ATTRIBUTE, key, value), type(value)
    if len(_remembered) >= _MAX_REMEMBERED:
        _remembered.clear()
    if kind is float:
        _remembered[key] = made[:-8]
    elif len(made) <= _MAX_REMEMBERED_BYTES:
        _remembered[key, value, kind] = made
    return made


def _add_attributes(parts: list[bytes], attributes: Mapping[str, Any]) -> None:
    for key, value in attributes.items():
        kind = type(value)
        if kind is int or kind is str or kind is bool:
            parts.append(_remembered.get((key, value, kind)) or _remember(key, value))
        elif kind is float:
            parts.append(start + _double(value) if (start := _remembered.get(key)) else _remember(key, value))
        else:
            parts.append(_attribute(_SPAN_ATTRIBUTE, key, value))


def _flags(of: SpanContext | None) -> bytes:
    return _fixed32(_PARENT_IS_REMOTE if of is not None and of.is_remote else _PARENT_IS_LOCAL)


@functools.lru_cache(maxsize=1024)
def _name_and_kind(name: str, kind: int) -> bytes:
    return _field(5, name) + _field(6, kind + 1)


def _span(span: AnySpan) -> bytes:
    context, parent = span.context, span.parent
    assert context is not None
    parts = [
        *(b"\x0a\x10", context.trace_id.to_bytes(16, "big"), b"\x12\x08", context.span_id.to_bytes(8, "big")),
        b"" if parent is None else b"\x22\x08" + parent.span_id.to_bytes(8, "big"),
        _name_and_kind(span.name, span.kind._value_),
        _times(0x39, span.start_time, 0x41, span.end_time),
        b"\x85\x01" + _flags(parent),
    ]
    _add_attributes(parts, span.attributes or {})
    if len(context.trace_state):
        parts.append(_field(3, context.trace_state.to_header()))
    for event in span.events:
        fields = _field(2, event.name), _attributes(3, event.attributes), _field(4, event.dropped_attributes)
        parts.append(_field(11, b"".join((b"\x09", _fixed64(event.timestamp), *fields))))
    for link in span.links:
        to = link.context
        ids = _field(1, to.trace_id.to_bytes(16, "big")), _field(2, to.span_id.to_bytes(8, "big"))
        more = _attributes(4, link.attributes), _field(5, link.dropped_attributes), b"\x35", _flags(to)
        parts.append(_field(13, b"".join((*ids, *more))))
    if span.dropped_attributes or span.dropped_events or span.dropped_links:
        parts += (
            _field(10, span.dropped_attributes),
            _field(12, span.dropped_events),
            _field(14, span.dropped_links),
        )
    if (status := span.status) is UNSET:
        parts.append(b"\x7a\x00")
    else:
        parts.append(_field(15, _field(2, status.description) + _field(3, status.status_code.value)))
    made = b"".join(parts)
    return _prefix(2, len(made)) + made


def encode(batch: Batch) -> bytes:
    """An ExportTraceServiceRequest."""
    entries = []
    for resource, scope, spans in batch.encoded(_span):
        named = _field(1, scope.name) + _field(2, scope.version) + _attributes(3, scope.attributes)
        scoped = b"".join((_field(1, named), *spans, _field(3, scope.schema_url)))
        described = _field(1, _attributes(1, resource.attributes))
        entries.append(_field(1, described + _field(2, scoped) + _field(3, resource.schema_url)))
    return b"".join(entries)
