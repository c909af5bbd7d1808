"""Has the children of `multiprocessing` export their spans as their parent does."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from otel_gpu._compat import stdlib
from otel_gpu._export.setup import export
from otel_gpu._instrumentation.base import CONFIGURE, Instrumentation, when_imported
from otel_gpu._util.patching import Patches

_KEY = "otel_gpu.service_name"
_SERVERS_THAT_SPAWN = ("uvicorn", "hypercorn", "granian")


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
    summary = "adds the service's name to what multiprocessing hands to its children"
    entries = (CONFIGURE,)

    def install(self, patches: Patches) -> None:
        def leave(_: object) -> None:
            if (inherited := stdlib.inherited_by_children()) is not None:
                inherited[_KEY] = _Inheritance()

        when_imported(patches, "multiprocessing", leave)

    def uninstall(self) -> None:
        forget_inheritance()
