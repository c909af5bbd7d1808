"""Reports what takes too long while it is still stuck, from a thread that never calls the driver."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from opentelemetry.util.types import AttributeValue

from otel_gpu._compat import event_loops
from otel_gpu._config.secrets import public_text
from otel_gpu._core import past, ranks, resolver
from otel_gpu._core.device import DeviceUsage
from otel_gpu._core.failures import Failure
from otel_gpu._core.handle import Handle
from otel_gpu._core.spec import Spec
from otel_gpu._model import names, values
from otel_gpu._model.rank import Rank
from otel_gpu._util import frames, threads
from otel_gpu._util.background import Flush, Loop
from otel_gpu._util.clock import monotonic, monotonic_ns
from otel_gpu._util.log import logger
from otel_gpu._util.text import plain

_INTERVAL = 0.05
_DRIVER_TIMEOUT = 1.0
_LONGEST_REPEAT = 600.0
_REPORTS_PER_CHECK = 20
_SIGTERM = "otel_gpu._instrumentation.runtime.sigterm"
_COLLECTIVE = (names.OPERATION, names.GROUP, names.GROUP_RANKS, names.SEQUENCE, names.PEER)
_COLLECTIVE_INPUT = (names.PAYLOAD_BYTES, names.DTYPE)


class Watched(Protocol):
    name: str
    spec: Spec
    rank: Rank | None
    start_ns: int
    end_ns: int
    measured: bool
    recording: bool
    unfinished: bool
    gpu: DeviceUsage
    handle: Handle

    @property
    def parent(self) -> Watched | None: ...


class Watch:
    def __init__(self, span: Watched, limit: float) -> None:
        self.span = span
        self.limit = limit
        self.resume(span)

    def pause(self, span: object) -> None:
        """A generator that waits for its consumer is not stuck."""
        self.paused = True

    def resume(self, span: object) -> None:
        self.since = monotonic()
        self.due = self.since + self.limit
        self.paused = False
        self.thread = threads.get_ident()
        task = event_loops.task_of(event_loops.running())
        self.task: Callable[[], Any] | None = task and weakref.ref(task)

    def close(self, span: object) -> None:
        if not self.span.measured:  # else its GPU work is watched on
            _watches.pop(self, None)

    def is_over(self) -> bool:
        span = self.span
        return span.unfinished or (span.gpu.ended and span.gpu.on_settled is None)

    def stack(self) -> str:
        task = self.task and self.task()
        if task is not None and not getattr(task.get_coro(), "cr_running", False):
            return frames.as_text(frames.places((each, each.f_lineno) for each in _awaiting(task.get_coro())))
        return stack_of(self.thread)


def stack_of(thread: int | None) -> str:
    """Up to our handler of SIGTERM, which is no place of the program's."""
    stack = itertools.takewhile(lambda each: each.module != _SIGTERM, frames.of_thread(thread))
    return frames.as_text(list(stack))


def export(
    name: str,
    since_ns: int,
    span: Watched | None,
    stack: str,
    attributes: dict[str, AttributeValue],
    failure: Failure | None = None,
) -> None:
    """A stall or a stop: where a thread has stood since then, in which span and collective, and after which error."""
    parent = None
    if span is not None:
        own = span.spec.attributes or {}
        attributes = {key: own[key] for key in _COLLECTIVE + _COLLECTIVE_INPUT if key in own} | attributes
        attributes[names.STALLED_SPAN], since_ns = span.name, max(since_ns, span.start_ns)
        # An unsampled span is never exported, so its stall gets a trace of its own.
        parent = span.handle if span.recording else None
    if stack:
        attributes = attributes | {names.STACKTRACE: values.text(public_text(stack))}
    role = names.STALL_ROLE if name == names.STALL_SPAN else names.STOPPED_ROLE
    report = past.describe(name, role, since_ns, monotonic_ns())
    past.export(report, parent, attributes, failure=failure, always=True)


def _turn() -> float | None:
    global _parked
    _check()
    pauses = [check() or 1.0 for check in checks.copy()]
    _parked = True  # set before the look at the watches, so that none is missed
    if _watches:
        _parked = False
        pauses.append(_INTERVAL)
    return min(pauses, default=None)


#: Called at least once a second, or within the seconds that they give. Call `start` after adding one.
checks: list[Callable[[], float | None]] = []
_watches: dict[Watch, None] = {}
_loop = Loop("watchdog", _turn)
_parked = True


def start() -> None:
    if not _loop.running:
        _loop.start()
    _loop.wake()


def stop() -> list[Flush]:
    return _loop.stop()


def after_fork() -> None:
    global _loop, _parked
    _loop, _parked = Loop("watchdog", _turn), True
    _watches.clear()


def watch(span: Watched, limit: float) -> Watch:
    _watches[made := Watch(span, limit)] = None
    if _parked or not _loop.running:
        start()
    return made


def _check() -> None:
    now, due = monotonic(), []
    for each in list(_watches):
        if each.is_over():
            _watches.pop(each, None)
        elif now >= each.due:
            due.append(each)
    behind = _streams_behind([each for each in due if not each.paused and each.span.gpu.segment is not None])
    stuck = {each: side for each in due if (side := _side(each, behind)) is not None}
    # Of nested spans that are stuck together, the innermost says the most.
    enclosing = {each.span.parent for each in stuck if not each.span.end_ns}
    reports = 0
    for each, side in stuck.items():
        waited = now - each.since
        each.due = now + max(each.limit, min(waited / 2, _LONGEST_REPEAT))
        if each.span not in enclosing and (reports := reports + 1) <= _REPORTS_PER_CHECK:
            _report(each.span, side, waited, each.stack())


def _streams_behind(watches: list[Watch]) -> dict[Watch, bool | None]:
    """Whether each one's stream has work that is not done. If the driver does not answer, they all have."""
    behind: dict[Watch, bool | None] = {}
    answered = threads.Event()

    def ask() -> None:
        behind.update({w: segment.stream_is_behind() for w in watches if (segment := w.span.gpu.segment)})
        answered.set()

    if watches:
        resolver.run(ask)
        if answered.wait(_DRIVER_TIMEOUT):
            return behind
    return {w: True for w in watches if (segment := w.span.gpu.segment) and segment.timed is not None}


def _side(watch: Watch, behind: dict[Watch, bool | None]) -> str | None:
    """Empty if it can't be told, and None if the span is not stuck."""
    if watch.span.end_ns or watch.paused:
        gpu = watch.span.gpu
        is_untaken = watch.span.end_ns and gpu.device is not None and resolver.is_held_by_the_driver()
        return "gpu" if gpu.waiting or is_untaken else None
    return {True: "gpu", False: "host", None: ""}[behind.get(watch, False)]


def _report(span: Watched, side: str, waited: float, stack: str) -> None:
    rank = span.rank or ranks.current()
    logger.warning(
        "otel_gpu: span '%s'%s is stalled%s, %.1f s after it opened.\n%s",
        plain(span.name),
        "" if rank is None else f" of rank {rank.rank}",
        side and f" on the {side.replace('gpu', 'GPU')}",
        waited,
        stack.rstrip(),
    )
    attributes: dict[str, AttributeValue] = {names.STALL_SIDE: side} if side else {}
    export(names.STALL_SPAN, monotonic_ns() - int(waited * 1e9), span, stack, attributes)


def _awaiting(waiter: Any) -> Iterator[FrameType]:
    """A suspended task's frames, outermost first."""
    while waiter is not None:
        if type(waiter).__name__ in ("async_generator_asend", "async_generator_athrow"):
            waiter = next((each for each in gc.get_referents(waiter) if hasattr(each, "ag_await")), None)
        for frame, inner in (
            ("cr_frame", "cr_await"),
            ("ag_frame", "ag_await"),
            ("gi_frame", "gi_yieldfrom"),
        ):
            if found := frames.at_once(filter(None, map(getattr, [waiter], [frame], [None]))):
                yield found[0]
                waiter = getattr(waiter, inner)
                break
        else:
            return
