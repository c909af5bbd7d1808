"""`otel-gpu profile`: sessions in the programs that share a folder."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from otel_gpu._cli import CommandError, common
from otel_gpu._config.settings import PROFILE_DIR
from otel_gpu._util.text import ABSENT, counted, duration, plain, table
from otel_gpu.profiling._store import model
from otel_gpu.profiling._store.folder import Folder
from otel_gpu.profiling._store.model import ProfilingError, Report, Session
from otel_gpu.profiling._web import phrases as say
from otel_gpu.profiling._web.listing import ORDERS, Listing

_ROWS = 25
_REPORTS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, perform: Any, summary: str) -> argparse.ArgumentParser:
        sub = actions.add_parser(name, help=summary, description=summary.capitalize() + ".")
        sub.add_argument(
            "--dir", metavar="FOLDER", help=f"the program's folder (default: {PROFILE_DIR.name})"
        )
        sub.set_defaults(perform=perform)
        return sub

    add = action("start", _start, "start a session").add_argument
    add("name", metavar="NAME", nargs="?", help="for people to know it by")
    add("--profiler", type=str.lower, choices=model.PROFILERS, help="default: pyinstrument, if installed")
    add("--span", metavar="NAME", action="append", help="these spans, not the outermost; * is a wildcard")
    add("--ranks", metavar="RANKS", help="only these ranks, such as 0,8-15")
    add("--max-reports", metavar="N", type=int, default=model.MAX_REPORTS, help="default: %(default)s")
    add("--duration", metavar="TIME", default=f"{model.DURATION / 60:g}m", help="default: %(default)s")
    action("stop", _stop, "stop the session")
    action("list", _list, "list the sessions and their newest reports")
    add = action("show", _show, "print a report, or all reports of a session").add_argument
    add("id", metavar="ID", help="a span's otel_gpu.profile.id, or a session's id")
    columns = ("total", "self", "calls", "gpu", *ORDERS)
    add("--sort", choices=columns, help="the column to sort by; time and duration are a session's")
    action("clear", _clear, "end the session, and remove all sessions and reports")
    add = action("serve", _serve, "serve the profiling page on 127.0.0.1").add_argument
    add("--port", type=int, default=8765, help="default: %(default)s; 0 takes a free one")
    add("--jaeger-url", metavar="URL", default=model.JAEGER_URL, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    path = os.path.abspath(os.path.expanduser(args.dir)) if args.dir else PROFILE_DIR.read()
    if path is None:
        raise CommandError(f"set {PROFILE_DIR.name} as the profiled program has it, or give --dir")
    try:
        lines = list(args.perform(Folder(Path(path)), args))
    except (ProfilingError, LookupError, ValueError, ImportError) as error:
        raise CommandError(plain(str(error))) from None
    common.print_lines(map(plain, lines))
    return 0


def _start(folder: Folder, args: argparse.Namespace) -> Iterator[str]:
    seconds = model.parse_duration(args.duration)
    plan = model.new_plan(args.name, args.profiler, args.span, args.ranks, args.max_reports, seconds)
    is_new = not folder.check()
    folder.start(plan)
    yield f"Started {plan.name} ({plan.id}): {say.scope(plan)}."
    yield f"It ends after {counted(plan.max_reports, 'report')} or {say.length(plan.duration)}."
    if is_new:
        yield f"No program has used {folder.path} yet. One will, if its {PROFILE_DIR.name} names that folder."


def _stop(folder: Folder, args: argparse.Namespace) -> Iterator[str]:
    if plan := folder.stop():
        yield from _session(folder.session(plan.id), _REPORTS)
    else:
        yield "No session is running."


def _list(folder: Folder, args: argparse.Namespace) -> Iterator[str]:
    sessions = folder.sessions()
    for session in sessions:
        yield from [""] * (session is not sessions[0])
        yield from _session(session, _REPORTS)
    if not sessions:
        yield f"{folder.path} has no sessions."


def _session(session: Session, most: int | None, sort: str = "time") -> Iterator[str]:
    yield f"{session.name} ({session.id}): {session.state}, {say.progress(session)}"
    if session.state != "damaged":
        yield f"  {say.scope(session)}; started {say.date(session.started)}"
    yield from (
        f"  {line}" for line in [*say.notes(session), *_reports(Listing(sort).of(session.reports)[:most])]
    )
    if most and len(session.reports) > most:
        yield f"  and {len(session.reports) - most:,} more: otel-gpu profile show {session.id}"


def _reports(reports: Sequence[Report]) -> list[str]:
    rows = [
        [
            r.id,
            say.date(r.started)[11:],
            duration(r.duration_ms),
            ABSENT if r.rank is None else str(r.rank),
            r.span + (f" [{say.failure(r)}]" if r.error else ""),
        ]
        for r in reports
    ]
    return table([["report", "time", "duration", "rank", "span"], *rows], left=(0, 1, 4)) if rows else []


def _show(folder: Folder, args: argparse.Namespace) -> Iterator[str]:
    id = args.id.strip().lower()
    if re.fullmatch(model.SESSION_ID, id):
        yield from _session(folder.session(id), None, args.sort or "time")
        return
    report = folder.report(id)
    rows = list(folder.rows(report))
    columns = say.columns(rows)
    if args.sort and rows:
        keys = {title.lower(): key for title, key in columns.items()}
        if args.sort not in keys:
            raise ValueError(f"this report has no {args.sort} column, only {', '.join(keys)}")
        rows.sort(key=lambda row: getattr(row, keys[args.sort]) or 0, reverse=True)
    minor = set() if args.sort else say.minor(report, rows)
    shown = [row for row in rows if row not in minor][:_ROWS]
    facts = {
        "span": report.span,
        "duration": report.duration_ms is not None and duration(report.duration_ms),
        "failed": report.error,
        "request": say.request(report),
        "time": say.date(report.started),
        "process": say.process(report),
        "trace": report.trace_id,
        "session": f"{report.session_name} ({report.session_id}), {report.profiler}",
        "file": next(iter(report.files.values()), None),
    }
    yield from (f"{name:<10}{value}" for name, value in facts.items() if value)
    yield ""
    if rows:
        head = [*map(str.lower, columns), "name", "kind" if report.profiler == "torch" else "where"]
        body = [[*(say.cell(r, key) for key in columns.values()), r.name, say.place(r)] for r in shown]
        yield from table([head, *body], left=(len(columns), len(columns) + 1))
        yield from [f"and {len(rows) - len(shown):,} more, on the page"] * (len(rows) > len(shown))
        yield ""
    yield from say.caveats(report, rows)


def _clear(folder: Folder, args: argparse.Namespace) -> Iterator[str]:
    sessions = len(folder.session_ids())
    yield f"Removed {counted(sessions, 'session')} and {counted(folder.clear(), 'report')}."


def _serve(folder: Folder, args: argparse.Namespace) -> list[str]:
    from otel_gpu._cli import server
    from otel_gpu.profiling._web.page import Page

    folder.check()
    page = Page(token := server.choose_token(), args.jaeger_url, lambda: folder)
    server.serve(page.respond, str(folder.path), args.port, token=token)
    return []
