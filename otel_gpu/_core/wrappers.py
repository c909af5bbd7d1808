"""Wrappers that keep a callable's kind and signature.

They name only modules and module-level objects, so that cloudpickle can carry them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from typing import Any, TypeVar, cast

from otel_gpu._compat.dynamo import compiling, quickest_check
from otel_gpu._config import state
from otel_gpu._core.active import ActiveSpan, is_wanted
from otel_gpu._core.generators import Turns, first_step
from otel_gpu._core.spec import Spec
from otel_gpu._util.patching import Function

F = TypeVar("F", bound=Function)
T = TypeVar("T")
_Maker = Callable[[Function, Spec, str, str], Function]


def wrap(function: F, spec: Spec) -> F:
    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(wrap(function.__func__, spec)))
    if isinstance(function, type):
        raise TypeError(f"span can't decorate the class {function.__name__}: decorate its methods")
    if not callable(function):
        raise TypeError(f"span takes a name or a callable, not {type(function).__name__}")
    target = _innermost(function)
    qualified: str = getattr(target, "__qualname__", None) or type(target).__qualname__
    module = getattr(target, "__module__", None)
    make = _maker(function, target)
    wrapper = make(function, spec, spec.name or qualified, f"{module}.{qualified}" if module else qualified)
    # Dynamo caches by code object, and stops compiling one that it has seen with too many functions.
    wrapper = named(wrapper, qualified)
    if inspect.isfunction(function):
        return cast(F, functools.update_wrapper(wrapper, function))
    return cast(F, TracedObject.around(function, spec, wrapper))


def named(wrapper: Function, name: str) -> Function:
    """A copy of a wrapper of ours, which tracebacks and profiles show as `traced <name>`."""
    code = wrapper.__code__.replace(co_name=f"traced {name}")
    return types.FunctionType(code, wrapper.__globals__, closure=wrapper.__closure__)


def run_in(
    span: ActiveSpan, function: Callable[..., T], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> T:
    """Calls the function inside a span that is not open yet, if that span is wanted."""
    try:
        if is_wanted(span.spec):
            span.open()
        result = function(*args, **kwargs)
        span.leave()
        return result
    except BaseException as error:
        span.leave(error)
        raise
    finally:
        if span.entry is not None:
            span.leave()


class TracedObject(functools.partial[Any]):
    """A traced partial, bound method or callable object: it can be copied, and shows that object's attributes.

    `inspect` sees through a partial, so a traced coroutine function is still known as one.
    """

    __wrapped__: Function
    _spec: Spec

    @classmethod
    def around(cls, function: Function, spec: Spec, wrapper: Function) -> TracedObject:
        traced = cls(wrapper)
        traced._spec = spec
        functools.update_wrapper(traced, function, updated=())
        return traced

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_partialmethod":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind = getattr(type(self.__wrapped__), "__get__", None)  # as under `functools.lru_cache`
        if instance is None or bind is None or isinstance(self.__wrapped__, functools.partial):
            return self
        bound = bind(self.__wrapped__, instance, owner)
        return self if bound is self.__wrapped__ else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        # As `otel_gpu.span(...)(function)`, so that the pickle names nothing private.
        return sys.modules["otel_gpu"].span(**self._spec.arguments()), (self.__wrapped__,)


def _innermost(function: Function) -> Function:
    while isinstance(function, functools.partial):
        function = function.__wrapped__ if isinstance(function, TracedObject) else function.func
    return function


def _lazy_maker(function: Function) -> _Maker | None:
    if inspect.isasyncgenfunction(function):
        return _async_generator
    if inspect.iscoroutinefunction(function):
        return _coroutine
    return _generator if inspect.isgeneratorfunction(function) else None


def _maker(function: Function, target: Function) -> _Maker:
    if make := _lazy_maker(function) or _lazy_maker(type(target).__call__):
        return make
    return _maybe_lazy if inspect.isroutine(target) and _lazy_maker(inspect.unwrap(target)) else _plain


# Each wrapper opens and leaves its span inside its `try`, so that an interrupt at any point ends the span. One
# can also land in an `except`, which the `finally` makes up for.


def _plain(function: Function, spec: Spec, name: str, code: str) -> Function:
    level, compiling = spec.level, quickest_check()

    def traced(*args: Any, **kwargs: Any) -> Any:
        if compiling() or level > state.threshold or not is_wanted(spec):
            return function(*args, **kwargs)
        span = ActiveSpan(spec, name, code)  # not through `run_in`, which would be a second frame of ours
        try:
            span.open()
            result = function(*args, **kwargs)
            span.leave()
            return result
        except BaseException as error:
            span.leave(error)
            raise
        finally:
            if span.entry is not None:
                span.leave()

    return traced


def _coroutine(function: Function, spec: Spec, name: str, code: str) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> Any:
        if spec.level > state.threshold or not is_wanted(spec):
            return await function(*args, **kwargs)
        span = ActiveSpan(spec, name, code)
        try:
            span.open()
            running = function(*args, **kwargs)
            del args, kwargs  # the function may want to free them
            result = await running
            span.leave()
            return result
        except BaseException as error:
            span.leave(error)
            raise
        finally:
            span.leave()

    return traced


# In the two below, values pass through a list: a local variable would keep a tensor alive during the pause.


def _generator(function: Function, spec: Spec, name: str, code: str) -> Function:
    def traced(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        del args, kwargs
        if compiling() or spec.level > state.threshold or not is_wanted(spec):
            return (yield from inner)
        turns = Turns(span := ActiveSpan(spec, name, code))
        advance, box = inner.send, list[Any]([None])
        try:
            span.open()
            while True:
                box.append(advance(box.pop()))
                turns.pause()
                try:
                    box.append((yield box.pop()))
                    advance = inner.send
                except BaseException as error:  # GeneratorExit too: the inner generator answers as it would
                    turns.thrown(error)
                    advance, box = inner.throw, [error]
                turns.resume()
        except StopIteration as stop:
            span.leave()
            return stop.value
        except BaseException as error:
            span.leave(error)
            raise
        finally:
            span.leave()

    return traced


def _async_generator(function: Function, spec: Spec, name: str, code: str) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        del args, kwargs
        turns = Turns(span := ActiveSpan(spec, name, code))
        try:
            if spec.level <= state.threshold and is_wanted(spec):
                span.open()
            box = [first_step(inner)]
            while True:
                box.append(await box.pop())
                turns.pause()
                try:
                    box.append(inner.asend((yield box.pop())))
                except BaseException as error:
                    turns.thrown(error)
                    box = [inner.athrow(error)]
                turns.resume()
        except StopAsyncIteration:
            span.leave()
        except BaseException as error:
            span.leave(error)
            raise
        finally:
            span.leave()

    return traced


def _maybe_lazy(function: Function, spec: Spec, name: str, code: str) -> Function:
    """For a generator or a coroutine under another decorator, such as `contextmanager`.

    Only the result shows whether the call has done the work, or the work is still to come.
    """

    def traced(*args: Any, **kwargs: Any) -> Any:
        if compiling() or spec.level > state.threshold or not is_wanted(spec):
            return function(*args, **kwargs)
        span = ActiveSpan(spec, name, code)
        try:
            span.open()
            result = function(*args, **kwargs)
            if (make := _RESULTS.get(type(result))) is not None:
                span.discard()
                ready = [result]
                # A context manager that is used as a decorator is made anew for each call.
                again = functools.partial(function, *args, **kwargs) if make in _MANAGERS else list
                result = make(lambda: ready.pop() if ready else again(), spec, name, code)()
            span.leave()
        except BaseException as error:
            span.leave(error)
            raise
        finally:
            span.leave()
        return result

    return traced


@contextlib.contextmanager
def inside(span: ActiveSpan) -> Iterator[None]:
    """`run_in`, for a `with` block."""
    span.in_generator = True
    try:
        if is_wanted(span.spec):
            span.open()
        yield
        span.leave()
    except BaseException as error:
        span.leave(error)
        raise
    finally:
        span.leave()


def _manager(function: Function, spec: Spec, name: str, code: str) -> Function:
    @contextlib.contextmanager
    def traced() -> Iterator[object]:
        with inside(ActiveSpan(spec, name, code)), function() as value:
            yield value

    return traced


def _async_manager(function: Function, spec: Spec, name: str, code: str) -> Function:
    @contextlib.asynccontextmanager
    async def traced() -> AsyncIterator[object]:
        with inside(ActiveSpan(spec, name, code)):
            async with function() as value:
                yield value

    return traced


_MANAGERS = (_manager, _async_manager)
_RESULTS: dict[type, _Maker] = {
    types.CoroutineType: _coroutine,
    types.GeneratorType: _generator,
    types.AsyncGeneratorType: _async_generator,
    **{type(make(list, Spec(None), "", "")()): make for make in _MANAGERS},
}
