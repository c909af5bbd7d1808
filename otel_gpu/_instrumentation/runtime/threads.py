"""A thread whose target is itself traced joins the trace of the span that starts it.

A pool's thread has the pool's own loop as its target, so it joins nothing. All is decided in `Thread.start`,
and no other span pays for it.
"""

from __future__ import annotations

import functools
import inspect
import os
import threading
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, attach, detach

from otel_gpu._compat import stdlib
from otel_gpu._core import active, context
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.handle import Handle
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation, intercept
from otel_gpu._instrumentation.libraries.calls import methods
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_MAX_WRAPPERS = 32
_MAX_NAMES = 1000


def is_traced(target: Any) -> bool:
    """Whether calling it opens a span of ours, under whatever decorators and partials."""
    for _ in range(_MAX_WRAPPERS):
        if inspect.ismethod(target):
            target = target.__func__
        elif isinstance(target, functools.partial):
            target = target.func
        elif inspect.isfunction(target):
            code = target.__code__
            if target in methods or (
                code.co_name.startswith("traced ") and code.co_filename.startswith(_PACKAGE)
            ):
                return True
            target = getattr(target, "__wrapped__", None)
        elif callable(target) and inspect.isfunction(call := type(target).__call__):
            target = call
        else:
            break
    return False


class Request:
    """The work that is under way where this is made."""

    def __init__(self, within: Context) -> None:
        self.context = Context({key: value for key, value in within.items() if key != context.JOINED})
        outermost, around = active.innermost(within), within
        while outermost is not None and outermost.parent is not None:
            outermost = outermost.parent
        if outermost is not None and outermost.entry is not None:
            around = outermost.entry.outer or within
        self._ours = outermost
        #: Other libraries' spans, such as a web framework's.
        self._theirs = [trace.get_current_span(each) for each in (within, around)]

    @classmethod
    def current(cls) -> Request | None:
        within = context.read()
        return cls(within) if trace.get_current_span(within).get_span_context().is_valid else None

    def is_over(self) -> bool:
        return (self._ours is None or bool(self._ours.end_ns)) and not any(
            span.is_recording() for span in self._theirs if type(span) is not Handle
        )


class _JobLoop:
    """Tells when a daemon thread's traced target is a loop that takes jobs, and lets those leave the request.

    That shows when the request is over, and the target begins a span that it has run before.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._target: ActiveSpan | None = None
        self._seen: set[str] = set()
        self._has_left = False

    def __call__(self, span: ActiveSpan, within: Context) -> Context:
        if self._target is None:
            self._target = span
        elif within.get(context.SPAN) is self._target.handle:
            if self._has_left or (span.name in self._seen and self._request.is_over()):
                self._has_left = True
                return Context()
            if len(self._seen) < _MAX_NAMES:
                self._seen.add(span.name)
        return within


def _joined(within: Context, run: Function) -> Function:
    def joined(*args: Any, **kwargs: Any) -> Any:
        token = attach(within)
        try:
            return run(*args, **kwargs)
        finally:
            detach(token)

    return joined


def _start(original: Function, args: Args, kwargs: Kwargs) -> Any:
    """It wraps the method that calls `run`: tools such as Sentry replace `run` itself, each in its own way."""
    try:
        thread = args[0]
        request = Request.current() if thread.ident is None else None
        if request is not None and (is_traced(thread.run) or is_traced(stdlib.target_of(thread))):
            within = request.context
            if thread.daemon:
                within = Context(within | {context.JOINED: _JobLoop(request)})
            stdlib.around_run(thread, functools.partial(_joined, within))
    except Exception:
        own_failure()
    return original(*args, **kwargs)


class Threads(Instrumentation):
    name = "threads"
    summary = "wraps Thread.start, so that a thread with a traced target joins its starter's trace"
    entries = EVERY_ENTRY

    def install(self, patches: Patches) -> None:
        intercept(patches, threading.Thread, "start", _start, compiles=True)
