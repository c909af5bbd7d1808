"""Joins a restarted job's attempts into one run, and says of each run how it ended."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from itertools import pairwise

from otel_gpu._analysis.model import TraceError
from otel_gpu._analysis.results import Section, Table, Text
from otel_gpu._analysis.runs.attempts import Attempt
from otel_gpu._analysis.runs.lives import Fate, Life
from otel_gpu._analysis.store import Record
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_LISTED = 10


@dataclass(frozen=True)
class Overview:
    """An entry of `runs[]`."""

    id: str
    state: Fate
    service: str
    started: str
    ended: str | None
    length_ms: float
    steps: int  # without those that are known to be repeats
    last_step: int | None
    attempts: int
    repeated_steps: int | None
    lost_ms: float | None

    @property
    def date(self) -> str:
        return f"{self.started[:10]} {self.started[11:19]} UTC"

    @property
    def length(self) -> str:
        seconds = round(self.length_ms / 1000)
        return duration(self.length_ms) if seconds < 120 else str(timedelta(seconds=seconds))

    @property
    def sentence(self) -> str:
        state = {"running": "is running", "unknown": "is in an unknown state"}.get(self.state, self.state)
        text = (
            f"Run {self.id} {state}: started {self.date}, {self.length} {'long' if self.ended else 'so far'}"
        )
        text += "" if self.last_step is None else f", last step {self.last_step}"
        if self.attempts > 1:
            text += f". It took {self.attempts} attempts"
            if self.repeated_steps is None:
                text += "; how many steps were done twice cannot be told"
            else:
                text += f"; {counted(self.repeated_steps, 'step')} had to be done twice"
            text += "" if self.lost_ms is None else f", and {duration(self.lost_ms)} were lost"
        return text + "."


def runs_of(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    """The latest first. An attempt that did not finish is continued by the next with its supervisor or run's id."""
    runs: list[list[Attempt]] = []
    latest: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        keys = {
            life.text(key) for life in attempt.members for key in (names.PROCESS_SUPERVISOR, names.RUN_ID)
        } - {""}
        earlier = (latest[key] for key in sorted(keys) if key in latest)
        run = next((one for one in earlier if one[-1].state not in ("finished", "running")), None)
        if run is None:
            runs.append(run := [])
        run.append(attempt)
        latest |= dict.fromkeys(keys, run)
    return sorted(runs, key=lambda run: run[-1].start)[::-1]


def last_steps(run: Sequence[Attempt], count: int | None) -> dict[tuple[str, ...], int]:
    """For each process, from when on its spans are those of the run's last steps, or with no count, of the run.

    Processes go without their version, which a fault file lacks.
    """
    since: dict[Life, int] = {}
    if count and not any(life.step_spans for attempt in run for life in attempt.members):
        raise TraceError("--last counts training steps, and this run has none; use --since")
    for attempt in reversed(run):
        lives = attempt.members + attempt.launchers + attempt.helpers
        steps = max(attempt.members, key=lambda life: len(life.step_spans)).step_spans
        since |= dict.fromkeys(lives, -1)
        if count is not None and steps:
            first = steps[-1].number - count + 1
            for life in lives:  # one that stopped earlier keeps its last step, which says where
                before = [step.end for step in life.step_spans if step.number < first]
                since[life] = max(before[: len(life.step_spans) - 1], default=-1)
            if (count := steps[0].number - first) <= 0:
                break
    return {process[:4]: start for life, start in since.items() for process in life.aliases}


def overview(run: Sequence[Attempt]) -> Overview:
    first, last = run[0], run[-1]
    life = min(first.members, key=lambda one: (one.rank or 0, one.start))
    named = (*(job.run_id for job in first.jobs), life.text(names.RUN_ID))
    start, end = first.start, max(first.start, last.end)
    leaders = [max(attempt.members, key=lambda one: one.steps) for attempt in run]
    costs = [_restart_cost(*pair) for pair in pairwise(run)]
    repeated = sum(cost[0] for cost in costs if cost) if costs and all(costs) else None
    times = [cost[1] for cost in costs if cost and cost[1] is not None]
    return Overview(
        id=next(filter(None, named), None) or hashlib.sha256(ascii(life.process).encode()).hexdigest()[:12],
        state=last.state,
        service=life.process.service,
        started=_timestamp(start),
        ended=None if last.state == "running" else _timestamp(end),
        length_ms=round((end - start) / 1e6, 3),
        steps=sum(one.steps for one in leaders) - (repeated or 0),
        last_step=next((one.last_step for one in reversed(leaders) if one.last_step is not None), None),
        attempts=len(run),
        repeated_steps=repeated,
        lost_ms=round(sum(times), 3) if costs and len(times) == len(costs) else None,
    )


def section(runs: Sequence[Overview], chosen: int) -> Section:
    rows = [
        [one.id, one.service, one.state, one.date, one.length, f"{one.steps:,}"]
        for at, one in enumerate(runs)
        if at != chosen
    ]
    more = f" {len(rows) - _LISTED:,} older ones are in --json." * (len(rows) > _LISTED)
    table = Table([["run", "service", "state", "started", "length", "steps"], *rows[:_LISTED]], range(4))
    return Section("runs", "Other runs", [table, Text([f"Choose one with --run ID.{more}"])])


def _restart_cost(before: Attempt, after: Attempt) -> tuple[int, float | None] | None:
    """The steps that were lost, and the time from the last one that was kept until training went on."""
    old, new = (max(attempt.members, key=lambda life: life.steps) for attempt in (before, after))
    if not old.steps:
        return 0, (after.start - before.start) / 1e6
    if not new.step_spans or any(life.steps > len(life.step_spans) for life in (old, new)):  # sampled
        return None
    resumed = new.step_spans[0]
    saves = [one.start + life.offset for life in before.members for one in _calls(life, names.SAVE_ROLE)]
    if resumed.number > old.step_spans[0].number:  # the program numbers its steps
        lost = [step for step in old.step_spans if step.number >= resumed.number]
    elif saves and any(one.start < resumed.end for one in _calls(new, names.LOAD_ROLE)):
        lost = [step for step in old.step_spans if step.start + old.offset > max(saves)]
    else:
        return None
    since = lost[0].start if lost else old.step_spans[-1].end
    again = (
        life.step_spans[0].start
        for life in after.members
        if life.step_spans and life.process.host == old.process.host
    )
    until = min(again, default=None)
    return len(lost), None if until is None else (until - since) / 1e6


def _calls(life: Life, role: str) -> list[Record]:
    return [one for one in life.with_role(role) if not one.state]


def _timestamp(ns: int) -> str:
    return datetime.fromtimestamp(max(0, ns) / 1e9, timezone.utc).isoformat(timespec="milliseconds")
