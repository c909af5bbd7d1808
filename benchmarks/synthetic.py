"""A seeded model of a training job: ranks, groups, streams, noise and faults. It gives the job's spans.

Each rank runs a small program on a host clock and, with NCCL, on two GPU streams. A collective ends when its last
member has reached it. Nothing here knows how the report works.
"""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.readers.roles import inferred_role
from otel_gpu._model import names

EPOCH_MS = 1_700_000_000_000
LAUNCH_MS = 0.02
#: How long a job that has stopped is left alone before SIGTERM, in healthy iterations.
PATIENCE = 100
#: For each fault: where it strikes, and the span that it makes there.
FAULTS = {
    "loader": "dataloader",
    "forward": None,
    "backward": None,
    "optimizer": None,
    "slow_gpu": None,
    "throttle": None,
    "log": None,
    "between": None,
    "checkpoint": names.CHECKPOINT_SAVE_SPAN,
    "gc": names.GC_SPAN,
    "compile": names.COMPILE_SPAN,
    "stuck": None,
    "skip": None,
    "kill": None,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    ranks: frozenset[int] | None  # None for all; empty for another one in each step
    ms: float = 0.0
    steps: frozenset[int] | None = None  # None for all


@dataclass(frozen=True)
class Shape:
    dp: int = 4
    tp: int = 1
    pp: int = 1
    fsdp: bool = False
    nccl: bool = False
    reads_loss: bool = True  # `.item()` after each step
    folded: bool = False  # the tensor-parallel collectives of a pass come as one span
    layers: int = 2
    microbatches: int = 1
    steps: int = 20
    compute_ms: float = 100.0
    noise: float = 0.02  # of each piece of work, as a standard deviation
    spread: float = 0.01  # of the ranks' speeds
    pauses: float = 0.005  # the chance that a rank's host pauses in a step
    seed: int = 0

    @property
    def size(self) -> int:
        return self.dp * self.tp * self.pp


@dataclass
class _Meeting:
    size: int
    transfer_ms: float
    arrivals: list[float] = field(default_factory=list)
    sleepers: list[_Rank] = field(default_factory=list)

    @property
    def end(self) -> float | None:
        return max(self.arrivals) + self.transfer_ms if len(self.arrivals) >= self.size else None


Program = Generator["_Meeting | None", None, None]


@dataclass
class _Open:
    name: str
    id: int
    parent: int
    host: float
    gpu: float | None
    attributes: dict[str, object]


class Job:
    def __init__(
        self, shape: Shape, faults: tuple[Fault, ...] = (), *, traced: bool = True, recorded: bool = False
    ) -> None:
        """Without `recorded`, the processes send no records of their own, as in release 0.1."""
        self.shape, self.faults, self.traced = shape, faults, traced
        self.meetings: dict[tuple[object, ...], _Meeting] = {}
        self.spans: list[Span] = []
        self.ready: deque[_Rank] = deque()
        self.ranks = [_Rank(self, rank) for rank in range(shape.size)]
        self.ready += self.ranks
        while self.ready:
            rank = self.ready.popleft()
            if meeting := next(rank.program, None):
                meeting.sleepers.append(rank)
        self.end = max(max(rank.host, rank.gpu) for rank in self.ranks)
        #: The time after the first step.
        self.ms = self.end - max(rank.warm for rank in self.ranks)
        stopped = self.end + max(5000, PATIENCE * shape.compute_ms)
        for rank in self.ranks:
            if recorded:
                rank.record(names.PROCESS_START_SPAN, 0)
            if recorded and not rank.dead:
                rank.record(
                    names.PROCESS_END_SPAN,
                    self.end if rank.done else stopped,
                    "exit" if rank.done else "SIGTERM",
                )
            if not rank.done:
                rank.terminate(stopped)


class _Rank:
    def __init__(self, job: Job, rank: int) -> None:
        self.job, self.shape, self.rank = job, (shape := job.shape), rank
        self.rng = rng = random.Random(shape.seed * 4099 + rank)
        self.process = Process("synthetic", f"node{rank // 8}", str(1000 + rank))
        self.skew = random.Random(shape.seed - rank // 8).uniform(-1e5, 1e5)
        self.speed = 1 + rng.uniform(-shape.spread, shape.spread)
        self.host = self.gpu = self.side = self.warm = rng.uniform(0, 20)
        self.step, self.ids, self.trace = 0, rank << 32, 0
        self.open: list[_Open] = []
        self.counts: Counter[object] = Counter()
        self.folds: dict[int, list[tuple[float, float, dict[str, object]]]] = {}
        self.done = self.dead = False
        self.awaited: dict[str, object] = {}
        self.stage, within = divmod(rank, shape.dp * shape.tp)
        first = rank - within
        self.tp = range(rank - rank % shape.tp, rank - rank % shape.tp + shape.tp)
        self.dp = range(first + rank % shape.tp, first + shape.dp * shape.tp, shape.tp)
        self.program = self._train()

    # The program

    def _train(self) -> Program:
        shape = self.shape
        for self.step in range(shape.steps):
            self.trace = (shape.seed << 64) + self.step + 1
            if self.stage == 0:
                with self._span(names.DATALOADER_SPAN, on_gpu=False, parent=self._step_id()):
                    self.host += self._vary(0.02 * shape.compute_ms) + self._fault("loader")
            self.host += self._vary(0.002 * shape.compute_ms) + self._fault("between")
            if self._strikes("stuck") or self._strikes("kill"):
                self.dead = self._strikes("kill")
                return
            queued = self.gpu
            yield from self._step()
            # The driver's queue is finite, so the host gets no more than a step ahead.
            self.host = max(self.host, self.gpu if shape.reads_loss else queued)
            if self.step == 0:
                self.warm = max(self.host, self.gpu)
            if self._strikes("checkpoint"):
                with self._span(names.CHECKPOINT_SAVE_SPAN, on_gpu=False):
                    self.host = max(self.host, self.gpu) + self._fault("checkpoint")
        self.done = True

    def _step(self) -> Program:
        shape = self.shape
        identity = {names.STEP: self.step, names.RUN_ID: "run"}
        if self._strikes("throttle"):
            identity[names.GPU_THROTTLED] = "sw_thermal"
        with self._span("step", identity, own=self._step_id(), parent=self._step_id(0) if self.rank else 0):
            if self.step == 0:
                self.host += self.rng.uniform(1, 10) * shape.compute_ms
            if self.rng.random() < shape.pauses:
                self.host += 0.05 * shape.compute_ms * min(self.rng.paretovariate(1.5), 20)
            hop = shape.dp * shape.tp
            for name, sign, share in ((names.FORWARD_SPAN, 1, 0.32), (names.BACKWARD_SPAN, -1, 0.63)):
                for microbatch in range(shape.microbatches):
                    if 0 <= self.stage - sign < shape.pp:
                        yield from self._exchange("recv", self.rank - sign * hop)
                    yield from self._pass(name, share, microbatch)
                    if 0 <= self.stage + sign < shape.pp:
                        yield from self._exchange("send", self.rank + sign * hop)
            self.host += self._fault("log")
            if shape.size > 1 and not self._strikes("skip"):
                yield from self._wait(
                    "all_reduce", *self._start("all_reduce", "metrics", range(shape.size), 0.001)
                )
            with self._span(names.OPTIMIZER_SPAN):
                self._compute(0.05 * shape.compute_ms, self._fault("optimizer"))

    def _pass(self, name: str, share: float, microbatch: int) -> Program:
        shape, forward = self.shape, name == names.FORWARD_SPAN
        pieces = shape.layers * shape.microbatches
        last = not forward and microbatch == shape.microbatches - 1
        sharded = shape.fsdp and shape.dp > 1
        with self._span(name):
            for kind in ("compile", "gc") if forward and microbatch == 0 else ():
                if self._strikes(kind):
                    reason = {names.COMPILE_FUNCTION: "forward", names.COMPILE_REASON: "a size changed"}
                    with self._span(FAULTS[kind], reason if kind == "compile" else {}, on_gpu=False):
                        self.host += self._fault(kind)
            gathered = (yield from self._beside("all_gather")) if sharded else None
            bucket = None
            for layer in range(shape.layers):
                if gathered:
                    yield from self._wait(names.COLLECTIVE_WAIT_SPAN, *gathered)
                    gathered = (yield from self._beside("all_gather")) if layer + 1 < shape.layers else None
                with self._span(f"{name} layers.{self.stage * shape.layers + layer}"):
                    self._compute(share * shape.compute_ms / pieces, self._fault(name) / pieces)
                    if shape.tp > 1:
                        yield from self._wait(
                            "all_reduce",
                            *self._start("all_reduce", "tp", self.tp, 0.02 / pieces),
                            fold=shape.folded,
                        )
                if sharded and not forward:  # in every microbatch, and each after the wait for the one before
                    if bucket:
                        yield from self._wait(names.COLLECTIVE_WAIT_SPAN, *bucket)
                    bucket = yield from self._beside("reduce_scatter")
                elif last and shape.dp > 1:
                    bucket = yield from self._beside("all_reduce", launch=True)
            if bucket:
                yield from self._wait(names.GRADIENT_WAIT_SPAN, *bucket)

    # Time

    def _vary(self, ms: float) -> float:
        return ms * self.rng.lognormvariate(0, self.shape.noise)

    def _strikes(self, kind: str) -> bool:
        return any(self._applies(fault) for fault in self.job.faults if fault.kind == kind)

    def _applies(self, fault: Fault) -> bool:
        ranks = fault.ranks
        if ranks is not None and not ranks:
            ranks = frozenset([random.Random(self.shape.seed * 7919 + self.step).randrange(self.shape.size)])
        return (ranks is None or self.rank in ranks) and (fault.steps is None or self.step in fault.steps)

    def _fault(self, kind: str) -> float:
        return sum(fault.ms for fault in self.job.faults if fault.kind == kind and self._applies(fault))

    def _compute(self, ms: float, extra_ms: float) -> None:
        slowdown = 1 + (self._fault("slow_gpu") + self._fault("throttle")) / self.shape.compute_ms
        ms = self._vary(ms) * self.speed * slowdown + extra_ms
        if self.shape.nccl:
            self.host += LAUNCH_MS
            self.gpu = max(self.gpu, self.host) + ms
        else:
            self.host += ms

    # Collectives

    def _start(
        self, operation: str, group: str, members: range, share: float, at: float | None = None
    ) -> tuple[_Meeting, dict[str, object]]:
        group = f"{group}{members[0]}"
        self.counts[group] += 1
        identity = {names.OPERATION: operation, names.GROUP: group, names.SEQUENCE: self.counts[group]}
        identity[names.GROUP_RANKS] = (
            ",".join(map(str, members)) if members.step > 1 else f"{members[0]}-{members[-1]}"
        )
        # A rank that has skipped one pairs its next with the others' previous, which differs in size and never ends.
        return self._arrive((group, self.counts[group], self.step), len(members), share, at), identity

    def _arrive(self, key: tuple[object, ...], size: int, share: float, at: float | None = None) -> _Meeting:
        meeting = self.job.meetings.setdefault(key, _Meeting(size, share * self.shape.compute_ms))
        meeting.arrivals.append(max(self.host, self.gpu) if at is None else at)
        if meeting.end is not None:
            self.job.ready += meeting.sleepers
            meeting.sleepers.clear()
        return meeting

    def _wait(self, name: str, meeting: _Meeting, identity: dict[str, object], fold: bool = False) -> Program:
        """NCCL holds the stream, and gloo the host."""
        since = max(self.host, self.gpu)
        self.awaited = identity
        own = identity | {names.OPERATION: "wait"} if name == names.COLLECTIVE_WAIT_SPAN else identity
        with self._span(name, own, hidden=fold):
            if meeting.end is None:
                yield meeting
            if self.shape.nccl:
                self.host, self.gpu = self.host + LAUNCH_MS, max(since, meeting.end)
            else:
                self.host = max(since, meeting.end)
        if fold:
            self.folds.setdefault(self.open[-1].id, []).append(
                (
                    self.host - LAUNCH_MS if self.shape.nccl else since,
                    max(self.host, self.gpu) - since,
                    identity,
                )
            )

    def _beside(self, operation: str, launch: bool = False) -> Generator[_Meeting, None, tuple]:
        """Starts a collective that runs beside the computation."""
        at = max(self.host, self.gpu, self.side)
        meeting, identity = self._start(
            operation, "dp", self.dp, 0.08 / self.shape.layers / self.shape.microbatches, at
        )
        if launch or not self.shape.nccl:
            with self._span(operation, identity | {names.ASYNC: True}):
                self.host += LAUNCH_MS
            return meeting, identity
        # FSDP's blocks its side stream. The main stream waits for that later, through an event.
        entry = self._enter(operation, identity | {names.GPU_STREAM: 7}, at)
        self.awaited = identity
        if meeting.end is None:
            yield meeting
        self.side = meeting.end
        self.open.pop()
        self._emit(entry, self.host, self.side)
        return meeting, identity

    def _exchange(self, operation: str, peer: int) -> Program:
        pair = (self.rank, peer) if operation == "send" else (peer, self.rank)
        self.counts[pair] += 1
        identity = {
            names.OPERATION: operation,
            names.GROUP: "pp",
            names.PEER: peer,
            names.SEQUENCE: self.counts[pair],
        }
        key = "pp", pair, self.counts[pair]
        if operation == "send":
            with self._span("send", identity | {names.ASYNC: True}):
                self._arrive(key, 1, 0.002)
        else:
            meeting = self.job.meetings.setdefault(key, _Meeting(1, 0.002 * self.shape.compute_ms))
            yield from self._wait("recv", meeting, identity)

    # Spans

    def _step_id(self, rank: int | None = None) -> int:
        return ((self.rank if rank is None else rank) << 32) + (1 << 31) + self.step

    def _enter(
        self, name: str, attributes: dict, gpu: float | None, own: int = 0, parent: int | None = None
    ) -> _Open:
        self.ids += 1
        above = (self.open[-1].id if self.open else 0) if parent is None else parent
        self.open.append(entry := _Open(name, own or self.ids, above, self.host, gpu, attributes))
        return entry

    @contextmanager
    def _span(
        self,
        name: str,
        attributes: dict | None = None,
        *,
        on_gpu: bool = True,
        hidden: bool = False,
        **ids: int,
    ) -> Iterator[None]:
        timed = on_gpu and self.shape.nccl
        entry = self._enter(name, attributes or {}, max(self.host, self.gpu) if timed else None, **ids)
        self.host += LAUNCH_MS / 10
        yield
        self.host += LAUNCH_MS / 10
        if waits := self.folds.pop(entry.id, None):
            (start, _, identity), ms = waits[0], sum(wait[1] for wait in waits)
            fold = _Open(
                "all_reduce",
                entry.id + (1 << 30),
                entry.id,
                start,
                None,
                identity | {names.FOLDED: len(waits)},
            )
            self._emit(fold, start + (LAUNCH_MS if timed else ms), None, ms if timed else None)
        self.open.pop()
        if not hidden:
            self._emit(entry, self.host, max(self.host, self.gpu))

    def _emit(self, entry: _Open, host: float, gpu: float | None, gpu_ms: float | None = None) -> None:
        if not self.job.traced:
            return
        attributes = {**entry.attributes, names.WORLD_SIZE: self.shape.size}
        if entry.gpu is not None and gpu is not None:
            gpu_ms = gpu - entry.gpu
            attributes[names.GPU_QUEUE_MS] = entry.gpu - entry.host
        if gpu_ms is not None:
            attributes[names.GPU_DEVICE] = f"cuda:{self.rank % 8}"
        start, end = (EPOCH_MS * 10**6 + math.floor((ms + self.skew) * 1e6) for ms in (entry.host, host))
        in_step = entry.parent or entry.name == "step"
        trace = f"{self.trace if in_step else entry.id << 80:032x}"
        self.job.spans.append(
            Span(
                trace,
                entry.id,
                entry.parent,
                entry.name,
                start,
                end,
                False,
                True,
                self.rank,
                gpu_ms,
                attributes,
                self.process,
                role=attributes.get(names.ROLE) or inferred_role(entry.name, attributes),
            )
        )

    def record(self, name: str, at: float, ended_by: str = "") -> None:
        self.ids += 1
        attributes = {names.ROLE: names.PROCESS_ROLE, names.ENDED_BY: ended_by}
        self._emit(_Open(name, self.ids, 0, at, None, attributes), at, None)

    def terminate(self, now: float) -> None:
        """What SIGTERM flushes. A rank that was killed has also lost the spans of its last second."""
        if self.dead:
            last = (EPOCH_MS + self.host + self.skew - self.rng.uniform(0, 1000)) * 1e6
            self.job.spans = [span for span in self.job.spans if span.rank != self.rank or span.end < last]
            return
        stack = f'  File "/work/train.py", line {40 + len(self.open)}, in main\n'
        stopped = {names.STOPPED_BY: "SIGTERM", names.STACKTRACE: stack}
        # NCCL holds the stream. The host has left those spans and gone on, so its stack shows no collective.
        if on_gpu := self.shape.nccl and bool(self.open):
            stopped |= self.awaited | {
                names.STALL_GPU: names.GPU_WAITING,
                names.STALLED_SPAN: self.open[-1].name,
            }
        self._emit(_Open(names.STOPPED_SPAN, self.ids + 1, 0, self.host, None, stopped), now, None)
        for entry in self.open:
            cut = {names.GPU_UNMEASURED: "timeout"} if on_gpu else {names.UNFINISHED: True}
            entry.attributes = entry.attributes | cut
            self._emit(entry, self.host + LAUNCH_MS if on_gpu else now, None)
        self.job.traced, traced = False, self.job.traced
        self.program.close()
        self.job.traced = traced
