"""Flushing, shutting down and exit. It knows the components only by their interface."""

from __future__ import annotations

import atexit
import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from opentelemetry.trace import TracerProvider

from otel_gpu._config import state
from otel_gpu._core import active, components, ids, losses, resolver, sampling, tracers, watchdog
from otel_gpu._cuda import discovery
from otel_gpu._util import children, finalizers, threads
from otel_gpu._util.background import Flush
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import own_failure

_spent_at_exit = 0.0


class Core(components.Component):
    """What every span needs. It comes first."""

    def start(self) -> None:
        finalizers.watch()
        resolver.start()
        active.start()
        _hook_exit()

    def use_provider(self, provider: TracerProvider) -> None:
        if components.started:
            _hook_exit()

    def shutdown(self) -> Iterable[Flush]:
        if active.open_spans():  # they go on, to the application's provider
            return ()
        components.prepared = components.started = False
        atexit.unregister(_at_exit)
        finalizers.unwatch()
        discovery.release()
        return [*resolver.stop(), *watchdog.stop()]

    def after_fork(self) -> None:
        global _spent_at_exit
        _spent_at_exit = 0.0
        finalizers.collection.clear()
        threads.running.clear()
        children.after_the_programs_last(_end)
        tracers.rebind()
        for module in (active, discovery, ids, losses, resolver, sampling, watchdog):
            module.after_fork()


def _hook_exit() -> None:
    # Registered last, it runs first: before the providers that exist by now shut down.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit, _AfterAllHooks())
    util = sys.modules.get("multiprocessing.util")
    if util is not None:
        # Its children leave by os._exit, and clear the finalizers that they have when they begin.
        util.register_after_fork(_finish_at_exit, _hook_child_exit)
        if children.is_of_multiprocessing():
            _hook_child_exit(_finish_at_exit)


def _hook_child_exit(hook: Callable[[], None]) -> None:
    sys.modules["multiprocessing.util"].Finalize(None, hook, exitpriority=-100)


@contextlib.contextmanager
def exit_allowance() -> Iterator[float]:
    """Gives the seconds that are left. All our hooks that run at exit share one allowance."""
    global _spent_at_exit
    began = monotonic()
    yield max(state.settings.exit_timeout * 0.97 - _spent_at_exit, 0)
    _spent_at_exit += monotonic() - began


def _finish_at_exit() -> None:
    if components.started:
        with exit_allowance() as timeout:
            finish(timeout)


class _AfterAllHooks:
    """`atexit` holds it as an argument, and lets go once it has run every hook, the program's earlier ones too."""

    is_due = False

    def __del__(self) -> None:
        if self.is_due:
            _end()


def _end() -> None:
    if components.started:
        _finish_at_exit()
        # A thread that outlives us must not leave CUDA work for an interpreter that is gone.
        state.exiting, state.threshold = True, 0
        with exit_allowance() as timeout:
            _close(monotonic() + timeout)


def _at_exit(last: _AfterAllHooks) -> None:
    last.is_due = True
    _finish_at_exit()


def _seconds(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout) or timeout < 0:
        raise ValueError(f"timeout must be 0 seconds or more, not {timeout!r}")
    return min(timeout, 1e6)


def flush(timeout: float = 5.0) -> bool:
    """Delivers the spans that have ended, waiting for their GPU work, and the metrics.

    Returns within `timeout` seconds, and says whether all of it arrived. What did not is still pending,
    unless its export failed.
    """
    return flush_all(_seconds(timeout), last=False)


def flush_all(timeout: float, *, last: bool) -> bool:
    """With `last`, components that gather, such as the training log, write what they have."""
    deadline = monotonic() + timeout
    if not components.started:
        return True
    lost = losses.totals()
    drained = resolver.drain(timeout * 0.8)
    delivered = _wait(_start_flushing(last), deadline)
    if not drained and resolver.drain(deadline - monotonic()):
        drained, delivered = True, _wait(_start_flushing(last), deadline) and delivered
    return drained and delivered and lost == losses.totals()


def deliver(timeout: float) -> None:
    """Sends what has been exported, and waits for no GPU: for evidence that must leave before an abort."""
    _wait(_start_flushing(last=False), monotonic() + timeout)


def shutdown(timeout: float = 5.0) -> None:
    """Delivers what it can within `timeout` seconds, removes every instrumentation and ends our threads.

    Exit does this by itself. A provider of the application's is flushed and left running.
    """
    deadline = monotonic() + _seconds(timeout)
    if components.started:
        finish(
            _seconds(timeout), cut_open_spans=tracers.applications_provider() is None and bool(tracers.own)
        )
    _close(deadline)


def finish(timeout: float, *, cut_open_spans: bool = True, gpu_timeout: float = math.inf) -> None:
    """The last delivery: a span that can't be completed in time goes as it is, and losses are reported."""
    try:
        _finish(timeout, cut_open_spans, gpu_timeout)
    finally:
        if (action := _after_finish.pop(threads.get_ident(), None)) is not None:
            action()


_after_finish: dict[int, Callable[[], None]] = {}  # by thread


def put_off(action: Callable[[], None], frame: FrameType | None) -> bool:
    """For a signal's handler. If it has interrupted the last delivery, whose locks it needs, `action` follows that."""
    if frame is None or not any(each.f_code is _finish.__code__ for each, _ in traceback.walk_stack(frame)):
        return False
    _after_finish[threads.get_ident()] = action
    return True


def _finish(timeout: float, cut_open_spans: bool, gpu_timeout: float) -> None:
    try:
        deadline = monotonic() + timeout
        last_drain(timeout, gpu_timeout, cut_open_spans)
        components.tell_each(lambda component: component.ending())
        requests = _start_flushing(last=True)
        _wait(requests, deadline)
        for request in requests:
            request.give_up()
        losses.report()
        sampling.report()
    except Exception:
        own_failure()


def _close(deadline: float) -> None:
    closing: list[Flush] = []
    with components.lock:
        components.tell_each(lambda component: closing.extend(component.shutdown()))
    _wait(closing, deadline)


def wrap_up() -> None:
    components.tell_each(lambda component: component.wrap_up())


def last_drain(timeout: float, gpu_timeout: float = math.inf, cut_open_spans: bool = True) -> None:
    start = monotonic()
    wrap_up()
    if cut_open_spans:
        for span in reversed(active.open_spans()):
            span.close(unfinished=True)
    if not resolver.drain(timeout * 0.8 - (monotonic() - start), min(timeout * 0.6, gpu_timeout)):
        losses.count(resolver.waiting_spans(), "exit_timeout")


def _start_flushing(last: bool) -> list[Flush]:
    requests: list[Flush] = []
    components.tell_each(lambda component: requests.extend(component.flush(last)))
    return requests


def _wait(requests: list[Flush], deadline: float) -> bool:
    return all([request.wait(deadline) for request in requests])  # noqa: C419 (each is waited for)
