"""Records a process's start, a heartbeat, and its end. Each record is complete without the others."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterator

from opentelemetry import trace
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.util.types import AttributeValue

from otel_gpu._config import settings
from otel_gpu._config.secrets import public_text
from otel_gpu._core import active, failures, outputs, past, ranks, tracers, watchdog
from otel_gpu._export.setup import export
from otel_gpu._instrumentation.base import CONFIGURE, RUN, Instrumentation, intercept, requested
from otel_gpu._instrumentation.runtime.exits import Cause, Exits, of_sigterm
from otel_gpu._instrumentation.runtime.faults import FaultFile
from otel_gpu._model import names, values
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._model.rank import Rank
from otel_gpu._outputs.metrics import rank_labels, span_metrics
from otel_gpu._util import children, imports, processes, threads
from otel_gpu._util.clock import monotonic_ns, time_ns
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches
from otel_gpu._version import __version__

HEARTBEAT_S = 10.0
#: A process's records share a trace, so that a search finds one. This many keep it small enough to open.
_RECORDS_PER_TRACE = 360
_LONG_OPEN_NS, _OPEN_NAMES = 3 * 10**9, 8
_LAUNCH_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")


class Life(Instrumentation, outputs.Output):
    name = "process"
    summary = (
        "records the process's start, heartbeat and end, wraps sys.exit and threading.excepthook, "
        "and under run enables faulthandler"
    )
    entries = (CONFIGURE, RUN)
    #: It is an engine's, so its end matters even if it is a daemon.
    serves = False
    _is_lent = False
    _active = _lost_a_thread = False
    _records = 0
    _rank: Rank | None = None
    _faults: FaultFile | None = None

    def install(self, patches: Patches) -> None:
        self._lock, self._exits = threads.RLock(), Exits(patches)
        patches.append(watchdog.checks, self._check)
        intercept(patches, threading, "excepthook", self._thread_died)

    def _thread_died(self, original: Function, args: Args, kwargs: Kwargs) -> object:
        """The first such error is recorded at once, since the program may starve or go on without the thread."""
        try:
            with self._lock:
                error = args[0].exc_value
                if (
                    self._active
                    and self._records
                    and isinstance(error, Exception)
                    and not self._lost_a_thread
                ):
                    self._lost_a_thread = True
                    self._record(
                        names.PROCESS_HEARTBEAT_SPAN, cause=Cause("", failure=failures.describe(error))
                    )
        except Exception:
            own_failure()
        return original(*args, **kwargs)

    def uninstall(self) -> None:
        self.ending()
        del self._exits

    def after_fork(self) -> None:
        if self._faults is not None:
            self._faults.release_signals()
        self._lock, self._active, self._records, self._faults = threads.RLock(), False, 0, None

    def start(self) -> None:
        if self._active or self.patches is None:
            return
        self._began = self._still_since = self._looked = self._last_record = monotonic_ns()
        self._records = self._steps = self._spans = 0
        self._last_step: int | None = None
        self._rank, self._lost_a_thread = None, False
        self._place = "", 0
        self._stopped: Cause | None = None
        self._tracer = tracers.for_process()  # kept, so that a later `capture()` gets no heartbeat
        self._active = self._tracer is not None
        self._check()
        if children.is_of_multiprocessing():  # it learns whether it is a worker only after its imports
            watchdog.start()

    def write(self, span: FinishedSpan) -> None:
        done = not (span.unfinished or span.error_type or span.gpu.unmeasured == "timeout")
        if self._active and done and span.role != names.GC_ROLE:  # a stuck process still collects
            self._spans += 1
            if span.step is not None:
                self._steps, self._last_step, self._rank = self._steps + 1, span.step, span.rank
                if not self._records:
                    self._check()

    def terminating(self) -> None:
        if self._active:
            self._stopped = of_sigterm(self._look())

    def ending(self) -> None:
        with self._lock:
            if self._active and self._matters():
                cause = self._exits.cause()
                if self._stopped is not None and not cause.is_fault:
                    cause = self._stopped
                self._record(names.PROCESS_END_SPAN, cause.stack, cause)
                if self._faults is not None:
                    self._faults.close(await_status=cause.by == "SystemExit")
            self._active, self._faults = False, None

    def lend(self) -> None:
        """A call of `worker()` is about to begin. A pool's process has no life but such a call's, if it trains."""
        self._is_lent |= not self._records

    def give_back(self) -> bool:
        """The call has ended, and its spans are in. Says whether that made a record."""
        if not (self._is_lent and self._active and self._records):
            return False
        self.ending()
        return True

    def _matters(self) -> bool:
        """False for the workers of loaders and pools, which come and go, unless they train."""
        module = imports.imported("multiprocessing.process")
        process = module and module.current_process()
        is_worker = self._is_lent or (process and (process.daemon or getattr(process, "_inheriting", False)))
        return bool(self._records or self._steps or self.serves or not is_worker)

    def _check(self) -> None:
        with self._lock:
            if not (self._active and self._matters()):
                return
            if not self._records:
                self._record(names.PROCESS_START_SPAN)
            elif monotonic_ns() - self._last_record >= (HEARTBEAT_S - 0.5) * 1e9:
                self._record(names.PROCESS_HEARTBEAT_SPAN, self._look())
            elif self._records == 1 and not self._steps and monotonic_ns() - self._looked > 1e9:
                self._look()  # a hang at the start is often cut short

    def _look(self) -> str:
        """The main thread's stack. It stands still for as long as that stays the same and no span ends."""
        stack, self._looked = watchdog.stack_of(threading.main_thread().ident), monotonic_ns()
        if (stack, self._spans) != self._place:
            self._place, self._still_since = (stack, self._spans), self._looked
        return stack

    def _record(self, name: str, stack: str = "", cause: Cause | None = None) -> None:
        if not self._records:
            if name != names.PROCESS_START_SPAN:
                self._record(names.PROCESS_START_SPAN)
            self._lineage = ",".join(processes.lineage())
        now = self._last_record = monotonic_ns()
        self._rank = ranks.current() or self._rank  # a destroyed group takes its ranks with it
        failure = cause and (cause.failure or (f"exit status {cause.status}" if cause.is_fault else None))
        attributes: dict[str, AttributeValue | None] = {
            names.RUN_ID: settings.RUN_ID.read(),
            names.PROCESS_LINEAGE: self._lineage,
            names.PROCESS_LAUNCH: ",".join(filter(None, map(os.environ.get, _LAUNCH_VARIABLES))),
            names.PROCESS_SUPERVISOR: _supervisor(self._lineage),
            names.PROCESS_AGE_MS: (now - self._began) // 10**6,
            names.PROCESS_STILL_MS: (self._looked - self._still_since)
            // 10**6
            * (self._spans == self._place[1]),
            names.PROCESS_STEPS: self._steps,
            names.PROCESS_LAST_STEP: self._last_step,
            names.STACKTRACE: values.text(public_text(stack)),
            names.ENDED_BY: cause and cause.by,
            names.EXIT_STATUS: cause and cause.status,
            names.ERROR_TYPE: cause and cause.failure and cause.failure.type,
        }
        known = {key: value for key, value in attributes.items() if value is not None and value != ""}
        span = FinishedSpan(name, now, now, time_ns() - now, self._rank, self._tracer, names.PROCESS_ROLE)
        parent = self._root if self._records % _RECORDS_PER_TRACE else None
        exported = past.export(span, parent, {**known, **_long_open(now)}, failure=failure, always=True)
        self._root: trace.Span = parent or exported
        self._records += 1
        if self._records == 1:
            self._begin()

    def _begin(self) -> None:
        watchdog.start()
        if folder := settings.TRACE_DIR.read() or (export.pipeline and export.pipeline.default_folder()):
            rank = self._rank and self._rank.rank
            self._faults = FaultFile(folder, self._root.get_span_context(), self._lineage, rank)
            if RUN in requested:
                self._faults.catch_signals()
        if (provider := span_metrics.provider()) is not None:
            provider.get_meter(names.SCOPE, __version__).create_observable_gauge(
                names.PROCESS_RUNNING, [self._running], "", "1 until the process records its end"
            )

    def _running(self, options: CallbackOptions) -> Iterator[Observation]:
        if self._records:
            yield Observation(int(self._active), rank_labels(self._rank))


def _long_open(now: int) -> dict[str, AttributeValue]:
    """A call that never ends has no span until the process does. The names are in the order of their oldest call."""
    starts: dict[str, list[int]] = defaultdict(list)
    for span in active.open_spans():
        if now - span.start_ns >= _LONG_OPEN_NS and span.recording:
            starts[span.name].append(span.start_ns)
    most = set(sorted(starts, key=lambda name: -len(starts[name]))[:_OPEN_NAMES])
    kept = {name: each for name, each in starts.items() if name in most}
    if not kept:
        return {}
    return {
        names.PROCESS_OPEN_SPANS: tuple(kept),
        names.PROCESS_OPEN_COUNTS: tuple(map(len, kept.values())),
        names.PROCESS_OPEN_MS: tuple((now - each[0]) // 10**6 for each in kept.values()),
    }


def _supervisor(lineage: str) -> str:
    """What stays the same when torchrun starts its workers again: its folder for logs, or its process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    folder = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition(f"{os.sep}attempt_")[0]
    return os.path.basename(folder) or "".join(lineage.split(",")[1:2])


life = Life()
