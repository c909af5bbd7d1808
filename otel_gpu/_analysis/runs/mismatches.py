"""Finds the first collective that a group's ranks called in different ways."""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import combinations, starmap
from typing import NamedTuple

from otel_gpu._analysis import phrases, stacks
from otel_gpu._analysis.advice import SAME_ORDER
from otel_gpu._analysis.model import Process, Span, amount
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.runs.last_seen import STANDSTILL_MS, LastSeen
from otel_gpu._model import names

#: One collective has several names, such as `all_gather_into_tensor`. Those of objects make several.
_FAMILY = re.compile(
    r"(all_reduce|all_gather|all_to_all|reduce_scatter|reduce|broadcast|gather|scatter|barrier)(?!.*object)"
)
_USUAL = 100  # a call is usual if it is among this many before
_SAME_TENSORS = (
    "All ranks of a group must give a collective tensors of one size and type. Pad them to a common shape, "
    "and look for a call behind an `if`."
)


class _Call(NamedTuple):
    operation: str
    payload: int | None  # -1 if it is known only to be unlike the others
    dtype: str

    def differs(self, other: _Call) -> bool:
        return any(
            mine != theirs and mine not in (None, "") and theirs not in (None, "")
            for mine, theirs in zip(self, other, strict=True)
        )


@lru_cache(maxsize=1024)
def _call(operation: str, payload: float | None, dtype: str) -> _Call | None:
    if not (family := _FAMILY.match(operation)):
        return None
    # Each rank may give all_to_all another amount.
    return _Call(family[1], None if payload is None or family[1] == "all_to_all" else int(payload), dtype)


class Mismatches:
    def __init__(self) -> None:
        self._calls: dict[_Call, int] = {}
        # By process and group: a collective's number and the position of its call, alternating.
        self._seen: dict[tuple[int | None, Process], dict[tuple[str, str], array[int]]] = defaultdict(
            lambda: defaultdict(partial(array, "q"))
        )

    def add(self, span: Span) -> None:
        get = span.attributes.get
        if (number := amount(get(names.SEQUENCE))) and not get(names.FOLDED):
            payload = amount(get(names.PAYLOAD_BYTES))
            if call := _call(str(get(names.OPERATION)), payload, str(get(names.DTYPE, ""))):
                groups = self._seen[span.rank, span.process]
                pairs = groups[str(get(names.GROUP, "")), str(get(names.GROUP_RANKS, ""))]
                pairs.extend((int(number), self._calls.setdefault(call, len(self._calls))))

    def find(self, ranks: Mapping[int, LastSeen]) -> Finding | None:
        groups: dict[tuple[str, str], dict[int, array[int]]] = defaultdict(dict)
        for rank, one in ranks.items():
            for group, pairs in self._seen.get((one.life.rank, one.life.process), {}).items():
                groups[group][rank] = pairs
        return next(
            filter(None, (self._in_group(ranks, group[0], each) for group, each in groups.items())), None
        )

    def _in_group(
        self, ranks: Mapping[int, LastSeen], group: str, members: dict[int, array[int]]
    ) -> Finding | None:
        calls, first = list(self._calls), dict[int, int]()

        def numbered(rank: int) -> Iterator[tuple[int, int]]:
            return zip(members[rank][::2], members[rank][1::2], strict=True)

        variants: dict[int, set[_Call]] = defaultdict(set)
        for rank in members:
            for n, call in numbered(rank):
                if first.setdefault(n, call) != call:
                    variants[n] |= {calls[call], calls[first[n]]}
        odd = {n for n, each in variants.items() if any(starmap(_Call.differs, combinations(each, 2)))}
        passed = {rank: ranks[rank].passed.get(group, 0) for rank in members}
        reached = max((passed[rank] for rank in members if ranks[rank].wait), default=2**63)
        # NCCL can gather uneven sizes, so a difference counts only where the ranks stopped.
        stopped = sorted(n for n in odd if n >= reached - 1 and n > min(passed.values()))
        # gloo at once aborts a rank that is sent more than it expects, and that rank's last spans are lost.
        aborted = [
            rank for rank, one in ranks.items() if one.life.was_aborted and stacks.in_collective(one.stack)
        ]
        at_once = bool(aborted) and all(one.waited_ms < STANDSTILL_MS for one in ranks.values())
        by_gloo = any("gloo/transport" in one.life.error[1] for one in ranks.values())
        last = max(passed.values())
        for number in stopped[:1] or sorted(odd)[:1] + [last, last + 1] * at_once:
            made = {rank: calls[call] for rank in members for n, call in numbered(rank) if n == number}
            earlier = {calls[call] for n, call in first.items() if number - _USUAL <= n < number}
            if stopped or (number in odd and len({call[:2] for call in made.values()}) == 1):
                return _finding(ranks, made, earlier, group, number)  # a type of equal width stops nothing
            known = next(iter(made.values()), None)
            if known and known.payload and number not in odd:
                is_new = known not in earlier and known.operation in {call.operation for call in earlier}
                if is_new or (by_gloo and number > last):
                    lost = _Call(known.operation, -1, "")
                    # If the others made their usual call, the aborted rank is the odd one, and else they are.
                    usual = {lost} if is_new else earlier & {known}
                    return _finding(ranks, dict.fromkeys(aborted, lost) | made, usual, group, number)
        return None


def _finding(
    ranks: Mapping[int, LastSeen], made: dict[int, _Call], earlier: set[_Call], group: str, number: int
) -> Finding:
    sides: dict[_Call, list[int]] = {}
    for rank, call in sorted(made.items()):
        sides.setdefault(next((side for side in sides if not side.differs(call)), call), []).append(rank)

    def conformity(call: _Call) -> tuple[int, bool]:
        """The majority is right, or else the side that does what has been done before."""
        return len(sides[call]), any(not call.differs(other) for other in earlier)

    order = sorted(sides, key=conformity)
    odd = [rank for call in order if conformity(call) < conformity(order[-1]) for rank in sides[call]]
    one_operation = len({call.operation for call in sides}) == 1
    types_differ = len({call.dtype for call in sides} - {""}) > 1

    def deed(call: _Call) -> str:
        what = "gave a tensor" if call.payload is None else f"gave {call.payload:,} bytes"
        if call.payload == -1:
            what = "expected another size and was aborted by gloo"
        elif not one_operation:
            what = f"called {call.operation}"
        elif types_differ:
            what += f" of {call.dtype}"
        one = ranks[sides[call][0]]
        if one.line and (one.wait or one.life.was_aborted):
            went_on = one.wait is not None and one.wait.sequence not in (None, number)
            what += f" and then stopped at {one.line}" if went_on else f" at {one.line}"
        return f"{phrases.ranks(sides[call])} {what}"

    culprit = ranks[sides[order[0]][0]]
    summary = (
        f"In {order[0].operation if one_operation else 'collective'} {number} of group {group}, "
        f"{deed(order[0])}, whereas {phrases.listed([deed(call) for call in order[1:]])}."
    )
    summary += "" if odd else " The spans do not tell which is wrong."
    trace_id, step = culprit.trace_id, culprit.open_step
    advice = _SAME_TENSORS if one_operation else SAME_ORDER
    return Finding(
        "collective_mismatch", summary, advice, trace_id, sorted(odd) or None, order[0].operation, step
    )
