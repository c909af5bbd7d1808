"""Who kept whom waiting, step by step.

Ranks that synchronize all take equally long, and one that comes late may only have been kept waiting itself.
So a rank is charged with a delay only as far as both of these hold among the members of some group: it worked
longer than they did, and they then waited longer than it did. No two hosts' clocks are compared.
"""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from otel_gpu._analysis.training.jobs import Job, Step
from otel_gpu._analysis.training.places import Phase, Places
from otel_gpu._analysis.training.sweep import Iteration, Key

_NEGLIGIBLE = 0.002  # of an iteration
_Group = tuple[str, str] | None  # None for all ranks


@dataclass(slots=True)
class Series:
    """One rank's delays in one phase."""

    positions: array[int] = field(default_factory=lambda: array("q"))
    ms: array[float] = field(default_factory=lambda: array("d"))


@dataclass(slots=True)
class _Charge:
    """What one group has against one of its members in one step."""

    members: Collection[int]
    excess_ms: float  # how much longer it worked
    tail_ms: float = 0.0  # how much of that came after its last collective
    ms: float = 0.0  # how much of it they waited for

    def pay(self, waited_ms: float) -> float:
        """Takes as much of the others' waiting as it explains."""
        taken = min(waited_ms, self.excess_ms - self.ms)
        self.ms += taken
        return taken


def usual(values: Collection[float]) -> float:
    """What a rank that holds nobody up has. The lower quartile lets most ranks be slow, or a few be idle."""
    ordered = sorted(values)
    return ordered[0 if len(ordered) < 4 else max(1, (len(ordered) - 1) // 4)]


class Delays:
    def __init__(self, job: Job) -> None:
        self._places = job.places
        #: By the steps' name and phase, and by rank.
        self.series: dict[tuple[str, Phase], dict[int, Series]] = defaultdict(lambda: defaultdict(Series))
        #: By the steps' name: how many could be compared, and between which ranks.
        self.steps: Counter[str] = Counter()
        self.ranks: dict[str, set[int]] = defaultdict(set)
        #: By position: the rank that caused the longest delay, and in which phases.
        self.worst: dict[int, tuple[int, dict[Phase, float]]] = {}
        #: By rank: the group in which it caused its longest delay.
        self.peers: dict[int, tuple[float, Collection[int]]] = {}
        self.wall_ms = 0.0
        #: How much of that a rank that holds nobody up works.
        self.work_ms = 0.0
        previous: tuple[Step, dict[int, dict[_Group, _Charge]]] | None = None
        for step in job.steps() if len(job.tracks) > 1 and not job.blind else ():
            self.wall_ms += 0 if step.warm_up else step.ms
            # A rank that exports only its steps has an unknown wait, not a short one.
            step = step._replace(iterations={r: one for r, one in step.iterations.items() if one.has_waits})
            if len(step.iterations) < 2:
                continue
            self.steps[step.name] += 1
            self.ranks[step.name].update(step.iterations)
            charges: dict[int, dict[_Group, _Charge]] = defaultdict(dict)
            earlier = previous[1] if previous and previous[0].position == step.position - 1 else {}
            for group, rank, charge, late_ms in _compare(step.iterations):
                # What a rank does after its last collective is waited for in the next step.
                last = earlier.get(rank, {}).get(group)
                late_ms -= last.pay(min(late_ms, last.tail_ms)) if last else 0
                late_ms -= charge.pay(min(late_ms, charge.excess_ms - charge.tail_ms))
                if last:
                    last.pay(late_ms)
                charges[rank][group] = charge
            if previous:
                self._record(*previous)
            previous = step, charges
        if previous:
            self._record(*previous)

    def _record(self, step: Step, charges: Mapping[int, Mapping[_Group, _Charge]]) -> None:
        if step.warm_up:
            return
        self.work_ms += usual([one.work_ms for one in step.iterations.values()])
        floor = _NEGLIGIBLE * step.ms
        work = {rank: _by_phase(one.times, self._places) for rank, one in step.iterations.items()}
        usual_work: dict[tuple[_Group, Phase], float] = {}
        longest = 0.0
        for rank, by_group in charges.items():
            # The members of a group run the same code, so they are the better ones to compare with.
            group = max(by_group, key=lambda key: by_group[key].ms * (1 if key else 0.8))
            charge = by_group[group]
            delay_ms = max(one.ms for one in by_group.values())  # other groups may have sat out a part
            if delay_ms <= floor:
                continue
            spare = _by_phase(step.iterations[rank].spare, self._places)
            excess = {}
            for phase, ms in work[rank].items():
                if (group, phase) not in usual_work:
                    usual_work[group, phase] = usual([work[peer].get(phase, 0) for peer in charge.members])
                if (extra := ms - max(usual_work[group, phase], spare.get(phase, 0))) > floor:
                    excess[phase] = extra
            shares = _share_out(delay_ms, excess)
            for phase, ms in shares.items():
                series = self.series[step.name, phase][rank]
                series.positions.append(step.position)
                series.ms.append(ms)
            total = sum(shares.values())
            if total > longest:
                longest, self.worst[step.position] = total, (rank, shares)
            if total > self.peers.get(rank, (0, ()))[0]:
                self.peers[rank] = total, charge.members


def _by_phase(times: Mapping[int, float], places: Places) -> dict[Phase, float]:
    work: dict[Phase, float] = {}
    for position, ms in times.items():
        if not (place := places[position]).waiting:
            work[place.phase] = work.get(place.phase, 0) + ms
    return work


def _share_out(ms: float, excess: Mapping[Phase, float]) -> dict[Phase, float]:
    """Known causes come first: stages of a pipeline differ in their own spans without any being slow."""
    shares = {}
    for phase in sorted(excess, key=lambda phase: (phase.category == "compute", -excess[phase])):
        if ms > 0:
            shares[phase] = min(ms, excess[phase])
            ms -= excess[phase]
    return shares


def _compare(iterations: Mapping[int, Iteration]) -> Iterator[tuple[_Group, int, _Charge, float]]:
    """For each member of each group: how much longer it worked, and how much longer the others waited."""
    groups: dict[tuple[str, str], dict[int, dict[Key, tuple[float, float]]]] = defaultdict(dict)
    for rank, iteration in iterations.items():
        for group, meetings in iteration.meetings.items():
            groups[group][rank] = meetings
    for group, by_rank in groups.items():
        if len(members := list(by_rank)) < 2:
            continue
        excess, tail, late, worked = ([0.0] * len(members) for _ in range(4))
        for key in by_rank[members[0]]:
            met = [meetings[key] for meetings in by_rank.values() if key in meetings]
            if len(met) == len(members):
                _add_excess(excess, [now - before for (now, _), before in zip(met, worked, strict=True)])
                _add_excess(late, [-wait for _, wait in met])
                worked = [now for now, _ in met]
        _add_excess(tail, [iterations[r].work_ms - ms for r, ms in zip(members, worked, strict=True)])
        for rank, excess_ms, tail_ms, late_ms in zip(members, excess, tail, late, strict=True):
            yield group, rank, _Charge(members, excess_ms + tail_ms, tail_ms), late_ms
    # Over the whole iteration, for delays that arrive through sends or through a chain of groups.
    members = list(iterations)
    excess, late = [0.0] * len(members), [0.0] * len(members)
    _add_excess(excess, [one.work_ms for one in iterations.values()])
    _add_excess(late, [one.work_ms - one.ms for one in iterations.values()])
    for rank, excess_ms, late_ms in zip(members, excess, late, strict=True):
        yield None, rank, _Charge(members, excess_ms), late_ms


def _add_excess(sums: list[float], values: list[float]) -> None:
    reference = usual(values)
    for index, value in enumerate(values):
        if value > reference:
            sums[index] += value - reference
