"""A service that is alive, and whose calls no longer end."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_gpu._analysis.model import amount
from otel_gpu._analysis.phrases import moment
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.runs.lives import Life
from otel_gpu._analysis.service.calls import MIN_CALLS, PAUSES
from otel_gpu._analysis.store import Records, State
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_MIN_MS, _LONG_MS, _TIMES_LONGEST = 5000, 60_000, 10
_WAITS = re.compile(r"wait|poll|queue|idle|next|get|re(cv|ceive|ad)|accept|listen|consume|stream", re.I)
_ADVICE = "Take its stack with `py-spy dump --pid {}`, or set OTEL_GPU_WARN_AFTER to get each stuck call's."


class _Open(NamedTuple):
    name: str
    calls: int
    ms: float  # of the oldest


def judge(lives: Iterable[Life]) -> Iterator[Finding | str]:
    """A finding, or what cannot be told, for each process in which calls are open for far longer than any took."""
    for life in lives:
        spans = [] if life.trains else _open(life)
        found = list(filter(None, (_verdict(life, one, spans) for one in spans if one.ms >= _MIN_MS)))
        yield from sorted(found, key=lambda one: isinstance(one, str))[:1]


def _open(life: Life) -> list[_Open]:
    """In the order of their oldest call: those that its end cut short, or else those of its last record."""
    if not (life.records and life.record):
        return []
    cut: dict[str, list[float]] = defaultdict(list)
    for one in map(life.records.__getitem__, life.records.notable_by_start):
        if one.state == State.OPEN:
            cut[life.records.labels[one.label].name].append(one.host_ms)
    lists = life.record.lists(names.PROCESS_OPEN_SPANS, names.PROCESS_OPEN_COUNTS, names.PROCESS_OPEN_MS)
    return [_Open(name, len(ms), ms[0]) for name, ms in cut.items()] or [
        _Open(str(name), int(amount(count) or 0), amount(ms) or 0)
        for name, count, ms in zip(*lists, strict=False)
    ]


def _verdict(life: Life, stuck: _Open, spans: list[_Open]) -> Finding | str:
    if not (records := life.records) or life.record is None:
        return ""
    until = life.record.end - 1e9 * bool(life.ended_by)  # some end only as it is stopped
    named = (one for one in records if records.labels[one.label].name == stuck.name)
    done = [one for one in named if one.state != State.OPEN and one.end < until]
    if len(done) < MIN_CALLS or stuck.ms < _TIMES_LONGEST * (longest := max(one.host_ms for one in done)):
        return ""
    ends = sorted(one.end for one in done)
    if life.record.end - ends[-1] < 1e6 * _MIN_MS or _goes_on(records, life.record.end):
        return ""  # these may be streams, or simply long
    inner = [one.name for one in spans[spans.index(stuck) + 1 :] if one.calls >= stuck.calls / 2]
    summary = (
        f"No call of {stuck.name} has ended in process {life.process.pid} on {life.process.host} since "
        f"{moment(ends[-1] / 1e6)}, with {counted(stuck.calls, 'call')} open for up to {duration(stuck.ms)}"
        f"{f', in {inner[-1]}' if inner else ''}. Before, the longest took {duration(longest)}."
    )
    # Workers that wait for jobs stay open too, and so do sessions. But they do not come at the pace of requests.
    starts = sorted(one.start for one in done)
    crowd = max(at + 1 - bisect_right(ends, start) for at, start in enumerate(starts))
    due = len(done) * 1e6 * stuck.ms / max(1, ends[-1] - starts[0])
    piles_up = stuck.calls >= max(2 * MIN_CALLS, crowd + 1, min(due / 3, 5 * MIN_CALLS))
    is_held = stuck.ms >= _LONG_MS and stuck.calls > 2 and inner and not _WAITS.search(inner[-1])
    if life.fate == "finished" or not (piles_up or is_held):
        return f"{summary} Whether they hang, are long or wait for work cannot be told."
    advice = _ADVICE.format(life.process.pid)
    return Finding("hang", summary, advice, life.record.trace_id, None, (inner or [stuck.name])[-1])


def _goes_on(records: Records, now: int) -> bool:
    """Whether a span has lately begun and ended in a trace that is older."""
    since = now - 1e6 * _MIN_MS / 2
    older = {one.trace for one in records if one.start < now - 1e6 * _MIN_MS}
    lately = (one for one in records if one.start > since and one.state == State.DONE)
    return any(one.trace in older and records.labels[one.label].span_role not in PAUSES for one in lately)
