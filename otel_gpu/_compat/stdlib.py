"""Private names of `threading` and `multiprocessing`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from otel_gpu._compat import falls_back


@falls_back(None, "threads will not join the trace of the span that starts them")
def target_of(thread: threading.Thread) -> object:
    return thread._target  # type: ignore[attr-defined]


@falls_back(None, "threads will not join the trace of the span that starts them")
def around_run(thread: Any, wrap: Callable[[Callable[[], None]], Callable[[], None]]) -> None:
    """For a thread that is about to start: it will call `wrap(body)()`, where `body` calls its `run`."""
    body = wrap(thread._bootstrap_inner)

    def once() -> None:
        del thread._bootstrap_inner
        body()

    thread._bootstrap_inner = once


@falls_back(None, "children of multiprocessing are not configured")
def inherited_by_children() -> dict[str, Any] | None:
    """Each process that `multiprocessing` starts gets a copy of this. None while that is not imported."""
    process = sys.modules.get("multiprocessing.process")
    return None if process is None else process.current_process()._config


@falls_back(None, "a pool's workers may lose their last spans when it is terminated")
def pool_connections() -> tuple[object, object] | None:
    """In a worker of `multiprocessing.Pool`: where it receives tasks, and where it sends results."""
    if (pool := sys.modules.get("multiprocessing.pool")) is None:
        return None
    process = sys.modules["multiprocessing"].current_process()
    if getattr(process, "_target", None) is not pool.worker:
        return None
    return process._args[0]._reader, process._args[1]._writer
