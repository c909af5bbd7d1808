"""A span for each time that an asyncio loop stands still while other work is due on it.

The watchdog's thread asks the loop for a callback, and reads the loop's stack until that comes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from opentelemetry import trace

from otel_gpu._compat import event_loops
from otel_gpu._config.secrets import public_text
from otel_gpu._core import past, resolver
from otel_gpu._model import names, values
from otel_gpu._util import frames
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import own_failure
from otel_gpu._util.threads import get_ident

INTERVAL_NS = 50_000_000
_MIN_NS = 100_000_000  # asyncio's own limit for a slow callback
_cpu_ns = functools.partial(time.thread_time_ns)


class _Wait:
    """For one callback."""

    def __init__(self, start_ns: int, was_late: bool) -> None:
        self.start_ns, self.was_late = start_ns, was_late
        self.asked_ns = monotonic_ns()
        #: How often each task, or each function outside a task, was seen to run.
        self.turns = Counter[object]()
        #: Each time: the function, the stack and the span.
        self.seen: list[tuple[str, str, trace.Span | None]] = []
        self.others_wait = False


class Loop:
    def __init__(self, loop: Any, current_span: Callable[[int], trace.Span | None]) -> None:
        self.get, self._thread, self._current_span = weakref.ref(loop), get_ident(), current_span
        self._wait: _Wait | None = None
        self._answered = _now()

    def look(self, busy_at_ns: int | None) -> bool:
        """Says whether it still runs. `busy_at_ns` is when a span last opened, while the looks are frequent."""
        now, loop, wait = monotonic_ns(), self.get(), self._wait
        if loop is None or not loop.is_running():
            self._wait = None
            return False
        if wait is None:
            since = now if busy_at_ns is None else self._answered[0]
            # C code that keeps the GIL lets this thread look only as it returns.
            was_late = now - max(since, busy_at_ns or 0) >= _MIN_NS
            start_ns = since + INTERVAL_NS // 2 if was_late else (since + now) // 2
            wait = self._wait = _Wait(start_ns, was_late)
            if was_late:
                self._see(loop, wait)
            elif task := event_loops.task_of(loop):
                wait.turns[id(task)] += 1
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(self._answer, wait)
        elif now - wait.asked_ns >= INTERVAL_NS / 2 * len(wait.seen) ** 1.5:  # ever more rarely
            self._see(loop, wait)
        return True

    def _see(self, loop: Any, wait: _Wait) -> None:
        task, stack = event_loops.task_of(loop), frames.of_thread(self._thread)
        modules = {each.module for each in stack}
        # A notebook runs each cell on its loop.
        if stack and (task or "asyncio.events" in modules) and "ipykernel.kernelapp" not in modules:
            function = frames.own(stack).code.co_name
            parent = self._current_span(self._thread)
            wait.others_wait = wait.others_wait or event_loops.has_work_due(loop, self)
            wait.turns[id(task) if task else function] += 1
            wait.seen.append((function, frames.as_text(stack), parent))

    def _answer(self, wait: _Wait) -> None:
        try:
            (_, cpu_before, collections_before), self._answered = self._answered, _now()
            now, cpu, collections = self._answered
            if wait is self._wait and wait.seen and now - wait.start_ns >= _MIN_NS:
                kept_the_gil = (
                    wait.was_late and cpu - cpu_before >= _MIN_NS / 2 and collections == collections_before
                )
                # Many short turns are load, which is no block.
                is_one_turn = kept_the_gil or max(wait.turns.copy().values()) > 1
                if is_one_turn and (wait.others_wait or event_loops.has_input(self.get())):
                    resolver.run(functools.partial(_report, wait, now))
        except Exception:
            own_failure()
        finally:
            self._wait = None


def _now() -> tuple[int, int, int]:
    """The time, this thread's CPU time, and the number of full collections."""
    return monotonic_ns(), _cpu_ns(), gc.get_stats()[-1]["collections"]


def _report(wait: _Wait, end_ns: int) -> None:
    functions = [function for function, _, _ in wait.seen]
    function, stack, parent = wait.seen[functions.index(max(functions, key=functions.count))]
    block = past.describe(names.BLOCKED_LOOP_SPAN, names.BLOCKED_ROLE, wait.start_ns, end_ns)
    past.export(
        block._replace(function=function),
        parent,
        {names.STACKTRACE: values.text(public_text(stack))},
        counted=True,
    )
