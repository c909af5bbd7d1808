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

    table = [["span", "count", "errors", "cancelled", "host p50", "p95", "p99", "max"]]
    table[0] += ["GPU p50", "p95", "p99", "max", "busy", "peak memory", "growth/call"]
    for row in rows:
        counts = [f"{count:,}" if count else ABSENT for count in (row.count, row.errors, row.cancelled)]
        device = [
            *spread(row.gpu_ms),
            ABSENT if row.busy is None else percent(row.busy),
            size(row.peak_bytes),
        ]
        device = [f"~{cell}" if row.includes_overlap and cell != ABSENT else cell for cell in device]
        growth = "+" * bool(row.growth_bytes_per_call) + size(row.growth_bytes_per_call)
        table.append([row.name, *counts, *spread(row.host_ms), *device, growth])
    used = [i for i in range(len(table[0])) if i < 2 or any(line[i] != ABSENT for line in table[1:])]
    return Table([[line[i] for i in used] for line in table])


def _notes(rows: list[Row]) -> Iterator[str]:
    """What the table leaves out."""
    if not any(row.gpu_ms for row in rows):
        yield "No span has a GPU time; `otel-gpu show` says why."
    if any(row.includes_overlap for row in rows):
        yield "~ Other spans were open on the device during most calls: time and memory may include their work."
    some = {row.name: row.overlapped for row in rows if row.overlapped and not row.includes_overlap}
    if left_out := [f"{name} ({count:,})" for name, count in some.items()]:
        yield f"Left out of GPU time and memory, since they shared the device with another span: {listed(left_out)}."
    partial = [
        f"{row.name} ({row.gpu_ms.count:,} of {row.count:,})"
        for row in rows
        if row.gpu_ms and row.host_ms and row.gpu_ms.count < row.host_ms.count - some.get(row.name, 0)
    ]
    if partial:
        yield f"Only some calls have a GPU time: {listed(partial)}."
    if any(row.cancelled for row in rows):
        yield "Cancelled calls are counted but not timed."
    if cut := [f"{row.name} ({row.unfinished:,})" for row in rows if row.unfinished]:
        yield f"Still open when the process ended, so counted but not timed: {listed(cut)}."
