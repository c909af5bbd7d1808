"""Compares the work of ranks that should do the same, step by step."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median_low

from otel_gpu._analysis.training.gpu_clock import TOLERANCE_MS
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._analysis.training.links import Links
from otel_gpu._analysis.training.places import USEFUL, Phase
from otel_gpu._analysis.training.replay import TRANSFER, Script, Shapes, scripts

_NEGLIGIBLE = 0.002  # of an iteration
_FOLLOWS = 0.7  # a correlation


def usual(values: Collection[float]) -> float:
    """What a rank that holds nobody up has. The lower quartile lets most ranks be slow, or a few be idle."""
    ordered = sorted(values)
    return ordered[0 if len(ordered) < 4 else max(1, (len(ordered) - 1) // 4)]


@dataclass(slots=True)
class Series:
    """How much longer than its peers one rank worked in one phase."""

    positions: array[int] = field(default_factory=lambda: array("q"))
    ms: array[float] = field(default_factory=lambda: array("d"))


class Survey:
    def __init__(self, job: Job) -> None:
        self._job = job
        #: Each step's time, by its position. It is 0 for a warm-up.
        self.ms = array("d", [0]) * len(job)
        #: The most that a rank worked in it. That can be longer, while the others are using up some slack.
        self.busiest_ms = array("d", self.ms)
        self.steps = self.steps_compared = 0
        #: The positions of the steps whose GPU times may include the work of other threads.
        self.overlapped: set[int] = set()
        #: By the position of the ranks in `job.peers` and phase, and by rank.
        self.excess: dict[tuple[int, Phase], dict[int, Series]] = defaultdict(lambda: defaultdict(Series))
        #: By rank, in all steps: its time outside waits, and the part of that which is compute.
        self.work_ms: dict[int, float] = defaultdict(float)
        self.compute_ms: dict[int, float] = defaultdict(float)
        #: By category: the sum of the most that any rank had in each step, which bounds what can be saved.
        self.most: dict[str, float] = defaultdict(float)
        #: By phase, for useful work: the same for what a rank had beyond the median of its peers.
        self.uneven: dict[Phase, float] = defaultdict(float)
        self.core_wait_ms = 0.0  # and for its wait for a core
        self.links, self.shapes = Links(), Shapes(job)
        self._moments = {"tokens": [0.0] * 3, "elements": [0.0] * 3}
        for script in scripts(job):
            self._add(script)
        self.wall_ms = sum(self.ms)
        for phase, ms in self.shapes.off_ms.items():
            self.uneven[phase] += ms
        #: The field of an iteration by which the ranks' work differs, if it does.
        self.follows = next(
            (key for key, (xy, xx, yy) in self._moments.items() if xy > _FOLLOWS * (xx * yy) ** 0.5), None
        )

    def _add(self, script: Script) -> None:
        step, work = script.step, script.work
        self.ms[step.position] = ms = step.ms
        self.busiest_ms[step.position] = max(one.work_ms for one in step.iterations.values())
        self.steps += 1
        for rank, phases in work.items():
            self.work_ms[rank] += step.iterations[rank].work_ms
            self.compute_ms[rank] += sum(
                each for phase, each in phases.items() if phase.category == "compute"
            )
        for phase in {phase for phases in work.values() for phase in phases}:
            self.most[phase.category] += max(phases.get(phase, 0) for phases in work.values())
        self.links.add(script, _NEGLIGIBLE * ms)
        self.shapes.add(script)
        if any(one.overlapped for one in step.iterations.values()):
            self.overlapped.add(step.position)
        elif self._job.compared and len(work) > 1:
            self.steps_compared += 1
            for index, peers in enumerate(self._job.peers):
                if (ranks := [rank for rank in peers if rank in work])[1:]:
                    self._compare(script, index, ranks, _NEGLIGIBLE * ms)

    def _compare(self, script: Script, index: int, ranks: Sequence[int], floor_ms: float) -> None:
        iterations, useful = [script.step.iterations[rank] for rank in ranks], [0.0] * len(ranks)
        for phase in {phase for rank in ranks for phase in script.work[rank]}:
            if phase.category in (TRANSFER, "communication"):
                continue
            times = [script.work[rank].get(phase, 0) for rank in ranks]
            if phase.category in USEFUL:
                useful = [total + ms for total, ms in zip(useful, times, strict=True)]
                self.uneven[phase] += max(times) - median_low(times)
            excess = _beyond_usual(times)
            if any(paused := [one.paused.get(phase.name, 0) for one in iterations]):
                # If all ranks do it, the others' is only hidden behind their wait for the last.
                excess = list(map(min, excess, _beyond_usual(paused)))
                if phase.category == "data" and sum(map(bool, paused)) == 1 and self._job.stages[1:]:
                    continue  # only one stage has a loader
            for rank, ms in zip(ranks, excess, strict=True):
                if ms > floor_ms:
                    self.excess[index, phase][rank].positions.append(script.step.position)
                    self.excess[index, phase][rank].ms.append(ms)
        waits = [one.core_wait_ms for one in iterations]
        # Equal pauses cancel out, unless they stall the next stage, or only some hosts have a lead to hide them.
        unequal = self._job.stages[1:] or len({one.lead_ms > TOLERANCE_MS for one in iterations}) > 1
        self.core_wait_ms += waits[useful.index(max(useful))] - (0 if unequal else median_low(waits))
        for key, moments in self._moments.items():
            if all(sizes := [getattr(one, key) for one in iterations]):
                for x, y in zip(_centred(sizes), _centred(useful), strict=True):
                    moments[:] = moments[0] + x * y, moments[1] + x * x, moments[2] + y * y


def _beyond_usual(values: Sequence[float]) -> list[float]:
    reference = usual(values)
    return [value - reference for value in values]


def _centred(values: Sequence[float]) -> list[float]:
    mean = fmean(values)
    return [value - mean for value in values]
