"""Reads where other threads stand, and tells the program's own code from that of libraries.

A frame keeps its variables alive, tensors among them, for as long as it is held. So another thread's frames are turned
into places by iterators that run no bytecode, and during which that thread can't go on.
"""

from __future__ import annotations

import functools
import gc
import operator
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, repeat, takewhile, tee
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from otel_gpu._util.text import LIBRARY_PATH

T = TypeVar("T")

_COMMAND = re.compile(r"/bin/[^/.]+$")  # the script that pip makes for an entry point
_MAX_FRAMES = 60
_call = operator.methodcaller("__call__")
_read = operator.attrgetter("f_code", "f_lineno", "f_globals", "f_lasti")


class Place(NamedTuple):
    code: CodeType
    line: int
    module: str
    offset: int = -1  # of its instruction

    def __str__(self) -> str:
        """Such as `reward (train.py:88)`."""
        return f"{self.code.co_name} ({os.path.basename(self.code.co_filename)}:{self.line})"


def _place(code: CodeType, line: int | None, names: dict[str, Any], offset: int = -1) -> Place:
    return Place(code, line or code.co_firstlineno, str(names.get("__name__")), offset)


def places(walked: Iterable[tuple[FrameType, int]]) -> list[Place]:
    return [_place(frame.f_code, line, frame.f_globals) for frame, line in walked]


def at_once(items: Iterator[T]) -> list[T]:
    """Takes them all with no collection meanwhile.

    Before Python 3.12 one can start at any allocation. Inside `sys._current_frames` it deadlocks, and inside `f_back`
    it lets the other thread free the frame that is being read. The four calls run with no bytecode between them, so
    no other thread sees or changes the collector's setting.
    """
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # reading another thread's frame could crash
        return []
    noted, restore = tee(map({True: gc.enable, False: gc.disable}.get, map(_call, [gc.isenabled])))
    steps = noted, map(_call, [gc.disable]), map(list, [items]), map(_call, restore)
    return next(zip(*steps, strict=True))[2]


def _entry(read: Callable[[], dict[int, Any]], thread: int | None) -> Iterator[Any]:
    """The thread's entry in `sys._current_frames` or its twin, or None, once it is asked for."""
    return map(operator.methodcaller("get", thread), map(_call, [read]))


def _walk(thread: int | None) -> Iterator[FrameType]:
    """From the innermost frame outwards."""
    return takewhile(bool, accumulate(chain(_entry(sys._current_frames, thread), repeat("f_back")), getattr))


def outermost(thread: int | None, *modules: str) -> FrameType | None:
    """Of all its frames, or of those of these modules."""
    found = reversed(at_once(_walk(thread)))
    return next((each for each in found if not modules or each.f_globals.get("__name__") in modules), None)


def of_thread(thread: int | None) -> list[Place]:
    """Outermost first. Empty once the thread has ended."""
    return [_place(*each) for each in reversed(at_once(map(_read, _walk(thread))))]


def error_handled_by(thread: int | None) -> BaseException | None:
    """The exception for which it is in an `except` or a `finally`, if any."""
    (found,) = at_once(_entry(sys._current_exceptions, thread)) or [None]
    return found[1] if isinstance(found, tuple) else found  # type: ignore[no-any-return]  # a tuple before 3.12


@functools.lru_cache(4096)
def is_library(file: str) -> bool:
    return bool(LIBRARY_PATH.search(file) or _COMMAND.search(file))


def own(stack: list[Place]) -> Place:
    """The innermost place in the program's own code or, if all of that is installed, the innermost of all."""
    return next((each for each in reversed(stack) if not is_library(each.code.co_filename)), stack[-1])


def as_text(stack: list[Place]) -> str:
    rows = [(each.code.co_filename, each.line, each.code.co_name, None) for each in stack[-_MAX_FRAMES:]]
    return "".join(traceback.StackSummary.from_list(rows).format())
