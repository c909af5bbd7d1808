"""The table with a row for each span name."""

from __future__ import annotations

from collections.abc import Iterator

from otel_gpu._analysis.phrases import listed, percent
from otel_gpu._analysis.results import Result, Section, Table, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.summary import Row, Times
from otel_gpu._util.text import ABSENT, duration, size


class Spans(Analysis):
    def finish(self, run: Run) -> Result:
        if not run.rows:
            return Result()
        return Result(section=Section("spans", "Spans", [_table(run.rows), Text(list(_notes(run.rows)))]))


def _table(rows: list[Row]) -> Table:
    """Columns with no value at all are left out."""

    def spread(times: Times | None) -> list[str]:
        return (
            [duration(ms) for ms in (times.p50, times.p95, times.p99, times.max)] if times else [ABSENT] * 4
        )

    def growth(count: float | None) -> str:
        return f"+{size(count)}" if count else size(count)

    table = [["span", "count", "errors", "host p50", "p95", "p99", "max", "GPU p50", "p95", "p99", "max"]]
    table[0] += ["busy", "peak memory", "growth/call"]
    for row in rows:
        table.append([row.name, f"{row.count:,}", f"{row.errors:,}" if row.errors else ABSENT])
        table[-1] += [*spread(row.host_ms), *spread(row.gpu_ms)]
        table[-1] += [ABSENT if row.busy is None else percent(row.busy)]
        table[-1] += [size(row.peak_bytes), growth(row.growth_bytes_per_call)]
    used = [i for i in range(len(table[0])) if i < 2 or any(line[i] != ABSENT for line in table[1:])]
    return Table([[line[i] for i in used] for line in table])


def _notes(rows: list[Row]) -> Iterator[str]:
    """What the table leaves out."""
    if not any(row.gpu_ms for row in rows):
        yield "No span has a GPU time; `otel-gpu show` says why."
    partial = [
        f"{row.name} ({row.gpu_ms.count:,} of {row.count:,})"
        for row in rows
        if row.gpu_ms and row.gpu_ms.count < row.count - row.unfinished
    ]
    if partial:
        yield f"Only some calls have a GPU time: {listed(partial)}."
    if cut := [f"{row.name} ({row.unfinished:,})" for row in rows if row.unfinished]:
        yield f"Still open when the process ended, so counted but not timed: {listed(cut)}."
