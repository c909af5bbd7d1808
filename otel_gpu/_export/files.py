"""Writes spans as OTLP JSON lines, each process to files of its own."""

from __future__ import annotations

import base64
import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opentelemetry.trace import SpanContext

from otel_gpu._export.records import AnySpan
from otel_gpu._export.retention import Retention, new_file_name
from otel_gpu._export.senders import Batch, Reply, Sender
from otel_gpu._model import values
from otel_gpu._util import unmocked

MAX_FILE_BYTES = 100_000_000
_FILES_PER_LIMIT = 10  # so that deleting one file takes only a little of a limited folder


class FileSender(Sender):
    def __init__(self, folder: str, limit: int | None = None, *, private: bool = False) -> None:
        self._mode = 0o700 if private else 0o777
        os.makedirs(folder, self._mode, exist_ok=True)
        if private:
            os.chmod(folder, self._mode)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} is not writable")
        self._path = Path(folder, new_file_name())
        self._max_bytes = min(MAX_FILE_BYTES, limit // _FILES_PER_LIMIT) if limit else MAX_FILE_BYTES
        self._retention = Retention(folder, limit) if limit else None

    def send(self, batch: Batch, timeout: float) -> Reply:
        left = len(batch.spans)
        for line, count in self._lines(batch):
            try:
                self._write(line)
            except OSError as error:
                return Reply(left, error.strerror or str(error))
            finally:
                if self._retention is not None:
                    self._retention.wrote(len(line), self._path)
            left -= count
        return Reply()

    def _lines(self, batch: Batch) -> Iterator[tuple[bytes, int]]:
        """One line, or several if it would not fit in a file. Each comes with its number of spans."""
        line, spans = f"{_request(batch)}\n".encode(), batch.spans
        if len(line) <= self._max_bytes or len(spans) == 1:
            yield line, len(spans)
        else:
            count = max(len(spans) * self._max_bytes // (2 * len(line)), 1)
            for start in range(0, len(spans), count):
                yield from self._lines(Batch(spans[start : start + count], batch.hurry))

    def _write(self, line: bytes) -> None:
        # Opened each time, so that the file can be moved away or deleted while the program runs.
        self._path.parent.mkdir(self._mode, parents=True, exist_ok=True)
        opener = functools.partial(unmocked.open_descriptor, mode=self._mode & 0o666)
        with unmocked.open_file(self._path, "ab+", opener=opener) as file:
            if size := file.tell():
                file.seek(-1, os.SEEK_END)
            start = b"" if file.read(1) in (b"", b"\n") else b"\n"  # a full disk cut the last line short
            if not size or size + len(start) + len(line) <= self._max_bytes:
                file.write(start + line)
                return
        self._path = self._path.with_name(new_file_name())
        self._write(line)


_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _request(batch: Batch) -> str:
    # Span by span: one call over the whole batch would hold the interpreter's lock for milliseconds.
    entries = (
        f'{{"resource":{_dumps({"attributes": _attributes(resource.attributes)})},"scopeSpans":[{{'
        f'"scope":{_dumps({"name": scope.name, "version": scope.version or ""})},"spans":[{",".join(spans)}]}}]}}'
        for resource, scope, spans in batch.encoded(lambda span: _dumps(_span(span)))
    )
    return f'{{"resourceSpans":[{",".join(entries)}]}}'


def _ids(context: SpanContext) -> dict[str, Any]:
    ids = {"traceId": f"{context.trace_id:032x}", "spanId": f"{context.span_id:016x}"}
    return ids | {"traceState": context.trace_state.to_header()} if context.trace_state else ids


def _span(span: AnySpan) -> dict[str, Any]:
    assert span.context is not None
    optional = {
        "parentSpanId": span.parent and f"{span.parent.span_id:016x}",
        "attributes": _attributes(span.attributes),
        "events": [
            {
                "name": event.name,
                "timeUnixNano": str(event.timestamp),
                "attributes": _attributes(event.attributes),
            }
            for event in span.events
        ],
        "links": [_ids(link.context) | {"attributes": _attributes(link.attributes)} for link in span.links],
        "status": (code := span.status.status_code.value)
        and {"code": code, "message": span.status.description or ""},
        "droppedAttributesCount": span.dropped_attributes,
        "droppedEventsCount": span.dropped_events,
        "droppedLinksCount": span.dropped_links,
    }
    return {
        **_ids(span.context),
        "name": span.name,
        "kind": span.kind.value + 1,
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        **{key: value for key, value in optional.items() if value},
    }


def _attributes(attributes: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in (attributes or {}).items()]


def _value(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(int(value))}
    if isinstance(value, float):
        return {"doubleValue": values.number(value)}
    if isinstance(value, bytes):
        return {"bytesValue": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"kvlistValue": {"values": _attributes(value)}}
    return {} if value is None else {"arrayValue": {"values": list(map(_value, value))}}
