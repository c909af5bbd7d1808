"""The span in which the GPU waits for the host."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

from otel_gpu._analysis import phrases
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE, Finding, Result
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.runs.lives import Key
from otel_gpu._analysis.store import Record, Records, Role
from otel_gpu._analysis.training.places import CAUSES
from otel_gpu._model import names

#: Idle time is sampled, and good to a tenth of a span's length.
_MIN_IDLE = 0.25
_LOW_UTILIZATION, _BUSY = 0.5, 0.75
#: NVML averages over up to a second, so a shorter call's figure includes the pause before it.
_NVML_WINDOW_MS = 1000
_MIN_SAMPLES = 3
_ADVICE = (
    "Give the GPU more at a time: larger batches, torch.compile or CUDA graphs, and no .item(), .cpu() or "
    "Python work between kernels."
)


@dataclass
class _Idle:
    example: tuple[float, str] = (-1.0, "")
    count: int = 0
    ms: float = 0.0
    of_ms: float = 0.0
    ranks: dict[int | None, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, rank: int | None, ms: float, of_ms: float, trace_id: str) -> None:
        self.example = max(self.example, (ms, trace_id))
        self.count += 1
        self.ms += ms
        self.of_ms += of_ms
        self.ranks[rank] += ms

    def culprits(self, run: Run) -> list[int] | None:
        return run.unless_all([rank for rank, ms in self.ranks.items() if ms >= max(self.ranks.values()) / 3])


class _Sample(NamedTuple):
    """A call during which NVML was asked for the card's utilization."""

    start: int
    name: str
    used: float
    ms: float
    trace_id: str


class Starved(Analysis):
    def __init__(self) -> None:
        self._idle: dict[Key, dict[int, float]] = defaultdict(dict)  # by span id
        self._samples: dict[Key, list[_Sample]] = defaultdict(list)

    def wants(self, attributes: Collection[str]) -> bool:
        return names.GPU_IDLE_MS in attributes or names.GPU_UTILIZATION in attributes

    def add(self, span: Span) -> None:
        if span.gpu_ms is None or span.is_overlapped:
            return
        if (ms := span.amount(names.GPU_IDLE_MS)) is not None:
            self._idle[span.rank, span.process][hash(span.id)] = min(ms, span.gpu_ms)
        if (used := span.amount(names.GPU_UTILIZATION)) is not None:
            self._samples[span.rank, span.process].append(
                _Sample(span.start, span.name, min(1, used), span.gpu_ms, span.trace_id)
            )

    def finish(self, run: Run) -> Result:
        # While a job connects its ranks and compiles, every GPU waits.
        warm: dict[Key, int] = defaultdict(int)
        for job in run.jobs:
            for rank, track in job.tracks.items():
                warm.setdefault((track.rank, track.records.process), job.warm_since(rank))
        # Long calls hold most of the samples, and do not speak for the usual ones.
        usual = {row.span_name or row.name: row.gpu_ms.p50 for row in run.rows[::-1] if row.gpu_ms}
        for key, samples in self._samples.items():
            samples[:] = [
                one for one in samples if one.start >= warm[key] and one.ms <= 2 * usual.get(one.name, 0)
            ]
        return Result(list(self._measured(run, warm) if self._idle else self._estimated(run)))

    def _measured(self, run: Run, warm: dict[Key, int]) -> Iterator[Finding]:
        by_name: dict[str, _Idle] = defaultdict(_Idle)
        wall_ms: dict[int | None, float] = defaultdict(float)
        for key, idle in self._idle.items():
            records = run.store.processes[key]
            later = {one.id: idle[one.id] for one in records.by_start(warm[key]) if one.id in idle}
            wall_ms[key[0]] += _own_idle_times(records, later, by_name)
        if not by_name or not (total_ms := sum(wall_ms.values())):
            return
        name, worst = max(by_name.items(), key=lambda item: item[1].ms)
        ranks = worst.culprits(run)
        total_ms = sum(wall_ms[rank] for rank in ranks) if ranks else total_ms
        # Several spans can each leave it idle for a little.
        starving = sum(one.ms for one in by_name.values() if one.ms >= _MIN_IDLE * one.of_ms)
        # Idle time is one stream's. A card that was busy all the same had its work on another.
        used = [one.used for key in self._idle if not ranks or key[0] in ranks for one in self._samples[key]]
        if used and fmean(used) >= _BUSY and worst.ms > (1 - fmean(used) + _MIN_IDLE / 2) * total_ms:
            return
        if worst.ms >= _MIN_IDLE * worst.of_ms > 0 and starving >= MIN_SHARE * total_ms > 0:
            share = min(1.0, worst.ms / total_ms)
            summary = (
                f"The GPU{phrases.on_ranks(ranks)} waits for the host during {phrases.percent(worst.ms / worst.of_ms)} "
                f"of {name}, which is {phrases.percent(share)} of the time."
            )
            yield Finding("gpu_starved", summary, _ADVICE, worst.example[1], ranks, name, None, share)

    def _estimated(self, run: Run) -> Iterator[Finding]:
        by_name: dict[str, _Idle] = defaultdict(_Idle)
        steps = {label.name for label in run.store.labels if label.role == Role.STEP}
        for (rank, _), samples in self._samples.items():
            for one in samples:
                if one.ms >= _NVML_WINDOW_MS or (one.ms and one.name in steps):
                    by_name[one.name].add(rank, (1 - one.used) * one.ms, one.ms, one.trace_id)
        if not by_name:
            return
        name, unused = max(by_name.items(), key=lambda item: item[1].ms)
        if unused.count < _MIN_SAMPLES and unused.of_ms < _NVML_WINDOW_MS * len(unused.ranks):
            return
        idle = unused.ms / unused.of_ms
        if idle - sum(one.share or 0 for one in run.findings) > 1 - _LOW_UTILIZATION:
            yield Finding(
                "gpu_starved",
                f"The GPU is busy for only {phrases.percent(1 - idle)} of {name}, by NVML's utilization.",
                "To see in which span it waits, run `otel-gpu native build` and set OTEL_GPU_IDLE=true. "
                + _ADVICE,
                unused.example[1],
                unused.culprits(run),
                name,
            )


def _own_idle_times(records: Records, idle: dict[int, float], by_name: dict[str, _Idle]) -> float:
    """Adds each span's idle time, less what its children explain. Returns the time of the outermost ones."""
    labels = records.labels
    parents = {one.id: one.parent for one in records}
    explained: dict[int, float] = defaultdict(float)
    known: set[int] = set()  # spans whose time has another finding: data, a checkpoint, a collective
    unmeasured: list[tuple[int, Record]] = []  # each with the nearest span above it that has an idle time
    usual_ms = _usual_lengths(records, idle)
    wall_ms = 0.0
    for record in records.by_start():
        label = labels[record.label]
        if record.parent in known:
            known.add(record.id)
            continue
        if label.span_role in (*CAUSES, names.MODEL_ROLE) or label.role not in (Role.WORK, Role.STEP):
            known.add(record.id)
        elif record.id not in idle and not 0.5 < record.ms / usual_ms.get(record.label, math.inf) < 2:
            continue
        above = record.parent
        for _ in range(100):
            if above in idle or above not in parents:
                break
            above = parents[above]
        if above in idle and record.id not in idle and record.id not in known:
            unmeasured.append((above, record))
        elif above in idle:
            explained[above] += idle.get(record.id, record.ms)
        elif record.id in idle:
            wall_ms += record.ms
    own = {key: max(0, ms - explained.get(key, 0)) for key, ms in idle.items() if key not in known}
    if unmeasured:
        _hand_down(records, own, unmeasured)
    for record in records:
        if record.id in own:
            by_name[labels[record.label].name].add(records.rank, own[record.id], record.ms, record.trace_id)
    return wall_ms


def _usual_lengths(records: Records, idle: dict[int, float]) -> dict[int, float]:
    """Of the calls with an idle time, by label. One slow call to warm up says nothing of the rest."""
    lengths: dict[int, list[float]] = defaultdict(list)
    for record in records:
        if record.id in idle and record.ms > 0:
            lengths[record.label].append(record.ms)
    return {label: median(ms) for label, ms in lengths.items() if len(ms) >= _MIN_SAMPLES}


def _hand_down(records: Records, own: dict[int, float], unmeasured: list[tuple[int, Record]]) -> None:
    """A call with too few samples is taken to be like others of its name and length, as far as its parent was idle."""
    idle_ms: dict[int, float] = defaultdict(float)
    of_ms: dict[int, float] = defaultdict(float)
    for record in records:
        if record.id in own:
            idle_ms[record.label] += own[record.id]
            of_ms[record.label] += record.ms
    for above, record in unmeasured:
        if above in own and of_ms[record.label]:
            own[record.id] = min(own[above], record.ms * idle_ms[record.label] / of_ms[record.label])
            own[above] -= own[record.id]
