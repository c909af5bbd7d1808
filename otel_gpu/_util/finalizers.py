"""Knows when the garbage collector has interrupted this thread, where Python needs us to know.

Before 3.12 a collection can start inside `ContextVar.set` or `copy_context`. A finalizer that then sets any
context variable frees memory that is in use (cpython#148891).
"""

from __future__ import annotations

import functools
import gc
import sys
from contextvars import ContextVar
from threading import get_ident
from typing import TypeVar

T = TypeVar("T")

#: During a collection: the id of its thread, then whatever that thread keeps until the collection ends.
collection: list[object] = []


class _Phases:
    # A callback written in Python would swallow a signal handler's exception. These run no bytecode.
    start = property(functools.partial(next, map(collection.append, iter(get_ident, None))))
    stop = property(functools.partial(next, iter(collection.clear, 0)))


_callback = functools.partial(getattr, _Phases())


def watch() -> None:
    if sys.version_info < (3, 12) and _callback not in gc.callbacks:
        gc.callbacks.append(_callback)


def unwatch() -> None:
    if _callback in gc.callbacks:
        gc.callbacks.remove(_callback)
    collection.clear()


def in_collection() -> bool:
    return collection[:1] == [get_ident()]


def set_if_safe(variable: ContextVar[T], value: T) -> None:
    if not in_collection():
        variable.set(value)
