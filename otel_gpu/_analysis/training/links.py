"""The transfers of each group of ranks, and how they compare with those of its equals."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from otel_gpu._analysis.training.jobs import Step
from otel_gpu._analysis.training.places import Phase
from otel_gpu._analysis.training.replay import Script, Work

_SLOWER = 1.5


@dataclass
class Link:
    """Its figures are summed over its ranks and the steps."""

    ranks: set[int] = field(default_factory=set)
    ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by the waits' name
    waits: Counter[str] = field(default_factory=Counter)
    bytes: float = 0.0
    turn: int = -1  # among the groups of a rank, or -1 for a pair's sends


class Links:
    def __init__(self) -> None:
        self.by_phase: dict[Phase, Link] = defaultdict(Link)

    def add(self, script: Script, floor_ms: float) -> None:
        seen: dict[int, list[Phase]] = defaultdict(list)
        for wait in script.waits:
            link = self.by_phase[wait.phase]
            link.ms[wait.label.name] += wait.transfer_ms
            link.waits[wait.label.name] += wait.transfer_ms > floor_ms
            link.ranks.add(wait.rank)
            if not wait.label.pairwise and wait.phase not in seen[wait.rank]:
                link.turn = len(seen[wait.rank])
                link.bytes += script.step.iterations[wait.rank].sent.get(wait.label.group, 0)
                seen[wait.rank].append(wait.phase)

    def slow(self) -> dict[Phase, float]:
        """How many times as long as their equals' the slow ones take."""
        ratios: dict[Phase, float] = {}
        for phases in self._equals:
            ms = {phase: sum(self.by_phase[phase].ms.values()) for phase in phases}
            typical = sorted(phases, key=ms.__getitem__)[(len(phases) - 1) // 2]
            ratios |= {one: ms[one] / max(ms[typical] * self._larger(one, typical), 1e-3) for one in phases}
        return {phase: ratio for phase, ratio in ratios.items() if ratio >= _SLOWER}

    def level(self, step: Step, work: Work) -> None:
        """Cuts transfers to those of the fastest equal.

        A whole group can sit in a call while it waits for other ranks, through a collective that has no span.
        That costs nothing, but would stay in the replay once those ranks are mended.
        """
        for phases in self._equals:
            has = {
                one: [work[r] for r in self.by_phase[one].ranks if one in work.get(r, ())] for one in phases
            }
            ms = {phase: max(each[phase] for each in ranks) for phase, ranks in has.items() if ranks}
            fastest = min(ms, key=ms.__getitem__, default=phases[0])
            for phase in ms:
                for each in has[phase]:
                    each[phase] = min(each[phase], ms[fastest] * self._larger(phase, fastest))

    def _larger(self, phase: Phase, other: Phase) -> float:
        return max(1, self.by_phase[phase].bytes / (self.by_phase[other].bytes or float("inf")))

    @cached_property
    def _equals(self) -> list[list[Phase]]:
        """Groups of one size, with the same calls at the same turn."""
        alike: dict[object, list[Phase]] = defaultdict(list)
        for phase, link in self.by_phase.items():
            alike[len(link.ranks), link.turn, frozenset(link.ms)].append(phase)
        return [phases for phases in alike.values() if phases[1:]]
