"""Memory, a GPU's or the host's, that keeps rising from one whole step or request to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from otel_gpu._analysis import phrases
from otel_gpu._analysis.levels import Device, Levels, device_of, rises
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import Finding, Result
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._model import names
from otel_gpu._util.text import size

_MIB = 2**20
#: Traces that it takes: for a GPU, and for the host or an epoch.
_MIN_TRACES, _MANY_TRACES = 6, 10
#: On the host, spans that wait for their export can take this much each, for a while.
_OWN_BYTES = 16_384
_REQUEST_ROLES = ("", names.INFERENCE_ROLE, names.FORWARD_ROLE)
_GPU_ADVICE = (
    "Look for tensors that are kept in a list, a cache or a running sum, and keep .item() or "
    ".detach().cpu() instead. torch.cuda.memory._record_memory_history() shows where they were made."
)
_HOST_ADVICE = (
    "Look for batches, outputs or losses that are kept in a list or a cache with no limit. tracemalloc shows "
    "where Python's objects were made, and memray all allocations."
)


class _Leak(NamedTuple):
    rate: float  # bytes a step or call
    outcome: str
    latest: Span


class _Memory:
    """The levels of all GPUs, or of all hosts."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        # By device, and whether they are steps.
        self._levels: dict[tuple[Device, bool], Levels] = defaultdict(Levels)
        self._latest: dict[tuple[Device, bool], Span] = {}
        self._names: set[str] = set()

    def add(self, span: Span, device: Device, level: float) -> None:
        key = device, names.STEP in span.attributes
        if key[1] or (device, True) not in self._levels:  # where there are steps, only they count
            self._levels[key].add(span.end, span.trace_id, int(level))
            self._names.add(span.name)
            if key not in self._latest or span.end >= self._latest[key].end:
                self._latest[key] = span

    def worst(self, run: Run) -> tuple[float, Finding] | None:
        leaks, judged = list[_Leak](), set()
        for (device, steps), unordered in self._levels.items():
            levels = unordered.by_trace() if steps or (device, True) not in self._levels else ()
            if len(levels) >= (_MANY_TRACES if self._on_host else _MIN_TRACES):
                judged.add(device[1])
                leaks += filter(None, [self._leak(run, levels, self._latest[device, steps])])
        if not leaks:
            return None
        rate, outcome, latest = max(leaks, key=lambda leak: leak.rate)
        leaking, step = {leak.latest.rank for leak in leaks}, latest.amount(names.STEP)
        ranks = sorted(rank for rank in leaking if rank is not None) if leaking != judged else None
        return rate, Finding(
            "memory_leak",
            f"{'Resident host' if self._on_host else 'GPU'} memory{phrases.on_ranks(ranks)} grows by {size(rate)} "
            f"with each traced {f'call of {latest.name}' if step is None else 'step'}, {outcome}.",
            _HOST_ADVICE if self._on_host else _GPU_ADVICE,
            latest.trace_id,
            ranks or None,
            latest.name,
            None if step is None else int(step),
        )

    def _leak(self, run: Run, levels: Sequence[int], latest: Span) -> _Leak | None:
        much = max(32 * _MIB, 0.02 * levels[-1])
        least, is_step = much if self._on_host else _MIB, names.STEP in latest.attributes
        if not (rate := _rate(levels, least)) and is_step and (epochs := _epochs(levels, much / 2)):
            length, peak = round(median(len(one) for one, _ in epochs)), max(one[-1] for one, _ in epochs)
            outcome = f"up to {size(peak)}, and is freed every {length:,} steps, as at an epoch's end"
            return _Leak(median(rate for _, rate in epochs), outcome, latest)
        # The second half is judged too, for a leak that begins late.
        rate, count = rate or _rate(levels[len(levels) // 2 :], least), len(levels)
        if rate and self._on_host and not is_step:  # of short calls, only some have a reading
            records = run.store.processes[latest.rank, latest.process]
            count = max(count, sum(records.labels[one.label].name in self._names for one in records))
            rate *= len(levels) / count
        if not rate or (self._on_host and rate < _OWN_BYTES and rate * count < 8 * much):
            return None
        outcome = f"and has reached {size(levels[-1])} after {count:,}"
        jumps = {at: b - a for at, (a, b) in enumerate(pairwise(levels)) if b - a > 3 * rate}
        if (
            is_step
            and len(jumps) > 2
            and not self._on_host
            and sum(jumps.values()) > 0.9 * (levels[-1] - levels[0])
        ):
            jump, period = median(jumps.values()), median(b - a for a, b in pairwise(jumps))
            rate = jump / period
            outcome += (
                f". It comes in jumps of {size(jump)} about every {period:,.0f} steps, so from something that "
                "runs that often, such as an evaluation"
            )
        return _Leak(rate, outcome, latest)


class Leaks(Analysis):
    def __init__(self) -> None:
        self._gpus, self._hosts = _Memory(on_host=False), _Memory(on_host=True)

    def wants(self, attributes: Collection[str]) -> bool:
        return names.MEMORY_END in attributes or names.HOST_MEMORY in attributes

    def add(self, span: Span) -> None:
        if (level := span.amount(names.MEMORY_END)) is not None and not span.is_unfinished:
            self._gpus.add(span, device_of(span), level)
        if (level := span.amount(names.HOST_MEMORY)) and span.role in (names.STEP_ROLE, *_REQUEST_ROLES):
            # A data set that is mapped from a file grows resident as it is read.
            self._hosts.add(span, (span.process, span.rank, ""), level - (span.amount(names.HOST_FILES) or 0))

    def finish(self, run: Run) -> Result:
        gpu, host = self._gpus.worst(run), self._hosts.worst(run)
        if gpu and host and host[0] < 2 * gpu[0]:  # some GPUs share the host's memory
            host = None
        return Result([finding for _, finding in filter(None, (gpu, host))])


def _rate(levels: Sequence[int], least: float) -> float:
    """Bytes a trace, if the level rises all along, by `least` in all, and by more than it varies anyway."""
    if len(levels) < _MIN_TRACES:
        return 0
    steps, length = rises(levels)
    rise = median(steps[1:])
    levels_off = all(after < 0.85 * before for before, after in pairwise(steps[1:]))
    if levels_off or not min(steps[1:]) >= rise / 4 > 0:
        return 0
    trend = rise / length
    changes = [after - before for before, after in pairwise(levels[-min(3 * length, 10_000) :])]
    jitter = median(abs(change - trend) for change in changes)
    # A cache that has filled stays level for longer than it ever did between two rises.
    last = levels[-max(5, length // 2, round(2 * max(changes) / trend)) :]
    is_level = max(last) - min(last) < trend * len(last) / 4
    return trend if not is_level and sum(steps[1:]) >= max(least, 3 * jitter) else 0


def _epochs(levels: Sequence[int], least: float) -> list[tuple[Sequence[int], float]]:
    """The rising stretches between falls, each with its rate, if they make up most of the run."""
    cuts = [0]
    for at, (before, after) in enumerate(pairwise(levels), 1):
        if after < before and after < (levels[cuts[-1]] + before) / 2:
            cuts.append(at)
    parts = (
        levels[start:end] for start, end in pairwise([*cuts, len(levels)]) if end - start >= _MANY_TRACES
    )
    rising = [(part, rate) for part in parts if (rate := _rate(part, least))]
    return rising if rising[1:] and sum(len(part) for part, _ in rising) > len(levels) / 2 else []
