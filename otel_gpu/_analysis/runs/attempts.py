"""Finds the processes that were started together. One that trains or has a rank is a member."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from otel_gpu._analysis.runs.lives import HEARTBEAT_NS, MINUTE_OF_BEATS, Fate, Life
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._model import names

#: On another host, a process counts as gone after this long without a record.
_SILENCE_NS = 35 * 10**9
#: How far apart the ranks of one launch can seem to start: on one host, and on hosts whose clocks differ.
_STAGGER_NS, _SKEW_NS = 60 * 10**9, 3600 * 10**9
_STEPS_COMPARED = 100
_FATES: tuple[Fate, ...] = ("crashed", "vanished", "terminated", "unknown", "finished")


@dataclass(eq=False)
class Attempt:
    """One launch of a program. A run has more than one if it was restarted."""

    members: list[Life]
    jobs: list[Job] = field(default_factory=list)
    launchers: list[Life] = field(default_factory=list)  # they started members, and did not train
    helpers: list[Life] = field(default_factory=list)  # such as a loader's workers: their end says nothing
    #: An engine's replicas, if it has several. Each counts its ranks from 0, and they never wait for each other.
    replicas: list[Attempt] = field(default_factory=list)
    start: int = 2**64
    end: int = 0
    ranks: set[int | None] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._cover(self.members)

    def take(self, other: Attempt) -> None:
        self.members += other.members
        self.jobs += other.jobs
        self._cover(other.members)

    def _cover(self, lives: Sequence[Life]) -> None:
        for life in lives:
            self.start = min(self.start, life.start + life.offset)
            self.end = max(self.end, life.end + life.offset)
            self.ranks.add(life.rank)
            self.hosts.add(life.process.host)

    @property
    def is_ranked(self) -> bool:
        return self.members[0].rank is not None

    @property
    def deciding(self) -> list[Life]:
        """The members, unless they have all finished. A launcher fails whenever they do, but also after them."""
        finished = all(life.fate == "finished" for life in self.members)
        return [life for life in self.launchers if finished and life.fate != "finished"] or self.members

    @property
    def state(self) -> Fate:
        """That of the process where the end began."""
        lives, end = self.deciding, self.end
        if any(life.fate == "running" for life in lives):
            return "running"
        if not self.is_ranked:  # a service outlives the workers that it replaces
            lives = [life for life in lives if life.end > end - _SILENCE_NS] or lives
        victims = [life for life in lives if life.is_victim]
        fates = {life.fate for life in lives if not life.is_victim}
        if self.crashed_first() or (victims and "vanished" not in fates and not self.signalled_first()):
            return "crashed"
        return min(fates, key=_FATES.index)

    def crashed_first(self) -> list[Life]:
        """The launchers that crashed while their host's members were alive, as an engine's scheduler can."""
        crashed = [life for life in self.launchers if life.fate == "crashed"]
        ends = [(life.process.host, max(life.end, life.dismissed)) for life in self.members]
        return [
            one
            for one in crashed
            if one.end < min((end for host, end in ends if host == one.process.host), default=0)
        ]

    def frozen(self) -> dict[Life, int]:
        """Those that did traced work and then fell silent without ending, with the nanoseconds since.

        Its neighbours' heartbeats are counted, so a job that was suspended as a whole is not frozen.
        """
        beating: dict[str, list[int]] = {}  # by host
        for life in self.members + self.launchers + self.helpers:
            if len(life.beats) == MINUTE_OF_BEATS:
                beating[life.process.host] = max(beating.get(life.process.host, []), life.beats)
        found = {}
        for life in self.members + self.launchers:
            beats = beating.get(life.process.host, [0])
            until = beats[-1] if life.fate == "running" and beats[0] > life.end else life.dismissed
            if life.records and not life.text(names.ENDED_BY) and until - life.end > 5 * HEARTBEAT_NS:
                found[life] = until - life.end
        return found

    def signalled_first(self) -> list[Life]:
        """The members that got their signal before any failed, and so not from the launcher, in answer."""
        failed = min(
            (life.end + life.offset for life in self.members if life.fate == "crashed"), default=2**64
        )
        return [
            life
            for life in self.members
            if life.fate == "terminated" and (life.end + life.offset < failed or life.ended_by == "SIGINT")
        ]

    def judge(self, now: int) -> None:
        self._align_clocks()
        self.start, self.end = 2**64, 0
        self._cover(self.members)
        lives, end = self.members + self.launchers, self.end
        recent = any(abs(now - life.end) < _SILENCE_NS for life in lives)
        in_future = all(life.end > now + _SILENCE_NS for life in lives)
        for life in lives:
            life.judge(
                None if in_future else recent and life.end + life.offset > end - _SILENCE_NS + HEARTBEAT_NS
            )

    def _align_clocks(self) -> None:
        """Ranks end a step together. Clocks that differ by less than a second are taken as right."""
        leader = max(self.members, key=lambda life: len(life.step_spans))
        ends = {step.trace: step.end for step in islice(leader.step_spans, _STEPS_COMPARED)}
        for life in self.members if self.is_ranked else ():
            # With no step in common, ranks whose lives do not even overlap are taken to start together.
            apart = life.process.host != leader.process.host and (
                life.start > leader.end or leader.start > life.end
            )
            offsets = (
                ends[step.trace] - step.end
                for step in islice(life.step_spans, _STEPS_COMPARED)
                if step.trace in ends
            )
            offset = min(offsets, key=abs, default=(leader.start - life.start) * apart)
            life.offset = offset if abs(offset) > 10**9 else 0


def find(lives: Sequence[Life], jobs: Iterable[Job], now: int) -> list[Attempt]:
    """In the order of their start."""
    lives = sorted(lives, key=lambda life: life.start)
    by_id = {life.text(names.PROCESS_LINEAGE).partition(",")[0]: life for life in lives if life.record}
    above = {
        life: [by_id[name] for name in life.text(names.PROCESS_LINEAGE).split(",")[1:] if name in by_id]
        for life in lives
    }
    candidates = [life for life in lives if _takes_part(life, above[life])]
    launchers = {
        one for life in candidates for one in above[life] if not one.trains and one.rank in (None, life.rank)
    }
    members = [life for life in candidates if life not in launchers]
    attempts: list[Attempt] = []
    recent: list[Attempt] = []  # those that a later process can still belong to
    for attempt in _by_job(members, jobs):
        if not attempt.members[1:]:
            recent = [one for one in recent if one.end >= attempt.start - _SKEW_NS * one.is_ranked]
        if host := _host_for(attempt, recent, above):
            host.take(attempt)
        else:
            attempts.append(attempt)
            recent.append(attempt)
    # A program that only drives a job, such as Ray's driver, or a rank that failed before it had its number.
    training = [one for one in reversed(attempts) if one.jobs]
    for driver in [one for one in attempts if not (one.is_ranked or one.members[0].trains)]:
        for attempt in training:
            if _service(attempt) == _service(driver) and _gap(attempt, driver) <= 0:
                attempt.launchers += driver.members
                attempts.remove(driver)
                break
    owners = {life: attempt for attempt in attempts for life in attempt.members + attempt.launchers}
    for life in reversed(members):  # of a launcher's several attempts, the last gets it
        for launcher in above[life]:
            if launcher in launchers and launcher not in owners:
                owners[launcher] = owners[life]
                owners[life].launchers.append(launcher)
    for life in lives:
        if life not in owners:
            owner = next((owners[one] for one in above[life] if one in owners), None)
            if owner := owner or _around(life, attempts):
                owner.helpers.append(life)
            else:
                attempts.append(Attempt([life]))
    for attempt in attempts:
        attempt.judge(now)
    return _join_replicas(sorted(attempts, key=lambda attempt: attempt.start))


def _join_replicas(attempts: list[Attempt]) -> list[Attempt]:
    """Groups of ranks that serve under one name at one time, though some may have had no request."""
    groups: list[list[Attempt]] = []
    latest: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        group = latest.get(service := _service(attempt), [])
        if not attempt.is_ranked or attempt.jobs:
            groups.append([attempt])
        elif any(_gap(one, attempt) < 0 for one in reversed(group)):
            group.append(attempt)
        else:
            latest[service] = [attempt]
            groups.append(latest[service])
    found = []
    for group in groups:
        members = [life for one in group for life in one.members]
        if group[1:] and any(any(life.with_role(names.ENGINE_ROLE)) for life in members):
            whole = Attempt(members, replicas=group)
            whole.launchers = [life for one in group for life in one.launchers]
            whole.helpers = [life for one in group for life in one.helpers]
            found.append(whole)
        else:
            found += group
    return sorted(found, key=lambda attempt: attempt.start)


def _takes_part(life: Life, above: list[Life]) -> bool:
    if life.record is None:
        return life.trains or bool(
            life.reports or (life.rank is not None and life.records and life.records.notable)
        )
    alike = [one for one in above if life.rank in (None, one.rank)]  # a child inherits its parent's RANK
    return not alike or (life.trains and not any(one.trains for one in alike))


def _by_job(members: list[Life], jobs: Iterable[Job]) -> Iterable[Attempt]:
    """Those that share steps' traces, and the jobs that one process took part in, are one attempt."""
    of: dict[object, Attempt] = {}
    for life in members:
        of.setdefault(life.process, Attempt([])).take(Attempt([life]))
    for job in jobs:
        found = dict.fromkeys(
            of[key] for track in job.tracks.values() if (key := track.records.process) in of
        )
        if found:
            first, *others = found
            first.jobs.append(job)
            for other in others:
                first.take(other)
                of.update({life.process: first for life in other.members})
    # The attempts that are known from their steps come first, so that a lone rank finds its own among them.
    return sorted(dict.fromkeys(of.values()), key=lambda attempt: (len(attempt.members) < 2, attempt.start))


def _host_for(new: Attempt, attempts: list[Attempt], above: dict[Life, list[Life]]) -> Attempt | None:
    """The attempt that these processes belong to, although they share no step with it."""
    life = new.members[0]
    if not new.is_ranked:
        # A service's workers and replicas are one run, and so are trainers that one program runs at once.
        for one in reversed(attempts):
            other = one.members[0]
            alike = set(above[life]) & set(above[other]) or not (life.trains or other.trains)
            if alike and not one.is_ranked and _gap(one, new) <= 0:
                return one
        return None
    fitting = [
        one
        for one in attempts
        if one.is_ranked
        and _launch(one) == _launch(new)
        and new.ranks.isdisjoint(one.ranks)
        and not all(any(job.run_id for job in each.jobs) and len(each.members) > 1 for each in (one, new))
        and _gap(one, new) < (_STAGGER_NS if {life.process.host} == one.hosts else _SKEW_NS)
    ]
    return min(fitting, key=lambda one: (_gap(one, new) > 0, one.start), default=None)


def _around(life: Life, attempts: list[Attempt]) -> Attempt | None:
    """For a process with no record and no step. Old folders do not tell one run of a service from the next."""
    alone = Attempt([life])
    fitting = [one for one in attempts if one.members[0].record is None or _gap(one, alone) <= 0]
    return min(
        fitting, key=lambda one: (max(0, _gap(one, alone)), _service(one) != _service(alone)), default=None
    )


def _service(attempt: Attempt) -> str:
    return attempt.members[0].process.service


def _launch(attempt: Attempt) -> tuple[str, str]:
    return _service(attempt), attempt.members[0].text(names.PROCESS_LAUNCH)


def _gap(one: Attempt, other: Attempt) -> int:
    """Negative if they overlap."""
    return max(one.start, other.start) - min(one.end, other.end)
