"""`otel-gpu watch`: a run's state, its ranks and its findings, while it runs."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import shutil
import sys
import time
from collections.abc import Iterator

from otel_gpu._analysis import phrases, report
from otel_gpu._analysis.live import screen
from otel_gpu._analysis.live.watcher import Findings, Watcher
from otel_gpu._analysis.model import TraceError
from otel_gpu._analysis.readers.sources import Query
from otel_gpu._analysis.runs.lives import Life
from otel_gpu._cli import CommandError, common
from otel_gpu._config import settings
from otel_gpu._util.text import plain

KINDS = (
    *(*report.FATAL, "straggler", "slowdown", "stage_imbalance", "uneven_work", "communication_bound"),
    *("input_bound", "untraced_time", "checkpoint", "recompile", "gc_pause", "model_loading", "throttled"),
    *(
        "gpu_starved",
        "allocator_retry",
        "memory_leak",
        "overload",
        "blocked_loop",
        "slow_replica",
        "slow_calls",
    ),
)
_PACE_S, _RESTART_S = 10, 30  # between two lines on the pace, and for a failed run to be started again


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="*", metavar="SOURCE", help="a folder, a file or Jaeger, as for report"
    )
    parser.add_argument("--service", metavar="NAME", help="read only this service; needed for Jaeger")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--run", metavar="ID", default="", help="the run with this id (default: the latest)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each new finding")
    about = "end with status 1 at a finding of these kinds, such as hang,crash or any, or else with the run"
    parser.add_argument("--fail-on", metavar="KINDS", type=_kinds, help=about)


def query_from(args: argparse.Namespace) -> Query:
    """The source need not be there yet."""
    if "-" in args.sources:
        raise CommandError("standard input can be read only once; name a folder, a file or Jaeger's URL")
    return Query(
        tuple(args.sources or [settings.TRACE_DIR.text() or str(settings.default_trace_dir())]), args.service
    )


def pause_s(busy_s: float) -> float:
    """A fifth of a core, unless that would leave a fault unnamed for long."""
    return max(1 - busy_s / 4, min(4 * busy_s, 4 - busy_s), 0)


def run(args: argparse.Namespace) -> int:
    output, began, deadline = _Output(args.json), time.time_ns(), math.inf
    try:
        watcher = Watcher(query_from(args), output.warn, args.run)
    except TraceError as error:
        raise CommandError(plain(str(error))) from None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            start = time.monotonic()
            output.follow(watcher)
            # The source may still end with an earlier job, when a script starts both at once.
            is_ours = args.run or any(life.fate == "running" or life.end > began for life in watcher.lives)
            if args.fail_on and watcher.run and is_ours:
                if any(args.fail_on & {kind, "any"} for kind, _ in watcher.findings):
                    return 1
                has_ended = watcher.run.state not in ("running", "unknown") and watcher.is_settled
                deadline = min(deadline, start + _RESTART_S) if has_ended else math.inf
                if has_ended and (watcher.run.state == "finished" or start > deadline):
                    return 0
            time.sleep(pause_s(time.monotonic() - start))
    return 130


class _Output:
    """A screen that is drawn again, or a line for each change."""

    def __init__(self, as_json: bool) -> None:
        self._as_json, self._draws, self._findings = as_json, sys.stdout.isatty() and not as_json, Findings()
        self._run, self._warning, self._pace, self._paced = ("", ""), "", "", -math.inf
        self._drawn = 0  # lines
        self._lives: list[Life] = []

    def warn(self, message: str) -> None:
        if message != self._warning and not self._draws:
            common.warn(message)
        self._warning = message

    def follow(self, watcher: Watcher) -> None:
        try:
            watcher.look()
            self._warning = "" if self._warning.endswith("; trying again") else self._warning
        except TraceError as error:
            self.warn(f"{error}; trying again")
        if self._draws:
            columns, rows = shutil.get_terminal_size()
            lines = screen.frame(watcher, self._warning, columns - 1, rows - 1)
            common.print_lines(
                [f"\x1b[{self._drawn}F" * bool(self._drawn) + "\x1b[K\n".join(lines) + "\x1b[J"]
            )
            self._drawn = len(lines)
        else:
            common.print_lines(self._changes(watcher))
        sys.stdout.flush()

    def _changes(self, watcher: Watcher) -> Iterator[str]:
        lines = []
        if (run := watcher.run) and (run.id, run.state) != self._run:
            before = {life.process for life in self._lives}
            is_new = run.id != self._run[0] and before.isdisjoint(life.process for life in watcher.lives)
            if is_new:
                self._findings = {}
            elif run.id != self._run[0]:  # ranks agree on an id only at their first step
                lines.append(f"Run {self._run[0]} goes by {run.id} from now on.")
            if is_new or run.state != self._run[1]:
                lines.append(run.sentence)
            self._run = run.id, run.state
        self._lives = watcher.lives
        if time.monotonic() > self._paced + _PACE_S and (pace := screen.pace(watcher)) not in (
            "",
            self._pace,
        ):
            self._paced, self._pace, lines = time.monotonic(), pace, [*lines, pace]
        for key, one in (self._findings | watcher.findings).items():
            if key not in watcher.findings:
                lines.append(f"cleared: {one.kind}{phrases.on_ranks(one.ranks)}")
            elif key not in self._findings:
                lines += screen.finding(one)
                known = {name: value for name, value in dataclasses.asdict(one).items() if value is not None}
                yield from [json.dumps(known)] * self._as_json
        self._findings = watcher.findings
        yield from (f"{time.strftime('%X')} {plain(line)}" for line in lines if not self._as_json)


def _kinds(text: str) -> set[str]:
    if unknown := (kinds := set(map(str.strip, text.split(",")))) - {"any", *KINDS}:
        raise argparse.ArgumentTypeError(f"{min(unknown)!r:.50} is none of: any, {', '.join(sorted(KINDS))}")
    return kinds
