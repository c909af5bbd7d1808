"""`otel_gpu.worker`: carries the trace and the settings into another process."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pkgutil
import socket
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_gpu._config import secrets, settings, state
from otel_gpu._core import components, lifecycle, losses, requests, tracers
from otel_gpu._core.context import read as read_context
from otel_gpu._core.span import span
from otel_gpu._core.wrappers import named
from otel_gpu._entry.configure import configure
from otel_gpu._export.setup import export
from otel_gpu._instrumentation.runtime.life import life
from otel_gpu._instrumentation.runtime.threads import in_trace, is_traced
from otel_gpu._model import names
from otel_gpu._util.log import own_failure

F = TypeVar("F", bound=Callable[..., Any])

_applied: dict[str, str] | None = None


class _Snapshot(NamedTuple):
    origin: tuple[str, int]
    parent: dict[str, str]
    settings: dict[str, str]
    service_name: str | None


def _public_settings() -> dict[str, str]:
    found = {
        name: secrets.public(name, value) for name, value in os.environ.items() if name.startswith("OTEL_")
    }
    return {name: value for name, value in found.items() if value is not None}


def _take_snapshot() -> _Snapshot:
    parent: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(parent)
    carried = _public_settings() | settings.paths()
    if (level := state.chosen_level) is not None:
        carried[settings.LEVEL.name] = level
    resource = getattr(tracers.applications_provider() or tracers.own, "resource", None)
    return _Snapshot(
        (socket.gethostname(), os.getpid()),
        parent,
        carried,
        resource and resource.attributes.get(names.SERVICE_NAME),
    )


class Caller:
    """The trace and the settings, taken when `worker` is called, and again when the function is sent."""

    def __init__(self, snapshot: _Snapshot, within: context.Context | None = None) -> None:
        self._snapshot = snapshot
        self._within, self._thread, self._has_run = within, threading.get_ident(), False

    def _is_this_process(self) -> bool:
        return self._snapshot.origin == (socket.gethostname(), os.getpid())

    def for_sending(self) -> _Snapshot:
        if not self._is_this_process():
            return self._snapshot
        now = _take_snapshot()
        return now._replace(parent=self._snapshot.parent or now.parent)

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.for_sending(),)

    @contextlib.contextmanager
    def _on_any_thread(self) -> Iterator[None]:
        """A pool's thread joins the trace for this call. A wrapper that is kept must not tie later jobs to it."""
        within, has_run, self._has_run = self._within, self._has_run, True
        if within is None or threading.get_ident() == self._thread or in_trace(read_context()):
            yield
            return
        above = trace.get_current_span(within)
        if has_run and not (requests.is_open(above) or requests.is_open(requests.of(within) or above)):
            yield
            return
        if not above.is_recording():
            # An object of its own, or the pool's thread would pass for a loop that has outlived the request.
            within = trace.set_span_in_context(trace.NonRecordingSpan(above.get_span_context()), within)
        token = context.attach(within)
        try:
            yield
        finally:
            context.detach(token)

    @contextlib.contextmanager
    def continued(self) -> Iterator[None]:
        if self._is_this_process():
            with self._on_any_thread():
                yield
            return
        outer = context.get_current()
        try:
            life.lend()
            _set_up(self._snapshot)
            life.start()
            context.attach(TraceContextTextMapPropagator().extract(self._snapshot.parent, outer))
        except Exception:
            own_failure()
        try:
            yield
        finally:
            context.attach(outer)
            if components.started:  # Ray kills its workers
                lifecycle.flush_all(state.settings.exit_timeout, last=True)
                if life.give_back():
                    lifecycle.flush(state.settings.exit_timeout)
                losses.report()


def _set_up(snapshot: _Snapshot) -> None:
    global _applied
    if _applied is not None and _applied != snapshot.settings:  # Ray uses a worker again
        lifecycle.finish(state.settings.exit_timeout)
        export.shutdown()
        for name in _applied.keys() - snapshot.settings.keys():
            os.environ.pop(name, None)
    _applied = snapshot.settings
    # Where the worker has the same endpoint with its password, that stays.
    os.environ.update(snapshot.settings.items() - _public_settings().items())
    configure(service_name=snapshot.service_name)


def _wrapper(function: Callable[..., Any], caller: Caller) -> Callable[..., Any]:
    traced = function if is_traced(function) else span(function)

    async def run_coroutine(*args: Any, **kwargs: Any) -> Any:
        with caller.continued():
            return await traced(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        with caller.continued():
            return traced(*args, **kwargs)

    is_async = inspect.iscoroutinefunction(traced) or inspect.iscoroutinefunction(type(traced).__call__)
    # `threads` knows a traced target by this name.
    wrapper: Any = named(run_coroutine if is_async else run, "worker")
    functools.update_wrapper(wrapper, function, updated=())
    # Under its own name, cloudpickle would send a reference to it, and lose the caller's trace.
    wrapper.__qualname__ = f"worker.<locals>.{wrapper.__name__}"
    return cast(Callable[..., Any], wrapper)


class _Worker:
    """Passes for a function, which Ray demands, and unlike a closure can go through `pickle`, which `spawn` uses."""

    def __init__(self, function: Callable[..., Any], caller: Caller) -> None:
        self._function, self._caller = function, caller
        self._wrapper = _wrapper(function, caller)
        self.__module__, self.__doc__ = self._wrapper.__module__, self._wrapper.__doc__
        self.__annotations__ = self._wrapper.__annotations__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """As `otel_gpu.worker(function)`, with the caller's snapshot as plain data."""
        module, name = self.__module__, getattr(self._function, "__qualname__", "")
        took_its_name = getattr(sys.modules.get(module), name, None) is self  # as a decorator does
        function = _ByName(f"{module}:{name}.__wrapped__") if took_its_name else self._function
        return worker, (function,), tuple(self._caller.for_sending())

    def __setstate__(self, snapshot: tuple[Any, ...]) -> None:
        _Worker.__init__(self, self._function, Caller(_Snapshot(*snapshot)))


class _ByName(NamedTuple):
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.path,)


def worker(fn: F) -> F:
    """Wraps a function that will run in another process: a Ray task, a Ray Train worker or a spawned child.

    There it takes over this process's `OTEL_*` settings (never a secret), configures tracing, runs as a
    child of the span that is current here, and delivers its spans before it returns. On another thread
    of this process, such as a pool's, it is a child of that span too.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"worker takes a function, not {fn!r}")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError("worker can't wrap a generator: wrap the function that consumes it")
    within = read_context()
    return cast(F, _Worker(fn, Caller(_take_snapshot(), within if in_trace(within) else None)))
