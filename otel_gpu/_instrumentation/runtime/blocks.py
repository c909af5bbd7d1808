"""A span for each time that an asyncio loop stands still while other work is due on it.

The watchdog's thread asks the loop for a callback, and reads the loop's stack until that comes. A loop that
has been late is looked at more often for a while, which shows the shorter blocks too.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
_CLOSE_INTERVAL_NS, _MIN_SHORT_NS, _CLOSELY_FOR_NS = 10_000_000, 25_000_000, 1_000_000_000
_cpu_ns = functools.partial(time.thread_time_ns)


class _Sight(NamedTuple):
    at_ns: int
    #: The task, or the function outside a task.
    turn: object
    place: frames.Place
    stack: list[frames.Place]
    parent: trace.Span | None
    others_wait: bool


class _Wait:
    """For one callback."""

    def __init__(self, start_ns: int, was_late: bool) -> None:
        self.start_ns, self.was_late = start_ns, was_late
        self.asked_ns = monotonic_ns()
        #: How often each task, or each function outside a task, was seen to run.
        self.turns = Counter[object]()
        self.seen: list[_Sight] = []
        self.seen_closely: list[_Sight] = []


class Loop:
    def __init__(self, loop: Any, current_span: Callable[[int], trace.Span | None]) -> None:
        self.get, self._thread, self._current_span = weakref.ref(loop), get_ident(), current_span
        self._wait: _Wait | None = None
        self._answered = _now()
        self._closely_until_ns = 0

    def interval_ns(self, now: int) -> int:
        return _CLOSE_INTERVAL_NS if now < self._closely_until_ns else INTERVAL_NS

    def is_overdue(self) -> bool:
        return monotonic_ns() - self._answered[0] >= _MIN_NS

    def look(self, busy_at_ns: int | None) -> bool:
        """Says whether it still runs. `busy_at_ns` is when a span last opened, while the looks are frequent.

        Any thread of ours may call it. A lock could shut out the only one that sees the blocking call.
        """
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
                self._note(loop, wait)
            elif task := event_loops.task_of(loop):
                wait.turns[id(task)] += 1
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(self._answer, wait)
        waited_ns = monotonic_ns() - wait.asked_ns  # asking gives the GIL away, and such code may take it
        if waited_ns >= INTERVAL_NS * max(0.8, len(wait.seen) ** 1.5 / 2):  # ever more rarely
            wait.was_late |= not wait.seen and waited_ns >= _MIN_NS
            self._note(loop, wait)
        if now < self._closely_until_ns and (wait.turns or now > wait.asked_ns):
            wait.seen_closely += self._see(loop, wait)
        return True

    def _note(self, loop: Any, wait: _Wait) -> None:
        wait.seen += (seen := self._see(loop, wait))
        wait.turns.update(each.turn for each in seen)

    def _see(self, loop: Any, wait: _Wait) -> list[_Sight]:
        task, stack = event_loops.task_of(loop), frames.of_thread(self._thread)
        modules = {each.module for each in stack}
        # A notebook runs each cell on its loop.
        if stack and (task or "asyncio.events" in modules) and "ipykernel.kernelapp" not in modules:
            place, parent = frames.own(stack), self._current_span(self._thread)
            turn = id(task) if task else place.code.co_name
            # A turn that has ended meanwhile has made its own followers due. The first look may be the only one.
            due = event_loops.has_work_due(loop, self) and (not wait.seen or self._is_in(place))
            return [_Sight(monotonic_ns(), turn, place, stack, parent, due)]
        return []

    def _is_in(self, place: frames.Place) -> bool:
        return any(each.code is place.code for each in frames.of_thread(self._thread))

    def _answer(self, wait: _Wait) -> None:
        try:
            (_, cpu_before, collections_before), self._answered = self._answered, _now()
            now, cpu, collections = self._answered
            if now - wait.asked_ns >= _MIN_SHORT_NS / 2:
                self._closely_until_ns = now + _CLOSELY_FOR_NS
            blocks = list(_short_blocks(wait.seen_closely.copy(), now))
            if wait.seen and now - wait.start_ns >= _MIN_NS:
                kept_the_gil = (
                    wait.was_late and cpu - cpu_before >= _MIN_NS / 2 and collections == collections_before
                )
                # Many short turns are load, which is no block.
                if kept_the_gil or max(wait.turns.copy().values(), default=0) > 1:
                    blocks = [(_in_commonest_function(wait.seen.copy()), wait.start_ns, now)]
            for seen, start_ns, end_ns in blocks if wait is self._wait else ():
                if any(each.others_wait for each in seen) or event_loops.has_input(self.get()):
                    resolver.run(functools.partial(_report, seen[0], start_ns, end_ns))
        except Exception:
            own_failure()
        finally:
            self._wait = None


def _now() -> tuple[int, int, int]:
    """The time, this thread's CPU time, and the number of full collections."""
    return monotonic_ns(), _cpu_ns(), gc.get_stats()[-1]["collections"]


def _short_blocks(seen: list[_Sight], answered_ns: int) -> Iterator[tuple[list[_Sight], int, int]]:
    """Each is one turn in one function of the program's own, with its start and its end."""
    for (_, code), group in itertools.groupby(seen, lambda each: (each.turn, each.place.code)):
        same, half = list(group), _CLOSE_INTERVAL_NS // 2
        start_ns, end_ns = same[0].at_ns - half, min(same[-1].at_ns + half, answered_ns)
        if end_ns - start_ns >= _MIN_SHORT_NS and not frames.is_library(code.co_filename):
            yield same, start_ns, end_ns


def _in_commonest_function(seen: list[_Sight]) -> list[_Sight]:
    ((name, _),) = Counter(each.place.code.co_name for each in seen).most_common(1)
    return [each for each in seen if each.place.code.co_name == name]


def _report(sight: _Sight, start_ns: int, end_ns: int) -> None:
    function = sight.place.code.co_name
    block = past.describe(names.BLOCKED_LOOP_SPAN, names.BLOCKED_ROLE, start_ns, end_ns)
    stack = values.text(public_text(frames.as_text(sight.stack)))
    past.export(block._replace(function=function), sight.parent, {names.STACKTRACE: stack}, counted=True)
