"""What a check finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

#: The name of a device of the simulated runtime.
SIMULATED = "Simulated GPU"
_ROUNDS = 5


class Outcome(NamedTuple):
    result: Literal["pass", "fail", "skipped"]
    ours: str | None = None
    reference: str | None = None
    #: Why it was skipped, or what should have held.
    reason: str | None = None


def compared(agree: bool, ours: str, reference: str, rule: str) -> Outcome:
    return Outcome("pass" if agree else "fail", ours, reference, None if agree else rule)


def skipped(reason: str) -> Outcome:
    return Outcome("skipped", reason=reason)


def in_rounds(measure: Callable[[], Outcome]) -> Outcome:
    """What most rounds find: another process can spoil a round's reference, or make it agree by chance."""
    results = Counter[str]()
    while True:
        results[(outcome := measure()).result] += 1
        if outcome.result == "skipped" or results[outcome.result] > _ROUNDS / 2:
            return outcome
