"""Why each attempt stopped. The blame goes to where a failure began, not to where it surfaced."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from otel_gpu._analysis import phrases
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import Finding, Result, Section, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.runs import last_seen
from otel_gpu._analysis.runs.attempts import Attempt
from otel_gpu._analysis.runs.causes import Causes
from otel_gpu._analysis.runs.last_seen import LastSeen
from otel_gpu._analysis.runs.lives import HEARTBEAT_NS, Key, Life
from otel_gpu._analysis.runs.mismatches import Mismatches
from otel_gpu._analysis.runs.stops import Launch
from otel_gpu._model import names
from otel_gpu._util.text import counted


@dataclass(frozen=True)
class Stall:
    span: str
    rank: int | None
    count: int


class Endings(Analysis):
    def __init__(self) -> None:
        self._failures: dict[Key, Span] = {}  # the innermost span of each process's last error
        self._stalls: Counter[tuple[str, int | None]] = Counter()
        self._mismatches = Mismatches()
        self._unknowns: list[str] = []

    def add(self, span: Span) -> None:
        if names.SEQUENCE in span.attributes:
            self._mismatches.add(span)
        if span.failed:
            known = self._failures.setdefault((span.rank, span.process), span)
            inner = known.start <= span.start and span.end <= known.end
            if inner or span.start >= known.end:
                self._failures[span.rank, span.process] = span

    def add_status(self, span: Span) -> None:
        self._mismatches.add(span)  # a collective that is still open has no span of its own
        if span.is_stall:
            self._stalls[str(span.attributes.get(names.STALLED_SPAN, "")), span.rank] += 1

    def finish(self, run: Run) -> Result:
        findings = [
            dataclasses.replace(finding, summary=run.which(attempt) + _which(attempt, part) + finding.summary)
            for attempt in reversed(run.attempts)
            for part in attempt.replicas or [attempt]
            for finding in self._findings(part)
        ]
        stalls = sorted(
            (Stall(*key, n) for key, n in self._stalls.items()), key=lambda s: (s.span, s.rank or 0)
        )
        section = Section("stalls", "Stall reports", [Text(list(_stall_lines(stalls)))]) if stalls else None
        return Result(findings, section, self._unknowns, {"stalls": stalls})

    def _seen(self, lives: Iterable[Life]) -> list[LastSeen]:
        return [last_seen.find(life, self._failures.get((life.rank, life.process))) for life in lives]

    def _findings(self, attempt: Attempt) -> Iterator[Finding]:
        everyone = self._seen(attempt.deciding)
        causes = Causes(everyone)
        fates: dict[str, list[LastSeen]] = defaultdict(list)
        for one in everyone:
            fates["victim" if one.life.is_victim else one.life.fate].append(one)
        # One that said it was stuck, or was waiting, was killed because of that.
        for one in fates["vanished"]:
            one.outlasted = any(_outlasted(one.life, other.life) for other in everyone)
        vanished = [one for one in fates["vanished"] if not (one.report or one.wait or one.outlasted)]
        if crashed := fates["crashed"]:
            # Running out of memory has a finding of its own.
            if others := [one for one in crashed if not one.life.ran_out_of_memory]:
                yield causes.crash(others)
            # A launcher kills the ranks that outlive a crash.
            limit = min(one.life.end + one.life.offset for one in crashed) - 1.5 * HEARTBEAT_NS
            if earlier := [one for one in vanished if one.life.end + one.life.offset < limit]:
                yield causes.vanished(earlier)
            return
        if bereft := [one for one in everyone if one.life.dead_thread is not None]:
            yield causes.dead_thread(bereft)
        if attempt.state == "finished" and any(one.life.ended_by == "shutdown" for one in everyone):
            self._unknowns.append(
                "The program called shutdown(), so whether it failed after that cannot be told."
            )
        ranks = {one.rank: one for one in everyone}
        if mismatch := self._mismatches.find(ranks):
            yield causes.behind(mismatch)
        elif late := causes.too_late():
            yield late
        elif vanished and len(fates["vanished"]) < len(everyone):
            yield causes.vanished(vanished)
        elif fates["finished"] and causes.victims:
            yield causes.left(fates["finished"])
        elif not any(one.gpu and one.wait for one in everyone) and (stuck := causes.stuck_at_start()):
            yield stuck
        elif hangs := list(self._hangs(everyone, causes)):
            yield from hangs
        elif frozen := attempt.frozen():
            yield causes.frozen(self._seen(frozen), min(frozen.values()) / 1e6)
        elif launchers := attempt.crashed_first():
            yield causes.crash(self._seen(launchers[-1:]))
        elif fates["vanished"]:
            yield causes.vanished(fates["vanished"])
        elif causes.victims and not (signalled := attempt.signalled_first()):
            yield causes.unexplained()
        elif causes.victims and all(life.ended_by == "SIGTERM" for life in signalled):
            yield causes.left([one for one in everyone if one.life in signalled])
        elif attempt.state == "finished" and attempt.is_ranked:
            most = max(one.life.steps for one in everyone)
            if fewer := [one.rank for one in everyone if 0 < one.life.steps < most]:
                self._unknowns.append(
                    f"{phrases.ranks(fewer).capitalize()} exited normally before the others had done their "
                    f"{counted(most, 'step')}. Whether that was meant cannot be told."
                )
        elif any(one.life.ended_by == "SystemExit" for one in everyone):
            self._unknowns.append(
                "The program left through SystemExit, whose status only a trace folder gets."
            )

    def _hangs(self, everyone: list[LastSeen], causes: Causes) -> Iterator[Finding]:
        ranked = {one.rank: one for one in everyone if one.life.rank is not None}
        for ranks in [ranked] if ranked else [{0: one} for one in everyone if one.life.reports or one.report]:
            launch = Launch(ranks, max(one.life.world_size for one in ranks.values()))
            for finding in launch.findings():
                gone = [
                    ranks[rank]
                    for rank in finding.ranks or ()
                    if rank in ranks and ranks[rank].life.fate == "finished"
                ]
                yield causes.left(gone) if gone else causes.behind(finding)
            self._unknowns += launch.unknowns


def _which(attempt: Attempt, replica: Attempt) -> str:
    first = min(replica.members, key=lambda life: life.rank or 0).process
    return f"In the replica of process {first.pid} on {first.host}: " if attempt.replicas else ""


def _outlasted(life: Life, other: Life) -> bool:
    """Whether a process was alive until the other timed out. Had it died, their torchrun would have ended both."""
    if (timeout := other.timeout) is None:
        return False
    supervisor = life.text(names.PROCESS_SUPERVISOR)
    if supervisor and (supervisor, life.process.host) == (
        other.text(names.PROCESS_SUPERVISOR),
        other.process.host,
    ):
        return True
    return life.end + life.offset - other.offset > max(timeout.start, timeout.end - HEARTBEAT_NS)


def _stall_lines(stalls: list[Stall]) -> Iterator[str]:
    by_name = defaultdict(list)
    for stall in stalls:
        by_name[stall.span].append(stall)
    for name, same in by_name.items():
        ranks = [stall.rank for stall in same if stall.rank is not None]
        where = f"in {name}" if name else "outside any span"
        yield f"{counted(sum(stall.count for stall in same), 'stall report')} {where}{phrases.on_ranks(ranks)}."
