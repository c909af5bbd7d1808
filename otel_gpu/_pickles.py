"""Lets the pickles of release 0.1 load. They name private modules, where today's name only public functions."""

from __future__ import annotations

import pkgutil
import sys
from types import ModuleType

from otel_gpu._core import span, spec, wrappers
from otel_gpu._entry import worker


def _find(module: str, name: str, caller: worker.Caller) -> object:
    return worker._Worker(pkgutil.resolve_name(f"{module}:{name}.__wrapped__"), caller)


def migrate() -> None:
    old = ModuleType("otel_gpu._integrations.worker")
    vars(old).update(vars(worker), __name__=old.__name__, __spec__=None)
    vars(old).update(Luggage=worker.Caller, _Parcel=worker._Snapshot, _find=_find)
    moved = {
        "_span": span,
        "_spec": spec,
        "_wrappers": wrappers,
        "_training.worker": old,
        "_integrations.worker": old,
    }
    sys.modules.update({f"otel_gpu.{name}": module for name, module in moved.items()})
