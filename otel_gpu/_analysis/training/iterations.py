"""Splits a process's time into iterations, each from one step's end to the next's, and those into places."""

from __future__ import annotations

import marshal
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from otel_gpu._analysis.store import Record, Records, Role, State
from otel_gpu._analysis.training.gpu_clock import GpuClock, Placed
from otel_gpu._analysis.training.places import Places
from otel_gpu._analysis.training.sweep import Iteration, Waits, sweep
from otel_gpu._model import names

_TOLERANCE_NS = 50_000
_EARLIEST_FETCH_NS = 600 * 10**9  # before the first step


def tracks_of(records: Records, places: Places) -> Iterator[Track]:
    """One for each run that the process took part in."""
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    nested: dict[str, set[bytes]] = defaultdict(set)
    ends: dict[str, int] = {}
    for index in records.notable_by_start:
        step = records[index]
        if (label := records.labels[step.label]).role == Role.STEP:
            if step.start + step.end < 2 * ends.get(label.run_id, 0):
                nested[label.run_id].add(step.trace)
            else:
                steps[label.run_id].append(index)
                ends[label.run_id] = step.end
    traces = {records[index].trace for indices in steps.values() for index in indices if len(steps) > 1}
    return (Track(records, places, run, indices, nested[run], traces) for run, indices in steps.items())


class Track:
    """The iterations of one process in one run. One is None if a time in it is unknown."""

    def __init__(
        self,
        records: Records,
        places: Places,
        run_id: str,
        steps: Sequence[int],
        nested: set[bytes],
        of_loops: set[bytes],
    ) -> None:
        self.records, self.places, self.rank, self.run_id = records, places, records.rank, run_id
        self._steps = steps  # positions in `records`
        self._nested = nested  # the traces of steps inside other steps
        self._of_loops = of_loops  # the traces of all steps, if the process has several loops
        self._stream = self._main_stream()
        ends = [step.end for step in self.steps() if not step.state] or [0]
        self.waits = Waits(records, self._stream, len(ends), range(ends[:2][-1], ends[-1]))
        self._packed: list[bytes | None] = []
        #: Whether steps have spans in them, which they lack outside OTEL_GPU_RANKS.
        self.detailed = False
        self.sampled = False
        #: How many iterations are None because the GPU's time was not read.
        self.unmeasured = 0

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Iteration | None:
        packed = self._packed[index]
        return None if packed is None else Iteration._make(marshal.loads(packed))

    def step(self, index: int) -> Record:
        return self.records[self._steps[index]]

    def steps(self) -> Iterator[Record]:
        return map(self.records.__getitem__, self._steps)

    def name(self, step: Record) -> str:
        return self.records.labels[step.label].name

    def measure(self) -> None:
        end, starts_unknown = 0.0, False
        for step, whole, placed in self._placed():
            own = next(span for span in placed if span.record is step)
            start = end if whole else min(span.start for span in placed)
            end = max(own.end, start)
            states = {span.record.state for span in placed}
            # Without the last step's end on the GPU, the work that was still queued would pass for a pause.
            lost = State.GPU_TIME_LOST in states or (whole and starts_unknown)
            self.unmeasured, starts_unknown = self.unmeasured + lost, step.state == State.GPU_TIME_LOST
            known = not (lost or step.state or State.OPEN in states)
            found = sweep(self.records, self.places, placed, own, start, end, whole) if known else None
            self._packed.append(found and marshal.dumps(tuple(found)))

    def _main_stream(self) -> tuple[str, str]:
        labels = self.records.labels
        streams = Counter(labels[step.label].stream for step in self.steps() if not math.isnan(step.gpu_ms))
        streams = streams or Counter(
            labels[one.label].stream for one in self.records if not math.isnan(one.gpu_ms)
        )
        return max(streams, key=streams.__getitem__, default=("", ""))

    def _placed(self) -> Iterator[tuple[Record, bool, list[Placed]]]:
        labels, clock = self.records.labels, GpuClock(self.step(0).start, self._stream)
        records = self.records.by_start(self.step(0).start - _EARLIEST_FETCH_NS)
        upcoming = next(records, None)
        for step, since in zip(self.steps(), self._since(), strict=True):
            spans, background = [], set()
            while upcoming is not None and (upcoming.start < step.end or upcoming.start <= step.start):
                record, upcoming = upcoming, next(records, None)
                label = labels[record.label]
                if label.span_role == names.GC_ROLE:  # it stops all threads
                    spans += [record] * (record.start >= (since or step.start))
                elif label.background or record.parent in background:
                    background.add(record.id)
                elif record.trace == step.trace or record.trace in self._nested:
                    if record.end > step.end + _TOLERANCE_NS:  # on another thread, so the loop did not wait
                        background.add(record.id)
                    elif record.id != step.id:
                        self.detailed = True
                        spans.append(record)
                elif since and record.start + _TOLERANCE_NS >= since and record.trace not in self._of_loops:
                    spans += [record] * (record.end <= step.start + _TOLERANCE_NS)
            spans.insert(sum(span.start < step.start for span in spans), step)
            yield step, bool(since), clock.place(spans, labels)

    def _since(self) -> Iterator[int | None]:
        """When the step before each one ended, unless sampling left that one out."""
        strides = Counter(
            step.number - last.number
            for last, step in pairwise(self.steps())
            if self.name(last) == self.name(step)
        )
        # A program may number its steps by tens, or by samples.
        stride = next((key for key, count in strides.items() if count >= 0.8 * strides.total()), 1)
        stride = math.gcd(stride, *(key for key in strides if key > 0))
        expected: dict[str, int] = {}
        end = None
        for step in self.steps():
            name = self.name(step)
            follows = step.number <= expected.get(name, step.number)
            self.sampled |= not follows
            yield end if follows else None
            expected[name], end = step.number + max(stride, 1), step.end
