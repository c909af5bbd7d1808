"""Steps that take much longer than their neighbours. Stalls and a fixed interval are a finding, and the rest a note."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median, median_high

from otel_gpu._analysis import phrases
from otel_gpu._analysis.findings import pace
from otel_gpu._analysis.results import MIN_SHARE, Finding
from otel_gpu._analysis.training import clues
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._analysis.training.losses import Losses
from otel_gpu._analysis.training.survey import usual
from otel_gpu._util.text import duration

_SLOW = 1.5
_STALL, _STALL_MS = 4, 500
_MOST_CAUSES, _PERIODS_TRIED = 3, 5
#: The odds below which a period is no chance.
_CHANCE = 0.02
_ADVICE = (
    "Look at what the program does at that interval, such as logging, a synchronization or emptying a cache. Do it "
    "less often, or on another thread."
)

_ADVICE_ON_STALLS = (
    "Open the trace, and look for what holds such a step up: the allocator freeing its cache, the tuning of a kernel "
    "for a new shape, or another job on the card or the host."
)


def find(
    job: Job, losses: Losses, positions: Sequence[int], explained: Sequence[str]
) -> Iterator[Finding | str]:
    """`explained` are the losses that have findings, whose time is left out."""
    if "culprits" in losses.saved or losses.share("uneven", 2) >= MIN_SHARE:  # a finding covers them
        return
    wall = {at: losses.survey.ms[at] for at in positions if losses.survey.ms[at]}
    times = {at: ms - sum(losses.saved[key][at] for key in explained) for at, ms in wall.items()}
    usual_ms = usual(times.values()) if times else 0
    least_ms = max(_SLOW * usual_ms, usual_ms + pace.MIN_RISE_MS)
    lost = {at: ms - usual_ms for at, ms in times.items() if ms > least_ms}
    others, much_ms = sorted(times.keys() - lost), MIN_SHARE * sum(wall.values())
    for _ in range(_MOST_CAUSES):
        if not lost or sum(lost.values()) < much_ms:
            return
        period, slow = _regular(lost, positions)
        if sum(lost[at] for at in slow) < much_ms:
            stalls = [at for at, ms in lost.items() if _is_stall(ms, usual_ms)]
            period, slow = 0, stalls if sum(lost[at] for at in stalls) >= much_ms else list(lost)
        own = {at: lost.pop(at) for at in slow}
        yield from _describe(job, losses, own, others, period, usual_ms, wall)


def _describe(
    job: Job,
    losses: Losses,
    lost: Mapping[int, float],
    others: Sequence[int],
    period: int,
    usual_ms: float,
    wall: Mapping[int, float],
) -> Iterator[Finding | str]:
    """Only a note if they may have more to do, or a busy host may have paused them."""
    ranks, slow = clues.spread(sorted(job.detailed), 8), sorted(lost)
    contrast, first = pace.contrast_of(job, ranks, slow, others), job.step(slow[0])
    if not (contrast and first and (worst := job.step(max(slow, key=lost.__getitem__)))):
        return
    span, extra_ms = clues.span(job.places, contrast, lambda place: not place.waiting or not ranks[1:])
    cause, clause = clues.other_cause(contrast, rise_ms := median(lost.values()))
    sampled = job.iterations(ranks, clues.spread(slow))
    function = clues.function(span, sampled, job.iterations(ranks, others[:200]))
    share = sum(lost.values()) / sum(wall.values())
    summary = (
        f"take up to {duration(usual_ms + lost[worst.position])} (step {worst.record.number}) in place of "
        f"{duration(usual_ms)}, which is {phrases.percent(share)} of the time. The most extra work is "
        f"{pace.where_in(span)}{f', in {function}' * bool(function)}.{f' A slow one {clause}.' * bool(clause)}"
    )
    usual_places = (job.places[at] for one in contrast[0][1] for at in one.times)
    is_usual_work = any(place.name == span and place.category == "compute" for place in usual_places)
    is_loss = is_usual_work and not cause and extra_ms > rise_ms / 2 and not job.sampled
    if period:
        summary, advice = f"Slow steps come every {period:,} steps, and {summary}", _ADVICE
    else:
        summary, advice = f"Slow steps, {len(slow):,} of {len(wall):,}, {summary}", _ADVICE_ON_STALLS
        apart = sum(later > at + 1 for at, later in pairwise(slow))
        is_loss &= apart >= 2 and all(_is_stall(ms, usual_ms) for ms in lost.values())
    if is_loss and losses.survey.overlapped.isdisjoint(slow):
        trace_id, number = worst.record.trace_id, first.record.number
        yield Finding("slowdown", summary, advice, trace_id, None, span, number, share)
    else:
        yield summary


def _is_stall(lost_ms: float, usual_ms: float) -> bool:
    """Far longer than a large input makes a step, or a busy host."""
    return lost_ms >= max(_STALL_MS, _STALL * usual_ms)


def _regular(lost: Mapping[int, float], positions: Sequence[int]) -> tuple[int, list[int]]:
    """The period that loses the most time, and the slow steps that keep to it; or 0 and none."""
    lengths = Counter[int]()  # of each stretch of slow steps, by its first
    start = 0
    for before, at in pairwise([-2, *lost]):
        lengths[start := start if at == before + 1 else at] += 1
    starts = list(lengths)
    gaps = Counter(later - at for i, at in enumerate(starts) for later in starts[i + 1 : i + 4])
    found: list[tuple[int, list[int]]] = []
    for period, _ in sorted(gaps.most_common(_PERIODS_TRIED)):
        in_phase: dict[int, list[int]] = defaultdict(list)
        for at in starts:
            in_phase[at % period].append(at)
        slow: list[int] = []
        for same in (one for one in in_phase.values() if _is_no_chance(one, period, len(starts), positions)):
            usual_length = median_high(lengths[at] for at in same)
            slow += (at + later for at in same for later in range(min(lengths[at], usual_length)))
        found.append((period, slow))
    if period := _rough_period(starts):
        found.insert(0, (period, list(lost)))
    return max(found, key=lambda one: round(sum(lost[at] for at in one[1]), 3), default=(0, []))


def _rough_period(starts: Sequence[int]) -> int:
    """Their usual gap, if nearly all are within 5% of it, as for work that is done every so many seconds; or 0."""
    gaps = [later - at for at, later in pairwise(starts)]
    period = median_high(gaps or [0])
    regular = sum(abs(gap - period) <= period // 20 for gap in gaps)
    if not gaps or regular < 0.75 * len(gaps):
        return 0
    return period if ((period // 20 * 2 + 1) / period) ** (regular - 1) < _CHANCE else 0


def _is_no_chance(same: Sequence[int], period: int, starts: int, positions: Sequence[int]) -> bool:
    """Whether these keep to the period until the end, too well for so many `starts` at random."""
    hits, due = len(same) - 1, (positions[-1] - same[0]) // period
    if hits < max(3, 0.8 * due):
        return False
    tries, rate = starts * _PERIODS_TRIED * math.comb(due, hits), (starts - hits) / (len(positions) - hits)
    return math.log(tries) + hits * math.log(rate) < math.log(_CHANCE)
