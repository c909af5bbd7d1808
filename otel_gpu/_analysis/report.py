"""Everything that `otel-gpu report` knows about a run, and its JSON form."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from otel_gpu._analysis import baseline
from otel_gpu._analysis.findings import (
    allocator,
    budget,
    hangs,
    hardware,
    leaks,
    nonfinite,
    slow_calls,
    spans,
    starved,
    stragglers,
)
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.readers import sources
from otel_gpu._analysis.readers.files import Warn
from otel_gpu._analysis.requests import Requests
from otel_gpu._analysis.results import Finding, Section
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.store import Role
from otel_gpu._analysis.summary import Row as Row
from otel_gpu._analysis.summary import Times as Times
from otel_gpu._model import names
from otel_gpu._util.text import counted

#: In the order in which they finish, which is also that of their sections.
ANALYSES: tuple[type[Analysis], ...] = (
    budget.WallTime,
    stragglers.Stragglers,
    hangs.Hangs,
    allocator.Allocator,
    hardware.Hardware,
    leaks.Leaks,
    nonfinite.Nonfinite,
    starved.Starved,
    slow_calls.SlowCalls,
    spans.Spans,
)
#: These cost the whole run. Each can be the cause of those after it.
_FATAL = ("hardware_error", "out_of_memory", "silent_rank", "hang", "nonfinite")
_STATUS_ROLES = (names.STALL_ROLE, names.STOPPED_ROLE, names.HARDWARE_ERROR_ROLE)


@dataclass(frozen=True)
class Report:
    spans: list[Row]
    findings: list[Finding]  # the costliest first
    unknowns: list[str]
    sections: list[Section]
    json: Mapping[str, object]  # the analyses' own keys
    figures: baseline.Figures
    comparison: baseline.Comparison | None = None

    @property
    def ranks(self) -> list[int]:
        return sorted({entry.rank for row in self.spans for entry in row.ranks})

    @property
    def headline(self) -> str:
        ranks = f" on {counted(len(self.ranks), 'rank')}" if self.ranks else ""
        calls = sum(row.count for row in self.spans)
        return f"{counted(calls, 'call')} of {counted(len(self.spans), 'span name')}{ranks}"

    def against(self, earlier: Report, limit: float | None) -> Report:
        comparison = baseline.compare(earlier.figures, self.figures, limit)
        sections = [baseline.section(comparison), *self.sections]
        return dataclasses.replace(self, comparison=comparison, sections=sections)

    def to_json(self) -> str:
        def known(value: Any) -> dict[str, Any]:
            pairs = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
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


def build(query: sources.Query, warn: Warn, keep: Callable[[Span], None] | None = None) -> Report:
    """`keep` is given every span that is read."""
    spans = sources.read(query, warn)
    report, others = analyse(spans if keep is None else _kept(spans, keep))
    if others:
        warn(f"{query}: skipped {counted(others, 'span')} of other programs")
    return report


def _kept(spans: Iterable[Span], keep: Callable[[Span], None]) -> Iterator[Span]:
    for span in spans:
        keep(span)
        yield span


def analyse(spans: Iterable[Span]) -> tuple[Report, int]:
    """The report, and how many spans were other programs'."""
    run, analyses = Run(), [make() for make in ANALYSES]
    feed = _feeder(run, analyses)
    others = 0
    with contextlib.closing(Requests()) as requests:
        for span in spans:
            if not span.ours:
                others += 1
                requests.offer(span)
            elif span.role in _STATUS_ROLES:
                for analysis in analyses:
                    analysis.add_status(span)
            elif not span.is_timeline:
                feed(span)
        for span in requests.around(run.store):
            others -= 1
            feed(span)
    results = []
    for analysis in analyses:
        results.append(result := analysis.finish(run))
        run.findings += result.findings
    keys = {key: value for result in results for key, value in result.json.items()}
    waits = {label.name for label in run.store.labels if label.role != Role.WORK and label.role != Role.STEP}
    report = Report(
        run.rows,
        sorted(run.findings, key=_by_cost),
        [line for result in results for line in result.unknowns],
        [result.section for result in results if result.section],
        keys,
        baseline.Figures(
            run.rows, found if isinstance(found := keys.get("budget"), budget.Budget) else None, waits
        ),
    )
    return report, others


def _feeder(run: Run, analyses: list[Analysis]) -> Callable[[Span], None]:
    """Spans with the same attribute names go to the same analyses, which is worked out once."""

    @functools.lru_cache(maxsize=1024)
    def takers(keys: tuple[str, ...]) -> list[Callable[[Span], None]]:
        return [run.add, *(one.add for one in analyses if one.wants(keys))]

    def feed(span: Span) -> None:
        for take in takers(tuple(span.attributes)):
            take(span)

    return feed


def _by_cost(finding: Finding) -> tuple[int, float]:
    return _FATAL.index(finding.kind) if finding.kind in _FATAL else len(_FATAL), -(finding.share or 0)
