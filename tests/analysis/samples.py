"""Builds OTLP JSON for the tests, and runs the command on it."""

import contextlib
import io
import itertools
import json
from typing import NamedTuple

from otel_gpu._cli import main

EPOCH_NS = 1_700_000_000 * 10**9
MIB = 2**20
_ids = itertools.count(1)


def attributes(values):
    def typed(value):
        if isinstance(value, list):
            return {"arrayValue": {"values": list(map(typed, value))}}
        if isinstance(value, bool):
            return {"boolValue": value}
        if isinstance(value, int):
            return {"intValue": str(value)}
        return {"doubleValue" if isinstance(value, float) else "stringValue": value}

    return [{"key": key, "value": typed(value)} for key, value in values.items() if value is not None]


def span(name, start=0, ms=1, *, parent=None, trace=None, gpu=None, peak=None, rank=None, more=(), **fields):
    """`start` and `ms` are milliseconds. A span with no parent and no trace starts a trace."""
    number = next(_ids)
    values = {"gpu.elapsed_ms": gpu, "gpu.memory.peak_bytes": peak, "distributed.rank": rank, **dict(more)}
    return {
        "traceId": parent["traceId"]
        if parent
        else trace or f"{number * 0x9E3779B97F4A7C15**2 % 2**128:032x}",
        "spanId": f"{number:016x}",
        **({"parentSpanId": parent["spanId"]} if parent else {}),
        "name": name,
        "kind": 1,
        "startTimeUnixNano": str(EPOCH_NS + round(start * 1e6)),
        "endTimeUnixNano": str(EPOCH_NS + round((start + ms) * 1e6)),
        "attributes": attributes(values),
        **fields,
    }


def ended(rank=None, start=10**6, by="exit"):
    """A process's end record."""
    more = {"otel_gpu.role": "process", "otel_gpu.process.ended_by": by}
    return span("otel_gpu.process.end", start, 0, rank=rank, more=more)


def request(spans, *, service="app", host="node0", pid=1, scope="otel_gpu", version=None):
    about = {"service.name": service, "host.name": host, "process.pid": pid, "service.version": version}
    resource = {"attributes": attributes(about)}
    scopes = [{"scope": {"name": scope}, "spans": list(spans)}]
    return {"resourceSpans": [{"resource": resource, "scopeSpans": scopes}]}


def lines(*requests):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in requests)


def write(path, *requests):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(lines(*requests), encoding="utf-8")
    return path


class Result(NamedTuple):
    status: int
    out: str
    err: str


def cli(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def report(*words):
    status, out, err = cli("report", "--json", *words)
    assert status == 0, err
    return json.loads(out)


def rows(*words):
    return {row["name"]: row for row in report(*words)["spans"]}
