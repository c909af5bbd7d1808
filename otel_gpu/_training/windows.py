"""Rank 0's training log: one line, and one point in TensorBoard, for each window of steps."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otel_gpu._config import settings
from otel_gpu._core import components, ranks
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._training.board import Board, is_available
from otel_gpu._util import unmocked
from otel_gpu._util.background import BackgroundTask, Flush
from otel_gpu._util.log import announce, warn_once
from otel_gpu._util.text import plain

_MAX_WAITING_STEPS = 10_000
_MAX_WAITING_GRIDS = 16
_channel = logging.getLogger("otel_gpu.training")


def _is_untimed(span: FinishedSpan) -> bool:
    """The host was so far ahead that its times say nothing of when the step ran."""
    return span.gpu.unmeasured == "backlog"


def _start_ns(span: FinishedSpan) -> int | None:
    return None if _is_untimed(span) else span.gpu.window_ns[0] if span.gpu.window_ns else span.start_ns


@dataclass
class _Window:
    lap: int
    start_ns: int | None
    end_is_known: bool = True
    end_ns: int = 0
    last: int = 0
    steps: int = 0
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)
    gpu_ms: list[float] = field(default_factory=list)
    peak: int | None = None

    def add(self, number: int, span: FinishedSpan, scalars: dict[str, float]) -> None:
        self.last, self.steps = number, self.steps + 1
        self.end_is_known = not _is_untimed(span)
        self.start_ns = self.start_ns and min(self.start_ns, _start_ns(span) or self.start_ns)
        self.end_ns = max(self.end_ns, span.end_ns, span.gpu.window_ns[1] if span.gpu.window_ns else 0)
        for name, value in scalars.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = total + value, count + 1
        if span.gpu.overlapped:  # its figures hold another thread's work
            return
        if span.gpu.elapsed_ms is not None:
            self.gpu_ms.append(span.gpu.elapsed_ms)
        if span.gpu.memory is not None and span.gpu.memory.peak is not None:
            self.peak = max(self.peak or 0, span.gpu.memory.peak)


class _Log:
    """Its work is done on a thread of its own: a slow disk must not hold up the resolver."""

    def __init__(self) -> None:
        self.inbox: deque[Any] = deque()
        self.grids = threading.Semaphore(_MAX_WAITING_GRIDS)
        self.task = BackgroundTask("training", self._work)
        self._windows: dict[str, _Window] = {}
        self._boards: dict[tuple[str, str], Board] = {}
        #: Steps that were not timed, and so came before earlier ones that the GPU was still doing.
        self._early: deque[Any] = deque()

    def _work(self) -> bool:
        while self.inbox:
            if (item := self.inbox.popleft()) is not None and _is_untimed(item[2]):
                self._early.append(item)
                continue
            while self._early and (item is None or self._early[0][2].start_ns < item[2].start_ns):
                self._add(*self._early.popleft())
            if item is None:
                for name in list(self._windows):
                    self._close(name)
            else:
                self._add(*item)
        return True

    def _board(self, name: str) -> Board | None:
        if (folder := settings.TENSORBOARD_DIR.read()) is None or not is_available():
            return None
        if (folder, name) not in self._boards:
            self._boards[folder, name] = Board(folder, name)
        return self._boards[folder, name]

    def _add(
        self, number: int, lap: int, span: FinishedSpan, scalars: dict[str, float], images: dict[str, Any]
    ) -> None:
        name = span.name
        if images:
            self.grids.release()
        if name in self._windows and self._windows[name].lap != lap:
            self._close(name)
        if (board := self._board(name)) is not None:
            board.reach(number, lap)
            for tag, batches in images.items():
                board.image(number, tag, batches)
        window = self._windows.setdefault(name, _Window(lap, _start_ns(span)))
        window.add(number, span, scalars)
        if window.steps >= settings.TRAINING_LOG_EVERY.read():
            self._close(name)

    def _close(self, name: str) -> None:
        window = self._windows.pop(name)
        means = {key: total / count for key, (total, count) in window.sums.items()}
        steps = f"{window.steps} step{'s' * (window.steps != 1)}"
        if window.start_ns is not None and window.end_is_known:
            steps += f" in {(window.end_ns - window.start_ns) / 1e9:.3f} s"
        line = plain("  ".join([f"{name} {window.last}", steps, *(f"{k}={v:.6g}" for k, v in means.items())]))
        announce(_channel, line)
        if (path := settings.TRAINING_LOG_FILE.read()) is not None:
            try:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with unmocked.open_file(path, "a", encoding="utf-8") as file:
                    file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}\n")
            except OSError as error:
                warn_once(path, "%s can't be written: %s", settings.TRAINING_LOG_FILE.name, str(error))
        if (board := self._board(name)) is not None:
            if window.gpu_ms:
                means[names.GPU_ELAPSED_MS] = sum(window.gpu_ms) / len(window.gpu_ms)
            if window.peak is not None:
                means[names.MEMORY_PEAK] = window.peak
            board.scalars(window.last, means)


def is_kept_here() -> bool:
    rank = ranks.current()
    return rank is None or rank.rank == 0


class TrainingLog(components.Component):
    _log: _Log | None = None

    def open_for_step(self) -> bool:
        """Called as a step opens. Says whether TensorBoard wants it measured, sampled or not."""
        if not is_kept_here():
            return False
        if self._log is None:
            with components.lock:
                self._log = self._log or _Log()
        return bool(settings.TENSORBOARD_DIR.text()) and is_available()

    def add(
        self, number: int, lap: int, span: FinishedSpan, scalars: dict[str, float], images: dict[str, Any]
    ) -> None:
        if (log := self._log) is None or (span.rank is not None and span.rank.rank != 0) or span.unfinished:
            return
        if len(log.inbox) >= _MAX_WAITING_STEPS:
            warn_once("training log", "the training log can't keep up, and leaves steps out.")
            return
        if images and not log.grids.acquire(blocking=False):
            warn_once(
                "grids", "TensorBoard's pictures come faster than they can be written, and some are left out."
            )
            images = {}
        log.inbox.append((number, lap, span, scalars, images))
        log.task.request()

    def flush(self, last: bool) -> Iterable[Flush]:
        if (log := self._log) is not None:
            if last:
                log.inbox.append(None)
            yield log.task.request()

    def shutdown(self) -> Iterable[Flush]:
        log, self._log = self._log, None
        return () if log is None else log.task.stop()

    def after_fork(self) -> None:
        self._log = None


training_log = TrainingLog()
