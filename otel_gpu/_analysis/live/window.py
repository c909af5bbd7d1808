"""The latest calls of each process, in whole steps or requests, and its records however old."""

from __future__ import annotations

import copy
import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from statistics import median_low

from otel_gpu._analysis.model import STATUS_ROLES, Span
from otel_gpu._model import names

#: The window has this many spans, or more for so many steps or for all that is new, but not more than the most.
USUAL_SPANS, _STEPS, MOST_SPANS = 20_000, 12, 200_000
#: Down to a tenth of the usual spans it holds no more than this time, so that a small job's findings clear too.
_USUAL_NS = 120 * 10**9
_REPORTS = 20
_ROUTINE = (names.PROCESS_START_SPAN, names.PROCESS_HEARTBEAT_SPAN)


class Recent:
    """What is kept of one process. Times are on its own clock."""

    def __init__(self) -> None:
        self.calls: dict[int, Span] = {}
        self.status: dict[object, list[Span]] = defaultdict(list)
        self.floor, self.last_call, self.start, self.end = 0, 0, 2**63, 0
        self.read_at = 0.0  # when its last call came, on our clock

    def __iter__(self) -> Iterator[Span]:
        return chain(self.calls.values(), self._records())

    def _records(self) -> Iterator[Span]:
        """A stall that was passed says nothing without the calls that ended it."""
        return (one for one in chain(*self.status.values()) if not one.is_stall or one.end > self.floor)

    @property
    def latest(self) -> Span:
        """The call that came last, if it has any."""
        return next(reversed(self.calls.values()))

    @property
    def is_untroubled(self) -> bool:
        return all(one.name in _ROUTINE and not one.failed for one in self._records())

    def since(self, moment: int) -> Recent:
        """The calls from about then on. No step or request is parted, and the last step stays."""
        calls, later = sorted(self.calls.values(), key=lambda span: span.start), copy.copy(self)
        steps = [span.end for span in calls if span.role == names.STEP_ROLE]
        if steps and calls[0].start < moment <= steps[-1]:
            moment = next((end for end in steps[:-1] if end >= moment), steps[-2] if steps[1:] else 0)
        gone = {span.id for span in calls if not _is_after(span, moment) and span.end < self.last_call}
        gone.update(span.id for span in calls if span.parent in gone)
        later.calls = {key: span for key, span in self.calls.items() if span.id not in gone}
        later.floor = max(self.floor, moment) if gone else self.floor
        return later

    def half(self, later: bool) -> Iterable[Span]:
        middle = median_low([span.end for span in self.calls.values()] or [0])
        return self.since(middle) if later else (span for span in self if span.end <= middle)


def _is_after(span: Span, moment: int) -> bool:
    """A call that times out can be longer than the window."""
    return (span.end if span.failed else span.start) >= moment


class Window:
    def __init__(self, service: str | None) -> None:
        self.processes: dict[tuple[str, ...], Recent] = defaultdict(Recent)
        self._service, self._size, self._fresh, self._earliest = service, 0, 0, 2**63

    def add(self, spans: Iterable[Span], is_cut: bool) -> None:
        """After a cut, the first step or request of each process may lack some parts, and goes."""
        firsts: dict[tuple[str, ...], tuple[bool, int]] = {}
        for span in spans:
            wanted = (span.ours or span.is_server) and self._service in (None, span.process.service)
            if not wanted or span.end < span.start or span.is_timeline:
                continue
            recent = self.processes[name := span.process[:4]]  # a fault file has no version
            recent.start, recent.end = min(recent.start, span.start), max(recent.end, span.end)
            if span.role in STATUS_ROLES:  # a process's last record of a kind has all that earlier ones have
                kept = recent.status[span.name, span.failed, names.NATIVE_THREAD in span.attributes]
                kept[:] = sorted({one.id: one for one in (*kept, span)}.values(), key=lambda one: one.end)
                del kept[: -1 if span.role == names.PROCESS_ROLE else -_REPORTS]
            elif span.id ^ span.start not in recent.calls and _is_after(span, recent.floor):
                recent.calls[span.id ^ span.start], recent.last_call = span, max(recent.last_call, span.end)
                recent.read_at = time.time()
                self._fresh, self._earliest = self._fresh + 1, min(self._earliest, span.end)
                if is_cut:  # a step's end is preferred, and step 0 has nothing before it
                    first = span.role != names.STEP_ROLE, span.end * (span.amount(names.STEP) != 0)
                    firsts[name] = min(first, firsts.get(name, first))
                if self._size + self._fresh > 1.25 * MOST_SPANS:
                    self.trim()
        self.processes |= {name: self.processes[name].since(end) for name, (_, end) in firsts.items()}

    def trim(self) -> int:
        """All keep as long a time, up to their own last call. Gives the earliest end among the calls that were new."""
        everyone = self.processes.values()
        ages = sorted(one.last_call - span.end for one in everyone for span in one.calls.values())
        counts = [sum(span.role == names.STEP_ROLE for span in one.calls.values()) for one in everyone]
        for_steps = len(ages) * _STEPS * sum(map(bool, counts)) // (sum(counts) or 1)
        usual = min(USUAL_SPANS, max(USUAL_SPANS // 10, bisect(ages, _USUAL_NS)))
        if len(ages) > (most := min(MOST_SPANS, max(usual, for_steps, self._fresh * 5 // 4))):
            for name, one in self.processes.items():
                self.processes[name] = one.since(one.last_call - ages[most])
        self._size, self._fresh = sum(len(one.calls) for one in everyone), 0
        earliest, self._earliest = self._earliest, 2**63
        return earliest
