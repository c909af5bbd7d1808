"""What is known of each process: from its own records, or in an old folder from its other spans."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from otel_gpu._analysis import stacks
from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.store import Record, Records, Store
from otel_gpu._model import names
from otel_gpu._util import processes

Fate = Literal["running", "finished", "crashed", "terminated", "vanished", "unknown"]
Key = tuple[int | None, Process]
HEARTBEAT_NS = 10 * 10**9
MINUTE_OF_BEATS = 7
_REPORTS = 20
#: How long NCCL's watchdog may take to end a process, after a timeout or an error.
_ABORT_NS = 600 * 10**9


@dataclass(eq=False)
class Life:
    process: Process
    rank: int | None = None
    start: int = 2**63  # on its own clock, as is `end`, its last sign of life
    end: int = 0
    world_size: int = 0
    #: The application's own provider describes the process in another way than ours does.
    aliases: set[Process] = field(default_factory=set)
    record: Span | None = None  # the latest
    records: Records | None = None  # its calls
    reports: list[Span] = field(default_factory=list)  # the latest ones of stalls and of SIGTERM
    gpu_error: Span | None = None  # the latest
    dead_thread: Span | None = None  # the record of a thread's uncaught exception
    alive: bool | None = None  # known only on its own host
    offset: int = 0  # from its clock to that of the ranks that it trained with
    fate: Fate = "unknown"
    dismissed: int = 0  # when its engine, in stopping, found it alive and killed it
    beats: list[int] = field(default_factory=list)  # the times of its records of the last minute

    def with_role(self, role: str) -> Iterator[Record]:
        if records := self.records:
            yield from (one for one in records if records.labels[one.label].span_role == role)

    def text(self, key: str) -> str:
        return str(self.record.attributes.get(key, "")) if self.record else ""

    def amount(self, key: str) -> int | None:
        return None if self.record is None or (value := self.record.amount(key)) is None else int(value)

    @cached_property
    def step_spans(self) -> Records:
        """Those that it finished, in order."""
        return self.records.finished_steps() if self.records else Records(None, self.process, [])

    @cached_property
    def steps(self) -> int:
        """Its record counts the steps that sampling left out, and its spans those since that record."""
        later = sum(one.end > (self.record.end if self.record else 0) for one in self.step_spans)
        return max(len(self.step_spans), (self.amount(names.PROCESS_STEPS) or 0) + later)

    @property
    def last_step(self) -> int | None:
        recorded = self.amount(names.PROCESS_LAST_STEP)
        # A record counts a step only once that is resolved, which can be after the next ones have ended.
        if self.step_spans and (
            recorded is None
            or len(self.step_spans) > (self.amount(names.PROCESS_STEPS) or 0)
            or (self.record and self.step_spans[-1].end > self.record.end)
        ):
            return self.step_spans[-1].number
        return recorded

    @property
    def trains(self) -> bool:
        return bool(self.amount(names.PROCESS_STEPS) or (self.records and self.records.has_steps))

    @property
    def ended_by(self) -> str:
        """A process that is killed while it answers SIGTERM may have sent no more than its report of that."""
        stopped = any(report.attributes.get(names.STOPPED_BY) == "SIGTERM" for report in self.reports)
        return self.text(names.ENDED_BY) or "SIGTERM" * bool(stopped or self.dismissed)

    @cached_property
    def error(self) -> tuple[str, str]:
        """The text and the message of the last exception in its chain that is its own, if the first is."""
        chain = stacks.chain(stacks.thrown(self.record))
        while chain[1:] and stacks.was_handled(*chain[:2]):
            del chain[0]
        own = [each for each in chain if not stacks.PEER_ERROR.search(each[1])]
        return own[-1] if chain[0] in own else chain[0]

    @property
    def was_aborted(self) -> bool:
        """By a thread that is not Python's, as gloo and NCCL do it."""
        return self.ended_by == "SIGABRT" and self.text(names.NATIVE_THREAD) == "True"

    @property
    def gpu_fault(self) -> str:
        """The error of its own GPU for which it was aborted."""
        error = self.gpu_error
        recent = error is not None and self.was_aborted and self.end - error.end < _ABORT_NS
        return str(error.attributes.get(names.ERROR_TYPE, "")) if error and recent else ""

    @property
    def timeout(self) -> Span | None:
        """Its report of a collective that timed out. The abort lets kernels end, so later progress is none."""
        found = [one for one in self.reports if one.attributes.get(names.TIMED_OUT) is True]
        found = [one for one in found if self.fate != "finished" and self.end - one.end < _ABORT_NS]
        # The Flight Recorder's answer comes in a second report, with the same start.
        return min(found, key=lambda one: (one.start // 10**8, -one.end), default=None)

    @property
    def is_victim(self) -> bool:
        """Whether it died of what another rank did."""
        followed = self.was_aborted or self.timeout or stacks.PEER_ERROR.search(self.error[1])
        return self.fate == "crashed" and self.world_size > 1 and bool(followed) and not self.gpu_fault

    @property
    def ran_out_of_memory(self) -> bool:
        return self.fate == "crashed" and self.error[1].partition(":")[0].endswith("OutOfMemoryError")

    def add_fault(self, fault: Span) -> None:
        """What its fault file says. That file's time is lost when it is copied."""
        if self.record is not None:
            self.end = min(max(self.end, fault.end), self.end + HEARTBEAT_NS * (not self.ended_by))
            self.record = self.record._replace(
                attributes=self.record.attributes | fault.attributes, trace_id=fault.trace_id
            )

    def judge(self, seems_alive: bool | None) -> None:
        if self.record is None:
            return
        alive = seems_alive if self.alive is None else self.alive
        if not self.ended_by:
            self.fate = "unknown" if alive is None else "running" if alive else "vanished"
        elif self.ended_by in ("SIGTERM", "SIGINT") or self.amount(names.EXIT_STATUS) in (128 + 2, 128 + 15):
            self.fate = "terminated"
        elif (
            self.ended_by == "exception" or self.ended_by.startswith("SIG") or self.amount(names.EXIT_STATUS)
        ):
            self.fate = "crashed"
        elif self.ended_by != "SystemExit":
            self.fate = "finished"


class Lives:
    def __init__(self) -> None:
        self.now = time.time_ns()
        self._recorded: dict[object, Life] = {}
        self._faults: dict[str, Span] = {}  # by lineage
        self._reports: dict[Key, list[Span]] = defaultdict(list)
        self._gpu_errors: dict[Key, Span] = {}
        self._dismissed: dict[tuple[str, str], int] = {}  # when, by host and pid

    def add_status(self, span: Span) -> None:
        lineage = str(span.attributes.get(names.PROCESS_LINEAGE, ""))
        if names.STOPPED_PIDS in span.attributes:
            for pid in str(span.attributes[names.STOPPED_PIDS]).split(","):
                self._dismissed[span.process.host, pid] = span.end
        elif span.role in (names.STALL_ROLE, names.STOPPED_ROLE):
            reports = self._reports[span.rank, span.process]
            reports[:] = sorted([*reports, span], key=lambda report: report.end)[-_REPORTS:]
        elif span.role == names.HARDWARE_ERROR_ROLE:
            # Xid 45 follows a process's end, and causes none.
            if span.attributes.get(names.ERROR_TYPE) != "xid_45":
                known = self._gpu_errors.get((span.rank, span.process), span)
                self._gpu_errors[span.rank, span.process] = max(known, span, key=lambda one: one.end)
        elif span.role == names.PROCESS_ROLE and names.NATIVE_THREAD in span.attributes:
            self._faults[lineage] = span
        elif span.role == names.PROCESS_ROLE:
            name = lineage.partition(",")[0]
            if (life := self._recorded.get(key := (span.process.host, name or span.process))) is None:
                # Asked now, so that a process which ends while its spans are read does not seem to vanish.
                life = self._recorded[key] = Life(span.process, alive=processes.is_alive(name))
            life.aliases.add(span.process)
            life.beats = sorted({*life.beats, span.end})[-MINUTE_OF_BEATS:]
            born = span.start - int(1e6 * (span.amount(names.PROCESS_AGE_MS) or 0))
            life.start = min(life.start, born if born >= 0 else span.start)
            if span.failed and span.name == names.PROCESS_HEARTBEAT_SPAN:
                life.dead_thread = span
            elif (span.end, span.name == names.PROCESS_END_SPAN) > (life.end, False):
                life.record, life.end, life.rank = span, span.end, span.rank
                life.world_size = int(span.amount(names.WORLD_SIZE) or 0)

    def all(self, store: Store) -> list[Life]:
        found = list(self._recorded.values())
        by_pid: dict[tuple[str, str], list[Life]] = defaultdict(list)
        for life in found:
            by_pid[life.process.host, life.process.pid].append(life)
        for key in dict.fromkeys([*store.processes, *self._reports, *self._gpu_errors]):
            (rank, process), records = key, store.processes.get(key)
            same = by_pid[process.host, process.pid]
            own = [one for one in same if process in one.aliases] or [
                one
                for one in same
                if records and one.start - HEARTBEAT_NS < records.start < one.end + HEARTBEAT_NS
            ]
            if not own:
                found.append(Life(process, rank))
            life = (own or found)[-1]
            life.aliases.add(process)
            life.rank = rank if life.rank is None else life.rank
            life.gpu_error = self._gpu_errors.get(key, life.gpu_error)
            life.reports += self._reports.get(key, ())
            for report in life.reports:
                life.start, life.end = min(life.start, report.start), max(life.end, report.end)
            if records:
                life.start, life.end = min(life.start, records.start), max(life.end, records.last.end)
                life.world_size = max(life.world_size, records.world_size)
                # It has no rank until it joins a group.
                if life.records is None or (rank == life.rank and not life.records.has_steps):
                    life.records, life.process = records, process
        for life in self._recorded.values():
            killed = self._dismissed.get((life.process.host, life.process.pid), 0)
            life.dismissed = killed * (life.start < killed < life.end + _ABORT_NS)
            if not life.alive and (fault := self._faults.get(life.text(names.PROCESS_LINEAGE))):
                life.add_fault(fault)
        return found
