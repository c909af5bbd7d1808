"""Names the ranks that hold the others up, and shows each rank's work and waiting."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.findings import balance, pace
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE, Finding, RankMap, RankTimes, Result, Section, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.store import Role
from otel_gpu._analysis.training.culprits import Culprit
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job
from otel_gpu._analysis.training.places import BETWEEN_STEPS
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_MAP_ROWS = 60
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
        everyone = [(job, one) for job, losses in run.losses.items() for one in losses.culprits]
        steps = {job: losses.steps_compared for job, losses in run.losses.items()}
        stragglers = [
            Straggler(
                rank,
                one.span,
                round(one.delay_ms, 3),
                round(one.span_excess_ms, 3),
                one.late_steps,
                steps[job],
                job.run_id or None,
            )
            for job, one in sorted(everyone, key=lambda pair: (-pair[1].delay_ms, pair[1].ranks))
            for rank in one.ranks
        ]
        compared = {rank for job in run.jobs if steps[job] >= MIN_STEPS for rank in run.losses[job].compared}
        json = {"stragglers": stragglers, "ranks_compared": len(compared)}
        ranks = {rank for rank, _ in run.store.processes if rank is not None}
        # An engine's ranks are compared by their own analysis.
        if len(ranks) < 2 or (
            not run.jobs and any(one.span_role == names.ENGINE_ROLE for one in run.store.labels)
        ):
            return Result(json=json)
        findings = [
            replace(finding, summary=run.which(job) + finding.summary)
            for job, losses in run.losses.items()
            for finding in (
                *(_finding(one, steps[job]) for one in losses.culprits if one.costly),
                *balance.findings(job, losses),
            )
        ]
        notes = [run.which(job) + _sentence(one, steps[job]) for job, one in everyone if not one.costly][:8]
        if compared and not everyone:
            notes.append(
                f"No straggler: none of {len(compared):,} ranks keeps the others waiting consistently."
            )
        for job, losses in run.losses.items():
            if losses.share("uneven") >= MIN_SHARE and all(one.kind != "uneven_work" for one in findings):
                notes.append(
                    f"{run.which(job)}Waiting for whichever rank is last takes "
                    f"{phrases.percent(losses.share('uneven'))} of the time, but mostly in one or two steps or "
                    "for a CPU core, as on any busy host."
                )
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
        elif not compared and any(losses.steps_compared for losses in run.losses.values()):
            yield f"Stragglers cannot be told from fewer than {MIN_STEPS} steps."
        elif not compared and not any(losses.survey.overlapped for losses in run.losses.values()):
            yield (
                f"Stragglers cannot be told: that takes {MIN_STEPS} steps in which two ranks have a "
                "gradient_wait or collective span. `otel-gpu run`, or otel_gpu.step() with "
                "otel_gpu.instrument(), makes those."
            )
        elif compared and (left_out := len(ranks - compared)):
            yield f"{counted(left_out, 'rank')} exported no waits and could not be judged (see OTEL_GPU_RANKS)."
        if any(len(losses.compared) > len(job.compared) for job, losses in run.losses.items()):
            yield (
                "Ranks outside OTEL_GPU_RANKS are judged for stragglers only. Uneven work, heavy stages and "
                "slow transfers take their spans."
            )
        if self._untraced_collectives:
            yield (
                "This torch does not show every collective, so some waiting counts as work, and a straggler "
                "can be missed. A newer torch shows them all."
            )


def _finding(culprit: Culprit, steps: int) -> Finding:
    record = culprit.example.record
    text = _sentence(culprit, steps), _advice(culprit)
    return Finding(
        culprit.kind,
        *text,
        record.trace_id,
        sorted(culprit.ranks),
        culprit.span,
        record.number,
        culprit.share,
    )


def _sentence(culprit: Culprit, steps: int) -> str:
    several, share = bool(culprit.ranks[1:]), f"{phrases.percent(culprit.share)} of the time"
    when = f"in {culprit.late_steps:,} of {steps:,} steps"
    if culprit.lasting:
        when, share = (
            f"in {counted(culprit.late_steps, 'step')} since step {culprit.first_step}",
            f"{share} since",
        )
    elif culprit.late_steps == 1:
        when = f"in step {culprit.first_step}"
    elif culprit.last_step - culprit.first_step < 0.75 * steps:
        when += f", from step {culprit.first_step} to {culprit.last_step}"
    where = pace.where_in(culprit.span)
    if culprit.function:
        where = f"{'between steps, ' * (culprit.span == BETWEEN_STEPS)}in {culprit.function}"
    why = f", on a GPU that is throttled ({culprit.throttled})" if culprit.throttled else ""
    if culprit.category == "evaluation":
        why += ". It evaluates alone while the others wait" * culprit.alone
    elif culprit.cause[1]:
        why += f". {f'Rank {culprit.ranks[0]}' if several else 'It'} {culprit.cause[1]}"
    return (
        f"{phrases.ranks(culprit.ranks).capitalize()} {'hold' if several else 'holds'} the others up by "
        f"{duration(culprit.delay_ms)} {when} ({share}), working {duration(culprit.span_excess_ms)} longer "
        f"{where}{why}."
    )


def _advice(culprit: Culprit) -> str:
    if culprit.kind != "straggler":
        return ADVICE[culprit.kind]
    if culprit.category == "evaluation":
        return "Share the evaluation evenly among all ranks, with a DistributedSampler, or run it in another job."
    if culprit.cause[0]:
        return ADVICE[culprit.cause[0]]
    if culprit.category == "data":
        return ADVICE["shard"]
    if culprit.function:
        return ADVICE["function"]
    if culprit.span in (BETWEEN_STEPS, culprit.example.name):
        return "Look for what only this rank does there, such as logging. Move it to a thread, or do it less often."
    return (
        "Run this rank on another GPU or host, and see whether the delay moves along. If it does not, compare its "
        "inputs and its share of the model with the others'."
    )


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
    blamed = {one.span for losses in run.losses.values() for one in losses.culprits}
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
