"""Why a job stopped: the rank that the others wait for, and the rank that went silent."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from otel_gpu._analysis import phrases
from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.results import Finding, Result, Section, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.store import Role
from otel_gpu._analysis.training import last_seen
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._analysis.training.last_seen import LastSeen
from otel_gpu._analysis.training.stops import Launch
from otel_gpu._model import names
from otel_gpu._util.text import counted

_Key = tuple[int | None, Process]


@dataclass(frozen=True)
class Stall:
    span: str
    rank: int | None
    count: int


class Hangs(Analysis):
    def __init__(self) -> None:
        self._reports: dict[_Key, list[Span]] = defaultdict(list)
        self._failures: dict[_Key, Span] = {}  # the innermost span of each process's last error
        self._stalls: Counter[tuple[str, int | None]] = Counter()

    def add(self, span: Span) -> None:
        if span.failed:
            known = self._failures.setdefault((span.rank, span.process), span)
            inner = known.start <= span.start and span.end <= known.end
            if inner or span.start >= known.end:
                self._failures[span.rank, span.process] = span

    def add_status(self, span: Span) -> None:
        if span.is_stall:
            self._stalls[str(span.attributes.get(names.STALLED_SPAN, "")), span.rank] += 1
        if span.role != names.HARDWARE_ERROR_ROLE:
            reports = self._reports[span.rank, span.process]
            reports[:] = sorted([*reports, span], key=lambda report: report.end)[-20:]

    def finish(self, run: Run) -> Result:
        findings: list[Finding] = []
        unknowns: list[str] = []
        for which, keys in self._launches(run):
            if len(keys) > 1 or keys[0] in self._reports or keys[0][0] is not None:
                ranks = {key[0] or 0: self._last_seen(run, key) for key in keys}
                size = max(getattr(run.store.processes.get(key), "world_size", 0) for key in keys)
                launch = Launch(ranks, size, which)
                findings += launch.findings()
                unknowns += launch.unknowns
        stalls = sorted(
            (Stall(*key, n) for key, n in self._stalls.items()), key=lambda s: (s.span, s.rank or 0)
        )
        section = Section("stalls", "Stall reports", [Text(list(_stall_lines(stalls)))]) if stalls else None
        return Result(findings, section, unknowns, {"stalls": stalls})

    def _last_seen(self, run: Run, key: _Key) -> LastSeen:
        records = run.store.processes.get(key)
        return last_seen.find(key[0] or 0, records, self._reports.get(key, ()), self._failures.get(key))

    def _launches(self, run: Run) -> Iterator[tuple[str, list[_Key]]]:
        """The processes that ran together. One that stopped before its first step joins a job that lacks it."""
        jobs: dict[Job, dict[int | None, _Key]] = {}
        taken: set[_Key] = set()
        for job in sorted(run.jobs, key=lambda job: -max(one.step(-1).end for one in job.tracks.values())):
            members = {one.rank: (one.rank, one.records.process) for one in job.tracks.values()}
            if taken.isdisjoint(members.values()):  # only a process's last run can have stopped
                # Ranks whose store answered late have a run's id of their own, or none.
                same = (one for one in jobs.values() if _could_join(one, members) and not job.run_id)
                (next(same, None) or jobs.setdefault(job, {})).update(members)
                taken.update(members.values())
        labels = run.store.labels
        others: list[dict[int | None, _Key]] = []
        for key in dict.fromkeys([*self._reports, *run.store.processes]):
            records = run.store.processes.get(key, ())
            if key in taken or not (
                key in self._reports
                or (key[0] is not None and any(labels[one.label].role != Role.WORK for one in records))
            ):
                continue
            rank = key[0]
            launch = next((one for one in (*jobs.values(), *others) if _could_join(one, {rank: key})), None)
            if launch is None:
                others.append(launch := {})
            launch[rank] = key
        yield from ((run.which(job), list(members.values())) for job, members in jobs.items())
        yield from (("", list(one.values())) for one in others)


def _could_join(launch: dict[int | None, _Key], more: dict[int | None, _Key]) -> bool:
    services = {next(iter(each.values()))[1].service for each in (launch, more)}
    return len(services) == 1 and launch.keys().isdisjoint(more) and None not in launch and None not in more


def _stall_lines(stalls: list[Stall]) -> Iterator[str]:
    by_name = defaultdict(list)
    for stall in stalls:
        by_name[stall.span].append(stall)
    for name, same in by_name.items():
        ranks = [stall.rank for stall in same if stall.rank is not None]
        where = f"in {name}" if name else "outside any span"
        yield f"{counted(sum(stall.count for stall in same), 'stall report')} {where}{phrases.on_ranks(ranks)}."
