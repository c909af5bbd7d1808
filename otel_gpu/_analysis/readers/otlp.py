"""The parts of OTLP JSON that are read, as types for msgspec."""

from __future__ import annotations

import re
from functools import lru_cache, partial
from typing import Any, TypedDict, TypeVar

import msgspec

T = TypeVar("T")


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Message, forbid_unknown_fields=True):  # so that `int_value` is not taken for no value
    string_value: Any = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: Any = None
    bytes_value: Any = None
    array_value: dict[str, list[_Value] | None] | None = None
    kvlist_value: dict[str, list[Pair] | None] | None = None


class Pair(_Message):
    key: str | None = None
    value: _Value | None = None


class Named(_Message):
    """An event or a resource."""

    name: Any = None
    attributes: list[Pair] | None = None


class Span(Named, kw_only=True):
    trace_id: str
    span_id: str
    start_time_unix_nano: Any
    end_time_unix_nano: Any
    parent_span_id: str | None = None
    snake_case_parent: str | None = msgspec.field(default=None, name="parent_span_id")
    kind: Any = None
    status: dict[str, Any] | None = None
    events: list[Named] | None = None


# These decode to the dictionaries that `json` would give, but for the spans in them.
_Scope = TypedDict("_Scope", {"scope": Any, "spans": list[Span]})  # noqa: UP013
_Resource = TypedDict("_Resource", {"resource": Any, "scopeSpans": list[_Scope]})  # noqa: UP013
_Request = TypedDict("_Request", {"resourceSpans": list[_Resource]})  # noqa: UP013

decode_request = msgspec.json.Decoder(_Request, strict=False).decode


def convert(raw: Any, kind: type[T]) -> T:
    """Takes protobuf's `snake_case` keys as well as OTLP's own."""
    try:
        return msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError:
        return msgspec.convert(_camel_case(raw), kind, strict=False)


def _camel_case(raw: Any) -> Any:
    if isinstance(raw, dict):
        return {_camel_key(key): _camel_case(value) for key, value in raw.items()}
    return list(map(_camel_case, raw)) if isinstance(raw, list) else raw


_camel_key = lru_cache(256)(partial(re.compile("_(.)").sub, lambda letter: letter[1].upper()))


def attributes(pairs: list[Pair] | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for pair in pairs or ():
        if (value := pair.value) is None:
            continue
        # Integers and strings cost no call, since a large run has ten million attributes.
        plain = value.string_value if value.int_value is None else value.int_value
        if plain is not None or (plain := _plain(value)) is not None:
            found[pair.key or ""] = plain
    return found


def _plain(value: _Value) -> Any:
    for plain in (value.double_value, value.bool_value, value.string_value, value.int_value):
        if plain is not None:
            return plain
    if value.array_value is not None:
        return list(map(_plain, value.array_value.get("values") or ()))
    return value.bytes_value if value.kvlist_value is None else attributes(value.kvlist_value.get("values"))
