"""Requests that wait for their turn: because too many arrive, or behind a few long ones."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import pairwise
from statistics import fmean, median

from otel_gpu._analysis.phrases import moment, number, percent
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.service.calls import MIN_CALLS, Call, Route, by_process, episodes, typical
from otel_gpu._util.text import duration

#: Random arrivals below capacity make queues too. Each pair is a length, and the share of the calls that must meet it.
_LONG_QUEUES = ((2, 0.85), (5, 0.45), (25, 0.05))


def infer_waits(calls: Sequence[Call], others: Iterable[Route]) -> str:
    """With no span for the queue, calls that end in the order of their start have waited for each other.

    Returns the name of the calls that do their work in other traces, if there are such.
    """
    pairs = [(a, b) for own in by_process(calls) for a, b in pairwise(own) if b.start < a.end]
    if not pairs or any(call.queue for call in calls):
        return ""
    alone, worker = min(call.ms for call in calls), ""
    open_ms = sum(max(call.end for call in one) - one[0].start for one in episodes(calls))
    for other in others:  # one for each request, and busy whenever a request is open
        if 0.8 < len(other.times) / len(calls) < 1.25 and 0.8 < sum(other.times) / open_ms < 1.1:
            alone, worker = min(alone, median(other.times)), other.name
    if worker or (fmean(b.end > a.end - alone / 2 for a, b in pairs) >= 0.9 and _crowds_wait(calls)):
        for own in by_process(calls):
            least = alone if worker else min(call.ms for call in own)
            for ahead, call in pairwise(sorted(own, key=lambda call: call.end)):
                call.wait = max(0, min(call.ms - least, ahead.end - call.start))
            for call in own if worker else ():
                call.queue = f"the queue for {worker}"
    else:
        for own in filter(_piles_up, by_process(calls)):
            alone = median(call.ms for call in own[: MIN_CALLS // 2])
            for call in own:
                call.wait = max(0, call.ms - alone)
    return worker


def _crowds(calls: Sequence[Call]) -> list[int]:
    """How many of one process's calls were open as each began."""
    ends = sorted(call.end for call in calls)
    return [at - bisect_right(ends, call.start) for at, call in enumerate(calls)]


def _crowds_wait(calls: Sequence[Call]) -> bool:
    """Whether calls take longer when many are ahead. Equal calls that run side by side end in order too."""
    met: list[tuple[int, float]] = []
    for own in by_process(calls):  # a replica with longer calls has more of them open, queue or not
        usual = max(1e-3, median(call.ms for call in own))
        met += zip(_crowds(own), (call.ms / usual for call in own), strict=True)
    met.sort()
    alone = max(1, bisect_left(met, (1, 0)))
    crowded = met[max(alone, len(met) * 9 // 10) :]
    return median([ms for _, ms in crowded] or [0]) >= 1.25 * median(ms for _, ms in met[: max(3, alone)])


def _piles_up(calls: Sequence[Call]) -> bool:
    """Whether ever more calls are open, and each takes far longer than at first, as when threads share a GPU."""
    crowds, fifth = _crowds(calls), len(calls) // 5
    if fifth < MIN_CALLS / 2:
        return False
    early, middle, late = (median(crowds[n * fifth :][:fifth]) for n in (0, 2, 4))
    slower = median(call.ms for call in calls[2 * fifth :]) / median(
        call.ms for call in calls[: MIN_CALLS // 2]
    )
    return late >= max(MIN_CALLS, 1.3 * middle) and middle >= 1.5 * early and slower >= 4


def overload(route: Route, calls: Sequence[Call], everyone: Iterable[Call], worker: str) -> Finding | None:
    work = fmean(call.work for call in calls)
    ahead: dict[Call, int] = {}
    for own in by_process(calls):
        served = sorted(call.start + call.wait for call in own)
        for at, call in enumerate(own):
            if call.wait >= 2 * work and call.wait > 2 * call.gpu_wait:  # a host may run ahead of its GPU
                ahead[call] = at - bisect_right(served, call.start)
    is_long = (
        sum(n >= length for n in ahead.values()) >= share * len(calls) for length, share in _LONG_QUEUES
    )
    if len(ahead) < MIN_CALLS / 2 or not any(is_long):
        return None
    worst = max(ahead, key=lambda call: call.wait)
    long = 3 * median(call.work for call in calls)
    before = (one for one in everyone if one.process == worst.process and worst.start < one.end < worst.end)
    if sum(nlargest(2, (one.work for one in before if one.work > long))) >= 0.6 * worst.wait:
        return None  # it stood behind a long call or two
    rise = [call for call in ahead if call.process == worst.process and call.start <= worst.start]
    grows = len(rise) >= MIN_CALLS and worst.wait >= 2 * median(call.wait for call in rise[: len(rise) // 5])
    usual = typical(list(ahead))
    # A queue that is bounded by refusals or deadlines stays short.
    first, last = min(call.start for call in ahead), max(call.start for call in ahead)
    lost = sum(first <= start <= last for start in (*route.failed, *route.cancelled))
    if not (grows or usual.wait >= 2.5 * work or lost >= len(ahead) / 5) or _drains(worst, calls):
        return None
    share = sum(call.wait for call in calls) / sum(call.ms for call in calls)
    summary = f"Calls of {worst.name} arrive faster than they are served"
    since = min(call.end for call in rise)
    if (grows or lost) and worst.start > rise[0].start and worst.end > since:
        own = [call for call in calls if call.process == worst.process]
        lost = sum(rise[0].start < start <= worst.start for start in (*route.failed, *route.cancelled))
        came = sum(rise[0].start < call.start <= worst.start for call in own) + lost * len(own) / len(calls)
        came /= worst.start - rise[0].start
        left = sum(since < call.end <= worst.end for call in own) / (worst.end - since)
        summary += f", {number(1000 * came)} a second against {number(1000 * left)}" * (came > left)
    summary += (
        f": {len(ahead):,} of {len(calls):,} take about {duration(usual.ms)}, {usual.ms / work:.0f} times the "
        f"{duration(work)} of their work{f' in {worker}' * bool(worker)}. {percent(share)} of all their time is "
        f"{f'in {worst.queue}' if worst.queue else 'spent behind earlier calls'}, where the wait "
        f"{'grows to' if grows else 'reaches'} {duration(worst.wait)}."
    )
    if first > route.first + (route.last - route.first) / 5:
        summary += f" That began at {moment(first)}."
    advice = "Add workers or replicas, batch the calls, or refuse new ones when the queue is long."
    span = next((name for _, name in worst.parts if name == worst.queue), worst.name)
    return Finding("overload", summary, advice, worst.trace_id, None, span, None, share)


def _drains(worst: Call, calls: Sequence[Call]) -> bool:
    """Whether its queue is one of many bursts, between which the process is mostly idle."""
    own = [call for call in calls if call.process == worst.process]
    busy = [max(call.end for call in one) - one[0].start for one in episodes(own)]
    return sum(busy) < (own[-1].end - own[0].start) / 2 and max(busy) < sum(busy) / 3


def is_burst(waits: Sequence[list[Call]], calls: Sequence[Call]) -> bool:
    """Whether those that waited came more densely than calls do in general."""
    gaps = [b.start - a.start for one in waits for a, b in pairwise(one)]
    usual = [b.start - a.start for own in by_process(calls) for a, b in pairwise(own)]
    return bool(gaps) and fmean(gaps) < fmean(usual) / 1.5


def holders(episodes: Sequence[list[Call]], calls: Sequence[Call], everyone: Iterable[Call]) -> list[Call]:
    """The unusually long calls, of any name, that most of these episodes' waiting is due to."""
    works = sorted(call.work for call in calls)
    limit = max(5 * works[len(works) // 2], 2.5 * works[len(works) * 85 // 100])
    long = sorted((call for call in everyone if call.work >= limit), key=lambda call: call.end)
    ends, found = [call.end for call in long], list[Call]()
    explained = 0.0
    for victims in episodes:
        first, last = victims[0].start, max(call.end - call.work / 2 for call in victims)
        ending = long[bisect_left(ends, first) : bisect_right(ends, last)]
        ahead = [call for call in ending if call.process == victims[0].process]
        if sum(call.work for call in ahead) >= max(call.ms - call.work for call in victims) / 2:
            found += ahead
            explained += sum(call.ms - call.work for call in victims)
    total = sum(call.ms - call.work for victims in episodes for call in victims)
    return list(dict.fromkeys(found)) if explained >= 0.75 * total else []


def is_chance(victims: Sequence[Call], calls: Sequence[Call]) -> bool:
    """Whether random arrivals make such waits: n calls are ahead about as often as one is, to the power of n."""
    work = sum(call.work**2 for call in calls) / sum(call.work for call in calls)
    waiting = fmean(call.ms > 1.1 * call.work for call in calls)
    return bool(waiting ** (median(call.ms - call.work for call in victims) / work) > 1e-4)
