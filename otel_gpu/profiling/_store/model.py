"""Sessions and reports as plain values, and what makes them valid."""

from __future__ import annotations

import importlib.util
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from otel_gpu._config.settings import parse_ranks
from otel_gpu._util import clock

PROFILERS = ("pyinstrument", "cprofile", "torch")
MAX_REPORTS = 100
DURATION = 600.0
JAEGER_URL = "http://localhost:16686"
INSTALL = "pip install 'otel-gpu[profiling]'"

SESSION_ID = "[0-9a-f]{8}"
REPORT_ID = f"{SESSION_ID}-[0-9a-f]{{8}}"  # it begins with its session's

_MOST_REPORTS = 10_000
_LONGEST = 7 * 86400
_MAX_TEXT = 200

State = Literal["running", "stopped", "full", "expired", "damaged"]
# The ranges are checked when a file is read.
_Count = Annotated[int, Meta(ge=0, lt=2**53)]
_Time = Annotated[float, Meta(ge=0, lt=2**53)]
_Date = Annotated[float, Meta(ge=0, le=2**34)]  # which every platform can still print


class ProfilingError(RuntimeError):
    """The folder or the session is not as the request needs it. The message names the fix."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a session was asked to do. Times are seconds, and dates are seconds since the epoch."""

    id: str
    name: str
    profiler: str
    spans: tuple[str, ...]
    ranks: str | None
    max_reports: _Count
    duration: _Time
    started: _Date

    def seconds_left(self) -> float:
        return self.started + self.duration - clock.time_ns() / 1e9


@dataclass(frozen=True)
class ProcessNotes:
    """The calls that one process skipped, and those that did not match."""

    skipped: dict[str, _Count]
    other_spans: tuple[str, ...] = ()
    other_ranks: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Row:
    """A function, an operator, a kernel or a span. What the profiler does not measure is None."""

    name: str
    where: str
    calls: _Count | None = None
    self_ms: _Time | None = None
    total_ms: _Time | None = None
    gpu_ms: _Time | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """One profiled call."""

    id: str
    session_id: str
    session_name: str
    profiler: str
    started: _Date
    duration_ms: _Time | None  # None if the span had not ended when the recording did
    span: str
    trace_id: str | None  # None if the span was not exported
    span_id: str | None
    rank: int | None
    host: str
    pid: int
    method: str | None
    path: str | None
    query_names: tuple[str, ...]
    partial: bool  # part of the call is not in it
    error: str | None = None  # the exception's type, or a status such as "HTTP 500"
    files: Mapping[str, Path] = field(default_factory=dict)  # by ending: "html", "prof", "trace.json"


@dataclass(frozen=True, kw_only=True)
class Session(Plan):
    """A session as it was when it was read."""

    state: State
    reports: tuple[Report, ...]  # newest first
    skipped: Mapping[str, int]  # calls, by reason
    processes: int  # how many have followed it
    damaged: int  # reports that can't be read
    other_spans: tuple[str, ...] = ()  # some of the names that `spans` did not match
    other_ranks: tuple[int, ...] = ()  # those that ran a matching span, but are not in `ranks`


def default_profiler() -> str:
    return "pyinstrument" if importlib.util.find_spec("pyinstrument") else "cprofile"


def new_plan(
    name: str | None,
    profiler: str | None,
    spans: str | Iterable[str] | None,
    ranks: int | str | Iterable[int] | None,
    max_reports: int,
    duration: float,
) -> Plan:
    """Checks a user's choices."""
    chosen = default_profiler() if profiler is None else str(profiler).strip().lower()
    if chosen not in PROFILERS:
        raise ValueError(f"the profiler must be pyinstrument, cprofile or torch, not {profiler!r}")
    if chosen == "pyinstrument" and default_profiler() != chosen:
        raise ProfilingError(f"pyinstrument is not installed: {INSTALL}, or choose cprofile")
    if type(max_reports) is not int or not 0 < max_reports <= _MOST_REPORTS:
        raise ValueError(f"the number of reports must be from 1 to {_MOST_REPORTS:,}, not {max_reports!r}")
    if isinstance(duration, bool) or not isinstance(duration, int | float) or not 0 < duration <= _LONGEST:
        raise ValueError(f"the duration must be above 0 seconds and at most 7 days, not {duration!r}")
    listed = spans if isinstance(spans, Iterable) and not isinstance(spans, str) else [spans]
    patterns = [_text(each, "a span's name") for each in listed]
    return Plan(
        id=secrets.token_hex(4),
        name=_text(name, "the session's name") or chosen,
        profiler=chosen,
        spans=tuple(filter(None, patterns)),
        ranks=_ranks(ranks),
        max_reports=max_reports,
        duration=float(duration),
        started=clock.time_ns() / 1e9,
    )


def _text(value: object, what: str) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if value and len(value) > _MAX_TEXT:
        raise ValueError(f"{what} must have at most {_MAX_TEXT} characters, not {len(value):,}")
    return (value or "").strip()


def _ranks(ranks: int | str | Iterable[int] | None) -> str | None:
    if ranks is None:
        return None
    text = ",".join(map(str, ranks)) if isinstance(ranks, Iterable) and not isinstance(ranks, str) else ranks
    try:
        return re.sub(r"\s", "", str(text)) if parse_ranks(str(text).strip()) else None
    except ValueError:
        raise ValueError(f"ranks must be all, or ranks and ranges such as 0,8-15, not {ranks!r}") from None


def parse_duration(text: str) -> float:
    """`90`, `30s`, `10m` or `2h`, in seconds."""
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(s|sec|m|min|h|d|)", text.strip().lower()):
        seconds = float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2][:1]]
        if 0 < seconds <= _LONGEST:
            return seconds
        raise ValueError(f"the duration must be above 0 seconds and at most 7 days, not {text!r:.50}")
    raise ValueError(f"the duration must be a time such as 30s, 10m or 2h, not {text!r:.50}")
