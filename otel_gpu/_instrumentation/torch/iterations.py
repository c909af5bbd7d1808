"""Tells where an iteration ends, in a loop that has several optimizers.

After an update, the program either jumps back, or goes on down the body of its loop, as a GAN does to its other half.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import traceback
from types import CodeType

#: Each frame's code and line, outermost first.
Place = tuple[tuple[CodeType, int], ...]
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def place() -> Place:
    return tuple((frame.f_code, line or 0) for frame, line in traceback.walk_stack(sys._getframe()))[::-1]


@functools.lru_cache(1024)
def _loops_of(code: CodeType) -> dict[int, int]:
    """By the first line of each, its last."""
    loops: dict[int, int] = {}
    for jump in dis.get_instructions(code):
        if jump.opcode in _JUMPS and jump.argval < jump.offset:
            body = [
                line
                for start, end, line in code.co_lines()
                if line and end > jump.argval and start <= jump.offset
            ]
            loops[min(body, default=0)] = max(body, default=0)
    return loops


def _loops_around(at: Place) -> set[tuple[Place, int]]:
    return {
        (at[:depth], first)
        for depth, (code, line) in enumerate(at)
        for first, last in _loops_of(code).items()
        if first <= line <= last
    }


@functools.lru_cache(1024)
def follows(earlier: Place, later: Place) -> bool:
    """Whether one comes after the other in the body of one loop. The bodies of two loops in a row are not one."""
    differing = itertools.dropwhile(lambda pair: pair[0] == pair[1], zip(earlier, later, strict=False))
    for (code, line), (other_code, other_line) in differing:
        left, entered = _loops_around(earlier), _loops_around(later)
        is_nested = bool(left & entered) and (left <= entered or entered <= left)
        return code is other_code and line < other_line and is_nested
    return False
