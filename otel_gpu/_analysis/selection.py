"""Picks one trace out of many."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass

from otel_gpu._analysis.links import with_batches
from otel_gpu._analysis.model import Span, TraceError
from otel_gpu._analysis.phrases import listed
from otel_gpu._analysis.spool import Spool
from otel_gpu._analysis.summary import module_class
from otel_gpu._model import names

_SUGGESTED_FROM = 1000  # span names


class NoMatch(Exception):
    """No trace is as asked. The message says what there is."""


@dataclass(frozen=True)
class Criteria:
    """`name` and `failed` hold for one span, and `step` for its trace. The latest wins, or the slowest."""

    name: str | None = None
    failed: bool = False
    step: int | None = None
    slowest: bool = False

    def is_named(self, span: Span) -> bool:
        """By its own name, by that of its row in the report, or by a pattern with `*`."""
        if self.name is None:
            return False
        if self.name in (span.name, f"{span.name} ({module_class(span)})"):
            return True
        return "*" in self.name and fnmatch.fnmatchcase(span.name, self.name.replace("[", "[[]"))

    def admits(self, span: Span) -> bool:
        # Another instrumentation's span must be asked for by name, unless it is a slow or failed request.
        # So must a process's record, unless it failed.
        own = span.ours and (self.failed or span.role != names.PROCESS_ROLE)
        own |= span.is_server and (self.failed or self.slowest)
        named = own if self.name is None else self.is_named(span)
        return named and (span.failed or not self.failed)

    def score(self, span: Span) -> tuple[bool, float, str, int]:
        figure = (0 if span.is_stall else span.longest_ms) if self.slowest else span.start
        return span.role != names.PROCESS_ROLE, figure, span.trace_id, span.id


def choose(spans: Iterable[Span], criteria: Criteria) -> tuple[Span, list[Span]]:
    """The span that meets the criteria best, and its trace."""
    best: Span | None = None
    best_score = (False, -1.0, "", 0)
    seen_names: set[str] = set()
    name_is_known = criteria.name is None
    steps: set[float] = set()  # the lowest and the highest
    step_traces: set[str] = set()
    with contextlib.closing(Spool()) as spool:
        for span in spans:
            spool.add(span)
            name_is_known = name_is_known or criteria.is_named(span)
            if len(seen_names) < _SUGGESTED_FROM:
                seen_names.add(span.name)
            if criteria.step is None:
                if criteria.admits(span) and (score := criteria.score(span)) > best_score:
                    best, best_score = span, score
            elif span.ours and (step := span.amount(names.STEP)) is not None:
                steps = {min((step, *steps)), max((step, *steps))}
                if step == criteria.step:
                    step_traces.add(span.trace_id)
        if step_traces:
            best = max(filter(criteria.admits, spool.spans_of(step_traces)), key=criteria.score, default=None)
        if best:
            return best, list(with_batches(spool, [best.trace_id]))

    if criteria.name is not None and not name_is_known:
        similar = difflib.get_close_matches(criteria.name[:200], seen_names, cutoff=0.5)
        there = listed(similar + sorted(seen_names.difference(similar)))
        raise NoMatch(f"no span is named {criteria.name!r}; the names are {there}")
    if criteria.step is not None and not step_traces:
        there = f"the steps go from {min(steps):.0f} to {max(steps):.0f}" if steps else "no span is a step"
        raise NoMatch(f"no step {criteria.step}; {there}")
    named = "" if criteria.name is None else f" named {criteria.name!r}"
    where = "" if criteria.step is None else f" in step {criteria.step}"
    raise NoMatch(f"no {'failed ' * criteria.failed}span{named}{where}")


def with_id(spans: Iterable[Span], prefix: str) -> list[Span]:
    """The trace whose id starts like this. Leading zeros may be left out, as Jaeger's UI does."""
    found: list[str] = []
    with contextlib.closing(Spool()) as spool:
        for span in spans:
            spool.add(span)
            matches = span.trace_id.startswith(prefix) or span.trace_id.lstrip("0") == prefix.lstrip("0")
            if matches and span.trace_id not in found:
                found.append(span.trace_id)
                if found[1:]:
                    raise TraceError(f"{prefix} starts several ids: {', '.join(found)}")
        return list(with_batches(spool, found))
