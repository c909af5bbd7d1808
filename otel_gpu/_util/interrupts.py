"""Exceptions that the program raises in the middle of our code, from a signal handler or another thread.

Python delivers one only as a function starts, after a call, or as a loop jumps back. Assignments with no call
between them therefore happen together or not at all.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import signal
import sys
import traceback
from types import CodeType, FrameType


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception that we have caught is the program's, and no failure of the code that we ran."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    handlers = _handlers()
    if any(frame.f_code in handlers or _handles(frame, outer) for outer, frame in itertools.pairwise(frames)):
        return True
    # PyThreadState_SetAsyncExc, with which task queues enforce time limits, raises a bare class.
    kind = type(error)
    foreign = kind is TimeoutError or kind.__module__ not in ("builtins", "_queue")
    return foreign and not error.args


def reraise_interrupt() -> None:
    """Call it first in an `except` clause that could catch the program's exception."""
    error = sys.exc_info()[1]
    if error is not None and is_interrupt(error):
        raise


def _handlers() -> set[CodeType | None]:
    def code(handler: object) -> CodeType | None:
        while isinstance(handler, functools.partial):
            handler = handler.func
        return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)

    return {code(each) for each in map(signal.getsignal, signal.valid_signals()) if callable(each)}


def _handles(frame: FrameType, interrupted: FrameType) -> bool:
    """Recognizes a handler that is no longer installed by its arguments: a number and the frame before."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and type(values.get(rest)) is tuple:
        arguments += values[rest]
    return any(type(a) is int and b is interrupted for a, b in itertools.pairwise(arguments))
