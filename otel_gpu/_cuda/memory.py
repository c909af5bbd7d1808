"""Peak memory for any number of open spans, from PyTorch's one peak counter per device.

A span's start resets the counter. What that erases is kept here twice: for the spans that are open, and
for the program, whose own readings must stay as they would be untraced.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import gt, itemgetter
from typing import Any

Stats = dict[Any, Any]
Reader = Callable[[int], Stats]
#: The counter's peak, the bytes in use, the bytes reserved, and how often the allocator has had to try again.
Reading = tuple[int, int, int, int]
_POOLS = "reserved_bytes_by_private_pools"
_peak = itemgetter("peak")


def _counters(stats: Stats, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Stats]]:
    """Every counter that has a peak, with its path."""
    for key, value in stats.items():
        if isinstance(value, dict):
            if "peak" in value:
                yield (*path, key), value
            else:
                yield from _counters(value, (*path, key))


def pooled_bytes(stats: Stats) -> int | None:
    """Those reserved for CUDA graphs and other private pools, which are never given back as cache is."""
    return sum(pool["all"]["current"] for pool in stats[_POOLS].values()) if _POOLS in stats else None


def plain_counters(stats: Stats) -> list[tuple[tuple[Any, ...], Stats]]:
    """Those that every device has: a graph's pool comes and goes."""
    return [(path, counter) for path, counter in _counters(stats) if path[0] != _POOLS]


def restore(stats: Stats, erased: Mapping[tuple[Any, ...], int]) -> None:
    for path, counter in _counters(stats):
        counter["peak"] = max(counter["peak"], erased.get(path, 0))


class Peaks:
    """The highest value since each of many marks, at a cost that does not grow with their number."""

    def __init__(self) -> None:
        self.open: set[int] = set()
        self._mark = 0
        # Values fall as marks rise: a value hides every earlier one that is no higher.
        self._marks: list[int] = []
        self._values: list[int] = []

    def add(self, value: int) -> None:
        if not self.open:  # no mark that is yet to come can ask for it
            return
        marks, values = self._marks, self._values
        kept = len(values)
        if kept == 1 and values[0] <= value:  # as when one span follows another
            marks[0], values[0] = self._mark, value
            return
        while kept and values[kept - 1] <= value:
            kept -= 1
        marks[kept:], values[kept:] = (self._mark,), (value,)
        if len(marks) > 2 * len(self.open) + 64:
            needed = sorted({bisect_left(marks, mark) for mark in self.open} - {len(marks)})
            self._marks, self._values = [marks[i] for i in needed], [values[i] for i in needed]

    def mark(self) -> int:
        self._mark += 1
        self.open.add(self._mark)
        return self._mark

    def since(self, mark: int) -> int:
        return self._values[bisect_left(self._marks, mark)]


class PeakTracker:
    """One device's allocator. The caller holds the device's lock."""

    def __init__(
        self, index: int, read_all: Reader, read_fast: Reader | None, reset: Callable[[int], object] | None
    ) -> None:
        """Without `reset`, only `now` may be used."""
        self.can_reset = reset is not None
        self._index = index
        self._read_all = read_all
        self._reset = reset or int
        self.peaks = Peaks()
        paths = [path for path, _ in plain_counters(read_all(index))]
        # The fast reader's cost does not grow with the number of graph pools, which it leaves out.
        self.read = read_all
        if read_fast is not None and set(paths) <= {path for path, _ in _counters(read_fast(index))}:
            self.read = read_fast
        # In the order in which `begin` meets them.
        found = [path for path, _ in plain_counters(self.read(index))]
        self._paths = [path for path in found if len(path) == 2] + [path for path in found if len(path) == 1]
        self._groups = itemgetter(*dict.fromkeys(path[0] for path in found if len(path) == 2))
        self._singles = itemgetter(*(path[0] for path in found if len(path) == 1))
        self._erased = [0] * len(self._paths)
        self._erased_in_pools: dict[tuple[Any, ...], int] = {}
        self._last_kept: list[int] = []
        self._frees = 0

    def begin(self) -> tuple[int, int, int]:
        """Starts a peak from now. Gives its mark, the bytes in use, and the retries so far."""
        stats = self.read(self._index)
        allocated = stats["allocated_bytes"]["all"]
        current, peak = allocated["current"], allocated["peak"]
        if peak == current:
            self.peaks.add(peak)
        else:
            if stats.get("num_device_free") != self._frees:  # only then can a pool be under its peak
                self._keep_pools()
                self._frees = stats.get("num_device_free", -1)
            try:
                self._reset(self._index)  # at once: a peak between the reading and the reset is missed
                self._keep(stats, peak)
            except BaseException:  # a signal handler's
                self._keep(stats, peak)
                raise
        return self.peaks.mark(), current, stats["num_alloc_retries"]

    def _keep(self, stats: Stats, peak: int) -> None:
        self.peaks.add(peak)
        peaks = [*map(_peak, chain(*map(dict.values, self._groups(stats)), self._singles(stats)))]
        if peaks != self._last_kept and any(map(gt, peaks, self._erased)):
            self._erased = [*map(max, peaks, self._erased)]
        self._last_kept = peaks

    def _keep_pools(self) -> None:
        for path, counter in _counters(self._read_all(self._index).get(_POOLS, {}), (_POOLS,)):
            if counter["peak"] > max(counter["current"], self._erased_in_pools.get(path, 0)):
                self._erased_in_pools[path] = counter["peak"]

    def mark(self) -> int:
        """Starts a peak from the counter's last reset."""
        return self.peaks.mark()

    def since(self, mark: int) -> Reading:
        """As `now`, with the peak since that mark."""
        peak, current, reserved, retries = self.now()
        self.peaks.add(peak)
        return self.peaks.since(mark), current, reserved, retries

    def release(self, mark: int) -> None:
        self.peaks.open.discard(mark)

    def now(self) -> Reading:
        stats = self.read(self._index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return allocated["peak"], allocated["current"], reserved["current"], stats["num_alloc_retries"]

    def restore(self, stats: Stats) -> None:
        """Puts what our resets erased back into a reading of the program's."""
        restore(stats, dict(zip(self._paths, self._erased, strict=True)) | self._erased_in_pools)

    def before_program_reset(self) -> None:
        self.peaks.add(self.now()[0])
        self._erased, self._erased_in_pools, self._last_kept = [0] * len(self._paths), {}, []
