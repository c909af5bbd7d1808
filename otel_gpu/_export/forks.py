"""Keeps a fork and a call into gRPC apart. A child that is forked while gRPC works can abort, or never connect."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

from otel_gpu._util import threads
from otel_gpu._util.clock import monotonic

#: A call that has lasted this long only waits for its answer, and holds no fork up.
_BUSY_S = 0.5
_POLL_S = 0.0005
#: By thread. Each side enters itself before it looks at the other.
_calls: dict[int, float] = {}
_forks: dict[int, float] = {}


def _await(others: dict[int, float], seconds: float) -> None:
    while any(monotonic() - since < seconds for since in others.copy().values()):
        threads.sleep(_POLL_S)


def _before() -> None:
    _forks[threads.get_ident()] = monotonic()
    _await(_calls, _BUSY_S)


def _in_child() -> None:
    _calls.clear()
    _forks.clear()


@functools.cache
def watch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before,
            after_in_parent=lambda: _forks.pop(threads.get_ident(), None),
            after_in_child=_in_child,
        )


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    thread = threads.get_ident()
    try:
        for _ in range(100):  # a program that forks without a pause must not stop the export
            _calls[thread] = monotonic()
            if not _forks:
                break
            del _calls[thread]
            _await(_forks, 2 * _BUSY_S)
        yield
    finally:
        _calls.pop(thread, None)
