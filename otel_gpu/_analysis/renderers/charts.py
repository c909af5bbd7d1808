"""The geometry of the page's charts. Positions are in percent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from otel_gpu._analysis.phrases import moment, number
from otel_gpu._analysis.results import Curve, Finding, RankMap, RankTimes
from otel_gpu._analysis.service.traffic import OverTime
from otel_gpu._util.text import duration, size

_HEAT_COLUMNS = 64
_UNITS: dict[str, Callable[[float], str]] = {"ms": duration, "bytes": size, "plain": "{:.4g}".format}


class TimeAxis:
    """A logarithmic axis over whole decades of milliseconds."""

    def __init__(self, times: Sequence[float]) -> None:
        self._low = math.floor(math.log10(max(1e-3, min(times, default=1))))
        self._high = max(self._low + 1, math.ceil(math.log10(max(1e-3, max(times, default=1)))))

    def percent(self, ms: float) -> float:
        return round(100 * max(0, math.log10(max(1e-3, ms)) - self._low) / (self._high - self._low), 2)

    def ticks(self) -> Iterator[tuple[float, str]]:
        for power in range(self._low, self._high + 1):
            label = f"{10**power:g} ms" if power < 3 else f"{10 ** (power - 3):,} s"
            yield self.percent(10**power), label


class Line:
    """A curve. Times and sizes start at zero, so that noise looks as small as it is."""

    def __init__(self, curve: Curve) -> None:
        self._points, self._by_time = sorted(curve.points), isinstance(curve, OverTime)
        self.label = number if self._by_time and curve.unit == "plain" else _UNITS[curve.unit]
        ends = self._points[0][0], self._points[-1][0]
        self.first, self.last = curve.axis if isinstance(curve, OverTime) else ends
        finite = [point for point in self._points if math.isfinite(point[1])]
        self.highest = max(finite, key=lambda point: point[1], default=None)
        self.high = self.highest[1] if self.highest else 0
        from_zero = curve.unit != "plain" or self._by_time
        self.low = 0 if from_zero else min((value for _, value in finite), default=0)
        self.not_finite = [step for step, value in self._points if not math.isfinite(value)]

    def place(self, at: int, short: bool = False) -> str:
        if self._by_time:
            return moment(at)[11 * (self.last - self.first < 86_400_000) :]
        return str(at) if short else f"step {at}"

    def x(self, step: int) -> float:
        return (
            round(100 * (step - self.first) / (self.last - self.first), 2) if self.last > self.first else 50
        )

    def y(self, value: float) -> float:
        height = self.high / 2 - self.low / 2  # halved, or the largest floats would overflow
        return round(100 * (self.high / 2 - value / 2) / height, 1) if height else 50

    def runs(self) -> Iterator[list[tuple[float, float]]]:
        """The stretches between values that are not finite."""
        for finite, points in groupby(self._points, lambda point: math.isfinite(point[1])):
            if finite:
                yield [(self.x(step), self.y(value)) for step, value in points]


class Cell(NamedTuple):
    rank: int
    ms: float
    strength: float  # of its colour, from 0 to 1


class HeatMap:
    """Work is coloured by how far it exceeds the usual rank's, and waiting by its length."""

    def __init__(self, block: RankMap, findings: Sequence[Finding]) -> None:
        self.rows = sorted((row for row in block.rows if row.ms), key=lambda row: row.waiting)
        self.culprits = set(block.culprits).union(*(finding.ranks or () for finding in findings))
        ranks = sorted(self.culprits.union(*(row.ms for row in self.rows)))
        self.per_column = max(1, math.ceil(len(ranks) / _HEAT_COLUMNS))
        self.columns = [ranks[at : at + self.per_column] for at in range(0, len(ranks), self.per_column)]
        # When all ranks are alike, a share of the longest span sets the scale, and jitter stays pale.
        least = max([1e-3, *(self.usual(row) / 4 for row in self.rows)])
        excess = [(row.waiting, max(row.ms.values()) - self._zero(row)) for row in self.rows]
        self.full_scale = max([least, *(ms for waiting, ms in excess if not waiting)])
        self._wait_scale = max([least, *(ms for _, ms in excess)])

    def usual(self, row: RankTimes) -> float:
        return median(row.ms.values())

    def culprits_in(self, column: list[int]) -> list[int]:
        return [rank for rank in column if rank in self.culprits]

    def has_tick(self, position: int) -> bool:
        """Whether a column is labelled. Among many, a culprit's label needs its neighbours' room."""
        if len(self.columns) <= 16:
            return True
        named = [at for at, column in enumerate(self.columns) if self.culprits_in(column)]
        if all(after - before > 4 for before, after in pairwise(named)):
            return position in named or (position % 8 == 0 and all(abs(position - at) > 4 for at in named))
        return position % 8 == 0

    def cells(self, row: RankTimes) -> Iterator[Cell | None]:
        """A column of several ranks shows its culprit, or else its longest: a mean would hide either."""
        zero, scale = self._zero(row), self._wait_scale if row.waiting else self.full_scale
        for column in self.columns:
            if known := [rank for rank in self.culprits_in(column) or column if rank in row.ms]:
                rank = max(known, key=row.ms.__getitem__)
                yield Cell(rank, row.ms[rank], round(max(0, row.ms[rank] - zero) / scale, 2))
            else:
                yield None

    def _zero(self, row: RankTimes) -> float:
        return 0 if row.waiting else self.usual(row)
