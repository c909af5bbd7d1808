"""Functions that keep an event loop from serving its other requests."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import median

from otel_gpu._analysis import stacks
from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.phrases import percent
from otel_gpu._analysis.results import Finding
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

#: Each block delays every request, so less than the usual share is a finding.
_MIN_SHARE, _ONCE_MS = 0.03, 1000


def findings(blocks: Iterable[Span], serving: Mapping[Process, tuple[float, float]]) -> Iterator[Finding]:
    """`serving` is from the end of each process's first request to its last. Loading a model before that harms none."""
    by_function: dict[str, list[Span]] = defaultdict(list)
    for block in blocks:
        since, until = serving.get(block.process, (0, 0))
        if since <= block.start / 1e6 + 1 < until:
            by_function[str(block.attributes.get(names.FUNCTION, ""))].append(block)
    for function, own in by_function.items():
        ms = [block.host_ms for block in own]
        share = min(
            1, sum(ms) / sum(serving[one][1] - serving[one][0] for one in {block.process for block in own})
        )
        if share >= _MIN_SHARE and (len(own) > 1 or ms[0] >= _ONCE_MS):
            longest = max(own, key=lambda block: block.host_ms)
            place = f", in {function}()" * bool(function) + (
                f" at {line}" if (line := stacks.line(stacks.of(longest))) else ""
            )
            yield Finding(
                "blocked_loop",
                f"The event loop stood still {counted(len(own), 'time')} for about {duration(median(ms))}{place}. "
                f"No request moved for {percent(share)} of the time.",
                "Await an asynchronous version of that call, or move it to a thread with asyncio.to_thread().",
                longest.trace_id,
                span=longest.name,
                share=share,
            )
