"""Out of memory, and the allocator's retries that come before it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from otel_gpu._analysis import phrases, stacks
from otel_gpu._analysis.model import Process, Span, amount
from otel_gpu._analysis.results import MIN_SHARE, Finding, Result
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.summary import Row
from otel_gpu._model import names
from otel_gpu._util.text import counted, size

#: Retries in fewer of a span's calls than this cost too little to mention.
_MIN_SHARE_OF_CALLS = 0.01
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@dataclass
class _Retries:
    example: Span
    count: int = 0
    calls: int = 0
    ms: float = 0.0
    ranks: set[int | None] = field(default_factory=set)


class Allocator(Analysis):
    def __init__(self) -> None:
        self._first: Span | None = None  # the innermost span of the first failure
        self._last: dict[Process, Span] = {}  # the same of each process's last
        self._failed: dict[int | None, set[int]] = defaultdict(set)  # by rank: the traces
        self._retries: dict[str, _Retries] = {}

    def wants(self, attributes: Collection[str]) -> bool:
        return names.ERROR_TYPE in attributes or names.MEMORY_RETRIES in attributes

    def add(self, span: Span) -> None:
        if span.failed and str(span.attributes.get(names.ERROR_TYPE)).endswith("OutOfMemoryError"):
            self._failed[span.rank].add(hash(span.trace_id))
            if self._first is None or (span.end, -span.start) < (self._first.end, -self._first.start):
                self._first = span
            last = self._last.setdefault(span.process, span)
            if span.start > last.start:
                self._last[span.process] = span
        elif names.MEMORY_RETRIES in span.attributes and (count := span.amount(names.MEMORY_RETRIES)):
            retries = self._retries.setdefault(span.name, _Retries(span))
            retries.count += int(count)
            retries.calls += 1
            retries.ms += span.host_ms
            retries.ranks.add(span.rank)

    def finish(self, run: Run) -> Result:
        return Result([*self._out_of_memory(run), *self._retried(run)])

    def _out_of_memory(self, run: Run) -> Iterator[Finding]:
        fatal = [
            life for attempt in run.attempts[::-1] for life in attempt.deciding if life.ran_out_of_memory
        ]
        span, ranks = self._first, run.unless_all(self._failed)
        where, step = "", span and run.step_of(span)
        if fatal:  # an earlier one was caught, as when a program searches for its batch size
            life, ranks = fatal[0], run.unless_all([life.rank for life in fatal])
            span = self._last.get(life.process)
            if span is None or span.message not in life.error[1]:
                span, where, step = life.record, ", outside any span", life.last_step
            else:
                step = run.step_of(span)
            where += f", at {line}" if (line := stacks.line(life.error[0])) else ""
        if span is None:
            return
        name = None if span.role == names.PROCESS_ROLE else span.name
        summary = f"{name or 'The program'} ran out of GPU memory{phrases.on_ranks(ranks)}"
        summary += ("" if step is None else f" {'in' if name else 'after'} step {step}") + where
        text = fatal[0].error[1] if fatal else span.message
        if requested := _requested(span, text):
            summary += f", asking for {size(requested)}"
        if (held := span.amount(names.MEMORY_PEAK)) is not None:
            total = span.amount(names.MEMORY_TOTAL)
            summary += f" with up to {size(held)}{f' of {size(total)}' if total else ''} in use"
        remedies = []
        if unused := _fragmented(span, text):
            summary += f", while {size(unused)} were reserved but unused: the memory is fragmented"
            remedies.append(
                "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True or, where that is not supported, "
                "max_split_size_mb:128."
            )
        if row := _grown(run):
            summary += f"; before that, memory grew by {size(row.growth_bytes_per_call)} with each call of {row.name}"
            remedies.insert(
                0,
                "Look for tensors that are kept from one call to the next, and move them to the host or drop them.",
            )
        advice = (
            " ".join(remedies)
            or "Lower the batch size or the sequence length, or use activation checkpointing or a smaller type."
        )
        holders = [
            (amount(values.get(names.HOLDER_GROWTH)) or 0, str(values.get(names.HOLDER_SPAN)), values)
            for name, values in span.events
            if name == names.HOLDER_EVENT
        ]
        grown, holder, values = max(holders, key=lambda holder: holder[0], default=(0, "", {}))
        if grown:
            trace = values.get(names.HOLDER_TRACE_ID)
            other = trace and trace != span.trace_id
            summary += f"; {holder}{f' in trace {trace}' if other else ''} held {size(grown)}"
            if other:
                advice = f"Let fewer calls run at once, or make {holder} need less. Or: {advice[0].lower()}{advice[1:]}"
        if not fatal and (count := len(set().union(*self._failed.values()))) > 1:
            summary += f" (the first of {count:,} traces that did)"
        yield Finding("out_of_memory", summary + ".", advice, span.trace_id, ranks, name, step)

    def _retried(self, run: Run) -> Iterator[Finding]:
        if not self._retries:
            return
        # A span counts its children's retries too, so of those with nearly all, the shortest is the innermost.
        most = max(one.count for one in self._retries.values())
        retries = min(
            (one for one in self._retries.values() if one.count >= 0.75 * most), key=lambda one: one.ms
        )
        span = retries.example
        rows = [row for row in run.rows if (row.span_name or row.name) == span.name]
        calls = sum(one.count for row in rows for one in row.ranks if one.rank in retries.ranks)
        calls = calls or sum(row.count for row in rows)
        if retries.calls >= _MIN_SHARE_OF_CALLS * calls:
            ranks = run.unless_all(retries.ranks)
            yield Finding(
                "allocator_retry",
                f"The allocator{phrases.on_ranks(ranks)} had to free its cache and try again in {retries.calls:,} "
                f"of {counted(calls, 'call')} of {span.name}, and waits for the GPU each time.",
                "Memory is nearly full or fragmented. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or "
                "lower the batch size.",
                span.trace_id,
                ranks,
                span.name,
                run.step_of(span),
            )


def _bytes_in(text: str, phrase: str) -> float | None:
    """The size that stands for `{}` in a phrase of PyTorch's message."""
    found = re.search(phrase.format(rf"(\d+(?:\.\d+)?) ({'|'.join(_UNITS)})"), text)
    return float(found[1]) * _UNITS[found[2]] if found else None


def _requested(span: Span, text: str) -> float | None:
    return span.amount(names.MEMORY_REQUESTED) or _bytes_in(text, "Tried to allocate {}")


def _fragmented(span: Span, text: str) -> float:
    """The bytes that were reserved but unused, if they are many, and the request would have fitted with them."""
    total = span.amount(names.MEMORY_TOTAL) or _bytes_in(text, "total capacity of {}") or 0
    unused, free = _bytes_in(text, "{} is reserved by PyTorch but"), _bytes_in(text, "of which {} is free")
    if unused is None and (reserved := span.amount(names.MEMORY_RESERVED)):
        unused, free = reserved - (span.amount(names.MEMORY_PEAK) or reserved), total - reserved
    fits = (unused or 0) + (free or 0) >= (_requested(span, text) or math.inf)
    return unused if unused and fits and unused >= MIN_SHARE * total > 0 else 0


def _grown(run: Run) -> Row | None:
    """The span name over whose calls the most memory piled up, if that is a quarter of the highest peak."""

    def piled_up(row: Row) -> float:
        return (row.growth_bytes_per_call or 0) * row.count / max(1, len(row.ranks))

    row = max(run.rows, key=piled_up, default=None)
    return row if row and 4 * piled_up(row) > max(one.peak_bytes or 0 for one in run.rows) else None
