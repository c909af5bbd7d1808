"""Private names of `asyncio`."""

from __future__ import annotations

import sys
from typing import Any

from otel_gpu._compat import falls_back
from otel_gpu._util import frames

_OVERDUE_S = 0.02
_UNSEEN = "blocked event loops will not be seen"


def running() -> Any:
    """This thread's loop, or None."""
    module = sys.modules.get("_asyncio")  # unlike `asyncio`, it is never half imported
    return module and module._get_running_loop()


def current_task_id() -> int:
    """0 outside a loop. Every span asks, so it calls neither of its neighbours then."""
    loop = (module := sys.modules.get("_asyncio")) and module._get_running_loop()
    return id(task_of(loop)) if loop else 0


@falls_back(None, _UNSEEN)
def running_on(thread: int | None) -> Any:
    """Another thread's loop, or None. The frame that runs it holds it, or its `Runner`."""
    frame = frames.outermost(thread, "asyncio.runners", "asyncio.base_events")
    variables = frame.f_locals if frame else {}
    holder = variables.get("runner") or variables.get("self") or variables.get("loop")
    return getattr(holder, "_loop", holder)


def task_of(loop: Any) -> Any:
    """The task that it is running, or None."""
    return loop and sys.modules["asyncio"].current_task(loop)


@falls_back(False, _UNSEEN)
def has_work_due(loop: Any, ours: object) -> bool:
    """From any thread, and apart from calls of methods of `ours`. Of uvloop and its like, only the tasks are known."""
    if not isinstance(loop, (asyncio := sys.modules["asyncio"]).BaseEventLoop):
        return len(asyncio.all_tasks(loop)) > 1
    overdue = loop.time() - _OVERDUE_S
    timers = (timer for timer in loop._scheduled[:100] if not timer.cancelled())  # a heap
    owners = (
        getattr(handle._callback, "__self__", None) for handle in loop._ready.copy() if not handle.cancelled()
    )
    return any(one is not loop and one is not ours for one in owners) or any(
        one.when() < overdue for one in timers
    )


@falls_back(False, _UNSEEN)
def has_input(loop: Any) -> bool:
    """On the loop's own thread: whether a socket is ready, other than the one that wakes the loop."""
    selector = getattr(loop, "_selector", None)
    return selector is not None and any(key.fd != loop._ssock.fileno() for key, _ in selector.select(0))
