"""The report as one HTML page of bounded size, which loads nothing and runs no script."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from otel_gpu._analysis import excerpts, links
from otel_gpu._analysis.baseline import outcome
from otel_gpu._analysis.excerpts import Excerpt, Focus
from otel_gpu._analysis.renderers import charts, labels, markup
from otel_gpu._analysis.report import Report, Row
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.spool import Spool

_FINDINGS = 50
_ROWS = 300  # of a table, and of the chart of time per call
_PEAKS = 30
_WATERFALL_ROWS = 4000  # of all together
_FEWEST_ROWS, _MOST_ROWS = 12, 60  # of one
_RANKS = 3  # in a waterfall, with those that are there for comparison


def render(
    report: Report,
    title: str,
    spool: Spool,
    baseline: str | None = None,
    jaeger: str | None = None,
    *,
    template: str = "page.html",
    **more: object,
) -> str:
    """`spool` holds the run's spans, and `jaeger` is the address of a UI that has them too."""
    findings, rows, ranks = report.findings[:_FINDINGS], report.spans[:_ROWS], report.ranks
    failures = report.failures[:_FINDINGS]
    foci = [_finding_focus(finding, ranks, spool) for finding in findings]
    foci += [Focus(one.trace_id, one.span, one.ranks[:_RANKS] if one.ranks else ()) for one in failures]
    found = iter(_excerpts(spool, foci + [_slowest_focus(row) for row in rows]))
    gated = report.comparison and report.comparison.max_regression is not None
    times = [one for row in rows for one in (row.host_ms, row.gpu_ms) if one]
    peaks = sorted((row for row in report.spans if row.peak_bytes), key=lambda row: -(row.peak_bytes or 0))
    return markup.render(
        template,
        **more,
        title=title,
        report=report,
        baseline=baseline,
        jaeger=jaeger,
        gate=outcome(report.comparison) if report.comparison and gated else None,
        findings=list(zip(findings, found, strict=False)),
        failures=list(zip(failures, found, strict=False)),
        calls=list(zip(rows, found, strict=True)),
        axis=charts.TimeAxis([ms for one in times for ms in (one.p50, one.max)]),
        peaks=peaks[:_PEAKS],
        most_rows=_ROWS,
        charts=charts,
    )


def _finding_focus(finding: Finding, ranks: Sequence[int], spool: Spool) -> Focus:
    """The culprits, and beside them a rank that is none. With no culprit, the ranks that differ most in its span."""
    if not finding.ranks and ranks[_RANKS:]:
        ms: dict[int, float] = defaultdict(float)
        for span in spool.spans_of([finding.trace_id]):
            if span.name == finding.span and span.rank is not None:
                ms[span.rank] += span.longest_ms
        order = sorted(ms, key=ms.__getitem__, reverse=True)
        if order[_RANKS:]:
            return Focus(finding.trace_id, finding.span, [order[0], order[len(order) // 2], order[-1]], 1)
    culprits = (finding.ranks or [])[: _RANKS - 1]
    blamed = set(finding.ranks or ())
    others = [rank for rank in ranks if rank not in blamed][: 1 if culprits else _RANKS]
    return Focus(finding.trace_id, finding.span, culprits + others, len(culprits))


def _slowest_focus(row: Row) -> Focus:
    longest = {
        entry.rank: max((times.max for times in (entry.host_ms, entry.gpu_ms) if times), default=0)
        for entry in row.ranks
    }
    slowest = sorted(longest, key=longest.__getitem__, reverse=True)
    return Focus(row.slowest_trace_id or "", row.name, slowest[:1] + slowest[1:][-1:])


def _excerpts(spool: Spool, foci: list[Focus]) -> list[Excerpt]:
    rows = min(_MOST_ROWS, max(_FEWEST_ROWS, _WATERFALL_ROWS // max(1, len(foci))))
    spans = links.with_batches(spool, {focus.trace_id for focus in foci})
    return excerpts.gather(spans, foci, rows, labels.ATTRIBUTES)
