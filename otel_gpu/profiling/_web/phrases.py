"""Sessions and reports in words, the same on the page and in the terminal."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import Sequence

from otel_gpu._util.text import ABSENT, counted, duration
from otel_gpu.profiling._store.model import Plan, Report, Row, Session

_LISTED = 50
_REASONS = {
    "busy": "the profiler was busy",
    "own_profiler": "the program ran its own profiler",
    "unavailable": "the process does not have the profiler",
    "backlog": "the writer was behind",
    "full": "other processes had filled the session",
    "write_failed": "the report could not be written",
    "error": "of an internal error",
}
_HINTS = {
    "pyinstrument": "Sampled every millisecond. [await] is time in which the call waited.",
    "cprofile": "Time in which the call was suspended is left out. Each resumption counts as a call.",
    "torch": "Self and Total are host time, without awaits. GPU is the time of the kernels and copies launched.",
}
_LIBRARY = re.compile(r"^$|^<frozen|-packages[/\\]|[/\\](lib(64)?/python3|Lib\\|otel_gpu[/\\]_)")
FILES = {"html": "timeline", "prof": "for pstats or SnakeViz", "trace.json": "for ui.perfetto.dev"}


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def length(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def scope(plan: Plan) -> str:
    spans = "spans named " + " or ".join(plan.spans) if plan.spans else "outermost spans"
    return f"{plan.profiler}, {spans}" + (f", ranks {plan.ranks}" if plan.ranks else "")


def progress(session: Session) -> str:
    if session.state != "running":
        return counted(len(session.reports), "report")
    left = math.ceil(max(session.seconds_left(), 0))
    return f"{len(session.reports):,} of {counted(session.max_reports, 'report')}, {length(left)} left"


def notes(session: Session) -> list[str]:
    lines = [
        f"Skipped {counted(count, 'call')} because {_REASONS.get(reason, 'of ' + reason)}."
        for reason, count in session.skipped.items()
    ]
    if session.damaged:
        lines.append(f"{counted(session.damaged, 'report')} can't be read.")
    if session.state == "damaged":
        lines.append("The session's own file can't be read.")
    elif not session.processes and not session.reports:
        lines.append(
            "No process has followed it. A process follows from its first span on, "
            "if OTEL_GPU_PROFILE_DIR names this folder."
        )
    elif not (session.reports or lines):
        lines.append(_why_nothing(session))
    return lines


def _why_nothing(session: Session) -> str:
    if session.other_ranks:
        seen = _some(list(map(str, session.other_ranks)))
        return f"No span has run on ranks {session.ranks}. The ranks that were seen: {seen}."
    if session.other_spans:
        return f"No span is named {' or '.join(session.spans)}. The names that were seen: {_some(session.other_spans)}."
    return "No matching span has begun and ended in it."


def names(reports: Sequence[Report]) -> str:
    """The spans' names, the most frequent first, with their counts."""
    return _some([f"{name} ({count:,})" for name, count in Counter(r.span for r in reports).most_common()])


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:_LISTED]) + (", …" if items[_LISTED:] else "")


def failure(report: Report) -> str:
    return f"failed: {report.error}" if report.error else ""


def request(report: Report) -> str:
    query = "?" + "&".join(f"{name}=…" for name in report.query_names) if report.query_names else ""
    return f"{report.method} {report.path}{query}" if report.method else ""


def process(report: Report) -> str:
    return ("" if report.rank is None else f"rank {report.rank}, ") + f"pid {report.pid} on {report.host}"


def caveats(report: Report, rows: Sequence[Row]) -> list[str]:
    lines = ["Only part of the call was recorded."] if report.partial else []
    if report.profiler == "torch" and rows and all(row.gpu_ms is None for row in rows):
        return [*lines, "Times are host time, without awaits. No GPU kernels were recorded."]
    return [*lines, _HINTS[report.profiler] if rows else "The call was too short to be seen."]


def columns(rows: Sequence[Row]) -> dict[str, str]:
    """The numbers that this table has, by title."""
    known = {"Calls": "calls", "Self": "self_ms", "Total": "total_ms", "GPU": "gpu_ms"}
    return {title: key for title, key in known.items() if any(getattr(row, key) is not None for row in rows)}


def minor(report: Report, rows: Sequence[Row]) -> set[Row]:
    """Library functions that take under 1% themselves: a framework's would bury the program's own."""
    if report.profiler == "torch":
        return set()
    least = sum(row.self_ms or 0 for row in rows) / 100
    return {row for row in rows if (row.self_ms or 0) < least and _LIBRARY.search(row.where)}


def cell(row: Row, key: str) -> str:
    value = getattr(row, key)
    return ABSENT if value is None else f"{value:,}" if key == "calls" else duration(value)


def place(row: Row) -> str:
    """The end of a path, which says the most."""
    return "/".join(row.where.replace("\\", "/").rpartition("site-packages/")[2].split("/")[-2:])
