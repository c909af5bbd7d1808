"""Finds the spans in a JSON document, whichever program wrote it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.readers import spans
from otel_gpu._analysis.readers.jsonstream import JsonStream, Malformed

T = TypeVar("T")

UNKNOWN = "JSON that holds no traces"
_RESOURCES = ("resourceSpans", "resource_spans", "batches")  # the last is Tempo's
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "instrumentation_library_spans")
_SCOPE = ("scope", "instrumentationLibrary", "instrumentation_library")
_WRAPPERS = ("result", "data", "trace")  # of Jaeger's v3 API, of its UI, and of Tempo's v2 API
_CONSOLE_FIELDS = {"name", "context", "kind", "parent_id", "start_time", "end_time", "status", "attributes"}
_CONSOLE_FIELDS |= {"events", "resource", "instrumentation_scope"}
_OTHER_SIGNALS = {
    key: signal
    for signal in ("metrics", "logs", "profiles")
    for key in (f"resource{signal.title()}", f"resource_{signal}")
}

# Where reading goes on after damage: a brace that starts a line, a known document, or a span as the console
# exporter prints it. JSON escapes quotes and line breaks, so no string can hold these.
DOCUMENT_START = re.compile(
    rf'\{{(?:(?<=\n\{{)|\s{{0,40}}"(?:{"|".join(_RESOURCES + _WRAPPERS)})"|\r?\n    "name": )'
)


class Document:
    """Consumes one document of a stream, and counts what it holds besides sound spans."""

    def __init__(self, json: JsonStream) -> None:
        self._json = json
        self.other_records: Counter[str] = Counter()
        self.odd_records = 0
        self.first_oddity = ""

    def spans(self) -> Iterator[Span]:
        if self._json.peek() == "[":
            for _ in self._json.items():
                yield from self.spans()
        elif self._json.peek() == "{":
            yield from self._object()
        else:
            self._json.value()
            self.other_records[UNKNOWN] += 1

    def _object(self) -> Iterator[Span]:
        json = self._json
        known = False
        key = None
        jaeger_spans: list[Any] = []  # Jaeger's UI lists a trace's processes after its spans
        kept: dict[str, Any] = {}
        for key in json.fields():
            if key in _RESOURCES and (key != "batches" or json.peek() == "["):
                known = True
                for _ in json.items():
                    yield from self._resource()
            elif key in _WRAPPERS and json.peek() in "{[":
                known = True
                yield from self.spans()
            elif key == "spans" and json.peek() == "[":
                for _ in json.items():
                    if isinstance(raw := json.value(), dict) and "operationName" in raw:
                        jaeger_spans.append((self._checked(spans.from_jaeger, raw), raw.get("processID")))
            else:
                value = json.value()
                if key == "error" and isinstance(value, dict) and "httpCode" in value:
                    raise Malformed(f"Jaeger answered with an error: {value.get('message')}")
                if key in _OTHER_SIGNALS:
                    known = True
                    self.other_records[_OTHER_SIGNALS[key]] += 1
                elif key in _CONSOLE_FIELDS or key == "processes":
                    kept[key] = value
        if jaeger_spans:
            by_id = self._checked(_jaeger_processes, kept.get("processes")) or {}
            for span, process_id in jaeger_spans:
                if span:
                    yield span._replace(process=by_id.get(str(process_id), Process()))
        elif "context" in kept and "start_time" in kept:
            if span := self._checked(spans.from_console, kept):
                yield span
        elif key is not None and not known:  # protobuf prints a request with no spans as {}
            self.other_records[UNKNOWN] += 1

    def _resource(self) -> Iterator[Span]:
        json = self._json
        if json.peek() not in "{n":  # such as a program's own {"batches": [1, 2]}
            yield from self.spans()
            return
        process = None
        early: list[Span] = []  # JSON's keys have no order, so the resource may follow its spans
        for key in json.fields():
            if key == "resource":
                process = spans.process_of(self._checked(spans.otlp_attributes, json.value() or {}) or {})
            elif key in _SCOPES:
                for _ in json.items():
                    if process is None:
                        early.extend(self._scope(Process()))
                    else:
                        yield from self._scope(process)
            else:
                json.value()
        for span in early:
            yield span._replace(process=process or Process())

    def _scope(self, process: Process) -> Iterator[Span]:
        json = self._json
        scope = None
        early: list[Any] = []
        for key in json.fields():
            if key == "spans":
                for _ in json.items():
                    if scope is None:
                        early.append(json.value())
                    else:
                        yield from self._span(json.value(), process, scope)
            elif key in _SCOPE and isinstance(raw := json.value(), dict):
                scope = spans.scope_of(raw.get("name"), raw.get("version"))
            elif key not in _SCOPE:
                json.value()
        for raw in early:
            yield from self._span(raw, process, scope or spans.Scope())

    def _span(self, raw: Any, process: Process, scope: spans.Scope) -> Iterator[Span]:
        try:
            yield spans.from_otlp(raw, process, scope)
        except spans.ODD as error:
            self._note_odd(raw, error)

    def _checked(self, convert: Callable[[Any], T], raw: Any) -> T | None:
        try:
            return convert(raw)
        except spans.ODD as error:
            self._note_odd(raw, error)
            return None

    def _note_odd(self, raw: object, error: Exception) -> None:
        self.odd_records += 1
        if self.first_oddity:
            return
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        if isinstance(error, TypeError | AttributeError):
            cause = "a field has the wrong type"
        self.first_oddity = f"line {self._json.line}: {cause} in {raw!r:.120}"


def _jaeger_processes(raw: Any) -> dict[str, Process]:
    return {key: spans.jaeger_process(process) for key, process in (raw or {}).items()}
