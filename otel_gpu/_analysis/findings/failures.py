"""Every kind of failure, with its message and a trace, however rare it is."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from otel_gpu._analysis import phrases, stacks
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import Result, Section, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._util.text import counted

_LISTED = 10
_MESSAGE_CHARACTERS = 600


@dataclass(frozen=True)
class Failure:
    """An entry of `failures[]`: those of one type in one innermost span, with the first one's message and trace."""

    span: str
    count: int
    ranks: list[int] | None
    error: str
    trace_id: str

    @property
    def sentence(self) -> str:
        return (
            f"{counted(self.count, 'call')} of {self.span} failed{phrases.on_ranks(self.ranks)}: {self.error}"
        )


class Failures(Analysis):
    def __init__(self) -> None:
        # By name, type and origin, and then by the span's id: the start, the rank, the error and the trace.
        self._failed: dict[tuple[str, str, bool], dict[int, tuple[int, int | None, str, str]]] = defaultdict(
            dict
        )
        self._passed_on: set[tuple[int, str]] = set()  # a parent's id, and the type of its child's error
        self._errors: dict[str, str] = {}  # so that a message is kept once

    def add(self, span: Span) -> None:
        if span.failed:
            error = phrases.cut(" ".join(span.error.split()), _MESSAGE_CHARACTERS)
            about = span.start, span.rank, self._errors.setdefault(error, error), span.trace_id
            is_own = not stacks.PEER_ERROR.search(error)  # torch raises both kinds as RuntimeError
            self._failed[span.name, span.error_type, is_own][span.id] = about
            self._passed_on.add((span.parent, span.error_type))

    def finish(self, run: Run) -> Result:
        found = []
        for (name, kind, _), failed in self._failed.items():
            if own := [one for key, one in failed.items() if (key, kind) not in self._passed_on]:
                ranks = sorted({one[1] for one in own if one[1] is not None})
                found.append(Failure(name, len(own), ranks or None, *min(own, key=lambda one: one[0])[2:]))
        found.sort(key=lambda one: (-one.count, one.span, one.error))
        lines = [f"{one.sentence} (trace {one.trace_id})" for one in found[:_LISTED]]
        lines += [f"{len(found) - _LISTED:,} more are in --json."] * (len(found) > _LISTED)
        section = Section("failures", "Failures", [Text(lines)]) if found else None
        return Result(section=section, json={"failures": found or None})
