"""A training job that has turned slower on all ranks, for good or at times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import attrgetter, sub
from statistics import median

from otel_gpu._analysis import onset, phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.results import MIN_SHARE, Finding
from otel_gpu._analysis.training import clues
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job
from otel_gpu._analysis.training.losses import MIN_CORE_SHARE, Losses
from otel_gpu._analysis.training.places import BETWEEN_STEPS
from otel_gpu._analysis.training.sweep import Iteration
from otel_gpu._util.text import duration

#: A host's own load moves a short step by this much.
MIN_RISE_MS = 3.0
_ADVICE = (
    "Look at what changed then, in the program or on its hosts: a schedule, the data, something that grows with "
    "each step, another job, or the cards' clocks."
)


def findings(
    job: Job, losses: Losses, positions: Sequence[int], explained: Sequence[str]
) -> Iterator[Finding | str]:
    """`explained` are the losses that have findings, which cover a slow stretch that has passed.

    Steps that take longer only in proportion to their input get a note.
    """
    survey = losses.survey
    positions = [at for at in positions if survey.ms[at] and at not in survey.overlapped]
    for keys in ["culprits"], ["culprits", *explained]:
        saved = [losses.saved[key] for key in keys if key in losses.saved]
        times = [
            max(survey.ms[at], survey.busiest_ms[at]) - sum(each[at] for each in saved) for at in positions
        ]
        if not (found := onset.find(times)) or found.end == len(times):
            break
    if not found or found.end - found.start < MIN_STEPS:  # it takes as many to tell a straggler
        return
    before, after = positions[: found.start] or positions[:1], positions[found.start : found.end]
    # A start that was as slow shows that the level moves anyway.
    level_ms = found.before if found.gradual else max(found.before, median(times[: found.start]))
    lasting = found.end == len(times)
    latest_ms = (
        median(times[-max(MIN_STEPS, len(after) // 3) :]) * lasting
    )  # noise can hide that it still rises
    if (rise_ms := max(found.after, latest_ms) - level_ms) < MIN_RISE_MS:
        return
    was_ms = level_ms + median(sum(each[at] for each in saved) for at in before)
    lost_ms = sum(ms - level_ms for ms in times[found.start : found.end])
    share = rise_ms / (was_ms + rise_ms) if lasting else min(lost_ms, rise_ms * len(after)) / survey.wall_ms
    slow = after[-max(3, len(after) // 8) :] if found.gradual else after
    blamed = {rank for one in losses.culprits for rank in one.ranks}
    ranks = clues.spread(sorted(job.detailed - blamed or job.detailed), 4)
    contrast = contrast_of(job, ranks, slow, before) if share >= MIN_SHARE else []
    first, last = job.step(after[0]), job.step(after[-1])
    if not (contrast and first and last):
        return
    span, extra_ms = clues.span(job.places, contrast, lambda _: True)
    where = where_in(span)
    if span in (BETWEEN_STEPS, first.name):
        function = clues.function(span, job.iterations(ranks, slow), job.iterations(ranks, before))
        where += f", in {function}" * bool(function)
    cause, clause = clues.other_cause(contrast, rise_ms)
    on_cores = sub(*clues.levels(contrast, lambda one: one.core_wait_ms)) / rise_ms
    if share < MIN_CORE_SHARE and (cause == "core" or share * (1 - on_cores) < MIN_SHARE):
        return
    if throttled := clues.throttled(contrast):
        cause, clause = "throttled", f"runs on a GPU that is throttled ({throttled})"
    start, was, now = first.record.number, duration(was_ms), duration(was_ms + rise_ms)
    when = f"From step {start} on" if lasting else f"From step {start} to {last.record.number}"
    change = f"grows gradually from {was} to {now}" if found.gradual else f"takes {now} in place of {was}"
    summary = (
        f"{when}, an iteration {change} ({phrases.percent(share)} of the time{' now' * lasting}), with "
        f"{duration(extra_ms)} more {where}.{f' It {clause}.' * bool(clause)}"
    )
    sizes = (clues.levels(contrast, attrgetter(key)) for key in clues.SIZES)
    if cause == "size" and any(
        usual and (1 - MIN_SHARE) * (1 + rise_ms / was_ms) <= more / usual for more, usual in sizes
    ):
        yield summary
        return
    advice = ADVICE[cause] if cause in ("core", "throttled") else _ADVICE
    yield Finding("slowdown", summary, advice, first.record.trace_id, None, span, start, min(1, share))


def contrast_of(job: Job, ranks: Sequence[int], slow: Sequence[int], others: Sequence[int]) -> clues.Contrast:
    contrast: list[tuple[Iteration, Sequence[Iteration]]] = []
    for rank in ranks:
        compared = list(job.iterations([rank], clues.spread(others, 9)))
        contrast += [(one, compared) for one in job.iterations([rank], clues.spread(slow, 15))]
    return contrast


def where_in(span: str) -> str:
    return "between steps" if span == BETWEEN_STEPS else f"in {span}"
