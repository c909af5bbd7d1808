"""Errors that a GPU reported, and GPUs that were slowed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE, Finding, Result
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.summary import RankRow, Row
from otel_gpu._model import names
from otel_gpu._model.xids import PROGRAM_XIDS
from otel_gpu._util.text import counted

#: A busy card at its power cap is ordinary. That counts only where it makes a rank late.
_ORDINARY = {"", "power_cap"}


class Hardware(Analysis):
    def __init__(self) -> None:
        self._errors: dict[tuple[str, int | None, str], dict[str, Span]] = defaultdict(dict)
        # By rank and span name: the calls in which the card was slowed, and the longest of them.
        self._slowed: dict[tuple[int | None, str], tuple[int, float, Span]] = {}
        self._reasons: dict[int | None, set[str]] = defaultdict(set)

    def wants(self, attributes: Collection[str]) -> bool:
        return names.GPU_THROTTLED in attributes

    def add(self, span: Span) -> None:
        text = span.attributes.get(names.GPU_THROTTLED)
        if text and (reasons := {reason.strip() for reason in str(text).split(",")} - _ORDINARY):
            self._reasons[span.rank] |= reasons
            count, ms, first = self._slowed.get((span.rank, span.name), (0, 0.0, span))
            ms += max(span.host_ms, span.gpu_ms or 0)
            self._slowed[span.rank, span.name] = (
                count + 1,
                ms,
                min(first, span, key=lambda one: one.start),
            )

    def add_status(self, span: Span) -> None:
        kind = str(span.attributes.get(names.ERROR_TYPE, "an error"))
        if span.role == names.HARDWARE_ERROR_ROLE and kind not in PROGRAM_XIDS:
            card = span.process.host, span.rank, str(span.attributes.get(names.GPU_DEVICE, "A GPU"))
            self._errors[card].setdefault(kind, span)

    def finish(self, run: Run) -> Result:
        return Result([*self._failed(), *self._throttled(run)])

    def _failed(self) -> Iterator[Finding]:
        for (host, rank, device), errors in self._errors.items():
            ranks = None if rank is None else [rank]
            yield Finding(
                "hardware_error",
                f"{device}{f' of {host}' * bool(host)}{phrases.on_ranks(ranks)} reported {phrases.listed([*errors])}.",
                "Read that host's kernel log (`dmesg | grep -i xid`) and look the number up in NVIDIA's Xid "
                "catalog. If it is the card, resume from a checkpoint without it.",
                min(errors.values(), key=lambda span: span.start).trace_id,
                ranks,
            )

    def _throttled(self, run: Run) -> Iterator[Finding]:
        named = {rank for one in run.findings if one.kind == "throttled" for rank in one.ranks or ()}
        busy: dict[int | None, float] = defaultdict(float)  # the time of each rank's outermost name
        for row in run.rows if self._slowed else ():
            parts: list[tuple[int | None, Row | RankRow]] = [(one.rank, one) for one in row.ranks]
            for rank, times in [(None, row), *parts]:
                busy[rank] = max(
                    busy[rank], *(one.total for one in (times.host_ms, times.gpu_ms) if one), 1e-9
                )
        slowed = [
            (ms / busy[rank], count, span)
            for (rank, _), (count, ms, span) in self._slowed.items()
            if rank not in named and ms >= MIN_SHARE * busy[rank]
        ]
        if slowed:
            part, count, span = max(slowed, key=lambda entry: entry[0])
            everyone = {span.rank for _, _, span in slowed}
            ranks = run.unless_all(everyone)
            reasons = sorted(set().union(*(self._reasons[rank] for rank in everyone)))
            yield Finding(
                "throttled",
                f"The GPU{phrases.on_ranks(ranks)} was throttled ({', '.join(reasons)}) in {counted(count, 'call')} "
                f"of {span.name}, which took {phrases.percent(min(1, part))} of the traced time.",
                ADVICE["throttled"],
                span.trace_id,
                ranks,
                span.name,
                run.step_of(span),
            )
