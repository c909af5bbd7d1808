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

#: Each frame's code and position in it, outermost first.
Place = tuple[tuple[CodeType, int], ...]
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def place() -> Place:
    return tuple((frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe()))[::-1]


@functools.lru_cache(1024)
def _loops_of(code: CodeType) -> dict[int, int]:
    """By where each begins, its last jump back."""
    jumps = (each for each in dis.get_instructions(code) if each.opcode in _JUMPS)
    return {each.argval: each.offset for each in jumps if each.argval < each.offset}


def _loops_around(at: Place) -> set[tuple[Place, int]]:
    return {
        (at[:depth], first)
        for depth, (code, position) in enumerate(at)
        for first, last in _loops_of(code).items()
        if first <= position <= last
    }


@functools.lru_cache(1024)
def follows(earlier: Place, later: Place) -> bool:
    """Whether one comes after the other in the body of one loop. The bodies of two loops in a row are not one."""
    differing = itertools.dropwhile(lambda pair: pair[0] == pair[1], zip(earlier, later, strict=False))
    for (code, position), (other_code, other_position) in differing:
        left, entered = _loops_around(earlier), _loops_around(later)
        is_nested = bool(left & entered) and (left <= entered or entered <= left)
        return code is other_code and position < other_position and is_nested
    return False
