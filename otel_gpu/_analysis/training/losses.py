"""What a job would save if each of its troubles were mended."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import add, sub
from statistics import fmean, median_low

from otel_gpu._analysis.results import MIN_SHARE
from otel_gpu._analysis.training import culprits, outlines
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job, Step
from otel_gpu._analysis.training.places import CAUSES, USEFUL, Phase
from otel_gpu._analysis.training.replay import TRANSFER, Mend, Work, replay
from otel_gpu._analysis.training.survey import Survey, usual

#: Transfers are a loss from this share of the wall time.
MIN_TRANSFER_SHARE = 1 / 3
#: So is waiting for a CPU core on all ranks alike, of which any busy host has some.
MIN_CORE_SHARE = 1 / 3


class Losses:
    def __init__(self, job: Job) -> None:
        self.survey = survey = Survey(job)
        self.culprits = culprits.find(job, survey)
        #: The usual compute time of a rank in each stage, in all steps.
        self.stage_ms = [usual([survey.compute_ms[rank] for rank in stage]) for stage in job.stages]
        #: For the groups whose transfers are slow: how many times as long they take as their equals'.
        self.slow_links: dict[Phase, float] = {}
        mends: dict[str, Mend] = {}
        least_ms = MIN_SHARE * survey.wall_ms
        for category in {"untraced", *CAUSES.values()}:
            if survey.most[category] >= least_ms > 0:
                mends[category] = partial(_scale, partial(_without, category))
        if survey.steps_compared >= MIN_STEPS:
            if self._stages_differ(job):
                mean = fmean(self.stage_ms)
                factors = {rank: mean / self.stage_ms[stage] for rank, stage in job.stage_of.items()}
                mends["stages"] = partial(_scale, lambda r, p: factors[r] if p.category == "compute" else 1)
            blamed_ms = max(
                (
                    sum(one.suspect.delays.values())
                    for one in self.culprits
                    if one.category in USEFUL and one.costly
                ),
                default=0,
            )
            if sum(survey.uneven.values()) - blamed_ms >= least_ms:
                mends["uneven"] = partial(_even_out, job.peers, survey.follows is not None)
            # The wait for a rank that is not seen would pass for a transfer.
            if len(job.compared) >= max(
                len(job.tracks), *(t.records.world_size for t in job.tracks.values())
            ):
                if survey.most[TRANSFER] >= MIN_TRANSFER_SHARE * survey.wall_ms:
                    mends[TRANSFER] = partial(_scale, partial(_without, TRANSFER))
                if survey.most[TRANSFER] >= least_ms and (slow := survey.links.slow()):
                    self.slow_links = slow
                    mends["links"] = partial(_scale, lambda _, phase: 1 / slow.get(phase, 1))
        #: What each mend saves in each step, by its position. Under "culprits" is what their findings cover.
        self.saved = _saved(job, survey, [one.suspect for one in self.culprits if one.costly], mends)
        #: The ranks that were set against each other, and in how many steps.
        self.compared, self.steps_compared = job.compared, survey.steps_compared
        if wider := outlines.outlined(job):
            self._add_outlined(wider)

    def _add_outlined(self, job: Job) -> None:
        survey, named = Survey(job), {rank for one in self.culprits if one.costly for rank in one.ranks}
        found = outlines.others(job, culprits.find(job, survey), named)
        if len(job.peers) < len(job.stages):  # a last stage of one rank is often heavy, with the loss
            found = [one for one in found if one.ranks != job.stages[-1] or one.lasting or one.cause[0]]
        ranks = {rank for one in found for rank in one.ranks}
        self.culprits = [one for one in self.culprits if one.costly or ranks.isdisjoint(one.ranks)] + found
        self.compared, self.steps_compared = job.compared, max(self.steps_compared, survey.steps_compared)
        for key, more in _saved(job, survey, [one.suspect for one in found if one.costly], {}).items():
            self.saved[key] = list(map(add, more, self.saved.get(key, repeat(0))))

    def share(self, key: str, ignored: int = 0) -> float:
        """Of the wall time, without the steps that lost most, since a busy host can pause a process anywhere."""
        steps = sorted(zip(self.saved.get(key, ()), self.survey.ms, strict=False), reverse=True)[ignored:]
        saved_ms, wall_ms = sum(saved for saved, _ in steps), sum(ms for _, ms in steps)
        enough = saved_ms >= culprits.MIN_DELAY_MS * sum(ms > 0 for _, ms in steps)
        return min(1.0, saved_ms / wall_ms) if wall_ms and enough else 0.0

    def _stages_differ(self, job: Job) -> bool:
        """With one rank in a stage, a slow GPU looks the same. But the last stage is often heavy, with the loss."""
        if len(job.stages) < 2 or min(self.stage_ms) <= 0:
            return False
        if len(job.peers) == 1:
            slow = [one for one in self.culprits if one.category == "compute" and one.costly]
            for one in slow:
                steady = one.late_steps >= 0.8 * self.survey.steps_compared and not one.lasting
                plain = one.kind == "straggler" and one.cause[0] != "core" and not one.function
                if not (steady and plain and one.ranks == job.stages[-1] and one.span != one.example.name):
                    return False
            self.culprits = [one for one in self.culprits if one not in slow]
        return max(self.stage_ms) > (1 + MIN_SHARE / 2) * fmean(self.stage_ms)


def _saved(
    job: Job, survey: Survey, suspects: Sequence[Mend], mends: Mapping[str, Mend]
) -> dict[str, list[float]]:
    """Culprits are mended first. Uneven ranks would hide a heavy stage, so of those two each builds on the other."""
    base = (survey.links.level, *suspects)
    pairs: dict[str, tuple[tuple[Mend, ...], ...]] = {"culprits": (base[:1], base)} if suspects else {}
    first, second = ("uneven", "stages") if job.peers[1:] else ("stages", "uneven")
    for key, mend in mends.items():
        before = (*base, mends[first]) if key == second and first in mends else base
        pairs[key] = ((), (mend,)) if key == "links" else (before, (*before, mend))
    scenarios = {scenario: None for pair in pairs.values() for scenario in pair}
    evened = [one for one in scenarios if job.stages[1:] and mends.get("uneven") in one]
    others = [one for one in scenarios if one not in evened]
    lengths = dict(
        zip(others + evened, replay(job, others) + replay(job, evened, survey.shapes), strict=True)
    )
    return {key: list(map(sub, lengths[before], lengths[after])) for key, (before, after) in pairs.items()}


def _without(category: str, rank: int, phase: Phase) -> float:
    return phase.category != category


def _scale(factor: Callable[[int, Phase], float], step: Step, work: Work) -> None:
    for rank, phases in work.items():
        for phase in phases:
            phases[phase] *= factor(rank, phase)


def _even_out(groups: Sequence[Sequence[int]], shared: bool, step: Step, work: Work) -> None:
    """Work that follows the inputs can only be shared out. Any other goes back to the usual."""
    for ranks in groups if not any(one.overlapped for one in step.iterations.values()) else ():
        peers = [work[rank] for rank in ranks if rank in work]
        useful = {phase for phases in peers for phase in phases if phase.category in USEFUL}
        times = {phase: [phases.get(phase, 0) for phases in peers] for phase in useful}
        levels = {phase: (fmean if shared else median_low)(each) for phase, each in times.items()}
        totals = list(map(sum, zip(*times.values(), strict=True)))
        for phases, total in zip(peers, totals, strict=False):
            if shared:
                phases |= levels
            elif (extra_ms := total - median_low(totals)) > 0:  # what other phases make up for is noise
                over = {p: ms - levels[p] for p, ms in phases.items() if ms > levels.get(p, ms)}
                for phase, ms in over.items():
                    phases[phase] -= ms * min(1, extra_ms / sum(over.values()))
