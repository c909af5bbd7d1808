"""Names the ranks that hold the others up, and shows each rank's work and waiting."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE, Finding, RankMap, RankTimes, Result, Section, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.store import Role
from otel_gpu._analysis.training.chance import MIN_LATE_STEPS
from otel_gpu._analysis.training.culprits import MIN_DELAY_MS, Culprit
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job
from otel_gpu._analysis.training.places import BETWEEN_STEPS
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_MAP_ROWS = 60
#: Past so many culprits with one cause, such as all ranks of a host, they share a finding.
_NAMED_APART = 4
_BLIND = {
    "untimed": "the collectives run on a device whose time is not measured, as under ROCm",
    "captured": "collectives were captured into a CUDA graph, whose replays wait with no span",
    "hidden": "the GPU waits for most of a group's collectives with no span, as inside a compiled graph",
}


@dataclass(frozen=True)
class Straggler:
    rank: int
    span: str
    delay_ms: float
    span_excess_ms: float
    steps: int
    steps_compared: int
    run_id: str | None


class Stragglers(Analysis):
    def __init__(self) -> None:
        self._untraced_collectives = False

    def wants(self, attributes: Collection[str]) -> bool:
        return names.UNTRACED_COLLECTIVES in attributes

    def add(self, span: Span) -> None:
        self._untraced_collectives = True

    def finish(self, run: Run) -> Result:
        everyone = [(job, one) for job, culprits in run.culprits.items() for one in culprits]
        stragglers = [
            Straggler(
                one.rank,
                one.span,
                round(one.delay_ms, 3),
                round(one.span_excess_ms, 3),
                one.late_steps,
                one.steps_compared,
                job.run_id or None,
            )
            for job, one in sorted(everyone, key=lambda pair: (-pair[1].delay_ms, pair[1].rank))
        ]
        compared: set[int] = set()
        for delays in run.delays.values():
            compared.update(
                *(delays.ranks[name] for name, count in delays.steps.items() if count >= MIN_STEPS)
            )
        json = {"stragglers": stragglers, "ranks_compared": len(compared)}
        ranks = {rank for rank, _ in run.store.processes if rank is not None}
        if len(ranks) < 2:
            return Result(json=json)
        findings = [finding for job in run.jobs for finding in _findings(run, job)]
        notes = [run.which(job) + _sentence([one]) for job, one in everyone if not one.costly][:8]
        if compared and not everyone:
            notes.append(
                f"No straggler: none of {len(compared):,} ranks keeps the others waiting consistently."
            )
        notes += [run.which(job) + line for job in run.jobs for line in _unassigned(run, job)]
        culprits = {rank for finding in findings for rank in finding.ranks or ()}
        section = Section("ranks", "By rank", [RankMap(_rank_times(run), culprits), Text(notes)])
        return Result(findings, section, list(self._unknowns(run, ranks, compared)), json)

    def _unknowns(self, run: Run, ranks: set[int], compared: set[int]) -> Iterator[str]:
        if blind := [(job, _BLIND[job.blind]) for job in run.jobs if job.blind]:
            for job, why in blind:
                yield (
                    f"{run.which(job)}Stragglers and the share of communication cannot be told: {why}. "
                    "Waiting for other ranks counts as compute, or as whatever else it holds up."
                )
        elif not compared and any(any(delays.steps.values()) for delays in run.delays.values()):
            yield f"Stragglers cannot be told from fewer than {MIN_STEPS} steps."
        elif not compared:
            yield (
                f"Stragglers cannot be told: that takes {MIN_STEPS} steps in which two ranks have a "
                "gradient_wait or collective span. `otel-gpu run`, or otel_gpu.step() with "
                "otel_gpu.instrument(), makes those."
            )
        elif left_out := len(ranks - compared):
            yield f"{counted(left_out, 'rank')} exported no waits and could not be judged (see OTEL_GPU_RANKS)."
        if self._untraced_collectives:
            yield (
                "This torch does not show every collective, so some waiting counts as work, and a straggler "
                "can be missed. A newer torch shows them all."
            )


def _findings(run: Run, job: Job) -> Iterator[Finding]:
    alike: dict[tuple[str, str], list[Culprit]] = defaultdict(list)
    for one in run.culprits[job]:
        if one.costly:
            alike[one.kind, one.span].append(one)
    for culprits in alike.values():
        for named in [culprits] if len(culprits) > _NAMED_APART else [[one] for one in culprits]:
            worst = named[0]
            yield Finding(
                worst.kind,
                run.which(job) + _sentence(named),
                _advice(worst),
                worst.example.record.trace_id,
                sorted({one.rank for one in named}),
                worst.span,
                worst.example.record.number,
                worst.share,
            )


def _sentence(culprits: list[Culprit]) -> str:
    worst, several = culprits[0], len(culprits) > 1
    when = f"{worst.late_steps:,} of {worst.steps_compared:,} steps"
    if worst.late_steps == 1:
        when = f"step {worst.first_step}"
    elif worst.last_step - worst.first_step < 0.75 * worst.steps_compared:
        when += f", from step {worst.first_step} to {worst.last_step}"
    where = "between steps" if worst.span == BETWEEN_STEPS else f"in {worst.span}"
    why = f", on a GPU that is throttled ({worst.throttled})" if worst.kind == "throttled" else ""
    return (
        f"{phrases.ranks({one.rank for one in culprits}).capitalize()} {'hold' if several else 'holds'} the "
        f"others up by {'up to ' * several}{duration(worst.delay_ms)} in {when} "
        f"({phrases.percent(worst.share)} of the time), working {duration(worst.span_excess_ms)} longer "
        f"{where}{why}."
    )


def _advice(culprit: Culprit) -> str:
    if culprit.kind != "straggler":
        return ADVICE[culprit.kind]
    if any(phase == ("data", culprit.span) for phase in culprit.phases):
        return "Look at this rank's shard of the data, its disk or network mount, and its host's free cores."
    if culprit.span in (BETWEEN_STEPS, culprit.example.name):
        return (
            "Look for what only this rank does there, such as logging, and put otel_gpu.span() around it. "
            "Then move it to a thread, or do it less often."
        )
    return (
        "Compare this rank's input sizes and its share of the model with the others'. If they are alike, run "
        "it on another GPU or host, and see whether the delay moves along."
    )


def _unassigned(run: Run, job: Job) -> Iterator[str]:
    """Delays that are worth knowing of, although no rank can be blamed for them."""
    delays, named = run.delays[job], {one.rank for one in run.culprits[job]}
    ms: dict[int, list[float]] = defaultdict(list)
    for rank, phases in delays.worst.values():
        if rank not in named and (delay := sum(phases.values())) >= MIN_DELAY_MS:
            ms[rank].append(delay)
    total = sum(map(sum, ms.values()))
    if max(delays.steps.values(), default=0) < MIN_STEPS or total < MIN_SHARE * delays.wall_ms or not ms:
        return
    cost = f"{phrases.percent(total / delays.wall_ms)} of the time"
    rank = max(ms, key=lambda rank: sum(ms[rank]))
    if sum(sorted(ms[rank])[1 - MIN_LATE_STEPS :]) > total / 2:
        yield f"Delays take {cost}, mostly in one or two steps of rank {rank}: too few to tell from chance."
    else:
        yield f"Waiting for whichever rank is last takes {cost}, but that is no one rank more than by chance."


def _means(job: Job) -> list[RankTimes]:
    sums: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # by rank and place
    counts: Counter[int] = Counter()
    for step in job.steps():
        for rank, iteration in step.iterations.items():
            if rank in job.detailed and not step.warm_up:
                counts[rank] += 1
                for position, ms in iteration.times.items():
                    sums[rank][position] += ms
    times: dict[tuple[str, bool], dict[int, float]] = defaultdict(lambda: dict.fromkeys(sorted(counts), 0.0))
    for rank, by_place in sums.items():
        for position, ms in by_place.items():
            place = job.places[position]
            for name in [place.name] if place.waiting or not place.path else set(place.path):
                times[name, place.waiting][rank] += ms / counts[rank]
    return [RankTimes(name, waiting, ms) for (name, waiting), ms in times.items()]


def _rank_times(run: Run) -> list[RankTimes]:
    job = run.main_job
    rows = (_means(job) if job and len(job.tracks) > 1 else []) or list(_medians(run))
    blamed = {one.span for culprits in run.culprits.values() for one in culprits}
    rows.sort(key=lambda row: (-max(row.ms.values()), row.name))
    return [row for i, row in enumerate(rows) if i < _MAP_ROWS or row.name in blamed]


def _medians(run: Run) -> Iterator[RankTimes]:
    """With no steps, each name's median call stands in."""
    waits = {label.name for label in run.store.labels if label.role == Role.WAIT}
    for row in run.rows:
        gpu = {entry.rank: entry.gpu_ms.p50 for entry in row.ranks if entry.gpu_ms}
        host = {entry.rank: entry.host_ms.p50 for entry in row.ranks if entry.host_ms}
        if gpu or host:
            yield RankTimes(row.name, row.name in waits, gpu or host)
