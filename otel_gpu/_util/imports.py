"""The one import hook. It acts on a module once the program's import of it has ended, and imports nothing itself.

Under `otel-gpu run` this file is loaded before the package, as `_otel_gpu_imports`.
"""

from __future__ import annotations

import _thread
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}
if __name__ != "_otel_gpu_imports" and "_otel_gpu_imports" in sys.modules:  # its hook is in place already
    sys.modules[__name__] = sys.modules["_otel_gpu_imports"]


def _is_lazy(module: object) -> bool:
    """`importlib.util.LazyLoader` runs such a module when any attribute of it is read."""
    return type(module).__name__ == "_LazyModule" and type(module).__module__ == "importlib.util"


def _spec(name: str) -> Any:
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__spec__") if issubclass(type(module), type(sys)) else None


def is_being_imported(name: str) -> bool:
    return bool(getattr(_spec(name), "_initializing", False))


def imported(name: str) -> Any:
    """The module if it has wholly run, else None. A stub that a test has put in its place does not count."""
    module = sys.modules.get(name)
    return None if _spec(name) is None or is_being_imported(name) or _is_lazy(module) else module


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Calls `action` now if the module is wholly imported. Else the thread that ends its import does."""
    _waiting.setdefault(name, []).append(action)
    if name not in sys.modules and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if is_being_imported(name):
        _watch(_spec(name))
    _act(name)  # also if another thread has ended its import meanwhile


def cancel(name: str, action: Callable[[], None]) -> None:
    if action in (actions := _waiting.get(name, [])):
        actions.remove(action)
    _leave_if_idle()


def _act(name: str) -> None:
    if _is_lazy(sys.modules.get(name)):
        _watch_lazy(_spec(name))
    if imported(name) is None:  # an import that has failed may be tried again
        return
    actions = _waiting.get(name, [])
    while actions:
        try:
            action = actions.pop(0)
        except IndexError:  # another thread took it
            break
        action()
    _leave_if_idle()


def _leave_if_idle() -> None:
    """Not while another thread imports: it would skip a finder as the list shifts under it."""
    if _Finder in sys.meta_path and not any(list(_waiting.values())):
        locks = [
            ref() for ref in list(getattr(sys.modules["_frozen_importlib"], "_module_locks", {}).values())
        ]
        if all(getattr(lock, "owner", None) in (None, _thread.get_ident()) for lock in locks):
            sys.meta_path.remove(_Finder)


def _watch(spec: Any) -> None:
    """Python clears a spec's `_initializing` as the import ends. Until then the spec gets a class that tells us."""
    if (kind := type(spec)).__setattr__ is not object.__setattr__:  # type: ignore[comparison-overlap]
        return

    def __setattr__(self: Any, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            object.__setattr__(self, "__class__", kind)
            _act(self.name)
        elif name == "loader_state" and type(value) is dict and "__class__" in value:  # as LazyLoader sets it
            _watch_lazy(self)

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": __setattr__})


def _watch_lazy(spec: Any) -> None:
    def exec_module(module: object) -> None:
        del spec.loader.exec_module
        _watch(spec)
        spec._initializing = True
        try:
            spec.loader.exec_module(module)
        finally:
            spec._initializing = False

    spec.loader.exec_module = exec_module


class _Finder:
    """Finds nothing by itself, and leaves the module's loader as it is."""

    _asking: set[tuple[int, str]] = set()  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        # Another tool's finder may ask all the others in turn, as we do.
        if not _waiting.get(name) or (key := (_thread.get_ident(), name)) in cls._asking:
            return None
        cls._asking.add(key)
        try:
            for finder in list(sys.meta_path):
                if (
                    hasattr(finder, "find_spec")
                    and (spec := finder.find_spec(name, path, target)) is not None
                ):
                    _watch(spec)
                    return spec
        finally:
            cls._asking.discard(key)
        return None
