"""Keeps background work in short slices.

A thread that wants the interpreter's lock waits up to 5 ms for one that computes. PyTorch gives the lock
up in every operator, so without pauses the program would meet that wait again and again. Each pause
wakes both threads several times, which is why the slices are not shorter.
"""

from __future__ import annotations

from collections.abc import Callable

from otel_gpu._util.clock import monotonic
from otel_gpu._util.threads import sleep

_SLICE = 0.001
_PAUSE = 0.00005


class Pace:
    def __init__(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """`hurry` says whether work is piling up. There is then no pause."""
        self._hurry = hurry
        self._until = monotonic() + _SLICE

    def pause_if_due(self) -> None:
        """Lets other threads run if the slice is over."""
        if monotonic() >= self._until:
            if not self._hurry():
                sleep(_PAUSE)
            self._until = monotonic() + _SLICE
