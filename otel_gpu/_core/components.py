"""The parts that have a life of their own: exporters, logs, the profiler, each installed instrumentation."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from opentelemetry.trace import TracerProvider

from otel_gpu._config import state
from otel_gpu._util import threads
from otel_gpu._util.background import Flush
from otel_gpu._util.log import own_failure


class Component:
    """Override what is needed, and list an instance in `_assembly.py`. They are called in that order."""

    def prepare(self) -> None:
        """Before the first span, unless the level is off. It is not yet known whether anything takes spans."""

    def start(self) -> None:
        """Something takes spans, so threads start. It comes again after a fork, a shutdown or an interrupt."""

    def use_provider(self, provider: TracerProvider) -> None:
        """Spans begin to go to this provider of the application's."""

    def span_failed(self, error: BaseException) -> None:
        """On its own thread: the current span is about to end with this error."""

    def terminating(self) -> None:
        """SIGTERM is about to end the process. The last flush follows, on this thread, which is ours."""

    def wrap_up(self) -> None:
        """The last spans are about to be collected: end those that are held back."""

    def ending(self) -> None:
        """The process ends, or `shutdown()` was called. The last spans are in, and the last flush follows."""

    def start_over(self) -> None:
        """A `capture()` block begins or has ended: the spans so far say nothing of those to come."""

    def flush(self, last: bool) -> Iterable[Flush]:
        """Starts delivering, without waiting. With `last`, what is still being gathered goes too."""
        return ()

    def shutdown(self) -> Iterable[Flush]:
        """Starts closing, and ending its threads, after the last flush. It may not have been started."""
        return ()

    def after_fork(self) -> None:
        """In a forked child: forget the parent's state. It must take no lock and start no thread."""


registered: list[Component] = []
#: Whether `prepare` and `start` have run, in this process and since the last shutdown.
prepared = started = False
is_fork = False
#: Import nothing while holding it: the thread that ends an import may be waiting for it.
lock = threads.RLock()
_starting = False


def tell_each(call: Callable[[Component], object]) -> None:
    for component in registered.copy():
        try:
            call(component)
        except Exception:
            own_failure()


def prepare() -> None:
    global prepared
    state.read_settings()
    if state.threshold:
        tell_each(lambda component: component.prepare())
        prepared = True


def start() -> None:
    global started, _starting
    with lock:
        if not (started or _starting):
            try:
                _starting = True
                tell_each(lambda component: component.start())
                started = True
            finally:
                _starting = False


def after_fork() -> None:
    global lock, prepared, started, is_fork, _starting
    lock, prepared, started, is_fork, _starting = threads.RLock(), False, False, True, False
    tell_each(lambda component: component.after_fork())
