"""Where each process was when its spans end: waiting for other ranks, at work, or gone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PureWindowsPath
from statistics import median

from otel_gpu._analysis import stacks
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.runs.lives import Life
from otel_gpu._analysis.store import Label, Record, Role, State, label_of
from otel_gpu._model import names

_COLLECTIVE = re.compile(
    r"all_(reduce|gather|to_all)|reduce_scatter|broadcast|barrier|(gradient|collective)_wait"
)
#: Spans are sent every second by default, so a process that is killed can lose about this much of its end.
EXPORT_LAG_MS = 2500
#: A process that was stopped counts as stuck if it had stood still for this long.
STANDSTILL_MS = 5000
MIN_WAIT_MS = 2000
MAX_RANKS = 2**20


@dataclass(frozen=True)
class Wait:
    label: Label
    sequence: int | None
    start: int
    trace_id: str
    failed: bool = False

    @property
    def name(self) -> str:
        """Such as `all_reduce 5 of group 1`."""
        name = self.label.name + ("" if self.sequence is None else f" {self.sequence}")
        if self.label.peer is not None:
            return f"{name} with rank {self.label.peer}"
        return f"{name} of group {self.label.group}" if self.label.group else name


@dataclass(eq=False)
class LastSeen:
    rank: int
    life: Life
    end: int = 0  # of its last span
    trace_id: str = ""  # the one that best shows where it was
    last_step: int | None = None  # that it finished
    last_step_end: int = 0
    open_step: int | None = None
    usual_step_ms: float = 0.0
    longest_wait_ms: float = 0.0
    #: By group: the highest number of a collective that it got past.
    passed: dict[str, int] = field(default_factory=dict)
    #: The labels of each two waits in a row that it got past.
    habits: set[tuple[int, int]] = field(default_factory=set)
    previous_wait: int = -1
    #: Whether its last wait has followed the one before it in the past.
    waits_as_usual: bool = False
    wait: Wait | None = None
    #: Where its GPU stands, if that is known: one of names.GPU_WAITING, GPU_WORKING and GPU_BEHIND.
    gpu: str = ""
    #: A collective that it has queued and not finished, although its GPU is in no wait's span.
    queued: Wait | None = None
    #: It recorded no end, but was still there when the others timed out.
    outlasted: bool = False
    inside: str = ""  # the innermost span that it never left
    report: Span | None = None  # of a stall that did not end, or of SIGTERM
    failure: Span | None = None  # an error after which it did nothing more
    #: The wait that failed or timed out, and when.
    gave_up: tuple[Wait, int] | None = None

    @property
    def alive(self) -> bool:
        """Whether it was there to say where it stood."""
        return bool(self.report or self.inside or self.outlasted) or self.life.fate in (
            "running",
            "terminated",
            "crashed",
        )

    @property
    def terminated(self) -> bool:
        return self.report is not None and self.report.role == names.STOPPED_ROLE

    @property
    def busy_ms(self) -> float:
        """For how long its spans go on after its last step."""
        return (self.end - self.last_step_end) / 1e6 if self.last_step_end else 0.0

    def working_ms(self, *, only_forward: bool) -> float:
        """For how long after its last step it kept finishing spans."""
        later = _work_after(self.life, self.last_step_end) if self.last_step_end else ()
        ends = (one.end for one, role in later if role == names.FORWARD_ROLE or not only_forward)
        return (max(ends, default=self.last_step_end) - self.last_step_end) / 1e6

    @property
    def waited_ms(self) -> float:
        return (self.end - self.wait.start) / 1e6 if self.wait else 0.0

    @property
    def still_ms(self) -> float:
        """As of its last record, unless it has worked since."""
        went_on = (record := self.life.record) and any(_work_after(self.life, record.end))
        return 0 if went_on else self.life.amount(names.PROCESS_STILL_MS) or 0

    @property
    def stack(self) -> str:
        if self.life.ended_by == "exception":
            return self.life.error[0]
        return stacks.of(self.report or self.life.record)

    @property
    def line(self) -> str:
        if self.report and self.gpu == names.GPU_WAITING and self.wait:  # its host may have gone on
            issued_at = PureWindowsPath(str(self.report.attributes.get(names.ISSUED_AT, ""))).name
            if issued_at:
                return issued_at
        return stacks.line(self.stack)

    def entered(self, wait: Wait) -> int | None:
        """When its host came to another rank's collective."""
        if (wait.sequence or 0) <= 0 or wait.label.pairwise or not (records := self.life.records):
            return None
        for one in map(records.__getitem__, records.notable_by_start):
            label = records.labels[one.label]
            if (one.number, label.group) == (wait.sequence, wait.label.group) and not label.pairwise:
                return one.start
        return None

    def place_between(self, start: int, end: int) -> str:
        """The line, the function or the span in which it spent most of that time, if one is known."""
        for report in self.life.reports:
            if start < report.end < end and (line := stacks.line(stacks.of(report))):
                return f"`{line}`"
        if not (records := self.life.records):
            return ""
        half, found = (end - start) / 2, ""
        for one in records.by_start(self.last_step_end and min(start, self.last_step_end)):
            if min(one.end, end) - max(one.start, start) > half:
                found = records.labels[one.label].name
            for frame, ms, _ in records.samples.get(one.id, ()) if one.end > start else ():
                if ms * 1e6 > half:
                    return frame
        return found


def _work_after(life: Life, start: int) -> Iterator[tuple[Record, str]]:
    """The spans that began later and were finished, with their roles. A stuck process still collects."""
    if records := life.records:
        for one in records.by_start(start):
            if not one.state and (role := records.labels[one.label].span_role) != names.GC_ROLE:
                yield one, role


def find(life: Life, failure: Span | None) -> LastSeen:
    records, reports, timeout = life.records, life.reports, life.timeout
    seen = LastSeen(life.rank or 0, life)
    step_ends: list[int] = []
    unfinished: list[Record] = []
    progress = 0  # the start of the last step or wait that it finished
    progress_end = 0
    last_wait: Record | None = None
    stalled = {hash(report.parent) for report in reports}
    labels = records.labels if records else []
    if records:
        seen.end, seen.trace_id = records.last.end, records.last.trace_id
        if reports:
            stalled -= {one.id for one in records if one.state != State.OPEN}
    for record in map(records.__getitem__, records.notable_by_start) if records else ():
        label = labels[record.label]
        if label.group:
            seen.passed.setdefault(label.group, 0)
            last_wait = record if label.role == Role.WAIT else last_wait
        if record.state == State.OPEN or (record.state == State.FAILED and label.role != Role.WORK):
            unfinished.append(record)
            continue
        if label.role == Role.STEP:
            step_ends.append(record.end)
            seen.last_step, seen.last_step_end = record.number, record.end
        elif label.role == Role.WAIT:
            if label.group and not label.pairwise:
                seen.passed[label.group] = max(seen.passed[label.group], record.number)
            if len(step_ends) != 1 and (step_ends or not (records and records.has_steps)):
                seen.longest_wait_ms = max(seen.longest_wait_ms, record.ms)
            seen.habits.add((seen.previous_wait, record.label))
            seen.previous_wait = record.label
        else:
            continue
        progress, progress_end = record.start, max(progress_end, record.end)
    if len(step_ends) > 1:
        seen.usual_step_ms = median(after - before for before, after in pairwise(step_ends)) / 1e6
    # A span that it went on from, such as one that an interrupt cut short, is not where it stopped.
    unfinished = [one for one in unfinished if one.end >= progress_end or one.start >= progress]
    for record in unfinished:
        label = labels[record.label]
        if label.role == Role.STEP:
            seen.open_step = record.number if seen.open_step is None else seen.open_step
        elif (
            label.role == Role.WAIT and record.start >= progress and not (seen.wait and seen.wait.label.group)
        ):
            # On a GPU the host queues more collectives behind the one that is stuck, so the first counts.
            number = record.number if record.number >= 0 else None
            seen.wait = Wait(label, number, record.start, record.trace_id, record.state == State.FAILED)
            following = (labels[then] for first, then in seen.habits if first == seen.previous_wait)
            seen.waits_as_usual = any((one.name, one.group) == (label.name, label.group) for one in following)
        if record.state == State.OPEN:
            seen.inside, seen.trace_id = label.name, record.trace_id
    if timeout:
        seen.report, seen.end, seen.last_step, failure = timeout, timeout.end, None, None
    else:
        _read_reports(seen, reports, stalled, progress_end)
    if life.record:
        _read_record(seen, life.record)
    if seen.report:
        _locate(seen, seen.report)
    if failure and failure.end >= progress_end:
        if not stacks.PEER_ERROR.search(f"{failure.attributes.get(names.ERROR_TYPE)} {failure.message}"):
            seen.failure = failure
            return seen
        seen.wait = seen.wait or Wait(label_of(failure), None, failure.start, failure.trace_id, failed=True)
        # DDP's error surfaces in `backward`, around its wait.
        if last_wait and last_wait.start >= failure.start:
            wait = Wait(labels[last_wait.label], last_wait.number, last_wait.start, last_wait.trace_id)
            seen.gave_up = wait, failure.end
    elif timeout and seen.wait:
        seen.gave_up = seen.wait, timeout.end
    return seen


def _read_reports(seen: LastSeen, reports: Sequence[Span], stalled: set[int], progress_end: int) -> None:
    """Keeps the latest report of something that never ended."""
    for report in sorted(reports, key=lambda report: report.end):
        label, number = label_of(report), report.amount(names.SEQUENCE)
        if report.attributes.get(names.STOPPED_BY) == "exit":
            seen.report = None
            continue
        if progress_end > report.end:
            continue
        if report.is_stall:
            own = names.LAST_STEP in report.attributes or names.STALL_GPU in report.attributes
            # An unsampled span is never exported, so whether it ended is unknown.
            ended = not own and hash(report.parent) not in stalled
            went_on = (
                number is not None and seen.passed.get(label.group, 0) >= number > 0 and not label.pairwise
            )
            if own and not (label.group or names.STALL_GPU in report.attributes):
                # Inside a span, those of other traces may be another thread's.
                later = _work_after(seen.life, report.end)
                went_on = any(not report.parent or one.trace_id == report.trace_id for one, _ in later)
            if ended or went_on or not (own or report.parent):
                continue
        seen.report, seen.end = report, max(seen.end, report.end)


def _read_record(seen: LastSeen, record: Span) -> None:
    """A process's last record serves as a report, where it made none."""
    life, seen.trace_id = seen.life, record.trace_id
    if life.fate == "finished":
        seen.report, seen.wait, seen.inside = None, None, ""
    elif life.fate == "terminated" and not seen.report:
        seen.report = record._replace(start=record.end - int(1e6 * seen.still_ms))
        seen.end = max(seen.end, record.end)


def _locate(seen: LastSeen, report: Span) -> None:
    if seen.life.fate != "crashed":
        seen.trace_id = report.trace_id
    if (last_step := report.amount(names.LAST_STEP)) is not None:
        seen.last_step = int(last_step)
    name = str(report.attributes.get(names.STALLED_SPAN, ""))
    seen.inside = name or seen.inside
    label, number = label_of(report), report.amount(names.SEQUENCE)
    label = label._replace(
        name=label.operation if label.operation not in ("", "wait") else name or "a collective"
    )
    wait = Wait(label, None if number is None else int(number), report.start, report.trace_id)
    state = report.attributes.get(names.STALL_GPU)
    if state == names.GPU_WAITING:
        seen.gpu, seen.wait = names.GPU_WAITING, wait
        if wait.sequence and not label.pairwise:  # an abort may have let it and later ones end
            seen.passed[label.group] = min(seen.passed.get(label.group, 0), wait.sequence - 1)
    elif state in (names.GPU_WORKING, names.GPU_BEHIND):
        # The waits that its host has queued since are unfinished too, but its GPU never got to them.
        seen.gpu, seen.wait = str(state), None
        seen.queued = wait if label.group and number is None else None
    elif label.role == Role.WAIT or _COLLECTIVE.match(name) or stacks.in_collective(stacks.of(report)):
        seen.wait = seen.wait or wait


def parse_ranks(text: str) -> list[int]:
    """From text such as `0-3,8`."""
    ranks: list[int] = []
    for first, last in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text):
        ranks += range(int(first), int(last or first) + 1)[: MAX_RANKS - len(ranks)]
    return ranks
