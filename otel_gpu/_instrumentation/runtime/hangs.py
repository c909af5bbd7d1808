"""Says where a training job stands when its steps stop coming, and when it is terminated.

A hang is usually caused by a rank that is in no collective, and often in no span, so each rank speaks for itself.
"""

from __future__ import annotations

import functools
import statistics
import sys
import threading
from collections import deque

from opentelemetry.util.types import AttributeValue

from otel_gpu._compat import flight_recorder
from otel_gpu._core import active, components, outputs, ranks, watchdog
from otel_gpu._core.active import ActiveSpan
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util import threads
from otel_gpu._util.background import call_within
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import logger
from otel_gpu._util.patching import Patches
from otel_gpu._util.text import plain

MIN_STALL_S = 60.0
_USUAL_STEPS = 10
_MAX_REPORTS = 5  # for one stall, each after twice as long as the last
#: A shorter pause before SIGTERM is worth a span only in a job with ranks.
_STANDSTILL_S = 2.0
#: A job that evaluates makes no steps, but is not stuck.
_PROGRESS = (names.FORWARD_ROLE, names.DATA_ROLE)
_RECORDER_TIMEOUT = 2.0


class Hangs(Instrumentation, outputs.Output):
    name = "hangs"
    summary = "watches from a thread for training steps that stop coming"
    entries = EVERY_ENTRY

    def install(self, patches: Patches) -> None:
        self._forget()

    def _forget(self) -> None:
        self._intervals: deque[int] = deque(maxlen=32)
        self._last_step: FinishedSpan | None = None
        self._progress_ns = monotonic_ns()
        self._thread = threading.main_thread().ident
        self._reports = 0
        self._terminated = False

    def after_fork(self) -> None:
        self._forget()

    def start_over(self) -> None:
        """In a test suite, a test that makes no steps is no stall of the test before it."""
        self._last_step, self._reports = None, 0

    def write(self, span: FinishedSpan) -> None:
        """A step gets here once its GPU work is done, so a stuck GPU stops them too."""
        if span.unfinished or span.gpu.unmeasured == "timeout":
            return
        if span.step is not None:
            if (last := self._last_step) is None and self.patches is not None:
                if self._check not in watchdog.checks:  # only now, so that a service pays nothing
                    self.patches.append(watchdog.checks, self._check)
                    self.patches.append(active.observers, self._note_thread)
                watchdog.start()
            self._intervals.append(span.end_ns - (span.start_ns if last is None else last.end_ns))
            self._last_step, self._terminated = span._replace(exported=None), False
        elif span.role not in _PROGRESS:
            return
        self._progress_ns, self._reports = monotonic_ns(), 0

    def _note_thread(self, span: ActiveSpan) -> None:
        if span.step is not None:
            self._thread = threads.get_ident()

    def _quiet_s(self) -> float:
        return (monotonic_ns() - self._progress_ns) / 1e9

    def _check(self) -> None:
        if self._last_step is None or self._reports >= _MAX_REPORTS:
            return
        usual_s = statistics.median(self._intervals.copy()) / 1e9
        if self._quiet_s() < max(MIN_STALL_S, _USUAL_STEPS * usual_s) * 2**self._reports:
            return
        stack, rank = watchdog.stack_of(self._thread), ranks.current()
        interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        if not stack or (interactive and not active.open_spans()):  # the training is over
            self._reports = _MAX_REPORTS
            return
        self._reports += 1
        span = _innermost()
        logger.warning(
            "otel_gpu: no step%s has ended for %.0f s; one usually takes %.3g s. It is %s.\n%s",
            "" if rank is None else f" of rank {rank.rank}",
            self._quiet_s(),
            usual_s,
            "outside any span" if span is None else f"in span '{plain(span.name)}'",
            stack.rstrip(),
        )
        self._export(names.STALL_SPAN, {}, ask_driver=True)

    def wrap_up(self) -> None:
        """A program that goes on to its end was not stuck."""
        if self._reports and not self._terminated and not hasattr(sys, "last_value"):
            self._reports = 0
            self._export(names.STOPPED_SPAN, {names.STOPPED_BY: "exit"}, ask_driver=False)

    def terminating(self) -> None:
        rank, trains = ranks.current(), self._last_step is not None
        # A loader's worker has its parent's rank.
        is_rank = rank is not None and rank.world_size != 1 and (trains or not components.is_fork)
        if is_rank or (trains and self._quiet_s() >= _STANDSTILL_S):
            self._terminated = True
            self._export(names.STOPPED_SPAN, {names.STOPPED_BY: "SIGTERM"}, ask_driver=False)

    def _export(self, name: str, attributes: dict[str, AttributeValue], *, ask_driver: bool) -> None:
        if self._last_step is not None and self._last_step.step is not None:
            attributes[names.LAST_STEP] = self._last_step.step
        span, stack = _innermost(), watchdog.stack_of(self._thread)
        stuck = self._quiet_s() >= _STANDSTILL_S or name == names.STALL_SPAN
        if stuck and (span is None or names.GROUP not in (span.spec.attributes or {})):
            ask = functools.partial(flight_recorder.oldest_pending, ask_driver=ask_driver)
            if pending := call_within(_RECORDER_TIMEOUT, "flight_recorder", ask):
                attributes |= {names.OPERATION: pending.operation, names.GROUP: pending.group}
                attributes[names.GROUP_RANKS] = ",".join(map(str, pending.ranks))
        watchdog.export(name, self._progress_ns, span, stack, attributes)


def _innermost() -> ActiveSpan | None:
    """The last to open of the training's spans. Other threads' may be open too."""
    spans = [span for span in active.open_spans() if span.role != names.PREFETCH_ROLE]
    in_step: list[ActiveSpan] = []
    for span in spans:
        if span.step is not None or span.parent in in_step:
            in_step.append(span)
    return (in_step or spans)[-1] if spans else None
