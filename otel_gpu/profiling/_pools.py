"""Follows a task's work into thread pools, where web frameworks run their plain `def` handlers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from otel_gpu._util.patching import Patches
from otel_gpu.profiling._capture import OWNER, Capture, here

_patches: dict[str, Patches] = {}


def follow() -> None:
    if "anyio" not in _patches and hasattr(module := sys.modules.get("anyio.to_thread"), "run_sync"):
        _patches.setdefault("anyio", Patches()).wrap(module, "run_sync", _run_sync)
    if "futures" not in _patches:
        with contextlib.suppress(RuntimeError):  # it can't be imported while Python exits
            from concurrent.futures import ThreadPoolExecutor

            _patches.setdefault("futures", Patches()).wrap(ThreadPoolExecutor, "submit", _submit)


def unfollow() -> None:
    while _patches:
        _patches.popitem()[1].undo()


def _run_sync(original: Callable[..., Any]) -> Callable[..., Any]:
    async def run_sync(func: Any, *args: Any, **kwargs: Any) -> Any:
        return await original(_followed(func), *args, **kwargs)

    return run_sync


def _submit(original: Callable[..., Any]) -> Callable[..., Any]:
    def submit(pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass may send the function to another interpreter.
        plain = type(pool).__module__ == "concurrent.futures.thread"
        return original(pool, _followed(fn) if plain else fn, *args, **kwargs)

    return submit


def _followed(function: Any) -> Any:
    capture = OWNER.get()
    if capture is None or capture.over or not here.state.in_task(capture):
        return function
    return functools.partial(_run, capture, function)


def _run(capture: Capture, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if capture.over:
        return function(*args, **kwargs)
    token = OWNER.set(capture)
    here.state.join(capture)
    try:
        return function(*args, **kwargs)
    finally:
        here.state.settle(leaving=capture)
        OWNER.reset(token)
