"""Finds the spans in a JSON document, whichever program wrote it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.readers import spans
from otel_gpu._analysis.readers.skipped import UNKNOWN, Skipped

_RESOURCES = ("resourceSpans", "resource_spans", "batches")  # the last is Tempo's
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "instrumentation_library_spans")
_WRAPPERS = ("result", "data", "trace")  # of Jaeger's v3 API, of its UI, and of Tempo's v2 API
_OTHER_SIGNAL = re.compile("resource_?(metrics|logs|profiles)", re.IGNORECASE)
_ZIPKIN = "Zipkin's JSON, which is not read; a Collector's zipkin receiver and file exporter convert it"
_KINETO = "a trace of PyTorch's profiler (Kineto) or of Chrome, which is not read; ui.perfetto.dev opens it"

# Where reading goes on after damage: a brace that starts a line, a known document, or a span as the console
# exporter prints it. JSON escapes quotes and line breaks, so no string can hold these.
DOCUMENT_START = re.compile(
    rf'\{{(?:(?<=\n\{{)|\s{{0,40}}"(?:{"|".join(_RESOURCES + _WRAPPERS)})"|\r?\n    "name": )'
)


def spans_in(raw: Any, skipped: Skipped) -> Iterator[Span | None]:
    """Gives None for an odd span, and raises ValueError if the document as a whole is unsound."""
    if isinstance(raw, list):
        for item in raw:
            yield from spans_in(item, skipped)
    elif not isinstance(raw, dict):
        skipped.records[UNKNOWN] += 1
    elif isinstance(error := raw.get("error"), dict) and "httpCode" in error:
        raise ValueError(f"Jaeger answered with an error: {error.get('message')}")
    elif raw.keys() & _RESOURCES[:2] or _has_list_of(raw, "batches", "resource", *_SCOPES):
        for resource in _objects(raw, _RESOURCES):
            yield from _otlp_spans(resource, skipped)
    elif _has_list_of(raw, "spans", "operationName"):
        processes = skipped.unless_odd(spans.jaeger_processes, raw.get("processes")) or {}
        yield from (skipped.unless_odd(spans.from_jaeger, one, processes) for one in raw["spans"])
    elif "context" in raw and "start_time" in raw:
        yield skipped.unless_odd(spans.from_console, raw)
    elif wrapped := [raw[key] for key in _WRAPPERS if isinstance(raw.get(key), dict | list)]:
        yield from spans_in(wrapped, skipped)
    elif raw:  # protobuf prints a request with no spans as {}
        signals = (found[1].lower() for found in map(_OTHER_SIGNAL.fullmatch, raw) if found)
        skipped.records[next(signals, UNKNOWN)] += 1
        if {"traceId", "id", "timestamp"} <= raw.keys():
            skipped.format = _ZIPKIN
        elif "traceEvents" in raw or {"ph", "pid"} <= raw.keys():
            skipped.format = _KINETO


def _otlp_spans(resource: dict[str, Any], skipped: Skipped) -> Iterator[Span | None]:
    process = skipped.unless_odd(spans.otlp_process, resource.get("resource")) or Process()
    for group in _objects(resource, _SCOPES):
        named = (
            group.get("scope") or group.get("instrumentationLibrary") or group.get("instrumentation_library")
        )
        scope = spans.scope_of(named if isinstance(named, dict) else {})
        for raw in _list(group.get("spans")):
            yield skipped.unless_odd(spans.from_otlp, raw, process, scope)


def _has_list_of(raw: dict[str, Any], key: str, *fields: str) -> bool:
    """Whether `key` lists an object with one of the fields. A program's own JSON may use the same key."""
    items = raw.get(key)
    return isinstance(items, list) and any(isinstance(one, dict) and one.keys() & fields for one in items)


def _objects(raw: dict[str, Any], keys: tuple[str, ...]) -> list[dict[str, Any]]:
    found = [one for key in keys for one in _list(raw.get(key)) if one is not None]
    if not all(isinstance(one, dict) for one in found):
        raise ValueError("expecting '{' for a resource or a scope")
    return found


def _list(raw: Any) -> list[Any]:
    if not isinstance(raw, list | None):  # Go writes an empty list as null
        raise ValueError(f"expecting '[' at {raw!r:.30}")
    return raw or []
