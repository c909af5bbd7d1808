"""The report for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from statistics import median

from otel_gpu._analysis.phrases import percent
from otel_gpu._analysis.report import Report
from otel_gpu._analysis.results import Block, Finding, RankMap, Shares, Table, Text
from otel_gpu._util.text import duration, plain, table

_RANK_COLUMNS = 8
_BAR = 40


def render(report: Report) -> Iterator[str]:
    if report.run:
        yield plain(report.run.sentence)
    yield from map(plain, report.opening)
    yield report.headline
    for number, finding in enumerate(report.findings, 1):
        yield from _paragraph(_finding(number, finding))
    if not report.findings:
        yield from _paragraph([report.all_clear])
    yield from _paragraph(report.unknowns)
    # The comparison goes last, where the end of a CI log shows it.
    for section in sorted(report.sections, key=lambda section: section.key == "changes"):
        if lines := [line for block in section.blocks for line in _block(block)]:
            yield from _paragraph([section.title, *lines])


def _finding(number: int, finding: Finding) -> list[str]:
    indent = " " * len(f"{number}. ")
    return [
        f"{number}. {finding.kind}: {finding.summary}",
        f"{indent}Next: {finding.advice}",
        *[f"{indent}Open: otel-gpu show --trace {finding.trace_id}"] * bool(finding.trace_id),
    ]


def _block(block: Block) -> Iterable[str]:
    """Curves are left to the page."""
    if isinstance(block, Text):
        return block.lines
    if isinstance(block, Table):
        return table(block.rows, block.text_columns)
    if isinstance(block, Shares):
        parts = [(name, share) for name, share in block.parts.items() if share >= 0.005]
        return table([[name, percent(share), "#" * round(_BAR * share)] for name, share in parts], (0, 2))
    return _rank_map(block) if isinstance(block, RankMap) else ()


def _rank_map(block: RankMap) -> list[str]:
    """A column for each rank, or the extremes when those would not fit."""
    ranks = sorted({rank for row in block.rows for rank in row.ms})
    few = len(ranks) <= _RANK_COLUMNS
    extremes = ["ranks", "shortest", "on rank", "median", "longest", "on rank"]
    rows = [["span", "time", *([f"rank {rank}" for rank in ranks] if few else extremes)]]
    for row in block.rows:
        ms = row.ms
        rows.append([row.name, "wait" if row.waiting else "work"])
        if few:
            rows[-1] += [duration(ms.get(rank)) for rank in ranks]
        else:
            low, high = min(ms, key=ms.__getitem__), max(ms, key=ms.__getitem__)
            rows[-1] += [f"{len(ms):,}", duration(ms[low]), str(low), duration(median(ms.values()))]
            rows[-1] += [duration(ms[high]), str(high)]
    return table(rows, (0, 1))


def _paragraph(lines: Iterable[str]) -> list[str]:
    text = [plain(line) for line in lines]
    return ["", *text] if text else []
