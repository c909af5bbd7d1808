"""Has children export their spans as their parent does, and deliver them when they end."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from otel_gpu._compat import stdlib
from otel_gpu._config import settings
from otel_gpu._core import components, lifecycle
from otel_gpu._export.setup import export
from otel_gpu._instrumentation.base import (
    CONFIGURE,
    INSTRUMENT,
    RUN,
    Instrumentation,
    intercept,
    when_imported,
)
from otel_gpu._util import children
from otel_gpu._util.background import call_within
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

_KEY = "otel_gpu.service_name"
_SERVERS_THAT_SPAWN = ("uvicorn", "hypercorn", "granian")


def is_child() -> bool:
    return components.is_fork or children.is_of_multiprocessing()


class _Inheritance:
    """It reaches a spawned child as a plain name. The child configures at its first span, unless it has already."""

    def __reduce__(self) -> tuple[Any, ...]:
        # In a server's worker that would be too late for the span of the first request.
        if any(server in sys.modules for server in _SERVERS_THAT_SPAWN):
            return _configure_now, (export.service_name,)
        return str, (export.service_name or "",)


def _configure_now(service_name: str | None) -> _Inheritance:
    importlib.import_module("otel_gpu").configure(service_name=service_name)
    return _Inheritance()


def inherited_service_name() -> str | None:
    """In the spawned child of a configured process, what that gave `configure()`, or an empty text."""
    name = (stdlib.inherited_by_children() or {}).get(_KEY)
    return name if isinstance(name, str) else None


def forget_inheritance() -> None:
    (stdlib.inherited_by_children() or {}).pop(_KEY, None)


class Children(Instrumentation):
    name = "children"
    summary = (
        "adds the service's name to what multiprocessing hands on, and makes OTEL_GPU_TRACE_DIR absolute"
    )
    entries = (CONFIGURE,)

    def install(self, patches: Patches) -> None:
        def leave(_: object) -> None:
            if (inherited := stdlib.inherited_by_children()) is not None:
                inherited[_KEY] = _Inheritance()

        when_imported(patches, "multiprocessing", leave)
        name, folder = settings.TRACE_DIR.name, settings.TRACE_DIR.read()
        if folder is not None and not os.path.isabs(given := os.environ.get(name, folder)):
            os.environ[name] = folder  # a child may start in another directory
            patches.on_undo(lambda: os.environ.get(name) == folder and os.environ.update({name: given}))

    def uninstall(self) -> None:
        forget_inheritance()


def _exit(original: Function, args: Args, kwargs: Kwargs) -> object:
    """The delivery has a thread of its own, since the caller may hold any lock. Nothing keeps the child alive."""

    def deliver() -> None:
        try:
            raise leaving
        except SystemExit:  # which tells the process's last record its status
            lifecycle.finish(timeout * 0.95)

    status = args[0] if args else kwargs.get("status")
    try:
        if components.started and isinstance(status, int) and is_child():
            (leaving := SystemExit(status)).__context__ = sys.exc_info()[1]
            with lifecycle.exit_allowance() as timeout:
                call_within(timeout, "os_exit", deliver)
    finally:
        original(*args, **kwargs)
    return None


class OsExit(Instrumentation):
    name = "os_exit"
    summary = "wraps os._exit, so that a child process delivers its spans first"
    entries = (CONFIGURE, INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        intercept(patches, os, "_exit", _exit)
