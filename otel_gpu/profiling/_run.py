"""A session as one process takes part in it: which calls it profiles, and writing their reports."""

from __future__ import annotations

import fnmatch
import math
import pkgutil
import re
import secrets
from collections import Counter, deque
from collections.abc import Callable

from otel_gpu._config.settings import parse_ranks
from otel_gpu._core.active import ActiveSpan, Observation
from otel_gpu._model.rank import Rank
from otel_gpu._util import clock, threads
from otel_gpu._util.finalizers import in_collection
from otel_gpu._util.log import own_failure, warn_once
from otel_gpu.profiling._capture import OWNER, Capture
from otel_gpu.profiling._recorders.base import Recorder, SkipError
from otel_gpu.profiling._request import REQUEST, Request
from otel_gpu.profiling._store.folder import Folder
from otel_gpu.profiling._store.model import INSTALL, Plan, ProcessNotes

_NOTED_NAMES = 50
_RECORDERS = {"pyinstrument": "samples:Samples", "cprofile": "calls:Calls", "torch": "operators:Operators"}


class Run:
    def __init__(self, folder: Folder, plan: Plan, later: Callable[[Callable[[], None]], None]) -> None:
        self.folder, self.plan = folder, plan
        #: Spans that opened after this moment have been offered.
        self.began_ns = math.inf
        self._later = later
        self._deadline = clock.monotonic() + min(plan.seconds_left(), plan.duration)
        self._ranks = parse_ranks(plan.ranks or "all")
        self._pattern = re.compile("|".join(map(fnmatch.translate, plan.spans)))
        self._held: set[Capture] = set()  # in memory
        self._unclaimed: set[Capture] = set()  # these will need a slot
        self._slots_taken = 0
        self._process = secrets.token_hex(8)
        self._new_skips: deque[str] = deque()  # callers only append, so that they take no lock
        self._skipped: Counter[str] = Counter()
        self._other_spans: set[str] = set()
        self._other_ranks: set[int] = set()
        self._saving = threads.RLock()
        self._saved: ProcessNotes | None = None  # None while the folder can't be written
        self._recorder: type[Recorder] | None = None
        try:
            self._recorder = pkgutil.resolve_name(f"{__package__}._recorders.{_RECORDERS[plan.profiler]}")
        except ImportError as error:
            warn_once(plan.profiler, "can't profile with %s (%s): %s", plan.profiler, str(error), INSTALL)
        self.save()

    # On the callers' threads

    def wants(self, name: str, rank: Rank | None) -> bool:
        return (
            self._matches(name)
            and self._includes(rank)
            and self._slots_taken + len(self._unclaimed) < self.plan.max_reports
            and clock.monotonic() < self._deadline
        )

    def note_unmatched(self, name: str, rank: Rank | None) -> None:
        """So that a session whose filter matches nothing can say what there was."""
        if not self._matches(name) and len(self._other_spans) < _NOTED_NAMES:
            self._other_spans.add(name)
        elif self._matches(name) and not self._includes(rank):
            self._other_ranks.add(rank.rank if rank else 0)

    def _includes(self, rank: Rank | None) -> bool:
        return self._ranks is None or any((rank.rank if rank else 0) in listed for listed in self._ranks)

    def _matches(self, name: str) -> bool:
        return name in self.plan.spans or self._pattern.match(name) is not None

    def offer(self, call: ActiveSpan) -> Observation | None:
        try:
            if (owner := OWNER.get()) is not None and not owner.over:
                return owner.recorder.label(call)
            if in_collection() or not self.wants(call.name, call.rank):
                self.note_unmatched(call.name, call.rank)
                return None
            # A span that was open before the session can't be profiled, so those inside it are the outermost.
            above = call.parent
            while above is not None and above.start_ns >= self.began_ns:
                if self._matches(above.name):
                    return None
                above = above.parent
            return self._profile(call)
        except SkipError as skip:
            return _Skipped(self, skip.reason)
        except Exception:
            own_failure()
            return None

    def _profile(self, call: ActiveSpan) -> Observation:
        if self._recorder is None:
            return _Skipped(self, "unavailable")
        if self._saved is None:
            return _Skipped(self, "write_failed")
        if len(self._held) >= self._recorder.max_held:
            return _Skipped(self, "backlog")
        capture = Capture(self.plan, call, self._recorder(call), self._deliver)
        self._held.add(capture)
        self._unclaimed.add(capture)
        capture.resume(call)
        return capture

    def skip(self, reason: str, request: Request | None) -> None:
        if not (request and request.is_own_page):
            self._new_skips.append(reason)

    def _deliver(self, capture: Capture) -> None:
        if capture.recorder.spoiled or capture.report is None:
            self._unclaimed.discard(capture)
        self._later(lambda: self._write(capture))

    # On our threads

    def tend(self) -> None:
        for capture in list(self._held):
            if clock.monotonic() > capture.deadline:
                capture.finish()
        self._slots_taken = max(self.folder.slots_taken(self.plan, self._slots_taken), self._slots_taken)
        self.save()

    def is_recording(self) -> bool:
        return any(not capture.over for capture in list(self._held))

    def is_idle(self) -> bool:
        saved = self._saved is not None or clock.monotonic() > self._deadline
        return saved and not self._held and not self._new_skips

    def save(self) -> None:
        """Writes the skipped and unmatched calls, which also shows whether the folder can be written."""
        with self._saving:
            self._skipped.update(self._new_skips.popleft() for _ in range(len(self._new_skips)))
            spans, ranks = tuple(self._other_spans.copy()), tuple(self._other_ranks.copy())
            if (notes := ProcessNotes(dict(self._skipped), spans, ranks)) != self._saved:
                try:
                    self.folder.write_notes(self.plan, self._process, notes)
                    self._saved = notes
                except OSError as error:
                    self._write_failed(error)

    def _write(self, capture: Capture) -> None:
        report, recorder = capture.report, capture.recorder
        try:
            if recorder.spoiled:
                self.skip(recorder.spoiled, capture.request)
            elif report is not None:
                slot = self.folder.take_slot(self.plan, self._slots_taken)
                self._unclaimed.discard(capture)
                self._slots_taken = max(self._slots_taken, slot or self.plan.max_reports)
                if slot is None:
                    self.skip("full", None)
                else:
                    self.folder.write_report(report, *recorder.render())
        except OSError as error:
            self.skip("write_failed", None)
            self._write_failed(error)
        except Exception:
            self.skip("error", None)
            own_failure()
        finally:
            recorder.discard()
            capture.recorder = Recorder(capture.call)  # contexts may keep the capture for long
            self._unclaimed.discard(capture)
            self._held.discard(capture)
        self._later(self.save)

    def _write_failed(self, error: OSError) -> None:
        self._saved = None
        if not isinstance(error, FileNotFoundError):  # which only means that the session was cleared
            reason = error.strerror or str(error)
            warn_once(("profile", reason), "can't write profiles to %s: %s", self.folder.path, reason)


class _Skipped:
    """Counted at the end, when it is known whether the request was for the profiling page."""

    def __init__(self, run: Run, reason: str) -> None:
        self._run, self._reason, self._request = run, reason, REQUEST.get()

    def pause(self, span: object) -> None: ...
    def resume(self, span: object) -> None: ...

    def close(self, span: object) -> None:
        self._run.skip(self._reason, self._request)
