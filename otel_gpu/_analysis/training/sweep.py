"""Divides one iteration's time among its places, and notes where it met other ranks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from otel_gpu._analysis.store import Records, Role
from otel_gpu._analysis.training.gpu_clock import Placed, is_beside
from otel_gpu._analysis.training.places import BETWEEN_STEPS, LOADER_START, Places
from otel_gpu._model import names

#: The work by place until a call that involves other ranks; that call's label, number and place; and the wait.
Leg = tuple[dict[int, float], int, int, int, float]
_CLOSES, _TAKES_NO_TIME, _OPENS = range(3)
_WAITS = (Role.WAIT, Role.FOLDED)
_PAUSES = (names.GC_ROLE, names.COMPILE_ROLE, names.DATA_ROLE)


class Iteration(NamedTuple):
    ms: float
    #: Whether the time before the step is in it. Not for the first step, or if sampling dropped the previous.
    whole: bool
    #: By place, without the places inside it. They add up to `ms`.
    times: dict[int, float]
    #: The same in order. The last leg has no call, so its label is -1.
    legs: list[Leg]
    work_ms: float
    tokens: float  # 0 when unknown, as is the next
    core_wait_ms: float
    throttled: str
    #: By span name: the host's time in collections, compiles and fetches, even if queued GPU work hid it.
    paused: dict[str, float]
    #: By group: the bytes that it put in.
    sent: dict[str, float]
    #: By span name and frame: the time that Python's samples stand for.
    frames: dict[tuple[str, str], float]
    elements: float  # of the outermost modules' inputs
    overlapped: bool
    #: The least by which the host was ahead of its GPU. NaN if that, and so the place of its waits, is unknown.
    lead_ms: float


class Waits:
    """What all of a process's waits say about each."""

    def __init__(self, records: Records, main_stream: tuple[str, str], steps: int, steady: range) -> None:
        """`steady` is the time without the start, and without the end, whose last waits may be lost."""
        self.any = False
        #: The ranks that it sends to or receives from.
        self.neighbours: set[int] = set()
        #: Set if waits are not seen: their device is not timed, or a stream sits them out with no span.
        self.blind: Literal["untimed", "captured", "hidden"] | None = None
        awaited: set[tuple[str, int]] = set()
        backward_passes: set[int] = set()  # `gradient_wait` stands for all collectives in its parent
        beside: list[tuple[str, int, int]] = []
        unnumbered = 0
        for record in map(records.__getitem__, records.notable):
            label = records.labels[record.label]
            if label.untimed or label.captured:
                self.blind = "untimed" if label.untimed else "captured"
            self.any |= label.role in _WAITS
            if label.pairwise:
                if label.peer is not None and record.start in steady:
                    self.neighbours.add(label.peer)
            elif label.role == Role.LAUNCH or (label.role == Role.WAIT and is_beside(label, main_stream)):
                if (
                    label.stream[0]
                    and label.operation != "wait"
                    and record.number >= 0
                    and record.start in steady
                ):
                    beside.append((label.group, record.number, record.parent))
            elif label.role == Role.WAIT:
                awaited.add((label.group, record.number))
                unnumbered += label.operation == "wait" and record.number < 0
                if label.name == names.GRADIENT_WAIT_SPAN:
                    backward_passes.add(record.parent)
        counts = Counter((one[0], one[:2] in awaited) for one in beside if one[2] not in backward_passes)
        # One in each step may be a metric, for which only the host waits.
        if any(counts[group, False] > max(counts[group, True], steps) + unnumbered for group, _ in counts):
            self.blind = self.blind or "hidden"


def sweep(
    records: Records,
    places: Places,
    spans: Sequence[Placed],
    step: Placed,
    start: float,
    end: float,
    whole: bool,
) -> Iteration:
    """Gives each moment to one place: a wait if any is open, or else the innermost span."""
    times: dict[int, float] = defaultdict(float)
    legs: list[Leg] = []
    work: dict[int, float] = {}  # in this leg
    working: list[int] = []
    waiting: dict[int, float] = {}  # with how long each has been the innermost
    where, events = _events(places, spans, step, start, end)
    folded: dict[int, list[int]] = defaultdict(list)  # by the id of their parent
    for index, span in enumerate(spans):
        if span.label.role == Role.FOLDED and not span.on_side_stream:
            folded[span.record.parent].append(index)

    def call(index: int, wait_ms: float) -> None:
        record = spans[index].record
        legs.append((work.copy(), record.label, record.number, where[index], wait_ms))
        work.clear()
        times[where[index]] += wait_ms

    now = start
    for moment, change, index in events:
        if moment > now:
            ms, now = moment - now, moment
            if waiting:
                waiting[max(waiting)] += ms
            else:
                place = where[max(working)] if working else Places.BETWEEN
                times[place] += ms
                work[place] = work.get(place, 0) + ms
        span = spans[index]
        role = span.label.role
        if role == Role.WAIT:
            if change == _OPENS:
                waiting[index] = 0
            else:
                call(index, waiting.pop(index, 0))
        elif change == _CLOSES:
            working.remove(index)
            # When each of the folded waits happened is unknown, so they count as one at their parent's end.
            for each in folded.get(span.record.id, ()):
                ms = _take(
                    where[index], spans[each].record.ms, chain([work], (leg[0] for leg in reversed(legs)))
                )
                times[where[index]] -= ms
                call(each, ms)
        else:
            if change == _OPENS:
                working.append(index)
            if role == Role.LAUNCH:
                call(index, 0)
    legs.append((work, -1, -1, -1, 0))
    work_ms = end - start - sum(leg[-1] for leg in legs)
    own = end - start, whole, dict(times), legs, work_ms, step.record.size, step.record.core_wait_ms
    return Iteration._make(own + _clues(records, spans, step))


def _take(place: int, ms: float, works: Iterable[dict[int, float]]) -> float:
    """Takes up to so much from the work in a place, and gives how much there was."""
    left = ms
    for work in works:
        if place in work:
            work[place], left = max(0, work[place] - left), max(0, left - work[place])
        if not left:
            break
    return ms - left


def _clues(
    records: Records, spans: Sequence[Placed], step: Placed
) -> tuple[str, dict[str, float], dict[str, float], dict[tuple[str, str], float], float, bool, float]:
    """The fields of an iteration from `throttled` on."""
    paused: dict[str, float] = {}
    sent: dict[str, float] = {}
    frames: dict[tuple[str, str], float] = {}
    leads: list[float] = []
    throttled, elements, overlapped = step.label.throttled, 0.0, False
    for span in spans:
        record, label = span.record, span.label
        throttled, overlapped = throttled or label.throttled, overlapped or label.overlapped
        if label.role != Role.FOLDED and not math.isnan(record.gpu_ms):
            leads.append(record.queue_ms)
        if label.operation:
            sent[label.group] = sent.get(label.group, 0) + record.size
        elif label.span_role in _PAUSES:
            paused[label.name] = paused.get(label.name, 0) + record.host_ms
        elif record.parent == step.record.id:
            elements += record.size
        for frame, ms, before_ms in records.samples.get(record.id, ()):
            for key, part in ((label.name, frame), ms - before_ms), ((BETWEEN_STEPS, frame), before_ms):
                frames[key] = frames.get(key, 0) + part
    lead_ms = math.nan if any(map(math.isnan, leads)) else min(leads, default=0)
    return throttled, paused, sent, frames, elements, overlapped, lead_ms


def _events(
    places: Places, spans: Sequence[Placed], step: Placed, start: float, end: float
) -> tuple[list[int], list[tuple[float, int, int]]]:
    """Each span's place, and the moments at which spans open and close."""
    own = places.step(step.label.name)
    by_id = {step.record.id: own}
    where: list[int] = []
    events: list[tuple[float, int, int]] = []
    for index, span in enumerate(spans):
        record, label = span.record, span.label
        place = by_id.get(record.parent, own if record.trace == step.record.trace else Places.BETWEEN)
        if span is step:
            place = own
        elif label.role != Role.LAUNCH:
            role = LOADER_START if label.starts_loader else label.span_role
            place = places.under(place, label.name, role, label.role in _WAITS)
        by_id[record.id] = place
        where.append(place)
        if not span.on_side_stream and label.role != Role.FOLDED:
            opens = span.start if span.start > start else start
            closes = span.end if span.end < end else end
            if opens < closes:
                events += (opens, _OPENS, index), (closes, _CLOSES, index)
            else:
                events.append((min(opens, end), _TAKES_NO_TIME, index))
    return where, sorted(events)
