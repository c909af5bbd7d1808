"""The folder that processes share. Format 1:

format.json                      {"format": 1}
sessions/current.json            the id of the last session that was started
sessions/SESSION/session.json    its plan
                 stopped         there if someone stopped it
                 N.slot          the claim on the Nth report, so that all processes keep one limit
                 X.process.json  the calls that one process skipped, and those that did not match
                 REPORT.json     a report's facts, written after its other files
                 REPORT.rows.json, and REPORT.html, REPORT.prof or REPORT.trace.json
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from otel_gpu._config.settings import PROFILE_DIR, parse_ranks
from otel_gpu.profiling._store import files
from otel_gpu.profiling._store.model import (
    PROFILERS,
    REPORT_ID,
    SESSION_ID,
    Plan,
    ProcessNotes,
    ProfilingError,
    Report,
    Row,
    Session,
    State,
)

FORMAT = 1
ENDINGS = {"pyinstrument": "html", "cprofile": "prof", "torch": "trace.json"}

_DRAFT = r"\.[0-9a-f]{8}\.tmp"
_FACTS = re.compile(rf"{REPORT_ID}\.json")
_OURS = re.compile(
    rf"(session\.json|stopped|\d+\.slot|[0-9a-f]{{16}}\.process\.json"
    rf"|{REPORT_ID}\.(json|rows\.json|html|prof|trace\.json))({_DRAFT})?"
)


@dataclasses.dataclass
class _Marker:
    format: int


def configured() -> Folder:
    if (path := PROFILE_DIR.read()) is None:
        raise ProfilingError(f"set {PROFILE_DIR.name} to a folder that the profiled program shares")
    return Folder(Path(path))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._marker = path / "format.json"
        self._sessions = path / "sessions"
        self._current = self._sessions / "current.json"

    @contextlib.contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProfilingError(f"can't {verb} {self.path}: {error.strerror or error}") from None

    def check(self) -> bool:
        """Whether it has been set up. A format that we don't know is an error."""
        with self._explaining("read the profile folder"), contextlib.suppress(FileNotFoundError):
            os.stat(self._marker)
        try:
            found = files.read_json(self._marker, _Marker)
        except ProfilingError as error:
            raise ProfilingError(f"{error}. Remove that file, or choose another folder") from None
        if found and found.format != FORMAT:
            raise ProfilingError(
                f"{self.path} has format {found.format}, and this release knows format {FORMAT}: "
                "upgrade otel_gpu, or choose another folder"
            )
        return found is not None

    def prepare(self) -> None:
        """Makes it ready for writing, and private."""
        ready = self.check()
        with self._explaining("write to the profile folder"):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # A folder that holds other things keeps its mode.
            if not os.listdir(self.path) and _is_mine(self.path):
                self.path.chmod(0o700)
            self._sessions.mkdir(0o700, exist_ok=True)
            if not _is_mine(self._sessions):
                raise ProfilingError(f"{self._sessions} belongs to another user: run this as that user")
            if self._sessions.stat().st_mode & 0o077:
                self._sessions.chmod(0o700)
            if not ready:
                files.write_json(self._marker, _Marker(FORMAT))

    @contextlib.contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(stack.enter_context(open(self._marker, "r+b")), fcntl.LOCK_EX)
            yield

    # Control

    def start(self, plan: Plan) -> Session:
        self.prepare()
        with self._explaining("write to the profile folder"), self._one_at_a_time():
            if running := self.running():
                raise ProfilingError(f"the session {running.name!r} is still running: stop it first")
            (self._sessions / plan.id).mkdir(0o700)
            files.write_json(self._sessions / plan.id / "session.json", plan)
            files.write_json(self._current, plan.id)
        return self.session(plan.id)

    def stop(self, shown: str | None = None) -> Plan | None:
        """`shown` is the id of the session that the user saw running. Any other is left alone."""
        if not self.check() or (plan := self._running_as_shown(shown)) is None:
            return None
        self.prepare()
        with self._explaining("write to the profile folder"):
            try:
                (self._sessions / plan.id / "stopped").touch(0o600)
            except OSError:  # a full disk must not keep a session alive
                self._current.unlink(missing_ok=True)
        return plan

    def clear(self, shown: str | None = None) -> int:
        """Removes the files that have our names, and gives the number of reports among them."""
        reports = 0
        if not self.check():
            return reports
        with self._explaining("clear the profile folder"), self._one_at_a_time():
            self._running_as_shown(shown)
            for name in self._names(self._sessions):
                if re.fullmatch(rf"current\.json({_DRAFT})?", name):
                    (self._sessions / name).unlink(missing_ok=True)
            for home in self._homes() * 2:  # the second round takes what a busy writer added
                for name in filter(_OURS.fullmatch, self._names(home)):
                    if not (home / name).is_dir():
                        (home / name).unlink(missing_ok=True)
                        reports += bool(_FACTS.fullmatch(name))
                with contextlib.suppress(OSError):  # it holds someone else's file
                    home.rmdir()
        return reports

    def _running_as_shown(self, shown: str | None) -> Plan | None:
        plan = self.running()
        if plan and shown not in (None, plan.id):
            raise ProfilingError(f"the page was out of date: {plan.name!r} has started since, and still runs")
        return plan

    # For the processes that follow

    def running(self) -> Plan | None:
        plan = self._plan(files.read_if_whole(self._current, str) or "")
        return plan if plan and self._state(plan) == "running" else None

    def slots_taken(self, plan: Plan, known: int) -> int:
        while os.path.exists(self._sessions / plan.id / f"{known + 1}.slot"):
            known += 1
        return known

    def take_slot(self, plan: Plan, known: int) -> int | None:
        """The number of the slot, or None if the session is full."""
        for number in range(known + 1, plan.max_reports + 1):
            with contextlib.suppress(FileExistsError):
                files.create(self._sessions / plan.id / f"{number}.slot")
                return number
        return None

    def write_notes(self, plan: Plan, process: str, notes: ProcessNotes) -> None:
        files.write_json(self._sessions / plan.id / f"{process}.process.json", notes)

    def write_report(self, report: Report, rows: Sequence[Row], content: bytes) -> None:
        paths = [self._file(report.id, ending) for ending in (ENDINGS[report.profiler], "rows.json", "json")]
        try:
            files.write(paths[0], content)
            files.write_json(paths[1], rows)
            files.write_json(paths[2], {key: value for key, value in vars(report).items() if key != "files"})
        except OSError:
            for path in paths:
                with contextlib.suppress(OSError):
                    path.unlink()
            raise

    # Reading

    def session_ids(self) -> list[str]:
        """Newest first."""
        plans = filter(None, (self._plan(home.name) for home in self._homes())) if self.check() else ()
        return [plan.id for plan in sorted(plans, key=lambda plan: plan.started, reverse=True)]

    def sessions(self, ids: Sequence[str] | None = None) -> list[Session]:
        found = []
        for id in self.session_ids() if ids is None else ids:
            with contextlib.suppress(LookupError):  # cleared meanwhile
                found.append(self.session(id))
        return found

    def session(self, id: str) -> Session:
        if not self.check() or (plan := self._plan(id)) is None:
            raise LookupError(f"{self.path} has no session {id!r}")
        names = self._names(home := self._sessions / id)
        ids = [n.removesuffix(".json") for n in names if _FACTS.fullmatch(n) and n.startswith(id)]
        reports = []
        for report_id in ids:
            with contextlib.suppress(LookupError, ProfilingError):
                reports.append(self._report(report_id))
        notes = [
            files.read_if_whole(home / name, ProcessNotes) or ProcessNotes({})
            for name in names
            if name.endswith(".process.json")
        ]
        return Session(
            **vars(plan),
            state=self._state(plan),
            reports=tuple(sorted(reports, key=lambda report: report.started, reverse=True)),
            skipped=dict(sum((Counter(each.skipped) for each in notes), Counter[str]()).most_common()),
            processes=len(notes),
            damaged=len(ids) - len(reports),
            other_spans=tuple(sorted({name for each in notes for name in each.other_spans})),
            other_ranks=tuple(sorted({rank for each in notes for rank in each.other_ranks})),
        )

    def report(self, id: str) -> Report:
        self.check()
        return self._report(id)

    def rows(self, report: Report) -> tuple[Row, ...]:
        if (rows := files.read_json(path := self._file(report.id, "rows.json"), tuple[Row, ...])) is None:
            raise ProfilingError(f"{path} is missing")
        return rows

    def _report(self, id: str) -> Report:
        path = self._file(id, "json")
        if not re.fullmatch(REPORT_ID, id) or (report := files.read_json(path, Report)) is None:
            raise LookupError(f"{self.path} has no report {id!r}")
        if (report.id, report.session_id) != (id, path.parent.name) or report.profiler not in PROFILERS:
            raise ProfilingError(f"{path} is damaged: it does not describe that report")
        file = self._file(id, ending := ENDINGS[report.profiler])
        return dataclasses.replace(report, files={ending: file} if os.path.isfile(file) else {})

    def _file(self, report_id: str, ending: str) -> Path:
        return self._sessions / report_id.partition("-")[0] / f"{report_id}.{ending}"

    def _plan(self, id: str) -> Plan | None:
        """A session whose plan can't be read still has its reports, so it gets a plan with no profiler."""
        if not re.fullmatch(SESSION_ID, id):
            return None
        home = self._sessions / id
        plan = files.read_if_whole(home / "session.json", Plan)
        if plan and plan.id == id and plan.profiler in PROFILERS and plan.max_reports:
            with contextlib.suppress(ValueError):
                parse_ranks(plan.ranks or "all")
                return plan
        with contextlib.suppress(OSError):
            if any(name == "session.json" or _FACTS.fullmatch(name) for name in os.listdir(home)):
                at = home.stat().st_mtime
                return Plan(
                    id=id, name=id, profiler="", spans=(), ranks=None, max_reports=0, duration=0, started=at
                )
        return None

    def _state(self, plan: Plan) -> State:
        if not plan.profiler:
            return "damaged"
        if os.path.exists(self._sessions / plan.id / "stopped"):
            return "stopped"
        if os.path.exists(self._sessions / plan.id / f"{plan.max_reports}.slot"):
            return "full"
        if plan.seconds_left() <= 0:
            return "expired"
        return "running" if plan.id == files.read_if_whole(self._current, str) else "stopped"

    def _homes(self) -> list[Path]:
        homes = [self._sessions / n for n in self._names(self._sessions) if re.fullmatch(SESSION_ID, n)]
        return [home for home in homes if home.is_dir() and not home.is_symlink()]

    def _names(self, path: Path) -> list[str]:
        with self._explaining("read the profile folder"), contextlib.suppress(FileNotFoundError):
            return os.listdir(path)
        return []


def _is_mine(path: Path) -> bool:
    return not hasattr(os, "geteuid") or path.stat().st_uid == os.geteuid()
