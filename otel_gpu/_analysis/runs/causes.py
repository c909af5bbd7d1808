"""Says where the end of an attempt began, from its processes' own records."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from otel_gpu._analysis import phrases, stacks
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.runs.last_seen import EXPORT_LAG_MS, MIN_WAIT_MS, STANDSTILL_MS, LastSeen, parse_ranks
from otel_gpu._model import names
from otel_gpu._model.xids import PROGRAM_XIDS
from otel_gpu._util.text import duration

_SERVING = re.compile(
    r"asyncio[/\\]|gunicorn[/\\]|in (serve_forever|wait_for_termination|accept|\w+_busy_loop|run_event_loop)\n"
)
_HOST_MEMORY = re.compile(
    r"\AMemoryError|killed by signal: Killed|DefaultCPUAllocator|Cannot allocate memory"
)
_NO_WORK = (names.GC_ROLE, names.COMPILE_ROLE, names.LOAD_ROLE, names.SAVE_ROLE)
_cut = partial(phrases.cut, length=300)
_STALL_MS = 60_000


class Causes:
    def __init__(self, everyone: Sequence[LastSeen]) -> None:
        self._everyone = everyone
        self.victims = [one for one in everyone if one.life.is_victim]

    def crash(self, crashed: Sequence[LastSeen]) -> Finding:
        """Of those that failed first, and in the same way. Steps are compared before clocks."""
        # A process that a signal killed has lost its last steps.
        by_steps = not any(one.life.ended_by.startswith("SIG") for one in crashed)
        first = min(crashed, key=lambda one: (one.life.steps * by_steps, one.life.end + one.life.offset))
        alike = [one for one in crashed if _signature(one) == _signature(first)]
        life, failure = first.life, first.failure
        span = failure.name if failure and failure.message in life.error[1] and life.error[1] else None
        when, step = self._when(first)
        summary = f"{self._who(alike)} {_ending(first, when + f', in {span}' * bool(span))}"
        for other in [one for one in crashed if one not in alike][:1]:
            summary += f" {self._who([other])} then {_ending(other)}"
        began = stacks.chain(stacks.thrown(life.record))[0]
        if (
            began != life.error
            and not began[1].startswith("StopIteration")
            and not stacks.PEER_ERROR.search(began[1])
        ):
            summary += f" That followed an earlier error{_at_line(began)}"
        advice = "Mend that error. The trace has its whole stack."
        if _HOST_MEMORY.search(life.error[1]):
            advice = (
                "The host has probably run out of memory. Check the job's limit, and what it keeps in RAM."
            )
        if life.gpu_fault:
            advice = "Find the kernel with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer."
            if life.gpu_fault not in PROGRAM_XIDS:
                advice = "Resume from a checkpoint without that card."
        elif life.ended_by.startswith("SIG"):
            advice = (
                "Native code ended it. Read the end of its output, and check what that line passes to it."
            )
        elif not life.error[1]:
            advice = "The program chose that status. The end of its output should say why."
        return self._finding("crash", summary + self._followers(), advice, alike, first, step, span)

    def behind(self, found: Finding) -> Finding:
        """A rank that left the others' path to handle an error, as in `finally: barrier()`, failed of that error."""
        errors = {one: stacks.chain(stacks.thrown(one.report))[0] for one in self._everyone}
        failed = [one for one, (_, text) in errors.items() if text and not stacks.PEER_ERROR.search(text)]
        if not failed or not set(found.ranks or ()) <= {one.rank for one in failed}:
            return found
        first = min(failed, key=lambda one: one.life.steps)
        alike = [one for one in failed if stacks.line(errors[one][0]) == stacks.line(errors[first][0])]
        when, step = self._when(first)
        summary = (
            f"{self._who(alike)} failed{when}{',' * bool(when)}{_at_line(errors[first])} In handling that, "
            f"{'they' if alike[1:] else 'it'} waited at {first.line} for ranks that were elsewhere."
        )
        advice = "Mend that error, and call no collective in `except` or `finally`: the other ranks never get there."
        return self._finding("crash", summary, advice, alike, first, step)

    def too_late(self) -> Finding | None:
        """Ranks that came to a collective only once the others had given up on it, and then failed with them."""
        ends = [
            (one.gave_up[1] + one.life.offset, one.gave_up[0], one) for one in self._everyone if one.gave_up
        ]
        if not ends:
            return None
        deadline, wait, first = min(ends, key=lambda each: each[0])
        since = wait.start + first.life.offset
        entered = {one: at + one.life.offset for one in self._everyone if (at := one.entered(wait))}
        # The rank that ends a wait by dying has not come at all, and a collective that fails at once has no latecomer.
        is_whole = len(entered) >= (len(parse_ranks(wait.label.group_ranks)) or len(self._everyone))
        late = [one for one, at in entered.items() if at > deadline]
        if not (late and is_whole and deadline - since > MIN_WAIT_MS * 1e6):
            return None
        waiters = [one for one in entered if one not in late]
        place = late[0].place_between(since - late[0].life.offset, entered[late[0]] - late[0].life.offset)
        summary = (
            f"{self._who(late)} came {duration((entered[late[0]] - since) / 1e6)} late to {wait.name}, "
            f"where {self._who(waiters).lower()} had timed out by then."
        ) + f" Meanwhile {'they were' if late[1:] else 'it was'} in {place}." * bool(place)
        advice = (
            "Share or shorten the work that only it does there, or give the process group a longer `timeout`."
        )
        return self._finding("hang", summary, advice, late, late[0], self._when(first)[1], wait.label.name)

    def dead_thread(self, some: Sequence[LastSeen]) -> Finding:
        record = some[0].life.dead_thread
        assert record is not None
        who = self._who(some)
        summary = (
            f"A thread of {who[0].lower()}{who[1:]} died{_at_line(stacks.chain(stacks.thrown(record))[-1])}"
        )
        advice = "Mend that error, and have the program fail with it: nothing tells the other threads."
        return dataclasses.replace(
            self._finding("crash", summary, advice, some, some[0], None), trace_id=record.trace_id
        )

    def left(self, gone: Sequence[LastSeen]) -> Finding:
        """Ranks that ended with no fault, while the others still needed them."""
        first = min(gone, key=lambda one: one.life.steps)
        alike = [one for one in gone if one.life.steps == first.life.steps or one.life.fate == "terminated"]
        when, step = self._when(first)
        how, advice = (
            "exited normally",
            "Give all ranks the same number of batches and the same reason to stop, or use DDP's `join()`. "
            "If it caught an error, the end of its output may show it.",
        )
        if first.life.fate == "terminated":
            how, advice = (
                f"got {first.life.ended_by}",
                "Find out who sent the signal: the scheduler, a preempted host or a person.",
            )
        elif (failure := first.failure) is not None and failure.end >= first.last_step_end:
            when += f", after it caught an error in {failure.name} ({_cut(failure.message)})"
            advice = "Mend that error, and let it end the process, so that the job fails where it began."
        waiting = [one.rank for one in self._everyone if one.wait and one not in alike]
        rest = self._followers() or f" {phrases.ranks(waiting).capitalize()} waited for it." * bool(waiting)
        summary = f"{self._who(alike)} {how}{when}, while the others went on.{rest}"
        return self._finding("crash" if self.victims else "hang", summary, advice, alike, first, step)

    def vanished(self, gone: Sequence[LastSeen]) -> Finding:
        first = min(
            gone, key=lambda one: -one.life.steps if len(gone) == len(self._everyone) else one.life.steps
        )
        when, step = self._when(first)
        summary = f"{self._who(gone)} vanished{when}, and recorded no exit."
        if (
            step is not None
            and step == first.life.last_step
            and first.life.end - first.last_step_end < 1e6 * EXPORT_LAG_MS
        ):
            summary += " Steps of its last second may be missing."
        elif first.line and step is None:
            summary += f" Its last heartbeat was from {first.line}."
        return self._finding(
            "silent_rank", summary + self._followers(), ADVICE["silent_rank"], gone, first, step
        )

    def frozen(self, some: Sequence[LastSeen], ms: float) -> Finding:
        alive = all(one.life.alive or one.life.dismissed for one in some)
        summary = (
            f"{self._who(some)} sent nothing for {duration(ms)}, while other processes of the run did: "
            f"{'alive, but frozen' if alive else 'frozen or dead'}."
        )
        advice = (
            f"Look at it with `ps -o stat,wchan {some[0].life.process.pid}` and `py-spy dump`: SIGSTOP, a debugger, "
            "a stuck driver and C code that holds the GIL all stop a whole process."
        )
        return self._finding("hang", summary, advice, some, some[0], None)

    def unexplained(self) -> Finding:
        """Only victims are known."""
        first = min(self.victims, key=lambda one: one.life.end + one.life.offset)
        when, step = self._when(first)
        summary = f"{self._who([first])} {_ending(first, when)} The traces do not show where that began."
        advice = (
            "Give the report the traces of all hosts, and read the end of each rank's output. Check that the "
            "ranks pass tensors of one size and type, and then the network."
        )
        return Finding("crash", summary, advice, first.trace_id, None, None, step)

    def stuck_at_start(self) -> Finding | None:
        """A service that waits for requests stands still too."""
        limits = {"terminated": STANDSTILL_MS, "running": _STALL_MS, "vanished": _STALL_MS}
        stuck = [one for one in self._everyone if one.still_ms >= limits.get(one.life.fate, math.inf)]
        if not stuck or any(
            one.life.steps or _has_worked(one) or _SERVING.search(one.stack) for one in self._everyone
        ):
            return None
        culprits = [one for one in stuck if not stacks.in_collective(one.stack)] or stuck
        if len(stuck) + len(self.victims) < len(self._everyone):  # another is at work, and may be waited for
            return None
        places: dict[str, list[LastSeen]] = defaultdict(list)
        for one in culprits + [one for one in stuck if one not in culprits]:
            places[one.line].append(one)
        where = [f"{self._who(same).lower()} stood at {line}" for line, same in places.items()]
        first = culprits[0]
        until = f", until {first.life.ended_by} came" if first.life.fate == "terminated" else ""
        length = duration(min(one.still_ms for one in stuck))
        summary = f"No step was finished: {phrases.listed(where)} for {length}{until}."
        advice = "Look at what that line waits for: a lock, a download, a mount or a rank that never started."
        return self._finding("hang", summary, advice, culprits, first, None)

    def _when(self, one: LastSeen) -> tuple[str, int | None]:
        life, step = one.life, one.life.last_step
        if one.open_step is not None:
            return f" in step {one.open_step}", one.open_step
        if life.fate == "vanished" or life.text(names.NATIVE_THREAD):
            # Its last spans were lost with it, but the ranks that it trained with got no further than it did.
            peers = [other.life for other in self._everyone if other.habits]
            theirs = min(
                (peer.last_step or 0 for peer in peers if peer.steps and peer.ended_by and peer is not life),
                default=-1,
            )
            usual_ms = max(other.usual_step_ms for other in self._everyone)
            if 0 < theirs - (-1 if step is None else step) <= EXPORT_LAG_MS / max(usual_ms, 1e-3):
                step = theirs
        elif step is None and any(other.life.trains for other in self._everyone):
            return " before its first step", None
        return "" if step is None else f" after step {step}", step

    def _who(self, some: Sequence[LastSeen]) -> str:
        if None not in (ranks := {one.life.rank for one in some}):
            return phrases.ranks({rank or 0 for rank in ranks}).capitalize()
        if list(self._everyone) == list(some[:1]):
            return "The program"
        return f"Process{'es' * bool(some[1:])} " + phrases.listed(
            [f"{one.life.process.pid} on {one.life.process.host}" for one in some]
        )

    def _followers(self) -> str:
        return f" {self._who(self.victims)} failed only as a result." if self.victims else ""

    def _finding(
        self,
        kind: str,
        summary: str,
        advice: str,
        culprits: Sequence[LastSeen],
        first: LastSeen,
        step: int | None,
        span: str | None = None,
    ) -> Finding:
        ranks = sorted({one.life.rank for one in culprits if one.life.rank is not None})
        some = len(ranks) < max(len(self._everyone), first.life.world_size)
        return Finding(kind, summary, advice, first.trace_id, ranks if ranks and some else None, span, step)


def _at_line(error: tuple[str, str]) -> str:
    """Such as ` at train.py:88: KeyError: 'loss'.`, for one exception of a chain."""
    line, message = stacks.line(error[0]), _cut(error[1].partition("\n")[0])
    return f"{f' at {line}' * bool(line)}: {message}".removesuffix(".") + "."


def _signature(one: LastSeen) -> tuple[str, str, str]:
    return one.life.ended_by, one.life.text(names.ERROR_TYPE), one.line


def _ending(one: LastSeen, when: str = "") -> str:
    """Such as `crashed in step 3, at train.py:88: KeyError: 'loss'.`"""
    life, at = one.life, f", at {one.line}" * bool(one.line)
    if life.gpu_fault:  # its host had run ahead, so its line says nothing
        cause = "a faulty kernel" if life.gpu_fault in PROGRAM_XIDS else "an error of its GPU"
        return f"was aborted{when}, for {cause} ({life.gpu_fault})."
    if life.ended_by.startswith("SIG"):
        return f"died of {life.ended_by}{when}{at}."
    # The message of a worker's error holds that worker's traceback, and ends with the original.
    first, *more = [line for line in life.error[1].splitlines() if line.strip()] or [""]
    message = _cut(f"{first} {more[-1]}" if more and "Traceback" in life.error[1] else first)
    verb = (
        "crashed" if life.ended_by == "exception" else f"exited with status {life.amount(names.EXIT_STATUS)}"
    )
    return f"{verb}{when}{at}{f': {message}' * bool(message)}".removesuffix(".") + "."


def _has_worked(one: LastSeen) -> bool:
    """Whether it has run a model, or any other span more than once, as a service does."""
    if not (records := one.life.records):
        return False
    counts = Counter(records.labels[call.label] for call in records if not call.state)
    return any(
        label.span_role == names.FORWARD_ROLE
        or (count > 1 and not label.role and label.span_role not in _NO_WORK)
        for label, count in counts.items()
    )
