"""Everything that `otel-gpu report` knows about a run, and its JSON form."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from otel_gpu._analysis import baseline
from otel_gpu._analysis.findings import (
    allocator,
    budget,
    dumped,
    endings,
    engines,
    failures,
    hardware,
    leaks,
    nonfinite,
    services,
    spans,
    starved,
    stragglers,
)
from otel_gpu._analysis.model import STATUS_ROLES, Process, Span, TraceError
from otel_gpu._analysis.phrases import listed
from otel_gpu._analysis.readers import dumps, sources
from otel_gpu._analysis.readers.files import Warn
from otel_gpu._analysis.results import Finding, RankMap, Section
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.runs import history
from otel_gpu._analysis.runs.attempts import Attempt
from otel_gpu._analysis.runs.history import Overview
from otel_gpu._analysis.runs.lives import HEARTBEAT_NS
from otel_gpu._analysis.service.traffic import Traffic
from otel_gpu._analysis.spool import Spool
from otel_gpu._analysis.store import Role
from otel_gpu._analysis.summary import Row as Row
from otel_gpu._analysis.summary import Times as Times
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

#: In the order in which they finish, which is also that of their sections.
ANALYSES: tuple[type[Analysis], ...] = (
    failures.Failures,
    budget.WallTime,
    stragglers.Stragglers,
    endings.Endings,
    allocator.Allocator,
    hardware.Hardware,
    leaks.Leaks,
    nonfinite.Nonfinite,
    services.Services,
    engines.Engines,
    starved.Starved,
    spans.Spans,
)
#: These cost the whole run. Each can be the cause of those after it.
FATAL = (
    "hardware_error",
    "out_of_memory",
    "crash",
    "collective_mismatch",
    "silent_rank",
    "hang",
    "nonfinite",
    "errors",
    "regression",
)
_BETWEEN_RUNS_NS = 3600 * 10**9


@dataclass(frozen=True)
class Report:
    spans: list[Row]
    findings: list[Finding]  # the costliest first
    unknowns: list[str]
    sections: list[Section]
    json: Mapping[str, object]  # the analyses' own keys
    figures: baseline.Figures
    run: Overview | None  # the one that all this is about; None if no span is a process's
    dumps: int = 0  # how many of the Flight Recorder's were read, if there are no calls' spans
    comparison: baseline.Comparison | None = None
    part: str = ""  # of the run, unless it is all of it

    @property
    def state(self) -> str:
        return self.run.state if self.run else "unknown"

    @property
    def all_clear(self) -> str:
        """What is said when there is no finding."""
        if self.state in ("running", "finished"):
            return "No findings."
        if self.state == "unknown":
            if self.dumps:
                return "The dumps do not tell whether the run has ended, or how, and point to no rank."
            return "The spans show no fault, but they do not tell whether the run has ended, or how."
        return "The run did not finish. The spans show no fault before its end."

    @property
    def ranks(self) -> list[int]:
        return sorted({entry.rank for row in self.spans for entry in row.ranks})

    @property
    def headline(self) -> str:
        ranks = f" on {counted(len(self.ranks), 'rank')}" if self.ranks else ""
        calls = sum(row.count for row in self.spans)
        text = f"{counted(calls, 'call')} of {counted(len(self.spans), 'span name')}{ranks}{self.part}"
        return counted(self.dumps, "Flight Recorder dump") if self.dumps else text

    @property
    def opening(self) -> list[str]:
        """A service's main figures."""
        return [one.sentence for one in cast(list[Traffic], self.json.get("requests") or [])[:3]]

    @property
    def failures(self) -> list[failures.Failure]:
        return cast(list[failures.Failure], self.json.get("failures") or [])

    def against(self, earlier: Report, limit: float | None) -> Report:
        comparison = baseline.compare(earlier.figures, self.figures, limit)
        sections = [baseline.section(comparison), *self.sections]
        compared = dataclasses.replace(self, comparison=comparison, sections=sections)
        return compared.with_findings(filter(None, [comparison.finding]))

    def with_findings(self, more: Iterable[Finding]) -> Report:
        return dataclasses.replace(self, findings=sorted([*self.findings, *more], key=_by_cost))

    def to_json(self) -> str:
        def known(value: Any) -> dict[str, Any]:
            pairs = ((one.name, getattr(value, one.name)) for one in dataclasses.fields(value) if one.repr)
            return {name: item for name, item in pairs if item is not None}

        whole: dict[str, object] = {
            "findings": self.findings,
            "unknowns": self.unknowns or None,
            "spans": self.spans,
        }
        whole |= {**self.json, "comparison": self.comparison}
        return json.dumps(
            {key: item for key, item in whole.items() if item is not None}, default=known, allow_nan=False
        )


def build(
    query: sources.Query,
    warn: Warn,
    keep: Callable[[Span], None] | None = None,
    run_id: str | None = None,
    *,
    pooled: bool = False,
    last: int | None = None,
) -> Report:
    """Of the latest run, of the one whose id starts with `run_id`, or with `pooled` of all together.

    `keep` is given every span that is read. Which spans are a run's, or those of its `last` steps, is known only at
    the end, so for those a source is read twice.
    """
    with contextlib.closing(Spool()) as spool:
        spans = sources.read(query, warn, found := list[dumps.Dump]())
        if piped := any(
            source == "-" or Path(source).is_fifo() for source in query.sources if "://" not in source
        ):
            spans = _kept(spans, spool.add)
        reading = Reading(spans if keep is None else _kept(spans, keep))
        if reading.others:
            warn(f"{query}: skipped {counted(reading.others, 'span')} of other programs")
        runs = history.runs_of(reading.run.attempts)
        overviews = list(map(history.overview, runs))
        chosen = _position(overviews, run_id, query)
        across: list[Finding] = []
        if last or (runs[1:] and not pooled):
            across = reading.across(runs[chosen:]) if runs[1:] else []
            since = history.last_steps(runs[chosen] if runs else [], last)
            del reading, runs
            again = spool.spans_of(None) if piped else sources.read(query, lambda _: None)
            reading = Reading(span for span in again if _is_wanted(span, since))
    report = reading.report(overviews, chosen, [one for one in found if one.rank >= 0])
    if last or query.since_s:
        part = counted(last, "step") if last else timedelta(seconds=round(query.since_s or 0))
        report = dataclasses.replace(report, part=f", in the last {part}")
    elif (gone_ns := reading.gone_ns()) > 2 * HEARTBEAT_NS:
        report = dataclasses.replace(
            report, part=f"; the run's first {duration(gone_ns / 1e6)} are not in the source"
        )
    known = {(one.kind, one.span) for one in report.findings}
    return report.with_findings(one for one in across if (one.kind, one.span) not in known)


def _is_wanted(span: Span, since: Mapping[tuple[str, ...], int]) -> bool:
    if (start := since.get(span.process[:4])) is None:
        return not span.ours
    return span.end > start or span.role == names.PROCESS_ROLE


def _position(runs: list[Overview], run_id: str | None, query: sources.Query) -> int:
    ids = [run.id for run in runs]
    if run_id is None or run_id in ids:
        return ids.index(run_id) if run_id else 0
    if len(found := {one for one in ids if one.startswith(run_id)}) != 1:
        raise TraceError(
            f"{query}: {'several runs start with' if found else 'no run'} {run_id}; there are {listed(ids)}"
        )
    return ids.index(found.pop())


def _kept(spans: Iterable[Span], keep: Callable[[Span], None]) -> Iterator[Span]:
    for span in spans:
        keep(span)
        yield span


def analyse(spans: Iterable[Span]) -> tuple[Report, int]:
    """The report on all these spans together, and how many were other programs'."""
    reading = Reading(spans)
    overviews = list(map(history.overview, history.runs_of(reading.run.attempts)))
    return reading.report(overviews, 0), reading.others


class Reading:
    """One pass over the spans."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.run, self._analyses, others = Run(), [make() for make in ANALYSES], Counter[Process]()
        self._first_status, recorded = 2**63, set[Process]()
        feed = _feeder(self.run, self._analyses)
        with contextlib.closing(Spool()) as requests:
            for span in spans:
                if not span.ours:
                    others[span.process] += 1
                    if span.is_server:
                        requests.add(span)
                elif span.role in STATUS_ROLES:
                    self.run.lives.add_status(span)
                    recorded.add(span.process)
                    self._first_status = min(self._first_status, span.start)
                    for analysis in self._analyses:
                        analysis.add_status(span)
                elif span.attributes.get(names.TIMELINE) is not True:
                    feed(span)
            for span in _own_requests(self.run, requests) if others else ():
                del others[span.process]  # its framework's other spans are no other program's either
                feed(span)
        # A library's own spans, from a process that we trace, are no other program's.
        self.others = sum(count for process, count in others.items() if process not in recorded)

    def gone_ns(self) -> int:
        """How long the run had lasted before its first span that is left, as when old files were deleted."""
        first = min([self._first_status, *(records.start for records in self.run.store.processes.values())])
        return first - min(
            (one.start for attempt in self.run.attempts for one in attempt.members), default=first
        )

    def across(self, runs: Sequence[Sequence[Attempt]]) -> list[Finding]:
        """Compares the first run with those of its service shortly before it, on other hosts or with other versions."""
        service, since = runs[0][0].members[0].process.service, runs[0][0].start
        places, processes = set[tuple[str, str]](), set[Process]()
        for attempts in runs:
            lives = [life for one in attempts for life in one.members + one.helpers]
            if any(life.trains for life in lives) or lives[0].process.service != service:
                continue
            own = {(life.process.host, life.process.version) for life in lives} - places
            if own and attempts[-1].end > since - _BETWEEN_RUNS_NS:
                places |= own
                processes.update(*(life.aliases for life in lives))
                since = attempts[0].start
        analysis = next(one for one in self._analyses if isinstance(one, services.Services))
        is_service = not any(one.jobs for one in runs[0]) and len(places) > 1
        return list(analysis.across(self.run, processes)) if is_service else []

    def report(self, runs: list[Overview], chosen: int, given: Sequence[dumps.Dump] = ()) -> Report:
        run, results = self.run, []
        for analysis in self._analyses:
            results.append(result := analysis.finish(run))
            run.findings += result.findings
        notes = list(dumped.amend(run, given)) if (read := sum(bool(one.written) for one in given)) else []
        keys = {key: value for result in results for key, value in result.json.items()}
        waits = {label.name for label in run.store.labels if label.role not in (Role.WORK, Role.STEP)}
        sections = [result.section for result in results if result.section]
        maps = (block for one in sections for block in one.blocks if isinstance(block, RankMap))
        work = {
            (row.name, rank): ms
            for one in maps
            for row in one.rows
            if not row.waiting
            for rank, ms in row.ms.items()
        }
        spent = keys.get("budget")
        return Report(
            run.rows,
            sorted(run.findings, key=_by_cost),
            [line for result in results for line in result.unknowns] + notes,
            [history.section(runs, chosen), *sections] if runs[1:] else sections,
            keys | {"runs": runs},
            baseline.Figures(run.rows, spent if isinstance(spent, budget.Budget) else None, waits, work),
            runs[chosen] if runs else None,
            0 if run.rows else read,
        )


def _own_requests(run: Run, requests: Spool) -> Iterator[Span]:
    """A framework's request spans are the service's own if they are from one of its processes, or from their time."""
    lives = run.lives.all(run.store)
    ranks = {life.process[:3]: life.rank for life in lives}
    times: dict[str, tuple[int, int]] = {}
    for life in lives:
        start, end = times.get(life.process.service, (life.start, life.end))
        times[life.process.service] = min(start, life.start), max(end, life.end)
    for span in requests.spans_of(None):
        start, end = times.get(span.process.service, (0, 0))
        if (span.process.pid and span.process[:3] in ranks) or (span.start <= end and start <= span.end):
            yield span._replace(rank=ranks.get(span.process[:3]))


def _feeder(run: Run, analyses: list[Analysis]) -> Callable[[Span], None]:
    """Spans with the same attribute names go to the same analyses, which is worked out once."""

    @functools.lru_cache(maxsize=1024)
    def takers(keys: tuple[str, ...]) -> list[Callable[[Span], None]]:
        adding = (one for one in analyses if type(one).add is not Analysis.add and one.wants(keys))
        return [run.add, *(one.add for one in adding)]

    def feed(span: Span) -> None:
        for take in takers(tuple(span.attributes)):
            take(span)

    return feed


def _by_cost(finding: Finding) -> tuple[int, float]:
    return FATAL.index(finding.kind) if finding.kind in FATAL else len(FATAL), -(finding.share or 0)
