"""Keeps background work in short slices.

A thread that wants the interpreter's lock waits up to 5 ms for one that computes. PyTorch gives the lock
up in every operator, so without pauses the program would meet that wait again and again.
"""

from __future__ import annotations

import time

_SLICE = 0.0003
_PAUSE = 0.00005


class Pace:
    def __init__(self) -> None:
        self._until = time.perf_counter() + _SLICE

    def breathe(self, hurry: bool) -> None:
        """Lets other threads run if the slice is over, unless work is piling up."""
        if not hurry and time.perf_counter() >= self._until:
            time.sleep(_PAUSE)
            self._until = time.perf_counter() + _SLICE
