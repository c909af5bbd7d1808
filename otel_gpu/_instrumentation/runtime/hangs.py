"""Says where a training job stands when its steps stop coming, and when it is terminated.

A hang is usually caused by a rank that is in no collective, and often in no span, so each rank speaks for itself.
Under NCCL that must happen before the group's timeout, at which the watchdog aborts the process.
"""

from __future__ import annotations

import functools
import math
import statistics
import sys
import threading
import traceback
from collections import deque
from typing import NamedTuple

from opentelemetry.util.types import AttributeValue

from otel_gpu._compat import flight_recorder, process_groups
from otel_gpu._core import active, components, failures, lifecycle, outputs, ranks, watchdog
from otel_gpu._core.active import ActiveSpan
from otel_gpu._cuda.devices import devices
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation
from otel_gpu._instrumentation.runtime import exits, standing
from otel_gpu._instrumentation.torch.issued import Communication
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._training import launch
from otel_gpu._util import frames, threads
from otel_gpu._util.background import call_within
from otel_gpu._util.clock import monotonic_ns, time_ns
from otel_gpu._util.log import logger
from otel_gpu._util.patching import Patches
from otel_gpu._util.text import plain

MIN_STALL_S = 60.0
_USUAL_STEPS = 10
_MAX_REPORTS = 5  # for one stall, each after twice as long as the last
#: A shorter pause before SIGTERM is worth a span only in a job with ranks.
_STANDSTILL_S = 2.0
#: These are progress on any thread.
_PROGRESS = (names.FORWARD_ROLE, names.DATA_ROLE)
#: Seconds to wait for the driver, the Flight Recorder or the exporters.
_ANSWER_S = 1.0
#: Shares of NCCL's timeout: after which a collective is overdue, and between two looks at a quiet process.
_OVERDUE, _LOOK_EVERY = 1 / 3, 0.1
#: It counts as timed out this long before the timeout, in seconds and as a share, so that the report can leave.
_MARGIN_S, _MARGIN = 2.0, 0.05


class _Place(NamedTuple):
    span: ActiveSpan | None
    attributes: dict[str, AttributeValue]
    #: When the host queued what has not ended, where the GPU or the Flight Recorder tells.
    queued_ns: int | None


class Hangs(Instrumentation, outputs.Output):
    name = "hangs"
    summary = "watches from a thread for training steps that stop coming"
    entries = EVERY_ENTRY

    def install(self, patches: Patches) -> None:
        self._forget()
        patches.append(watchdog.checks, self._check)

    def _forget(self) -> None:
        self._intervals: deque[int] = deque(maxlen=32)
        self._last_step: FinishedSpan | None = None
        self._progress_ns = monotonic_ns()
        self._thread = threading.main_thread().ident
        self._reports = 0
        #: Whether that thread has opened a span lately.
        self._has_moved = self._terminated = False
        self._next_look_ns = 0
        #: What was last found of a collective: nothing, that it is overdue (1), or timed out (2).
        self._urgency = 0

    def after_fork(self) -> None:
        self._forget()

    def start_over(self) -> None:
        """In a test suite, a test that makes no steps is no stall of the test before it."""
        self._last_step, self._reports = None, 0

    def write(self, span: FinishedSpan) -> None:
        """A step gets here once its GPU work is done, so a stuck GPU stops them too."""
        if span.unfinished or span.error_type == "KeyboardInterrupt" or span.gpu.unmeasured == "timeout":
            return
        if span.step is not None:
            if (last := self._last_step) is None:
                self.observe(self._note_thread)  # only now, so that a service pays nothing
                watchdog.start()
            self._intervals.append(span.end_ns - (span.start_ns if last is None else last.end_ns))
            self._last_step, self._terminated = span._replace(exported=None), False
        elif span.role not in _PROGRESS and not self._is_progress(span):
            return
        self._progress_ns, self._reports, self._urgency = monotonic_ns(), 0, 0

    def _is_progress(self, span: FinishedSpan) -> bool:
        """Any finished span is, but for those of other threads while the training's stands in a step or a wait."""
        if span.role in (names.GC_ROLE, names.BLOCKED_ROLE) or self._quiet_s() < _STANDSTILL_S / 10:
            return False  # the second only saves work
        if self._has_moved:
            self._has_moved = False
            return True
        busy = [*active.open_spans(), *(each for each, _ in active.in_flight())]
        return not any(each.step is not None or isinstance(each, Communication) for each in busy)

    def _note_thread(self, span: ActiveSpan) -> None:
        if span.step is not None:
            self._thread = threads.get_ident()
        if self._thread == threads.get_ident():
            self._has_moved = True

    def _quiet_s(self) -> float:
        return (monotonic_ns() - self._progress_ns) / 1e9

    def _check(self) -> None:
        quiet_s = self._quiet_s()
        usual_s = statistics.median(self._intervals.copy()) / 1e9 if self._last_step else math.inf
        if (
            self._reports < _MAX_REPORTS
            and quiet_s >= max(MIN_STALL_S, _USUAL_STEPS * usual_s) * 2**self._reports
        ):
            interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
            if not watchdog.stack_of(self._thread) or (interactive and not active.open_spans()):
                self._reports = _MAX_REPORTS  # the training is over
            else:
                why = f"no step has ended for {quiet_s:.0f} s; one usually takes {usual_s:.3g} s"
                self._report(why, self._locate(ask_recorder=True))
        elif (
            quiet_s >= _STANDSTILL_S
            and monotonic_ns() >= self._next_look_ns
            and launch.own_group() is not None
        ):
            timeouts = process_groups.nccl_timeouts()
            if timeouts and quiet_s >= min(_OVERDUE * min(timeouts.values()), 3 * usual_s):
                self._check_timeout(timeouts)

    def _check_timeout(self, timeouts: dict[str, float]) -> None:
        place, now, shortest = self._locate(ask_recorder=True), monotonic_ns(), min(timeouts.values())
        self._next_look_ns = now + int(_LOOK_EVERY * shortest * 1e9)
        group = place.attributes.get(names.GROUP)
        timeout = shortest if group is None else timeouts.get(str(group), math.inf)
        age_s = 0 if place.queued_ns is None else (now - place.queued_ns) / 1e9
        limits = (
            _OVERDUE * timeout,
            max(_OVERDUE * timeout, min(timeout - _MARGIN_S, timeout * (1 - _MARGIN))),
        )
        for limit in limits:
            if age_s < limit < math.inf:
                self._next_look_ns = min(self._next_look_ns, now + int((limit - age_s) * 1e9))
        before, self._urgency = self._urgency, sum(age_s >= limit for limit in limits)
        if self._urgency > max(before, bool(self._reports)):
            if self._urgency == len(limits):
                place.attributes[names.TIMED_OUT] = True
                for span, _ in active.in_flight():
                    span.gpu.timed_out = True
            what = place.attributes.get(names.OPERATION, "GPU work")
            self._report(
                f"{what} has not ended after {age_s:.0f} s, and NCCL's timeout is {timeout:.0f} s", place
            )

    def _report(self, why: str, place: _Place) -> None:
        self._reports += 1
        self._export(names.STALL_SPAN, place)
        rank, state = ranks.current(), place.attributes.get(names.STALL_GPU)
        where = "before" if state == names.GPU_BEHIND else "in"
        logger.warning(
            "otel_gpu: %s%s. %s %s.\n%s",
            "" if rank is None else f"on rank {rank.rank}, ",
            why,
            "Its GPU is" if state else "It is",
            "outside any span" if place.span is None else f"{where} span '{plain(place.span.name)}'",
            watchdog.stack_of(self._thread).rstrip(),
        )
        lifecycle.deliver(_ANSWER_S)
        # Only now, since this recorder can hang in the driver.
        if not _is_in_collective(place) and (pending := _ask_recorder(ask_driver=True)):
            self._export(names.STALL_SPAN, _with_pending(place, pending))
            lifecycle.deliver(_ANSWER_S)

    def wrap_up(self) -> None:
        """A program that goes on to its end was not stuck. One that gets Ctrl-C may have been."""
        if isinstance(error := exits.uncaught(), KeyboardInterrupt):
            if self._last_step is not None and self._quiet_s() >= _STANDSTILL_S and not self._terminated:
                self._terminated = True
                stack = frames.as_text(frames.places(traceback.walk_tb(error.__traceback__)))
                known: dict[str, AttributeValue] = {
                    names.STOPPED_BY: "SIGINT",
                    names.LAST_STEP: self._last_step.step or 0,
                }
                watchdog.export(names.STOPPED_SPAN, self._progress_ns, None, stack, known)
        elif self._reports and not self._terminated and error is None:
            self._reports = 0
            self._export(names.STOPPED_SPAN, _Place(_innermost(), {names.STOPPED_BY: "exit"}, None))

    def terminating(self) -> None:
        rank, trains = ranks.current(), self._last_step is not None
        # A loader's worker has its parent's rank.
        is_rank = rank is not None and rank.world_size != 1 and (trains or not components.is_fork)
        if is_rank or (trains and self._quiet_s() >= _STANDSTILL_S):
            self._terminated = True
            place = self._locate(ask_recorder=self._quiet_s() >= _STANDSTILL_S)
            place.attributes[names.STOPPED_BY] = "SIGTERM"
            self._export(names.STOPPED_SPAN, place)

    def _locate(self, *, ask_recorder: bool) -> _Place:
        """Where the GPU stands or, if it has caught up, the host."""
        place = _Place(_innermost(), {}, None)
        find = functools.partial(standing.find, (self._last_step and self._last_step.gpu.stream) or 0)
        if devices and (found := call_within(_ANSWER_S, "standing", find)):
            place = _Place(found.span, {names.STALL_GPU: found.state}, found.queued_ns)
            if found.last_step is not None:
                place.attributes[names.LAST_STEP] = found.last_step
            if (collective := found.collective) is not None:
                place.attributes.update(collective.attributes)
                place.attributes.pop(names.ASYNC, None)
                if collective.line:
                    place.attributes[names.ISSUED_AT] = collective.line
        if ask_recorder and not _is_in_collective(place) and (pending := _ask_recorder(ask_driver=False)):
            return _with_pending(place, pending)
        return place

    def _export(self, name: str, place: _Place) -> None:
        step = self._last_step and self._last_step.step
        known: dict[str, AttributeValue] = {} if step is None else {names.LAST_STEP: step}
        stack, error = watchdog.stack_of(self._thread), exits.error_behind_wait(self._thread)
        failure = None if error is None else failures.describe(error)
        del error  # its frames hold tensors
        watchdog.export(name, self._progress_ns, place.span, stack, known | place.attributes, failure)


def _is_in_collective(place: _Place) -> bool:
    own = place.span.spec.attributes if place.span else None
    return names.GROUP in place.attributes or names.GROUP in (own or ())


def _ask_recorder(*, ask_driver: bool) -> flight_recorder.Pending | None:
    ask = functools.partial(flight_recorder.oldest_pending, ask_driver=ask_driver)
    return call_within(2 * _ANSWER_S, "flight_recorder", ask)


def _with_pending(place: _Place, pending: flight_recorder.Pending) -> _Place:
    named: dict[str, AttributeValue] = {names.OPERATION: pending.operation, names.GROUP: pending.group}
    named[names.GROUP_RANKS] = ",".join(map(str, pending.ranks))
    return _Place(place.span, place.attributes | named, pending.created_ns - time_ns() + monotonic_ns())


def _innermost() -> ActiveSpan | None:
    """The last to open of the training's spans. Other threads' may be open too."""
    spans = [span for span in active.open_spans() if span.role != names.PREFETCH_ROLE]
    in_step: list[ActiveSpan] = []
    for span in spans:
        if span.step is not None or span.parent in in_step:
            in_step.append(span)
    return (in_step or spans)[-1] if spans else None
