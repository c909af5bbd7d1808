"""Follows the waits of a job that has stopped to where they start, and says what is found there."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE, SAME_ORDER
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.runs.last_seen import (
    EXPORT_LAG_MS,
    MAX_RANKS,
    MIN_WAIT_MS,
    STANDSTILL_MS,
    LastSeen,
    Wait,
    parse_ranks,
)
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_TAKE_STACK = "Take that rank's stack while it hangs, with `py-spy dump --pid PID`."


class Launch:
    def __init__(self, ranks: dict[int, LastSeen], size: int) -> None:
        self._ranks, self._size = ranks, min(size, MAX_RANKS)
        self._usual_ms = max(one.usual_step_ms for one in ranks.values())
        self._limit_ms = max(
            MIN_WAIT_MS, 2 * self._usual_ms, 2 * max(one.longest_wait_ms for one in ranks.values())
        )
        self.unknowns: list[str] = []
        #: The ranks that wait, by the collective.
        self._waits: dict[tuple[object, ...], list[LastSeen]] = defaultdict(list)
        # Where no rank is seen to wait in a group, its waits have no spans, and an unfinished collective is one.
        seen_in = {one.wait.label.group for one in ranks.values() if one.wait and one.gpu}
        for one in ranks.values():
            if one.queued and one.queued.label.group not in seen_in:
                one.wait = one.queued
        numbered = {
            one.wait.label.group: one.wait
            for one in ranks.values()
            if one.wait and one.wait.sequence and not one.wait.label.pairwise
        }
        for one in ranks.values():
            if one.wait and one.wait.sequence is None and (same := numbered.get(one.wait.label.group)):
                # The Flight Recorder told its group. Another rank's span tells the rest.
                one.wait = dataclasses.replace(one.wait, label=same.label, sequence=same.sequence)
            if key := self._key_of(one.rank):
                self._waits[key].append(one)

    def findings(self) -> Iterator[Finding]:
        waiting = [one for one in self._ranks.values() if one.wait]
        long = [
            one for one in waiting if one.waited_ms >= self._limit_ms or (one.report and one.report.is_stall)
        ]
        ended = any(one.terminated or (one.wait and one.wait.failed) for one in self._ranks.values())
        # The ranks that wait for nobody are where the chains of waits start.
        starts: dict[int, list[LastSeen]] = {}
        for waiters in sorted(self._waits.values(), key=lambda waiters: -waiters[0].waited_ms):
            for rank in self._missing(waiters):
                if rank not in self._ranks or not self._ranks[rank].wait:
                    starts.setdefault(rank, waiters)
        known = [self._ranks[rank] for rank in starts if rank in self._ranks]
        # Ranks can wait for long while another one evaluates. Its other spans may be another thread's.
        at_work = (
            one.working_ms(only_forward=ended or bool(one.report)) >= starts[one.rank][0].waited_ms / 2
            for one in known
        )
        if long and known and all(at_work):
            waiters = starts[known[0].rank]
            self.unknowns.append(
                f"{phrases.ranks([one.rank for one in known]).capitalize()} had not yet "
                f"{_joined(waiters)}, but was still at work, so this may be no hang."
            )
            return
        gone = [one for one in known if not one.alive]
        # Only a stall that the job found by itself would have been reported by every living rank.
        unasked = not ended and all(
            one.report and names.LAST_STEP not in one.report.attributes and not one.gpu for one in long
        )
        if gone and (ended or (long and not unasked)):
            yield self._silent(gone, starts[gone[0].rank])
        elif long and known:
            yield from self._never_entered(known, starts)
        elif long and (deadlock := self._deadlock()):
            yield deadlock
        elif (
            starts
            and not known
            and len(starts) <= len(self._ranks)
            and (long or any(_wait(one).failed for one in waiting))
        ):
            yield self._unseen(sorted(starts), next(iter(starts.values())))
        elif long:
            yield self._nobody_missing(long, sorted(starts))
        elif behind := self._behind():
            yield self._silent(behind, [])
        else:
            yield from self._standstill()

    def _missing(self, waiters: list[LastSeen]) -> Iterator[int]:
        """The ranks that have to come before these can go on."""
        wait, here = _wait(waiters[0]), {one.rank for one in waiters}
        group = wait.label.group
        members: Iterable[int] = parse_ranks(wait.label.group_ranks)
        if wait.label.peer is not None:
            members = [wait.label.peer]
        elif not members:
            members = (
                [
                    rank
                    for rank, one in self._ranks.items()
                    if group in one.passed or (one.wait and one.wait.label.group == group)
                ]
                if group
                else []
            )
            members = members if len(members) > len(here) else sorted({*self._ranks, *range(self._size)})
        for rank in members:
            other = self._ranks.get(rank)
            numbered = wait.sequence is not None and wait.label.peer is None
            if rank not in here and not (
                other and numbered and other.passed.get(group, 0) >= (wait.sequence or 0)
            ):
                yield rank

    def _never_entered(
        self, culprits: list[LastSeen], starts: dict[int, list[LastSeen]]
    ) -> Iterator[Finding]:
        alike: dict[tuple[str, str, object], list[LastSeen]] = defaultdict(list)
        for one in culprits:
            alike[(*_whereabouts(one, waiter := starts[one.rank][0]), bool(waiter.end) or waiter)].append(one)
        for (place, advice, _), same in alike.items():
            first, waiters = same[0], starts[same[0].rank]
            ranks = [one.rank for one in same]
            subject = "They are" if ranks[1:] else "It is"
            if on_gpu := _is_on_gpu(first):
                subject = "Their GPUs are" if ranks[1:] else "Its GPU is"
            summary = f"{phrases.ranks(ranks).capitalize()} never {_joined(waiters)}{self._chained(waiters)}."
            found = self._finding("hang", f"{summary} {subject} {place}.", advice, ranks, waiters)
            yield dataclasses.replace(found, span=first.inside) if on_gpu else found

    def _deadlock(self) -> Finding | None:
        """Every rank waits, in different collectives. Those that left the common path are to blame."""
        waits_for = {
            key: {other for rank in self._missing(waiters) for other in [self._key_of(rank)] if other}
            for key, waiters in self._waits.items()
        }
        # Waits that nothing waits for, and that wait for nothing, are outside the circle.
        while True:
            awaited = set().union(*waits_for.values())
            if not (
                outside := {key for key, others in waits_for.items() if not others or key not in awaited}
            ):
                break
            waits_for = {key: others - outside for key, others in waits_for.items() if key not in outside}
        sides = [self._waits[key] for key in waits_for]
        if not sides:
            for waiters in self._waits.values():
                # After a skip, a rank's next collective in the group takes the number of the one that it skipped.
                by_call: dict[tuple[str, int | None], list[LastSeen]] = defaultdict(list)
                for one in waiters:
                    by_call[_wait(one).label.name, one.last_step].append(one)
                if len({name for name, _ in by_call}) > 1 or (
                    len(by_call) > 1 and _wait(waiters[0]).sequence
                ):
                    sides = list(by_call.values())
        if not sides:
            return None

        def conformity(side: list[LastSeen]) -> tuple[int, bool]:
            """The majority is right, or else the side that has taken its collectives in this order before."""
            return len(side), any(one.waits_as_usual for one in side)

        sides.sort(key=conformity)
        odd, rest = sides[0], sides[-1]
        if conformity(odd) == conformity(sides[1]):
            each = [
                f"{phrases.ranks([one.rank for one in side])} in {_name(side)}{_at(side[0])}"
                for side in sides
            ]
            summary = (
                f"The ranks {_have_waited(rest * 2)} for each other: "
                f"{phrases.listed(each)}. The spans do not tell which is wrong."
            )
            return self._finding("hang", summary, SAME_ORDER, None, rest)
        ranks = [one.rank for one in odd]
        rest = next(
            (side for side in reversed(sides) if side is not odd and ranks[0] in self._missing(side)), rest
        )
        summary = (
            f"{phrases.ranks(ranks).capitalize()} never {_joined(rest)}. "
            f"{'They wait' if ranks[1:] else 'It waits'} in {_name(odd)} instead{_at(odd[0])}."
        )
        if len(odd) == len(rest) and rest[0].line:
            summary += f" The other side is at {rest[0].line}."
        return self._finding("hang", summary, SAME_ORDER, ranks, rest)

    def _key_of(self, rank: int) -> tuple[object, ...] | None:
        if (one := self._ranks.get(rank)) is None or (wait := one.wait) is None:
            return None
        label = wait.label  # each pair of ranks counts its sends apart
        pair = None if label.peer is None else (label.peer, wait.sequence and rank)
        return label.group or label.name, label.group_ranks, wait.sequence, pair

    def _nobody_missing(self, waiters: list[LastSeen], unseen: list[int]) -> Finding:
        waiters = self._waits[self._key_of(max(waiters, key=lambda one: one.waited_ms).rank) or ()]
        who = phrases.ranks([one.rank for one in waiters])
        summary = f"{who.capitalize()} {_have_waited(waiters)} in {_name(waiters)}"
        if unseen:
            summary += f", but for whom cannot be told: there are no spans of {phrases.ranks(unseen)}."
            return self._finding("hang", summary, "Give the report the traces of all hosts.", None, waiters)
        advice = (
            "Check that they pass tensors of one size and type, and then the network, with NCCL_DEBUG=INFO."
        )
        if any(one.wait is one.queued for one in waiters):
            summary += ", which all have queued. Whether each GPU has reached it cannot be told."
            return self._finding(
                "hang", summary, f"Look for a kernel that does not end. {advice}", None, waiters
            )
        return self._finding(
            "hang", summary + ", although no rank is missing from it.", advice, None, waiters
        )

    def _unseen(self, ranks: list[int], waiters: list[LastSeen]) -> Finding:
        summary = f"{phrases.ranks(ranks).capitalize()} sent no spans, and never {_joined(waiters)}."
        return self._finding(
            "silent_rank",
            summary,
            f"If the report has all hosts' traces: {ADVICE['silent_rank']}",
            ranks,
            waiters,
        )

    def _behind(self) -> list[LastSeen]:
        """In an old folder: the ranks whose spans end before the others' do, where no wait leads to them."""
        stepped = [one for one in self._ranks.values() if one.last_step is not None]
        quiet = [one for one in stepped if not (one.life.record or one.alive or one.wait)]
        if terminated := [one for one in stepped if one.terminated]:
            reached = min(max(one.last_step or 0, one.open_step or 0) for one in terminated)
            return [one for one in quiet if one.failure or (one.last_step or 0) < reached]
        last = max((one.last_step or 0 for one in stepped), default=0)
        at_the_end = sum(one.last_step == last for one in stepped)
        running = time.time_ns() - max(one.end for one in self._ranks.values()) < 60e9
        agreed = at_the_end >= max(2, len(stepped) / 2) and not running
        return [
            one
            for one in quiet
            if (steps := last - (one.last_step or 0)) >= 3
            and one.busy_ms < steps * self._usual_ms / 2
            and (agreed or steps * self._usual_ms > EXPORT_LAG_MS * (4 if running else 1))
        ]

    def _silent(self, gone: list[LastSeen], waiters: list[LastSeen]) -> Finding:
        first = min(gone, key=lambda one: (one.failure is not None, one.last_step or 0))
        together = [
            one.rank
            for one in gone
            if bool(one.failure) == bool(first.failure)
            and ((one.last_step or 0) - (first.last_step or 0)) * self._usual_ms
            <= (EXPORT_LAG_MS if waiters else 0)
        ]
        when = "before finishing a step" if first.last_step is None else f"after step {first.last_step}"
        summary, advice = f"{phrases.ranks(together).capitalize()} went silent {when}", ADVICE["silent_rank"]
        if failure := first.failure:
            summary += f", with {failure.attributes.get(names.ERROR_TYPE, 'an error')} in {failure.name}"
            advice = "Mend that error first, since the other ranks only followed. `otel-gpu show` prints it."
        if waiters:
            summary += f", and never {_joined(waiters)}."
        else:
            last = max(max(one.last_step or 0, one.open_step or 0) for one in self._ranks.values())
            summary += f", while others reached step {last}."
        trace_id = failure.trace_id if failure else first.trace_id
        span = failure.name if failure else None
        return Finding("silent_rank", summary, advice, trace_id, together, span, first.last_step)

    def _standstill(self) -> Iterator[Finding]:
        """A stall in which no rank is seen to wait for another."""
        limit_ms = max(STANDSTILL_MS, 10 * self._usual_ms)
        stuck = [
            (one, report)
            for one in self._ranks.values()
            if (report := one.report)
            and (report.is_stall or (one.last_step is not None and report.host_ms >= limit_ms))
        ]
        if not stuck:
            return
        places: dict[str, list[int]] = defaultdict(list)
        for one, _ in stuck:
            places[_place(one)].append(one.rank)
        first, report = max(stuck, key=lambda pair: pair[1].host_ms)
        after = "" if first.last_step is None else f" after step {first.last_step}"
        where = [
            f"{phrases.ranks(ranks)} {'are' if ranks[1:] else 'is'} {place}"
            if len(self._ranks) > 1
            else f"it is {place}"
            for place, ranks in sorted(places.items(), key=lambda item: len(item[1]))
            if place
        ]
        yield Finding(
            "hang",
            f"The program has been stuck for {duration(report.host_ms)}{after}"
            f"{': ' * bool(where)}{phrases.listed(where)}.",
            "Look at what that line waits for. The trace has the whole stack.",
            report.trace_id,
            sorted(one.rank for one, _ in stuck) if len(stuck) < len(self._ranks) else None,
            first.inside or None,
            None if first.last_step is None else first.last_step + 1,
        )

    def _chained(self, waiters: list[LastSeen]) -> str:
        more = sum(bool(one.wait) for one in self._ranks.values()) - len(waiters)
        return f", with {counted(more, 'more rank')} waiting in turn" if more else ""

    def _finding(
        self, kind: str, summary: str, advice: str, ranks: list[int] | None, waiters: list[LastSeen]
    ) -> Finding:
        first = waiters[0]
        step = (
            first.open_step if first.open_step is not None or first.last_step is None else first.last_step + 1
        )
        wait, culprit = _wait(first), self._ranks.get(ranks[0], first) if ranks else first
        return Finding(
            kind, summary, advice, culprit.trace_id, ranks and sorted(ranks), wait.label.name, step
        )


def _wait(one: LastSeen) -> Wait:
    assert one.wait is not None
    return one.wait


def _name(waiters: list[LastSeen]) -> str:
    return _wait(waiters[0]).name


def _have_waited(waiters: list[LastSeen]) -> str:
    waited = f"{'have' if waiters[1:] else 'has'} waited"  # a dump does not say for how long
    return f"{waited} {duration(max(one.waited_ms for one in waiters))}" if waiters[0].end else waited


def _joined(waiters: list[LastSeen]) -> str:
    wait, who = _wait(waiters[0]), phrases.ranks([one.rank for one in waiters])
    waited = _have_waited(waiters)
    if wait.failed:
        waited = f"failed after {duration(max(one.waited_ms for one in waiters))}"
    if waiters[0].gpu == names.GPU_WAITING and waiters[0].line:
        waited += f" at {waiters[0].line}"
    if wait.label.peer is not None:
        return (
            f"answered {_name(waiters).removesuffix(f' with rank {wait.label.peer}')}, where {who} {waited}"
        )
    return f"entered {_name(waiters)}, where {who} {waited}"


def _at(one: LastSeen) -> str:
    return f", at {one.line}" if one.line else ""


def _is_on_gpu(one: LastSeen) -> bool:
    """Whether its GPU's work has stood still for long. At SIGTERM a healthy GPU is at work too."""
    long = one.report is not None and (one.report.is_stall or one.report.host_ms >= STANDSTILL_MS)
    return long and one.gpu in (names.GPU_WORKING, names.GPU_BEHIND)


def _whereabouts(one: LastSeen, waiter: LastSeen) -> tuple[str, str]:
    """Where a rank that never came is, and what to do about it."""
    if _is_on_gpu(one):
        place = f"stuck in the work of {one.inside}"
        if one.gpu == names.GPU_BEHIND:
            place = f"stuck in work that was queued just before {one.inside}, which therefore never ended"
        return place, "Find the kernel that does not end, with CUDA_LAUNCH_BLOCKING=1. Then try another GPU."
    stale = one.life.end + one.life.offset < _wait(waiter).start + waiter.life.offset
    if stale and (one.outlasted or one.life.fate == "running") and not one.report:
        return "alive but sending nothing, as when C code holds the GIL", _TAKE_STACK
    if not one.line:
        return _place(one) or "sending nothing, so stuck outside any span, or dead", _TAKE_STACK
    return _place(one), (
        "Look at what that line waits for: a file, a lock, a loader's worker or a kernel. The trace has "
        "the whole stack."
    )


def _place(one: LastSeen) -> str:
    if one.line and one.inside:
        return f"in `{one.line}`, inside {one.inside}"
    return f"in `{one.line}`" if one.line else f"in {one.inside}" if one.inside else ""
