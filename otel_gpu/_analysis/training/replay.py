"""Plays a job's steps again with some of their work changed, to find what that would save.

Each rank does its work in the order in which it did. A wait lasts until the last rank has come to that call, and
then for the transfer. No two hosts' clocks are compared.
"""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_gpu._analysis.store import Label, Role
from otel_gpu._analysis.training.gpu_clock import TOLERANCE_MS
from otel_gpu._analysis.training.jobs import Job, Step
from otel_gpu._analysis.training.places import Phase
from otel_gpu._analysis.training.sweep import Iteration

#: By rank, its time in each phase of one step. A transfer's phase is named for its group.
Work = dict[int, dict[Phase, float]]
#: Changes a step's work in place.
Mend = Callable[[Step, Work], None]
TRANSFER = "transfer"
_UNEXPLAINED = Phase("communication", "")
_LONGEST_FLIGHT = 4  # in steps, from a call to its wait


@dataclass(slots=True, eq=False)
class _Meeting:
    """A collective, or a send with its receive."""

    position: int
    #: By rank: when it came, and when it left after how long a wait, from the start of its iteration.
    came: dict[int, float] = field(default_factory=dict)
    left: dict[int, tuple[float, float]] = field(default_factory=dict)
    pair: tuple[int, int] | None = None  # the sender and the receiver
    shortest_ms: float = math.inf
    absent: int = 0  # how many have yet to come in the replay
    last_came: Sequence[float] = ()  # in each scenario


class _Move(NamedTuple):
    work: dict[Phase, float]
    meeting: _Meeting | None  # that it then comes to, or waits in
    waits: bool


class Wait(NamedTuple):
    rank: int
    label: Label
    phase: Phase
    transfer_ms: float


class Script(NamedTuple):
    step: Step
    work: Work
    moves: dict[int, list[_Move]]
    waits: list[Wait]


def scripts(job: Job) -> Iterator[Script]:
    """Of the steps after the warm-up."""
    meetings: dict[object, _Meeting] = {}
    ranks = job.compared or sorted(job.detailed)
    for step in job.steps(ranks):
        if not step.warm_up:
            meetings = {
                k: one for k, one in meetings.items() if one.position >= step.position - _LONGEST_FLIGHT
            }
            _borrow_order(job, step.iterations)
            yield _script(job, step, meetings)


def _borrow_order(job: Job, iterations: Mapping[int, Iteration]) -> None:
    """Where it is unknown when a GPU reached its calls, spreads the work between them as a peer's was."""
    models: dict[object, Iteration] = {}
    for rank, own in sorted(iterations.items(), key=lambda item: math.isnan(item[1].lead_ms)):
        model = models.setdefault((job.stage_of.get(rank), len(own.legs)), own)
        if model is not own and math.isnan(own.lead_ms):
            scales = {at: ms / model.times[at] for at, ms in own.times.items() if model.times.get(at, 0) > 0}
            for (work, *_), (theirs, *_) in zip(own.legs, model.legs, strict=True):
                work |= {at: theirs.get(at, 0) * scales[at] for at in scales.keys() & {*work, *theirs}}


def _script(job: Job, step: Step, meetings: dict[object, _Meeting]) -> Script:
    calls = {rank: list(_meet(job, step, rank, meetings)) for rank in step.iterations}
    script, trips = Script(step, {}, {}, []), _trips(meetings, step.position)
    for rank, iteration in step.iterations.items():
        labels, moves, work = job.tracks[rank].records.labels, list[_Move](), dict[Phase, float]()
        for (times, label, number, place, wait_ms), (meeting, comes) in zip(
            iteration.legs, calls[rank], strict=True
        ):
            for at, ms in times.items():
                phase = job.places[at].phase
                work[phase] = work.get(phase, 0) + ms
            if comes or label < 0:
                moves.append(_Move(work, meeting, False))
                work = {}
            if label < 0 or labels[label].role == Role.LAUNCH:
                continue
            phase, ms = _transfer(job, labels[label], meeting, wait_ms, trips)
            if meeting is not None:
                ms *= meeting.left.pop(rank, None) is not None  # once, however often it waits
                # A send that returned at once may have been buffered, and a wait with no number may be for nobody.
                if wait_ms >= TOLERANCE_MS or (meeting.pair[1] == rank if meeting.pair else number >= 0):
                    moves.append(_Move(work, meeting, True))
                    work = {}
            if job.places[place].category != "communication":
                phase = job.places[place].phase
            elif phase.category == TRANSFER:
                script.waits.append(Wait(rank, labels[label], phase, ms))
            work[phase] = work.get(phase, 0) + ms
        script.moves[rank], total = moves, script.work.setdefault(rank, {})
        for move in moves:
            for phase, ms in move.work.items():
                total[phase] = total.get(phase, 0) + ms
    return script


def _meet(
    job: Job, step: Step, rank: int, meetings: dict[object, _Meeting]
) -> Iterator[tuple[_Meeting | None, bool]]:
    """For each leg: the meeting that its call belongs to, and whether the rank comes to it only there."""
    labels, turns, now = job.tracks[rank].records.labels, Counter[object](), 0.0
    started: dict[object, tuple[int, bool]] = {}  # sends and receives that have not been waited for
    for index, (times, position, number, _, wait_ms) in enumerate(step.iterations[rank].legs):
        now += sum(times.values()) + wait_ms
        label, pair = labels[position], None
        if position < 0 or not job.compared or (label.pairwise and not _is_matched(label, job)):
            yield None, False
            continue
        if label.peer is not None:
            sends, which = "send" in label.operation, (label.group, label.peer, number)
            if label.role == Role.LAUNCH:
                # A wait does not say which of the two it is for. That of a batch is held up by the receive.
                if not (sends and started.get(which) == (index - 1, False)):
                    started[which] = index, sends
            elif label.operation == "wait":
                sends = started.pop(which, (0, True))[1]
            pair = (rank, label.peer) if sends else (label.peer, rank)
        key: object = label.group, label.group_ranks, pair, number, label.role == Role.FOLDED and label.name
        if number < 0:  # it is told by its turn
            key = key, pair or label.name, pair or label.group or job.stage_of[rank]
            turns[key, label.role] += 1
            key = key, step.position, turns[key, label.role]
        meeting = meetings.get(key) or meetings.setdefault(key, _Meeting(step.position, pair=pair))
        if comes := rank not in meeting.came:
            meeting.came[rank] = now - wait_ms
            meeting.absent += 1
        if label.role != Role.LAUNCH:
            meeting.left[rank] = now, wait_ms + meeting.left.get(rank, (0, 0))[1]
        yield meeting, comes


def _is_matched(label: Label, job: Job) -> bool:
    return label.role != Role.FOLDED and label.peer in job.stage_of


def _trips(meetings: Mapping[object, _Meeting], position: int) -> dict[tuple[int, int], float]:
    """Notes each collective's shortest wait, and gives the shortest time from a send to its receive's end.

    Those times span two clocks, whose difference cancels out of a trip there and back.
    """
    trips: dict[tuple[int, int], float] = {}
    for meeting in meetings.values():
        if (pair := meeting.pair) is None:
            waits = [ms for _, ms in meeting.left.values()]
            meeting.shortest_ms = min(waits) if len(waits) == len(meeting.came) else 0
        elif meeting.position == position and pair[0] in meeting.came and pair[1] in meeting.left:
            ms = meeting.left[pair[1]][0] - meeting.came[pair[0]]
            trips[pair] = min(ms, trips.get(pair, ms))
    return trips


def _transfer(
    job: Job, label: Label, meeting: _Meeting | None, wait_ms: float, trips: Mapping[tuple[int, int], float]
) -> tuple[Phase, float]:
    """The part of a wait that would be left if all ranks had come at once."""
    if meeting is None:
        return _UNEXPLAINED, 0 if job.compared else wait_ms
    if pair := meeting.pair:
        ms = (trips[pair] + trips[pair[::-1]]) / 2 if pair in trips and pair[::-1] in trips else 0
        return Phase(TRANSFER, str(sorted(pair))), min(max(0, ms), wait_ms)
    if len(meeting.came) < 2:
        return _UNEXPLAINED, wait_ms
    return Phase(TRANSFER, f"{label.group}/{label.group_ranks}"), meeting.shortest_ms


class Shapes:
    """How each stage of a pipeline usually spreads its work over a step. One long micro-batch stalls the next stage."""

    def __init__(self, job: Job) -> None:
        self._job, self._sums = job, dict[tuple[int, int, Phase], list[float]]()
        #: By phase: how far a rank's steps were from that.
        self.off_ms: dict[Phase, float] = defaultdict(float)

    def add(self, script: Script) -> None:
        for phase, moves, sums, scale in self._each(script):
            for at, move in enumerate(moves):
                ms = move.work.get(phase, 0)
                self.off_ms[phase] += abs(ms - scale * sums[at]) / len(script.moves) * bool(scale)
                sums[at] += ms

    def impose(self, script: Script) -> None:
        for phase, moves, sums, scale in self._each(script):
            for move, ms in zip(moves, sums, strict=True):
                move.work[phase] = scale * ms

    def _each(self, script: Script) -> Iterator[tuple[Phase, list[_Move], list[float], float]]:
        for rank, moves in script.moves.items() if self._job.stages[1:] else ():
            for phase, ms in script.work[rank].items():
                if phase.category == "compute":
                    sums = self._sums.setdefault(
                        (self._job.stage_of[rank], len(moves), phase), [0] * len(moves)
                    )
                    yield phase, moves, sums, ms / total if (total := sum(sums)) > 0 else 0


def replay(job: Job, scenarios: Sequence[Sequence[Mend]], shapes: Shapes | None = None) -> list[array[float]]:
    """For each scenario, how long each step takes once its mends are made, by the step's position."""
    lengths = [array("d", [0]) * len(job) for _ in scenarios]
    clocks: dict[int, Sequence[float]] = {}  # by rank, in each scenario
    ends = [0.0] * len(scenarios)
    for script in scripts(job) if scenarios else ():
        step, work, moves, _ = script
        if shapes:
            shapes.impose(script)
        if clocks.keys() != work.keys() or not step.whole:
            clocks = dict.fromkeys(work, ends)
        factors: dict[int, list[dict[Phase, float]]] = defaultdict(list)
        for mends in scenarios:
            mended = {rank: dict(phases) for rank, phases in work.items()}
            for mend in mends:
                mend(step, mended)
            for rank, phases in work.items():
                factors[rank].append({p: mended[rank][p] / ms if ms > 0 else 1 for p, ms in phases.items()})
        _play(moves, factors, clocks)
        before, ends = ends, [max(each) for each in zip(*clocks.values(), strict=True)]
        for each, start, end in zip(lengths, before, ends, strict=True):
            each[step.position] = end - start
    return lengths


def _play(
    moves: Mapping[int, list[_Move]],
    factors: Mapping[int, list[dict[Phase, float]]],
    clocks: dict[int, Sequence[float]],
) -> None:
    remaining = {rank: each[::-1] for rank, each in moves.items()}
    while remaining := {rank: each for rank, each in remaining.items() if each}:
        stuck = True
        for rank, each in remaining.items():
            while each and not (each[-1].waits and each[-1].meeting and each[-1].meeting.absent > 0):
                (work, meeting, waits), stuck, now = each.pop(), False, list(clocks[rank])
                for phase, ms in work.items():
                    for scenario, factor in enumerate(factors[rank]):
                        now[scenario] += ms * factor[phase]
                if meeting is not None:
                    latest = list(map(max, now, meeting.last_came or now))
                    if waits:
                        now = latest
                    else:
                        meeting.last_came, meeting.absent = latest, meeting.absent - 1
                clocks[rank] = now
        # Calls that were paired wrongly, for lack of numbers, can wait for each other.
        if stuck and (meeting := next(iter(remaining.values()))[-1].meeting):
            meeting.absent = 0
