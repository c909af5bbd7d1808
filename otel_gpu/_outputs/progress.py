"""Metrics of a training job's progress: steps done, time spent waiting for other ranks, time since any work."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from otel_gpu._config import settings
from otel_gpu._core import active, ranks
from otel_gpu._core.outputs import Output
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._outputs.metrics import MAX_NAMES, folded, rank_labels, span_metrics
from otel_gpu._outputs.waits import MAX_SPANS, is_wait, waited_ms
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._version import __version__


class _Progress:
    """One process's. A forked child, such as a loader's worker, must not take its parent's for its own."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.active_ns = monotonic_ns()
        self.step_end_ns: int | None = None
        self.waits: deque[FinishedSpan] = deque(maxlen=MAX_SPANS)
        #: Until a wait has been seen, collectives may be untraced, and "no waiting" would be a guess.
        self.sees_waits = False
        self.shared_launch: str | None = None


class ProgressMetrics(Output):
    """`identify` gives the launch's id, and whether all its ranks have the same."""

    _counters: tuple[metrics.Counter, metrics.Counter] | None = None

    def __init__(self, identify: Callable[[], tuple[str, bool]]) -> None:
        self._identify = identify
        self._progress = _Progress()
        self._step_names: set[str] = set()

    def is_on(self) -> bool:
        return span_metrics.provider() is not None

    def write(self, span: FinishedSpan) -> None:
        if (counters := self._counters or self._make_instruments()) is None:
            return
        if span.unfinished or span.gpu.unmeasured == "timeout":  # it was given up, which is no progress
            return
        if (progress := self._progress).pid != os.getpid():
            progress = self._progress = _Progress()
        if span.role != names.GC_ROLE:  # a stuck process still collects
            progress.active_ns = monotonic_ns()
        if span.step is not None:
            self._add_step(span, progress, *counters)
        elif is_wait(span):
            progress.sees_waits = True
            progress.waits.append(span._replace(exported=None))

    def _make_instruments(self) -> tuple[metrics.Counter, metrics.Counter] | None:
        if (provider := span_metrics.provider()) is not None:
            meter = provider.get_meter(names.SCOPE, __version__)
            meter.create_observable_gauge(
                names.TRAINING_INACTIVE,
                [self._inactive],
                "s",
                "Time since a training process last finished a span",
            )
            self._counters = (
                meter.create_counter(names.TRAINING_STEPS, "{step}", "Steps done"),
                meter.create_counter(
                    names.TRAINING_TIME, "s", "Time spent working, and waiting for other ranks"
                ),
            )
        return self._counters

    def _add_step(
        self, step: FinishedSpan, progress: _Progress, steps: metrics.Counter, time: metrics.Counter
    ) -> None:
        labels = rank_labels(step.rank) | self._run_label(progress)
        if step.error_type is None:
            steps.add(1, labels | {names.SPAN_NAME_LABEL: folded(step.name, self._step_names, MAX_NAMES)})

        # From one step's end to the next's, and on the GPU where it is known, since the host runs ahead.
        end_ns = step.gpu.window_ns[1] if step.gpu.window_ns else step.end_ns
        began_ns, progress.step_end_ns = progress.step_end_ns, max(end_ns, progress.step_end_ns or end_ns)
        known = began_ns is not None and progress.sees_waits and len(progress.waits) < MAX_SPANS
        waiting_ms = waited_ms(progress.waits, step.gpu.stream) if known else None
        progress.waits.clear()
        if began_ns is not None and waiting_ms is not None:
            total, waiting = max(end_ns - began_ns, 0) / 1e9, waiting_ms / 1e3
            time.add(min(waiting, total), labels | {names.STATE_LABEL: "waiting"})
            time.add(max(total - waiting, 0), labels | {names.STATE_LABEL: "working"})

    def _inactive(self, options: CallbackOptions) -> Iterator[Observation]:
        """Only for a process that trains: a service with no requests is not stuck."""
        progress = self._progress
        if progress.pid == os.getpid() and (
            progress.step_end_ns is not None or any(span.step is not None for span in active.open_spans())
        ):
            labels = rank_labels(ranks.current()) | self._run_label(progress)
            yield Observation(max(monotonic_ns() - progress.active_ns, 0) / 1e9, labels)

    def _run_label(self, progress: _Progress) -> dict[str, str]:
        """Tells apart launches with one service name, whose ranks must not be compared."""
        # A shared id is kept, because the process group that gave it may be gone before the last step is done.
        if (launch := progress.shared_launch) is None:
            launch, shared = self._identify()
            progress.shared_launch = launch if shared else None
        return {names.RUN_ID: settings.RUN_ID.read() or launch[:12]}
