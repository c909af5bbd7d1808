"""Compares a run with an earlier one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_gpu._analysis import odds, phrases
from otel_gpu._analysis.findings.budget import Budget
from otel_gpu._analysis.model import TraceError
from otel_gpu._analysis.results import Finding, Mark, Section, Table, Text
from otel_gpu._analysis.summary import RankRow, Row, Times
from otel_gpu._util.text import ABSENT, counted, duration, size

# The scheduler alone moves a short span's host time by more than any sensible percentage.
_HOST_NOISE_MS = 0.1
_MARKED_PERCENT = 10
_RANKS_LISTED = 8
#: With fewer calls, chance can't be told from a change, so a change must be a large part of the run's time.
_FEW_CALLS, _SHARE_OF_FEW, _SHARE_ON_HOST = 10, 0.05, 0.01
#: The share of the calls that each percentile speaks for, and how many calls it takes.
_PERCENTILES = {"p50": (1.0, 1), "p95": (0.05, 40), "p99": (0.01, 400)}
_METRICS = {
    "error_rate": "errors",
    "iteration_ms": "iteration p50",
    "mean_iteration_ms": "iteration mean",
    **{f"{side.lower()}_ms.{name}": f"{side} {name}" for side in ("GPU", "host") for name in _PERCENTILES},
    "peak_bytes": "peak memory",
}


class Figures(NamedTuple):
    """What is compared of a run."""

    rows: list[Row]
    budget: Budget | None
    waits: Collection[str]  # the names of spans that wait for other ranks
    work: Mapping[tuple[str, int], float]  # by name and rank: a span's time in a step, without its waits


@dataclass(frozen=True)
class Change:
    span: str
    metric: str  # the path of the figure in a row of the report, or in its budget
    rank: int | None
    baseline: float
    current: float | None
    percent: float | None
    regression: bool | None  # None when no limit was given
    mark: Mark | None
    lost_ms: float = field(repr=False)  # over all calls

    @property
    def cells(self) -> list[str]:
        """The figure's name, its two values and the change."""
        units = {"peak_bytes": size, "error_rate": "{:.1%}".format}
        unit = units.get(self.metric, duration)
        return [
            _METRICS[self.metric] + ("" if self.rank is None else f", rank {self.rank}"),
            unit(self.baseline),
            "unmeasured" if self.current is None else unit(self.current),
            ABSENT if self.percent is None else f"{self.percent:+.1f}%",
        ]


@dataclass(frozen=True)
class Comparison:
    max_regression: float | None
    changes: list[Change]  # the worst first
    added: list[str]
    removed: list[str]
    overlapped: list[str] | None  # the names whose GPU time and memory could not be compared
    finding: Finding | None = field(repr=False)

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.regression]


def compare(baseline: Figures, current: Figures, limit: float | None) -> Comparison:
    before, now = ({row.name: row for row in figures.rows} for figures in (baseline, current))
    run_ms = max((one.total for row in baseline.rows for one in (row.host_ms, row.gpu_ms) if one), default=0)
    gate, changes = _Gate(limit, run_ms), list[Change]()
    overlapped = [
        name for name in now if name in before and any(one[name].includes_overlap for one in (before, now))
    ]
    for name in filter(before.__contains__, now):
        changes += gate.row(before[name], now[name], name in current.waits, name in overlapped)
    if not changes:
        raise TraceError("nothing to compare: the baseline has measured none of this run's span names")
    if (old := baseline.budget) and (new := current.budget):
        for metric in ("iteration_ms", "mean_iteration_ms"):
            changes.append(
                gate.change(new.step_name, metric, None, getattr(old, metric), getattr(new, metric))
            )
    span, ranks, extra_ms = _cause(baseline, current)

    def worst_first(one: Change) -> tuple[object, ...]:
        """Failures and the whole iteration lead, and then the cause. Waits only suffer from it."""
        lead = {"error_rate": 0, "iteration_ms": 1, "mean_iteration_ms": 1}.get(one.metric, 2)
        place = lead, one.span in current.waits, one.span != span, -abs(one.lost_ms)
        return (
            ("worse", "better", None).index(one.mark),
            *place,
            -abs(one.percent or math.inf * bool(one.mark)),
        )

    changes.sort(key=worst_first)
    finding = None
    if worse := [one for one in changes if one.mark == "worse"]:
        first, (figure, was, value, percent) = worse[0], worse[0].cells
        summary = f"{first.span} is worse than in the baseline: {figure} went from {was} to {value}"
        summary += "." if first.percent is None else f" ({percent})."
        share = None
        if "_ms" in first.metric and first.current:
            share = 1 - first.baseline / first.current if first.metric.endswith(("_ms", "p50")) else None
            summary += (
                f" The time goes to {span}{phrases.on_ranks(ranks)}: {duration(extra_ms)} more."
                * bool(share and span)
            )
        if not (share and span):
            span, ranks = first.span, None if first.rank is None else [first.rank]
        look = (
            "the links between the ranks, and in how much and how often they send"
            if span in current.waits
            else span
        )
        advice = (
            f"Look at what has changed in {look}. The comparison lists {counted(len(worse), 'worse figure')}."
        )
        row = now.get(span, now.get(first.span, current.rows[0]))
        trace_id = row.failed_trace_id if first.metric == "error_rate" else row.slowest_trace_id or ""
        finding = Finding("regression", summary, advice, trace_id, ranks, span, None, share)
    added, removed = sorted(now.keys() - before), sorted(before.keys() - now)
    return Comparison(limit, changes, added, removed, overlapped or None, finding)


def _cause(baseline: Figures, current: Figures) -> tuple[str, list[int] | None, float]:
    """The innermost span whose work grew most, the ranks on which it did unless that is all, and by how much."""

    def work(run: Figures) -> Mapping[tuple[str, int], float]:
        if baseline.work and current.work:
            return run.work
        times = {row.name: row.gpu_ms or row.host_ms for row in run.rows if row.name not in run.waits}
        return {(name, -1): one.p50 for name, one in times.items() if one and one.count >= _FEW_CALLS}

    old, new = work(baseline), work(current)
    extra = {key: ms - old.get(key, 0) for key, ms in new.items()}
    most = max(extra.values(), default=0)
    # A delay that moves among the ranks shows in each one's mean as a fraction.
    work_ms = most * max(4, len({key[1] for key in new}))
    if (wait := _longer_wait(baseline, current)) and work_ms < wait[1] / 2:
        return wait[0], None, wait[1]
    if most <= 0:
        return "", None, 0
    name, rank = min((key for key in extra if extra[key] >= 0.75 * most), key=new.__getitem__)
    ranks = sorted(key[1] for key in extra if key[0] == name and extra[key] >= most / 2)
    return name, ranks if len(ranks) < len({key[1] for key in new}) else None, extra[name, rank]


def _longer_wait(baseline: Figures, current: Figures) -> tuple[str, float] | None:
    """The wait for other ranks that has grown most, and by how much all of them have in an iteration."""
    if not ((old := baseline.budget) and (new := current.budget)):
        return None
    was, now = (one.shares.get("communication", 0) * one.mean_iteration_ms for one in (old, new))
    extra: dict[str, float] = defaultdict(float)
    for sign, run, budget in (-1, baseline, old), (1, current, new):
        for row in run.rows:
            if row.name in run.waits and (times := row.gpu_ms or row.host_ms):
                extra[row.name] += sign * times.total / budget.iterations
    return (max(extra, key=extra.__getitem__), now - was) if extra and now > was else None


class _Gate(NamedTuple):
    limit: float | None
    run_ms: float  # of the baseline's span name with the most time

    def row(self, old: Row, new: Row, waits: bool, overlapped: bool) -> list[Change]:
        changes = list(self._figures(new.name, None, old, new, overlapped, tails=not waits))
        if old.errors or new.errors:
            counts = new.errors, new.count, old.errors, old.count
            told = max(odds.more_often(*counts), odds.more_often(*counts[2:], *counts[:2])) > odds.SURE
            rates = old.errors / old.count, new.errors / new.count
            changes.append(self.change(new.name, "error_rate", None, *rates, told=told))
        if waits or len(new.ranks) < 2:  # a rank that got faster waits longer, which is no regression
            return changes
        # A rank is listed where the figure over all ranks does not show that it got worse.
        shown = {one.metric for one in changes if one.mark == "worse"}
        before = {entry.rank: entry for entry in old.ranks}
        gate = self._replace(run_ms=self.run_ms / len(new.ranks))
        by_rank = [
            change
            for entry in new.ranks
            if entry.rank in before
            for change in gate._figures(new.name, entry.rank, before[entry.rank], entry, overlapped)
            if change.mark == "worse" and change.metric not in shown
        ]
        return changes + sorted(by_rank, key=lambda one: -(one.percent or math.inf))[:_RANKS_LISTED]

    def _figures(
        self, name: str, rank: int | None, old: Row | RankRow, new: Row | RankRow, overlapped: bool,
        tails: bool = False,
    ) -> Iterator[Change]:  # fmt: skip
        sides = [("gpu_ms", old.gpu_ms, new.gpu_ms)] * (not overlapped) + [
            ("host_ms", old.host_ms, new.host_ms)
        ]
        for side, was, now in sides:
            if was and not now:
                yield self.change(name, f"{side}.p50", rank, was.p50, None)
            for figure, (part, fewest) in _PERCENTILES.items():
                if was and now and min(was.count, now.count) >= fewest and (tails or figure == "p50"):
                    values = getattr(was, figure), getattr(now, figure)
                    lost_ms = (values[1] - values[0]) * part * now.count
                    told = self._can_tell(was, now, *values, lost_ms, side == "gpu_ms" and figure == "p50")
                    if side == "host_ms" and old.gpu_ms and new.gpu_ms:
                        # While the host stays ahead of the GPU, its time delays nothing.
                        told &= values[1] >= 0.9 * getattr(new.gpu_ms, figure)
                    yield self.change(name, f"{side}.{figure}", rank, *values, lost_ms, told)
        if old.peak_bytes is not None and not overlapped:
            yield self.change(name, "peak_bytes", rank, old.peak_bytes, new.peak_bytes)

    def _can_tell(self, old: Times, new: Times, was: float, now: float, lost_ms: float, exact: bool) -> bool:
        """Whether there are enough calls, and enough time, for a difference to be more than chance."""
        if min(old.count, new.count) < _FEW_CALLS:
            return abs(now - was) * min(old.count, new.count) >= _SHARE_OF_FEW * self.run_ms
        higher, lower = (new.sample, old.sample) if now > was else (old.sample, new.sample)
        matters = exact or abs(lost_ms) >= _SHARE_ON_HOST * self.run_ms * new.count / old.count
        return matters and odds.more_above((was + now) / 2, higher, lower) > odds.SURE

    def change(
        self, span: str, metric: str, rank: int | None, old: float, new: float | None, lost_ms: float = 0,
        told: bool = True,
    ) -> Change:  # fmt: skip
        mark: Mark | None = None
        percent = None if new is None or (new and not old) else round((new - old) / (old or 1) * 100, 6)
        noise = _HOST_NOISE_MS if "_ms" in metric and not metric.startswith("gpu") else 0
        # A guard must not pass because the job lost its GPU.
        if new is None or (told and abs(new - old) > noise):
            if percent is None or percent > (_MARKED_PERCENT if self.limit is None else self.limit):
                mark = "worse"
            elif percent < -_MARKED_PERCENT:
                mark = "better"
        regression = None if self.limit is None else mark == "worse"
        return Change(span, metric, rank, old, new, percent, regression, mark, lost_ms)


def section(comparison: Comparison) -> Section:
    changes, limit = comparison.changes, comparison.max_regression
    rows = [[one.span, *one.cells, "regression" if one.regression else one.mark or ""] for one in changes]
    marks = {at: one.mark for at, one in enumerate(changes, 1) if one.mark}
    lists = {
        "Not in the baseline": comparison.added,
        "Only in the baseline": comparison.removed,
        "GPU time and memory are not compared where calls shared a device": comparison.overlapped,
    }
    notes = [f"{title}: {phrases.listed(names)}." for title, names in lists.items() if names]
    if any((one.percent or 0) > (limit or _MARKED_PERCENT) and not one.mark for one in changes):
        notes.append(
            "A rise with no mark has too few calls to tell it from chance, or costs too little time."
        )
    notes += [outcome(comparison)] if limit is not None else []
    table = Table([["span", "figure", "baseline", "current", "change", ""], *rows], (0, 1, 5), marks)
    lead = Text([comparison.finding.summary] if comparison.finding else [])
    return Section("changes", "Against the baseline", [lead, table, Text(notes)])


def outcome(comparison: Comparison) -> str:
    count = len(comparison.regressions)
    found = counted(count, "regression") if count else "No regression"
    return f"{found} past {comparison.max_regression:g}%."
