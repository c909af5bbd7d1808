"""What the hooks know about each thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

from otel_gpu._core.spec import Spec


class Role:
    """What other threads may ask about a thread."""

    #: It has called a model or opened a step, so it is a loop of its own and feeds no other.
    runs_models = False


@dataclass
class Graph:
    """What a replay of a CUDA graph does."""

    device: int | None
    has_backward: bool = False
    #: The ids of the optimizers that step in it.
    updaters: list[int] = field(default_factory=list)
    #: The steps that the program has marked in it.
    steps: list[Spec] = field(default_factory=list)


class _Thread(threading.local):
    #: Set inside a module's call. Inside a hidden one, not even `instrument`'s modules get spans.
    in_module: Literal["traced", "hidden"] | None = None
    in_optimizer = False
    #: While an optimizer's step runs a closure: called when a backward pass has ended.
    after_backward: Callable[[], None] | None = None
    fetching = False
    #: The id of the last optimizer that it stepped.
    updater = 0
    #: The CUDA graph that it is capturing.
    graph: Graph | None = None

    def __init__(self) -> None:
        self.role = Role()
        # Locks serve as counters: `with` enters and leaves them in C, where no signal handler can come between.
        self.takeover = threading.RLock()
        self.quiet = threading.RLock()


thread = _Thread()


def is_inside(block: AbstractContextManager[object]) -> bool:
    """For `thread.takeover` and `thread.quiet`."""
    return bool(block._is_owned())  # type: ignore[attr-defined]
