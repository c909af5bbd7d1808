"""Tells when a task or a thread has outlived the request that started it, and serves others now.

It keeps the context that it was started in. Work that a request leaves behind belongs in its trace, but a loop that
takes jobs does not. The loop shows by repeating a span after the request has ended.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from otel_gpu._core.context import ENTRY, Entry
from otel_gpu._core.handle import Handle
from otel_gpu._util.clock import monotonic

_MAX_SEEN = 1000
#: Tasks that a request has started side by side may each run the same span, for so long after its end.
_SIDE_BY_SIDE_SECONDS = 1.0
#: A request whose end can't be seen, as from a fork or if it was not sampled, is taken to last this long.
_UNSEEN_SECONDS = 60.0
#: A loop waits for its next job. One long piece of work goes from span to span without a pause.
_WAIT_SECONDS = 0.002


def of(within: Context) -> Span | None:
    """The outermost span of this process that is known to be around the current one."""
    above, top = trace.get_current_span(within), within.get(ENTRY)
    if not isinstance(above, Hashable):
        return None
    if type(top) is Entry and top.shown is above:
        request: Span = top.span.request
        return request
    ids = above.get_span_context()
    return above if ids.is_valid and not ids.is_remote else None


def is_open(span: Span) -> bool:
    return span.owner is not None if type(span) is Handle else span.is_recording()


class Jobs:
    """The spans that other tasks and threads have opened right under one span. It observes each of them."""

    def __init__(self) -> None:
        #: By a span's name, the last task or thread that ran it.
        self._runners: dict[str, int] = {}
        self._in_request: set[str] = set()
        self._since = monotonic()
        self._over_since = self._idle_since = 0.0
        self._has_left = False

    def leaves(self, request: Span, name: str, runner: int, in_own_span: bool) -> bool:
        """For a span that is about to open. `in_own_span` is for a worker that has a span around its whole loop."""
        now, before = monotonic(), self._runners.get(name)
        has_waited, self._idle_since = 0 < self._idle_since < now - _WAIT_SECONDS, 0.0
        is_sampled = request.get_span_context().trace_flags.sampled
        is_unseen = request.inherited if type(request) is Handle else not is_sampled
        is_over = not is_open(request) and not (is_unseen and now - self._since < _UNSEEN_SECONDS)
        if len(self._runners) < _MAX_SEEN:
            self._runners[name] = runner
            if not is_over:
                self._in_request.add(name)
        if not is_over:
            return False
        self._over_since = self._over_since or now
        if before is None:
            return self._has_left and in_own_span
        if in_own_span:
            is_loop = has_waited or (before == threading.get_ident() and threading.current_thread().daemon)
        else:  # the loop may hand each job to a new task or thread
            is_late = now - self._over_since > _SIDE_BY_SIDE_SECONDS
            is_loop = before == runner or is_late or (has_waited and name in self._in_request)
        self._has_left |= is_loop
        return self._has_left

    def pause(self, span: object) -> None: ...
    def resume(self, span: object) -> None: ...

    def close(self, span: object) -> None:
        self._idle_since = monotonic()


_jobs: weakref.WeakKeyDictionary[Span, Jobs] = weakref.WeakKeyDictionary()


def jobs_under(span: Span) -> Jobs:
    return _jobs.get(span) or _jobs.setdefault(span, Jobs())
