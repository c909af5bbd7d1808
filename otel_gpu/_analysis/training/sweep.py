"""Divides one iteration's time among its places, and notes where it met other ranks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from otel_gpu._analysis.store import Records, Role
from otel_gpu._analysis.training.gpu_clock import TOLERANCE_MS, Placed, is_beside
from otel_gpu._analysis.training.places import Places
from otel_gpu._model import names

#: Of a collective: its name if it has no number in its group, and that number or else its turn.
Key = tuple[str, int]
Meetings = dict[tuple[str, str], dict[Key, tuple[float, float]]]
_CLOSES, _TAKES_NO_TIME, _OPENS = range(3)
_WAITS = (Role.WAIT, Role.FOLDED)
_PAUSES = (names.GC_ROLE, names.COMPILE_ROLE, names.DATA_ROLE)


class Iteration(NamedTuple):
    ms: float
    #: Whether the time before the step is in it. Not for the first step, or if sampling dropped the previous.
    whole: bool
    #: By place, without the places inside it. They add up to `ms`.
    times: dict[int, float]
    #: The part of `times` that nobody waited for, since the process went on to wait for a peer anyway.
    spare: dict[int, float]
    #: By group, for each collective: how long the process had worked in this iteration, and then waited.
    meetings: Meetings
    work_ms: float
    has_waits: bool
    throttled: str
    #: By span name: the host's time in collections, compiles and fetches, even if queued GPU work hid it.
    paused: dict[str, float]


class Waits:
    """What all of a process's waits say about each."""

    def __init__(self, records: Records, main_stream: tuple[str, str], steps: int, steady: range) -> None:
        """`steady` is the time without the start, and without the end, whose last waits may be lost."""
        #: By the label of a wait for a peer: its time when the peer was there first.
        self.shortest: dict[int, float] = {}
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
            if label.pairwise:
                if label.role == Role.WAIT:
                    self.shortest[record.label] = min(record.ms, self.shortest.get(record.label, math.inf))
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


class Sweep:
    """Gives each moment of an iteration to one place: a wait if any is open, or else the innermost span."""

    def __init__(self, places: Places, waits: Waits) -> None:
        self._places, self._shortest = places, waits.shortest
        # The work since the last exchange with other ranks: where to note it as spare, its place and time.
        self._stretch: list[tuple[dict[int, float], int, float]] = []

    def run(self, spans: Sequence[Placed], step: Placed, start: float, end: float, whole: bool) -> Iteration:
        times: dict[int, float] = defaultdict(float)
        spare: dict[int, float] = {}
        meetings: Meetings = {}
        working: list[int] = []
        waiting: list[int] = []
        where, events = self._events(spans, step, start, end)
        self._stretch = self._stretch[-64:] if whole else []
        folded: dict[int, list[int]] = {}  # by the id of their parent
        paused: dict[str, float] = {}
        has_waits, throttled = False, step.label.throttled
        for index, span in enumerate(spans):
            label = span.label
            throttled = throttled or label.throttled
            if label.role:
                has_waits |= label.role in _WAITS
                if label.role == Role.FOLDED and not span.on_side_stream:
                    folded.setdefault(span.record.parent, []).append(index)
            elif label.span_role in _PAUSES:
                paused[label.name] = paused.get(label.name, 0) + span.record.host_ms
        now, work_ms = start, 0.0
        for moment, change, index in events:
            if moment > now:
                ms, now = moment - now, moment
                place = where[max(waiting or working)] if waiting or working else Places.BETWEEN
                times[place] += ms
                if not waiting:
                    work_ms += ms
                    if self._shortest:
                        self._stretch.append((spare, place, ms))
            span = spans[index]
            role = span.label.role
            if change == _CLOSES:
                (waiting if role == Role.WAIT else working).remove(index)
                # When each of the folded waits happened is unknown, so they count as one at their parent's end.
                if inside := folded and folded.get(span.record.id):
                    work_ms -= sum(
                        self._unfold(times, where[index], where[i], spans[i].record.ms) for i in inside
                    )
                    for each in inside:
                        _meet(meetings, spans[each], work_ms, spans[each].record.ms)
                continue
            if change == _OPENS:
                (waiting if role == Role.WAIT else working).append(index)
            if role == Role.WAIT:
                _meet(meetings, span, work_ms, span.end - span.start)
                self._exchange(span)
            elif role == Role.LAUNCH and "recv" not in span.label.operation:
                self._stretch.clear()
        if end > now:
            times[Places.BETWEEN] += end - now
            work_ms += end - now
        return Iteration(
            end - start, whole, dict(times), spare, meetings, work_ms, has_waits, throttled, paused
        )

    def _events(
        self, spans: Sequence[Placed], step: Placed, start: float, end: float
    ) -> tuple[list[int], list[tuple[float, int, int]]]:
        """Each span's place, and the moments at which spans open and close."""
        own = self._places.step(step.label.name)
        by_id = {step.record.id: own}
        where: list[int] = []
        events: list[tuple[float, int, int]] = []
        for index, span in enumerate(spans):
            record, label = span.record, span.label
            place = by_id.get(record.parent, own if record.trace == step.record.trace else Places.BETWEEN)
            if span is step:
                place = own
            elif label.role != Role.LAUNCH:
                place = self._places.under(place, label.name, label.span_role, label.role in _WAITS)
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

    def _exchange(self, wait: Placed) -> None:
        if wait.label.pairwise:
            early_ms = wait.record.ms - self._shortest[wait.record.label]
            if early_ms > max(TOLERANCE_MS, sum(ms for _, _, ms in self._stretch) / 10):
                for spare, place, ms in self._stretch:
                    spare[place] = spare.get(place, 0.0) + ms
        self._stretch.clear()

    def _unfold(self, times: dict[int, float], parent: int, wait: int, ms: float) -> float:
        """Takes a sum of waits out of the time of the span that they were in."""
        ms = min(ms, times[parent])
        times[parent] -= ms
        times[wait] += ms
        return ms


def _meet(meetings: Meetings, wait: Placed, work_ms: float, wait_ms: float) -> None:
    if not (label := wait.label).pairwise:
        group, number = meetings.setdefault((label.group, label.group_ranks), {}), wait.record.number
        key = (
            (label.name, len(group))
            if number < 0
            else (label.name if label.role == Role.FOLDED else "", number)
        )
        worked, before = group.get(key, (work_ms, 0.0))
        group[key] = worked, before + wait_ms
