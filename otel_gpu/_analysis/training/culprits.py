"""The ranks that hold the others up: each with its cause, its cost and the span in which it loses the time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from otel_gpu._analysis import onset
from otel_gpu._analysis.results import MIN_SHARE
from otel_gpu._analysis.training import chance, clues
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job, Step
from otel_gpu._analysis.training.places import BETWEEN_STEPS, Phase, Places
from otel_gpu._analysis.training.replay import Mend, Work, replay
from otel_gpu._analysis.training.survey import Series, Survey
from otel_gpu._model import names

#: The kind of finding for a rank that is late through each cause. Late in any other way, it is a straggler.
KINDS = {"checkpoint": "checkpoint", "compile": "recompile", "gc": "gc_pause"}
MIN_DELAY_MS = 1.0
#: Past so many culprits with one cause, such as all ranks of a host, they share a finding.
NAMED_APART = 4
_MIN_SHARE = 0.05
_MIN_SHARE_OF_REST = 0.15
_MIN_SHARE_IN_PHASE = 0.01
_LONG = 0.25  # of an iteration
_STEPS_LOOKED_AT = 25
_PEERS_LOOKED_AT = 7


@dataclass(eq=False)
class Suspect:
    """Ranks that work longer than their peers, for one kind of cause. Calling it mends that."""

    kind: str
    peers: list[int]
    #: By rank, phase and position. The worst rank is first.
    excess: dict[int, dict[Phase, dict[int, float]]]
    noise_ms: float = 0.0  # the longest excess of a rank that is not to blame
    own_part: float = 1.0  # of its extra time between steps
    delays: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # the worst rank's

    def __call__(self, step: Step, work: Work) -> None:
        for rank, phases in self.excess.items():
            for phase, by_position in phases.items():
                if step.position in by_position:
                    work[rank][phase] -= by_position[step.position]


@dataclass(frozen=True)
class Culprit:
    suspect: Suspect
    ranks: list[int]  # the worst first
    kind: str
    category: str  # of the phase with most of its extra work
    alone: bool  # whether its peers do not have that phase at all
    span: str
    span_excess_ms: float
    delay_ms: float  # the median, in the steps in which it is late
    late_steps: int
    first_step: int
    last_step: int
    #: Whether it turned slow and still is. Its share is then of the time since.
    lasting: bool
    share: float
    #: Whether it is worth a finding.
    costly: bool
    example: Step
    function: str
    cause: tuple[str, str]
    throttled: str


def find(job: Job, survey: Survey) -> list[Culprit]:
    """Each is charged with what it would cost if the others were mended, so that two can't cover for each other."""
    suspects = _suspects(job, survey) if survey.steps_compared >= MIN_STEPS else []
    slow = {rank for one in suspects for rank in one.excess}
    if not (suspects := [one for one in suspects if _keep_own_time(job, one, slow)]):
        return []
    scenarios: list[list[Mend]] = [
        [survey.links.level, *(s for s in suspects if s is not one)] for one in (None, *suspects)
    ]
    mended, *lengths = replay(job, scenarios)
    found = (
        _judge(job, survey, one, each, mended, slow) for one, each in zip(suspects, lengths, strict=True)
    )
    return sorted(filter(None, found), key=lambda one: (-one.share, one.ranks))


def _suspects(job: Job, survey: Survey) -> list[Suspect]:
    by_rank: dict[tuple[int, str], Suspect] = {}
    for (index, phase), series in survey.excess.items():
        peers, kind = job.peers[index], KINDS.get(phase.category, "straggler")
        named = _late_ranks(phase, series, peers, survey)
        noise_ms = max((max(one.ms) for rank, one in series.items() if rank not in named), default=0)
        for rank in named:
            suspect = by_rank.setdefault((rank, kind), Suspect(kind, peers, {rank: {}}))
            suspect.excess[rank][phase] = dict(zip(series[rank].positions, series[rank].ms, strict=True))
            suspect.noise_ms += noise_ms
            for position, ms in suspect.excess[rank][phase].items():
                suspect.delays[position] += ms
    alike: dict[tuple[str, str], list[Suspect]] = defaultdict(list)
    for one in sorted(by_rank.values(), key=lambda one: -sum(one.delays.values())):
        if sum(one.delays.values()) >= _MIN_SHARE / 2 * survey.wall_ms or _since(one.delays, survey):
            alike[one.kind, _main_phase(one).name].append(one)
    for worst, *others in alike.values():
        if len(others) >= NAMED_APART:
            worst.excess.update({rank: phases for one in others for rank, phases in one.excess.items()})
    return [one for each in alike.values() for one in (each[:1] if each[NAMED_APART:] else each)]


def _peers(suspect: Suspect, slow: set[int]) -> list[int]:
    """Those to compare its worst rank with."""
    worst = next(iter(suspect.excess))
    return [peer for peer in suspect.peers if peer not in slow] or [p for p in suspect.peers if p != worst]


def _keep_own_time(job: Job, suspect: Suspect, slow: set[int]) -> bool:
    """Takes out the time between steps that all hosts spend, and only this one's GPU feels. False if none is left."""
    (rank, phases), between = next(iter(suspect.excess.items())), job.places[Places.BETWEEN].phase
    if not (delays := phases.get(between)):
        return True
    typical_ms = chance.least_of_longest(sorted(delays.values()), 0.5)
    late = clues.spread([at for at, ms in sorted(delays.items()) if ms >= typical_ms / 2])
    if not (step := job.step(late[0], [rank])) or math.isnan(step.record.gpu_ms):
        return True
    own, others = (job.iterations(ranks, late) for ranks in ([rank], _peers(suspect, slow)[:2]))
    part = clues.unshared(own, others, fmean(delays[at] for at in late))
    for at, ms in delays.items():
        suspect.delays[at] -= ms * (1 - part)
    for each in suspect.excess.values():
        if between in each:
            each[between] = {at: ms * part for at, ms in each[between].items()}
    suspect.own_part = part
    return part > 0 or len(phases) > 1


def _main_phase(suspect: Suspect) -> Phase:
    phases = next(iter(suspect.excess.values()))
    return max(phases, key=lambda phase: sum(phases[phase].values()))


def _late_ranks(phase: Phase, series: Mapping[int, Series], ranks: list[int], survey: Survey) -> list[int]:
    least_ms, long_ms = _MIN_SHARE_IN_PHASE * survey.wall_ms, _LONG * survey.wall_ms / survey.steps_compared
    named = chance.outliers({rank: one.ms for rank, one in series.items()}, ranks, least_ms, long_ms)
    if not named and phase.category in (*KINDS, "evaluation", "generation"):
        # A span shows the cause, so once is enough, unless other ranks do the same.
        totals = {rank: sum(one.ms) for rank, one in series.items()}
        named = [rank for rank, ms in totals.items() if ms > max(totals.values()) / 10]
        if len(named) == len(ranks) or (len(named) > 1 and phase.category != "checkpoint"):
            return []
    for rank, one in series.items():
        # A long run would hide what has only just begun.
        if rank not in named and one.positions[-MIN_STEPS:][0] >= len(survey.ms) - 2 * MIN_STEPS:
            named += [rank] * bool(_since(dict(zip(one.positions, one.ms, strict=True)), survey))
    return named if len(named) < len(ranks) else []


def _since(delays: Mapping[int, float], survey: Survey) -> int:
    """The position from which these delays have been long until the end, if they were not before; or else 0."""
    positions = [position for position, ms in enumerate(survey.ms) if ms]
    if median(delays.get(at, 0) - MIN_SHARE * survey.ms[at] for at in positions[-MIN_STEPS:]) < 0:
        return 0
    found = onset.find([delays.get(position, 0) for position in positions])
    if not found or found.end < len(positions) or found.end - found.start < MIN_STEPS:
        return 0
    return positions[found.start] if found.before < found.after / 4 else 0


def _looked_at(
    job: Job, rank: int, peers: list[int], positions: list[int]
) -> tuple[list[Step], clues.Contrast]:
    steps = [step for at in positions if (step := job.step(at, [rank, *peers])) and rank in step.iterations]
    return steps, [
        (step.iterations[rank], [v for r, v in step.iterations.items() if r != rank]) for step in steps
    ]


def _judge(
    job: Job,
    survey: Survey,
    suspect: Suspect,
    lengths: Sequence[float],
    mended: Sequence[float],
    slow: set[int],
) -> Culprit | None:
    (rank, phases), since = next(iter(suspect.excess.items())), _since(suspect.delays, survey)
    typical_ms = chance.least_of_longest(sorted(suspect.delays.values()), 0.5)
    least_ms = min(typical_ms / 2, max(typical_ms / 20, suspect.noise_ms))
    late = [at for at, ms in sorted(suspect.delays.items()) if ms >= least_ms and at >= since]
    counted = [at for at, ms in enumerate(survey.ms) if ms and at >= since]
    if len(late) >= 0.8 * len(counted) and len(counted) >= MIN_STEPS + 2:
        # A pause on any rank hides a steady delay for a step, which would tell in a short run.
        counted = sorted(counted, key=lambda at: (lengths[at] - mended[at]) / survey.ms[at])[2:]
    rest_ms, wall_ms, with_ms = (sum(each[at] for at in counted) for each in (mended, survey.ms, lengths))
    cost_ms, late_steps = with_ms - rest_ms, min(len(late), len(counted))
    # A worse culprit stretches the wall time, so a delay is also set against what would be left.
    costly = cost_ms >= min(MIN_SHARE * wall_ms, max(_MIN_SHARE_OF_REST * rest_ms, _MIN_SHARE / 2 * wall_ms))
    peers = _peers(suspect, slow)
    # Noise makes every rank a little late somewhere.
    net_ms = survey.work_ms[rank] - median(survey.work_ms[peer] for peer in peers)
    if not late_steps or cost_ms < MIN_DELAY_MS * late_steps:
        return None
    if not costly and min(cost_ms, net_ms) < _MIN_SHARE * wall_ms:
        return None
    peers = clues.spread(peers, _PEERS_LOOKED_AT)
    steps, contrast = _looked_at(job, rank, peers, clues.spread(late, _STEPS_LOOKED_AT))
    span, excess_ms = clues.span(
        job.places, contrast, lambda place: place.phase in phases and not place.waiting
    )
    main, sampled = _main_phase(suspect), clues.spread(late)
    span = main.name if main.category in ("evaluation", "generation") else span
    extra_ms, function = median(suspect.delays[at] for at in late), ""
    if span in (BETWEEN_STEPS, steps[0].name, names.CLOSURE_SPAN):
        function = clues.function(span, job.iterations([rank], sampled), job.iterations(peers[:2], sampled))
    plain = suspect.kind == "straggler"
    cause = clues.other_cause(contrast, extra_ms) if plain else ("", "")
    if cause[0] == "size":  # any slow rank is latest where it also has much to do
        _, usual = _looked_at(job, rank, peers, clues.spread(sorted(counted), 4 * _STEPS_LOOKED_AT))
        cause = clues.slower_for_its_size(usual) or cause
    if main.category == "compute" and not (cause[1] or function) and clues.lags(contrast, extra_ms):
        return None
    throttled = clues.throttled(contrast) if plain and main.category == "compute" else ""
    typical = min(steps, key=lambda one: abs(suspect.delays[one.position] - extra_ms))
    return Culprit(
        suspect=suspect,
        ranks=list(suspect.excess),
        kind="throttled" if throttled else suspect.kind,
        category=main.category,
        alone=not any(
            job.places[at].phase == main for _, each in contrast for one in each for at in one.times
        ),
        span=span,
        span_excess_ms=excess_ms * (suspect.own_part if span == BETWEEN_STEPS else 1),
        delay_ms=min(extra_ms, cost_ms / late_steps + suspect.noise_ms),
        late_steps=len(late),
        first_step=steps[0].record.number,
        last_step=steps[-1].record.number,
        lasting=since > 0,
        share=min(1.0, cost_ms / wall_ms),
        costly=costly,
        example=steps[0] if since else typical,
        function=function,
        cause=cause,
        throttled=throttled,
    )
