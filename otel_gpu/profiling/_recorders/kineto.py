"""The traces that PyTorch's profiler writes: joined, kept to one call, and summed."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from otel_gpu._util.pacing import Pace
from otel_gpu.profiling._recorders.base import MAX_ROWS
from otel_gpu.profiling._store.model import Row

Event = dict[str, Any]

LABEL = "otel_gpu.label."
_HOST = {"cpu_op": "operator", "user_annotation": "range", "span": "span"}
_LAUNCH = {"cuda_runtime": "CUDA call", "cuda_driver": "CUDA call"}
_DEVICE = {"kernel": "kernel", "gpu_memcpy": "copy", "gpu_memset": "copy"}


def load(path: str) -> Event:
    pace = Pace()

    def paced(value: Event) -> Event:  # without it, the parser would hold the interpreter's lock throughout
        pace.pause_if_due()
        return value

    with open(path, encoding="utf-8", errors="replace") as file:
        try:
            trace: Event = json.load(file, object_hook=paced, strict=False)
        except ValueError as error:
            raise OSError(f"PyTorch wrote a trace that can't be read ({error})") from None
    return trace


def join(traces: Sequence[Event], names: Mapping[str, str]) -> Event:
    """One trace, with span names for labels, and without the CUDA work of other threads."""
    events = []
    for run, trace in enumerate(traces):
        shift = (trace.get("baseTimeNanoseconds", 0) - traces[0].get("baseTimeNanoseconds", 0)) / 1000
        for event in _own(trace["traceEvents"]):
            if event.get("name") in names:
                event["name"] = names[event["name"]]
                event["cat"] = "span" if event.get("cat") == "user_annotation" else event.get("cat")
            if shift and "ts" in event:
                event["ts"] += shift
            if run and "id" in event:  # each run numbers its arrows anew
                event["id"] += run << 32
            events.append(event)
    return {**(traces[0] if traces else {}), "traceName": "otel_gpu", "traceEvents": events}


def _own(events: list[Event]) -> list[Event]:
    """Operators are recorded on the call's threads alone, but CUDA's calls and kernels for the whole process."""
    threads = {event["tid"] for event in events if event.get("cat") in _HOST}
    launched = {_launch(e) for e in events if e.get("cat") in _LAUNCH and e["tid"] in threads}

    def keep(event: Event) -> bool:
        kind = event.get("cat")
        if kind in _LAUNCH or kind in _DEVICE:
            return _launch(event) in launched
        return event.get("id") in launched if kind == "ac2g" else kind != "Trace"

    return list(filter(keep, events))


def _launch(event: Event) -> object:
    return event.get("args", {}).get("correlation")


def rows(events: Sequence[Event], spans: Mapping[str, int]) -> list[Row]:
    """`spans` says how often each span ran: one that waits or yields has a label in each turn."""
    pace = Pace()
    kinds = _HOST | _LAUNCH
    calls: Counter[tuple[str, str]] = Counter()
    own, total, gpu = (defaultdict[tuple[str, str], float](float) for _ in range(3))
    by_launch = defaultdict[object, float](float)
    threads = defaultdict[object, list[Event]](list)
    for event in events:
        if event.get("cat") in _DEVICE:
            calls[key := (event["name"], _DEVICE[event["cat"]])] += 1
            gpu[key] += event["dur"] / 1000
            by_launch[_launch(event)] += event["dur"] / 1000
        elif event.get("cat") in kinds and event.get("ph") == "X":
            threads[event["tid"]].append(event)
    for thread in threads.values():
        around: list[tuple[float, tuple[str, str]]] = []  # the end and the key of each enclosing event
        for event in sorted(thread, key=lambda event: (event["ts"], -event["dur"])):
            pace.pause_if_due()
            key, ms = (event["name"], kinds[event["cat"]]), event["dur"] / 1000
            while around and around[-1][0] <= event["ts"] + min(event["dur"] / 2, 0.002):
                around.pop()
            calls[key] += 1
            own[key] += ms
            if around:
                own[around[-1][1]] -= min(ms, (around[-1][0] - event["ts"]) / 1000)
            if all(key != outer for _, outer in around):
                total[key] += ms
            around.append((event["ts"] + event["dur"], key))
            if event["cat"] in _LAUNCH and (device_ms := by_launch.pop(_launch(event), None)) is not None:
                for outer in {outer for _, outer in around}:
                    gpu[outer] += device_ms
    table = [
        Row(
            name=key[0],
            where=key[1],
            calls=spans[key[0]] if key[1] == "span" else count,
            self_ms=max(own[key], 0.0) if key in own else None,
            total_ms=total.get(key),
            gpu_ms=gpu.get(key),
        )
        for key, count in calls.items()
    ]
    return sorted(table, key=lambda row: max(row.total_ms or 0, row.gpu_ms or 0), reverse=True)[:MAX_ROWS]


def dump(trace: Event) -> bytes:
    pace = Pace()
    lines = []
    for event in trace["traceEvents"]:
        pace.pause_if_due()
        lines.append(json.dumps(event, separators=(",", ":")))
    head = json.dumps({key: value for key, value in trace.items() if key != "traceEvents"})
    return (head[:-1] + ', "traceEvents": [\n' + ",\n".join(lines) + "\n]}\n").encode()
