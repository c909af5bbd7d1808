"""Runs the report's analyses on the window, and holds back what only its edges or a late source would explain."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import chain, pairwise
from statistics import median

from otel_gpu._analysis import report
from otel_gpu._analysis.live import crowd
from otel_gpu._analysis.live.followers import FIRST_S, Files, Search
from otel_gpu._analysis.live.window import Recent, Window
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.readers import files, jaeger, sources
from otel_gpu._analysis.results import MIN_SHARE, Finding
from otel_gpu._analysis.runs import history
from otel_gpu._analysis.runs.lives import HEARTBEAT_NS, Life
from otel_gpu._model import names

#: How long it takes all ranks' accounts of an ending to come in, and a finding to clear.
_SETTLE_S, _CLEAR_S = 2.0, 5.0
_LATE_NS = 120 * 10**9  # that a whole source may be
_ENDINGS = ("crash", "collective_mismatch", "hang")
#: The report finds these as soon as they begin, however long the run has been.
_FROM_ONSET = ("straggler", "slowdown", "throttled", "overload", "slow_replica")
Findings = dict[tuple[str, object], Finding]  # by kind, and the ranks or else the span


class Watcher:
    """After each `look`, it describes the last attempt of the latest run, or of the one with `run_id`."""

    def __init__(self, query: sources.Query, warn: files.Warn, run_id: str = "") -> None:
        self._searches = [Search(one, query.service, warn) for one in query.sources if jaeger.is_url(one)]
        self._files = [Files(one, warn) for one in query.sources if not jaeger.is_url(one)]
        self._window, self._run_id, self._looked = Window(query.service), run_id, 0.0
        self._lateness, self._slow_ms = deque([0.0], maxlen=30), math.inf
        # When each finding was first in the window, first taken for lasting, and last found.
        self._first, self._since, self._last = (dict[tuple[str, object], float]() for _ in range(3))
        self.run: history.Overview | None = None
        self.lives, self.findings, self.is_settled = list[Life](), Findings(), False
        self._judged: dict[tuple[str, ...], Recent] = {}
        self.others: list[Span] = []  # the last step of each rank that `lives` leaves out
        self.pace = "", list[float]()  # a span's name unless they are steps, and the times in order

    def look(self) -> None:
        """Raises TraceError while a source is away, and judges nothing then."""
        before, now, processes = self._looked, time.time(), self._window.processes
        for batch in chain(*map(Files.read, self._files), *map(Search.read, self._searches)):
            self._window.add(*batch)
        self._lateness.append(min(60, max(0, before - self._window.trim() / 1e9)))
        self._looked, (sample, rest) = now, crowd.ordinary(processes.values())
        sampled = {one.latest.rank for one in sample}
        found, own, run = self._judge(rest)
        # What the sample has, the rest may have too. An ending was judged from all ranks already.
        named = (one.ranks or () for one in found.values() if one.kind not in (*_ENDINGS, "silent_rank"))
        if not sampled.isdisjoint(chain(*named)):
            found, own, run = self._judge(set())
        if run:
            self._confirm(self._lasting(found, own, run), run)

    def _choose(self, rest: set[Recent]) -> report.Reading:
        """Leaves out those of `rest` that go on. When any rank is in trouble, each one's last step counts."""
        processes, since = self._window.processes, self._looked - HEARTBEAT_NS / 1e9
        going = {one for one in rest if one.is_untroubled and one.read_at > since}
        for absent in going, set[Recent]():
            self._judged = {
                name: one.since(one.last_call) if one in rest else one
                for name, one in processes.items()
                if one not in absent
            }
            self.others = [one.latest for one in absent]
            reading = _read(self._judged.values())
            members = (life for one in reading.run.attempts for life in one.members if life.rank is not None)
            if not absent or all(life.fate == "running" and not life.reports for life in members):
                break
        return reading

    def _judge(self, rest: set[Recent]) -> tuple[Findings, list[Recent], history.Overview | None]:
        processes, reading = self._window.processes, self._choose(rest)
        runs = ((run[-1], history.overview(run)) for run in history.runs_of(reading.run.attempts))
        attempt, run = next((pair for pair in runs if pair[1].id.startswith(self._run_id)), (None, None))
        lives = attempt.members + attempt.launchers if attempt else []
        # Other runs, loaders' workers and replaced replicas are forgotten some time after their end.
        needed = set(self.kept(life for life in lives if life.rank is not None or life.fate == "running"))
        oldest = max((one.end for one in self.kept(lives) or processes.values()), default=0) - _LATE_NS
        for name in [name for name, one in self._judged.items() if one.end < oldest and one not in needed]:
            del processes[name], self._judged[name]
        if not (attempt and run):
            return {}, [], None
        own = self.kept(lives + attempt.helpers)
        own += [one for one in self._judged.values() if not any(span.ours for span in one)]  # a framework's
        if self.run and self.run.id != run.id:
            self.findings, self._since, self.run = {}, {}, None
        self.lives, self.pace = attempt.members, _pace(attempt.members, own)
        ids = [job.run_id or None for job in attempt.jobs]
        self.others = [span for span in self.others if span.attributes.get(names.RUN_ID) in ids]
        return _findings(_read(own) if reading.run.attempts[1:] else reading), own, run

    def kept(self, lives: Iterable[Life]) -> list[Recent]:
        names = dict.fromkeys(process[:4] for life in lives for process in life.aliases)
        return [self._judged[name] for name in names if name in self._judged]

    def _lasting(self, found: Findings, own: list[Recent], run: history.Overview) -> Findings:
        """One checkpoint can take much of a window and little of the run. So a new cost must have slowed the
        latest steps, or be in both halves of the window and be a large share of all that was read.
        """
        run_ms = max(run.length_ms, read_ms := max(one.end - one.start for one in own) / 1e6)
        if self._searches and run_ms > 1000 * FIRST_S and not any(one.calls for one in own):  # it may be idle
            return {key: one for key, one in found.items() if one.kind != "hang" or one.step is not None}
        seen_ms = max(((one.last_call - one.floor) / 1e6 for one in own if one.floor), default=0)
        _, times = self.pace
        is_slower = times[9:] and (1 - MIN_SHARE) * min(times[-5:]) > median(times[: len(times) // 3])
        level = median(times[-10:] or [0])
        self._slow_ms = level if is_slower and any(kind == "slowdown" for kind, _ in found) else self._slow_ms
        for key, one in self.findings.items():  # a slowdown lasts after its onset has left the window
            if one.kind == "slowdown" and level > self._slow_ms * (1 - (one.share or 0) / 2):
                found.setdefault(key, one)
        self._first = {key: self._first.get(key, self._looked) for key in found}
        sure = report.FATAL + _FROM_ONSET * bool(is_slower)
        new = {key for key in found if seen_ms and key not in self.findings and key[0] not in sure}
        doubted = {key for key in new if (found[key].share or 0) * seen_ms < MIN_SHARE * run_ms}
        cost_ms = {
            k: (found[k].share or 1) * max(seen_ms, 1000 * (self._looked - self._first[k])) for k in new
        }
        recurring = {key for key in doubted if key[0] in _FROM_ONSET or cost_ms[key] >= MIN_SHARE * read_ms}
        for later in True, False:
            if recurring:
                recurring = recurring & _findings(_read(one.half(later) for one in own)).keys()
        return {key: one for key, one in found.items() if key in recurring or key not in doubted}

    def _confirm(self, found: Findings, run: history.Overview) -> None:
        """A process's last records may still be on their way when it is seen to be gone."""
        now, waits = self._looked, dict.fromkeys(_ENDINGS, _SETTLE_S)
        waits |= dict.fromkeys(("silent_rank", "vanished"), _SETTLE_S + max(self._lateness))
        waits["slowdown"] = sum(self.pace[1][-2:]) / 1000  # the next steps may show one rank to be the cause
        self._since = {key: self._since.get(key, now) for key in (*found, (run.state, None))}
        unsure = {key for key, since in self._since.items() if now - since < waits.get(key[0], 0)}
        self._last = {key: now if key in found else self._last[key] for key in (*found, *self.findings)}
        known = {key: one for key, one in self.findings.items() if now - self._last[key] <= _CLEAR_S}
        # The first step that was not finite leaves the window.
        self.findings = {key: one for key, one in found.items() if key not in unsure or key in known}
        self.findings |= {key: one for key, one in known.items() if key not in found or key[0] == "nonfinite"}
        self.run, self.is_settled = self.run if (run.state, None) in unsure else run, not unsure


def _read(processes: Iterable[Iterable[Span]]) -> report.Reading:
    """Silence is lateness at first if all fall silent together, or if the ranks that wait for one go on."""
    reading = report.Reading(spans := list(chain.from_iterable(processes)))
    lives, last = reading.run.lives, max(spans, key=lambda span: span.end, default=None)
    if last and last.name != names.PROCESS_END_SPAN:
        lives.now = min(lives.now, max(last.end, lives.now - _LATE_NS))
    for attempt in (one for one in reading.run.attempts if any(job.waits_are_seen for job in one.jobs)):
        ends = (life.step_spans[-1].end + life.offset for life in attempt.members if life.step_spans)
        went_on = max(ends, default=0) - HEARTBEAT_NS
        for life in attempt.members:
            if life.fate == "vanished" and life.alive is None and life.end + life.offset < went_on:
                life.fate = "running"
    return reading


def _findings(reading: report.Reading) -> Findings:
    return {(one.kind, tuple(one.ranks or ()) or one.span): one for one in reading.report([], 0).findings}


def _pace(lives: list[Life], own: list[Recent]) -> tuple[str, list[float]]:
    if steps := max((life.step_spans for life in lives), key=len):
        return "", [(b.end - a.end) / 1e6 / max(1, b.number - a.number) for a, b in pairwise(steps)]
    times: dict[str, list[float]] = defaultdict(list)
    for span in sorted((span for one in own for span in one.calls.values()), key=lambda span: span.end):
        times[span.name].append(span.longest_ms)
    repeated = (item for item in times.items() if item[1][4:])
    return max(repeated, key=lambda item: sum(item[1]), default=("", []))
