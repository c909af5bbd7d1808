"""Places moments of a device's clock on the host's monotonic clock.

An event ends after the call that recorded it, after any poll that found it waiting, and before the poll
that finds it done. Each event thus bounds the offset between the two clocks. The bounds of many events are
intersected, after widening by how far the clocks can have drifted in between.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque

DRIFT = 100e-6
#: A moment is placed only if it is known this closely, and better bounds are sought past `_STALE_NS`.
TIGHT_NS = 900_000
_STALE_NS = 550_000
_NOISE_NS = 5_000
_HISTORY_STEP_NS = 1_000_000_000
#: After a run of this many attempts at better bounds, there is only one in each such time.
_ATTEMPTS, _ATTEMPT_NS = 8, 250_000_000


#: Bounds on host time less device time: a moment of the device's clock, then the lower and the upper.
_Fix = tuple[int, int, int]


def _carried(fix: _Fix, at: int) -> tuple[int, int]:
    then, low, high = fix
    slack = int(abs(at - then) * DRIFT)
    return low - slack, high + slack


class Clock:
    def __init__(self) -> None:
        #: The host time from which the clock wants a closely watched event.
        self.stale_from = 0
        self._fix: _Fix | None = None
        self._history: deque[_Fix] = deque(maxlen=8192)  # about one a second, for the starts of long spans
        self._attempts_paid_at = 0

    def note_reading(self, now: int) -> None:
        """Events have been found done. While the program keeps the GIL, we come too late however often we try."""
        if now >= self.stale_from:
            self._attempts_paid_at = max(self._attempts_paid_at, now) + _ATTEMPT_NS
            self._seek_from(self.stale_from)

    def _seek_from(self, moment: int) -> None:
        self.stale_from = max(moment, self._attempts_paid_at - _ATTEMPTS * _ATTEMPT_NS)

    def observe(self, at: int, earliest: int, latest: int) -> None:
        """Device time `at` fell between these two host times."""
        low, high = earliest - at, latest - at
        if self._fix is not None:
            then, old_low, old_high = self._fix
            slack = int(abs(at - then) * DRIFT)
            if low <= old_low - slack and high >= old_high + slack:  # as for most events: nothing new
                return
            if at >= then:
                then, new_low, new_high = at, max(low, old_low - slack), min(high, old_high + slack)
            else:
                new_low, new_high = max(low - slack, old_low), min(high + slack, old_high)
            if new_low <= new_high + _NOISE_NS:
                at, low, high = then, min(new_low, new_high), new_high
            else:  # the machine was suspended
                self._history.clear()
        self._fix = fix = at, low, high
        self._seek_from(at + low + int((_STALE_NS - (high - low)) / (2 * DRIFT)))
        if high - low <= TIGHT_NS:
            history = self._history
            if not history or at - (last := history[-1])[0] > _HISTORY_STEP_NS:
                history.append(fix)
            elif at >= last[0] and high - low < last[2] - last[1] - _NOISE_NS:
                history[-1] = fix

    def place(self, at: int, earliest: int, tolerance: int = TIGHT_NS) -> int | None:
        """The host time of device time `at`, if it is known within the tolerance.

        It is the lower bound, which is exact for an event that met an idle stream.
        """
        if self._fix is None:
            return None
        low, high = _carried(self._fix, at)
        if earliest - at > low:
            low = earliest - at
        if high - low > tolerance:
            history = self._history
            nearest = bisect_left(history, (at,))
            for index in range(max(nearest - 1, 0), min(nearest + 2, len(history))):
                other_low, other_high = _carried(history[index], at)
                low, high = max(low, other_low), min(high, other_high)
        return at + low if -_NOISE_NS <= high - low <= tolerance else None
