"""PyTorch's profiler: operators and kernels, under the names of our spans.

It belongs to one thread and can't pause, so each turn is a run of its own, and the runs are joined.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from otel_gpu._compat import profiler
from otel_gpu._compat.dynamo import compiling
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._cuda import driver
from otel_gpu._cuda.devices import devices
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure, warn_once
from otel_gpu._util.patching import Patches
from otel_gpu.profiling._recorders import kineto
from otel_gpu.profiling._recorders.base import Recorder, SkipError, Track, name_of
from otel_gpu.profiling._store.model import Row

_MAX_TURNS = 500
_HANDOVER = 1.0  # seconds that a pool's thread waits for the turn that sent it to end

_claim = threading.Lock()  # held by the one call that is recorded
_running = threading.Lock()  # held during a turn
_patches = Patches()  # the latest turn's


def _streams() -> Iterator[Any]:
    """This thread's current stream on each device that spans have measured."""
    for index in list(devices):
        with driver.querying(index):
            yield profiler.current_stream(index)


def _capturing() -> bool:
    with contextlib.suppress(RuntimeError):  # a device that has failed must not keep the profiler on
        return any([driver.is_capturing(each.cuda_stream) for each in _streams()])  # noqa: C419 (to the end)
    return False


def _is_safe_moment() -> bool:
    """Autograd restores the thread's profiler state after each node, which would undo a start or a stop."""
    return not profiler.is_inside_autograd() and not _capturing()


class _Turns(Track):
    def __init__(self, recorder: Operators, timeout: float) -> None:
        self._recorder, self._timeout = recorder, timeout
        self._profile: Any = None
        self._ranges: set[Any] = set()
        self._labels: dict[ActiveSpan, Any] = {}

    def begin(self) -> None:
        recorder = self._recorder
        if len(recorder.runs) >= _MAX_TURNS or not _running.acquire(timeout=self._timeout):
            recorder.partial = True
            return
        try:
            self._start()
        finally:
            if self._profile is None:
                _running.release()
        chain, call = [], active.current()
        while call is not None and call is not recorder.call:
            chain.append(call)
            call = call.parent
        for call in reversed([*chain, recorder.call]):
            if call in recorder.labels:
                self.open_label(call)

    def _start(self) -> None:
        global _patches
        if profiler.is_in_use():
            raise SkipError("own_profiler")
        if not _is_safe_moment():
            raise SkipError("busy")
        try:
            profile = profiler.start(kernels := profiler.can_record_kernels())
        except RuntimeError as error:
            reraise_interrupt()
            warn_once("torch profiler", "PyTorch's profiler did not start: %s", str(error))
            raise SkipError("unavailable") from None
        self._profile, self._kernels, self._thread = profile, kernels, threading.get_ident()
        self._recorder.turn = self
        _patches = Patches()
        profiler.wrap_preparation(_patches, self._giving_way)
        profiler.wrap_range_entry(_patches, self._noting_ranges)

    def _giving_way(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def prepare(*args: Any, **kwargs: Any) -> Any:
            """The program starts a profiler of its own."""
            try:
                self._recorder.spoiled = "own_profiler"
                if self.is_here():
                    self.end(None)
                elif self._profile is not None:
                    self._recorder.interrupt()
                    if _running.acquire(timeout=Operators.max_seconds):
                        _running.release()
            except Exception:
                own_failure()
            return original(*args, **kwargs)

        return prepare

    def _noting_ranges(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def enter(block: Any) -> Any:
            if not compiling() and self.is_here():
                self._ranges.add(block)
            return original(block)

        return enter

    def is_here(self) -> bool:
        return self._profile is not None and self._thread == threading.get_ident()

    def open_label(self, call: ActiveSpan) -> None:
        if call not in self._labels:
            self._labels[call] = profiler.open_label(self._recorder.labels[call])

    def close_label(self, call: ActiveSpan) -> None:
        if (label := self._labels.pop(call, None)) is not None:
            profiler.close_label(label)

    def can_end(self) -> bool:
        return self._profile is None or _is_safe_moment()

    def end(self, awaiting: list[str] | None) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        try:
            # A range that stayed open, across an `await`, would later write its end into this run's freed memory.
            for block in self._ranges:
                profiler.end_range(block)
            for call in reversed(list(self._labels)):
                self.close_label(call)
            with contextlib.suppress(RuntimeError):  # the program will hear of a device's error itself
                if self._kernels and not _capturing():
                    for stream in _streams():
                        stream.synchronize()
        finally:
            self._ranges.clear()
            _patches.undo()
            try:
                profile.__exit__(None, None, None)
                self._recorder.runs.append(profile)
            finally:
                _running.release()


class _Labels:
    def __init__(self, recorder: Operators) -> None:
        self.recorder = recorder

    def resume(self, span: ActiveSpan) -> None:
        if (turn := self.recorder.turn) is not None and turn.is_here():
            turn.open_label(span)

    def pause(self, span: ActiveSpan) -> None:
        if (turn := self.recorder.turn) is not None and turn.is_here():
            turn.close_label(span)

    close = pause


class Operators(Recorder):
    max_seconds = 10
    max_held = 8

    def __init__(self, call: ActiveSpan) -> None:
        if not profiler.is_usable():
            raise SkipError("unavailable")
        if not _claim.acquire(blocking=False):
            raise SkipError("busy")
        self.call = call
        self.runs: list[Any] = []
        self.turn: _Turns | None = None
        # Labels are numbered, since PyTorch does not escape names in its trace.
        self.labels = {call: f"{kineto.LABEL}0"}
        self._in_task = False

    def track(self, frame: FrameType, in_task: bool) -> Track:
        self._in_task |= in_task
        return _Turns(self, _HANDOVER if self._in_task and not in_task else 0)

    def label(self, call: ActiveSpan) -> _Labels | None:
        if self.turn is None or not self.turn.is_here():
            return None
        self.labels[call] = f"{kineto.LABEL}{len(self.labels)}"
        self.turn.open_label(call)
        return _Labels(self)

    def release(self) -> None:
        self.turn = None
        _claim.release()

    def render(self) -> tuple[list[Row], bytes]:
        names = {label: name_of(call) for call, label in self.labels.items()}
        traces = []
        with tempfile.TemporaryDirectory(prefix="otel_gpu-") as scratch:
            while self.runs:
                self.runs.pop(0).export_chrome_trace(path := os.path.join(scratch, "trace.json"))
                traces.append(kineto.load(path))
        trace = kineto.join(traces, names)
        return kineto.rows(trace["traceEvents"], Counter(names.values())), kineto.dump(trace)


def after_fork() -> None:
    global _claim, _running
    if _running.locked():
        _patches.undo()
        profiler.abandon()
    _claim, _running = threading.Lock(), threading.Lock()
