"""Memory and scalars over the steps."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.results import Curve
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._model import names

_POINTS = 300
_SCALARS = 11
_MEMORY = {names.MEMORY_PEAK: "peak memory", names.MEMORY_END: "memory at the step's end"}
_ALWAYS_KEPT = {names.SCALAR_PREFIX + name for name in ("tokens", "samples", "flops")}


class StepValues:
    def __init__(self) -> None:
        # By process, run, the steps' name and attribute: step numbers and values, alternating.
        self._series: dict[tuple[int | None, Process, str, str], dict[str, array[float]]] = defaultdict(dict)

    def add(self, step: Span) -> None:
        series = self._series[step.rank, step.process, str(step.attributes.get(names.RUN_ID, "")), step.name]
        number = step.amount(names.STEP) or 0
        for key, value in step.attributes.items():
            if key not in series:
                scalar = key.startswith(names.SCALAR_PREFIX) and len(series) < _SCALARS + len(_MEMORY)
                if not (scalar or key in _MEMORY or key in _ALWAYS_KEPT):
                    continue
                series[key] = array("d")
            if (value := scalar_value(value)) is not None:
                series[key].extend((number, value))

    def per_step(self, job: Job, name: str, scalar: str) -> float:
        """Its mean in a step, summed over the ranks."""
        each = (pairs[1::2] for pairs in self._of(job, name).get(names.SCALAR_PREFIX + scalar, ()) if pairs)
        total = sum(sum(values) / len(values) for values in each)
        return total if 0 < total < 1e100 else 0

    def curves(self, job: Job, name: str, numbers: Sequence[int], times: Sequence[float]) -> list[Curve]:
        curves = [Curve("iteration time", "ms", _points(lambda: zip(numbers, times, strict=True), max))]
        found = self._of(job, name)
        scalars = sorted(found.keys() - _MEMORY)[:_SCALARS]
        for key in [*(key for key in _MEMORY if key in found), *scalars]:

            def pairs(key: str = key) -> Iterable[tuple[float, float]]:
                return (pair for one in found[key] for pair in zip(one[::2], one[1::2], strict=True))

            if key in _MEMORY:
                curves.append(Curve(_MEMORY[key], "bytes", _points(pairs, max)))
            else:
                curves.append(Curve(key.removeprefix(names.SCALAR_PREFIX), "plain", _points(pairs, _mean)))
        return [curve for curve in curves if len(curve.points) > 1]

    def _of(self, job: Job, name: str) -> dict[str, list[array[float]]]:
        found = defaultdict(list)
        for track in job.tracks.values():
            for key, pairs in self._series.get(
                (track.rank, track.records.process, track.run_id, name), {}
            ).items():
                found[key].append(pairs)
        return found


def scalar_value(value: object) -> float | None:
    """OTLP's JSON spells NaN and the infinities as text."""
    try:
        return float(value) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _points(
    pairs: Callable[[], Iterable[tuple[float, float]]], combine: Callable[[Sequence[float]], float]
) -> list[tuple[int, float]]:
    """Ranks, and the steps of a long run, are combined into a bounded number of points."""
    first = min((number for number, _ in pairs()), default=0)
    width = math.ceil((max((number for number, _ in pairs()), default=0) - first + 1) / _POINTS)
    buckets: dict[int, array[float]] = defaultdict(lambda: array("d"))
    for number, value in pairs():
        buckets[int(first + (number - first) // width * width)].append(value)
    return [(number, combine(values)) for number, values in sorted(buckets.items())]
