"""A thread whose target is itself traced joins the trace of the span that starts it.

A pool's thread has the pool's own loop as its target, so it joins nothing.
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
from otel_gpu._core import context
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation, intercept
from otel_gpu._instrumentation.libraries.calls import methods
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_MAX_WRAPPERS = 32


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


def in_trace(within: Context) -> bool:
    return trace.get_current_span(within).get_span_context().is_valid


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
        is_new_in_trace = thread.ident is None and in_trace(within := context.read())
        if is_new_in_trace and (is_traced(thread.run) or is_traced(stdlib.target_of(thread))):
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
