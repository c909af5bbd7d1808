"""The one way to change another library, and to change it back.

What takes a function's place is a forwarder with that function's own parameters, defaults and attributes, so
that `inspect`, `__code__`, `__wrapped__` and pickling find what they would have found.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from otel_gpu._util import threads

T = TypeVar("T")
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Target:
    """What a forwarder calls. Only the forwarder holds it, so a patched class can be freed."""

    def __init__(self, function: Function, original: Function, held: object) -> None:
        self.function, self.original = function, original
        #: What the owner itself held under that name, if anything.
        self.held = held

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends a script's own class whole. It arrives untraced, and needs nothing of ours."""
        return SimpleNamespace, (), {"function": self.original}


class _Patch(NamedTuple):
    owner: weakref.ref[Any]
    target: weakref.ref[_Target]


class _Unbound(staticmethod):  # type: ignore[type-arg]
    """Takes a built-in function's place. Like that, it does not become a method in a class's body."""

    def __reduce__(self) -> str:
        return self.__func__.__qualname__


class _StandIn(type):
    """The type of what takes a class's place, so that this still serves in `isinstance` and in annotations."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, unwrapped(cls))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, unwrapped(cls))

    def __getattr__(cls, name: str) -> Any:
        return getattr(unwrapped(cls), name)


def _of_the_same_kind(found: object, forwarder: Function) -> object:
    """For a module's attribute."""
    if isinstance(found, type):
        kind = type(_StandIn.__name__, (_StandIn,), {"__call__": staticmethod(forwarder)})
        return kind(
            forwarder.__qualname__, (), {"__module__": forwarder.__module__, "__doc__": found.__doc__}
        )
    return _Unbound(forwarder) if inspect.isbuiltin(found) else forwarder


def _target_of(function: object) -> _Target | None:
    function = type(function).__call__ if isinstance(function, _StandIn) else function
    function = function.__func__ if isinstance(function, classmethod | _Unbound) else function
    if type(function) is FunctionType and function.__code__.co_freevars == ("_otel_gpu",):
        found = function.__closure__[0].cell_contents  # type: ignore[index]
        return found if isinstance(found, _Target) else None
    return None


def is_wrapped(function: object) -> bool:
    """Whether it is a forwarder of ours that is still in force."""
    return (target := _target_of(function)) is not None and target.function is not target.original


def unwrapped(function: Any) -> Any:
    return function if (target := _target_of(function)) is None else target.original


def _takes_anything(*args: Any, **kwargs: Any) -> None: ...


def _forwarder(like: FunctionType, target: _Target) -> FunctionType:
    code = like.__code__
    names, count, named = code.co_varnames, code.co_argcount, code.co_kwonlyargcount
    positional, keywords, rest = [*names[:count]], names[count : count + named], iter(names[count + named :])
    star = [f"*{next(rest)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(rest)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    arguments = [*positional, *star, *(f"{name}={name}" for name in keywords), *stars]
    if code.co_posonlyargcount:
        positional.insert(code.co_posonlyargcount, "/")
    parameters = [*positional, *(star or (["*"] if keywords else [])), *keywords, *stars]
    define, wait = ("async def", "await ") if code.co_flags & inspect.CO_COROUTINE else ("def", "")
    call = f"{wait}_otel_gpu.function({', '.join(arguments)})"
    source = f"def outer(_otel_gpu):\n {define} inner({', '.join(parameters)}): return {call}\n return inner"
    exec(source, scope := dict[str, Any]())
    made: CodeType = scope["outer"](None).__code__
    # `inspect.getsource` opens the same file by this name, but Dynamo does not take it for torch's own, and skip it.
    file = f"{os.sep}.{code.co_filename}" if code.co_filename.startswith(os.sep) else code.co_filename
    made = made.replace(co_name=code.co_name, co_filename=file, co_firstlineno=code.co_firstlineno)
    forwarder = FunctionType(made, like.__globals__, None, like.__defaults__, (CellType(target),))
    forwarder.__kwdefaults__ = like.__kwdefaults__
    return forwarder


def _from_superclass(owner: type, name: str) -> Function:
    def inherited(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, instance), name)(*args, **kwargs)

    return inherited


class Patches:
    """Changes that end together. Make a new one to patch again."""

    def __init__(self) -> None:
        self.active = True
        self._lock = threads.RLock()
        self._wrapped: dict[tuple[int, str], _Patch] = {}
        self._undoings: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> Function | None:
        """Has calls of `owner.name` go to `make(original)`, once. Gives what took its place, if anything did."""
        with self._lock:
            known = self._wrapped.get((id(owner), name))
            found = getattr(owner, name, None)
            if found is None or not self.active or (known and known.owner() is owner):
                return None
            inherited = isinstance(owner, type) and name not in vars(owner)
            on_class = isinstance(owner, type) and getattr(found, "__self__", None) is owner
            if on_class and not inherited:
                found = found.__func__
            original = _from_superclass(owner, name) if inherited else found
            target = _Target(make(original), original, vars(owner).get(name))
            forwarder = self._forwarder(owner, name, found, target, exact=not inherited)
            self._wrapped = {key: each for key, each in self._wrapped.items() if each.owner() is not None}
            self._wrapped[id(owner), name] = _Patch(weakref.ref(owner), weakref.ref(target))
            if isinstance(owner, ModuleType):
                setattr(owner, name, _of_the_same_kind(found, forwarder))
            else:
                setattr(owner, name, classmethod(forwarder) if on_class else forwarder)
            return forwarder

    @staticmethod
    def _forwarder(owner: Any, name: str, found: Function, target: _Target, *, exact: bool) -> Function:
        exact = exact and type(found) is FunctionType
        forwarder: Any = _forwarder(found if exact else _takes_anything, target)  # type: ignore[arg-type]
        functools.update_wrapper(forwarder, found, updated=())
        if exact:
            forwarder.__dict__ = found.__dict__
        else:  # a built-in, or a method whose parameters the next class in line decides
            del forwarder.__wrapped__
            vars(forwarder).update(getattr(found, "__dict__", {}))
            with contextlib.suppress(TypeError, ValueError):
                forwarder.__signature__ = inspect.signature(found)
        # pickle looks a function up by these two.
        if isinstance(owner, type):
            forwarder.__module__, forwarder.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        elif isinstance(owner, ModuleType):
            forwarder.__module__, forwarder.__qualname__ = owner.__name__, name
        return forwarder  # type: ignore[no-any-return]

    def append(self, items: list[T], item: T) -> None:
        """Adds to a list of callbacks."""
        self.on_undo(lambda: items.remove(item) if item in items else None)
        items.append(item)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoings.append(action)

    def undo(self) -> None:
        """A forwarder that another tool has wrapped or kept stays where it is, and calls the original."""
        with self._lock:
            self.active = False
            for (_, name), patch in list(self._wrapped.items()):
                if (owner := patch.owner()) is None or (target := patch.target()) is None:
                    continue
                target.function = target.original
                if _target_of(vars(owner).get(name)) is not target:
                    continue
                if target.held is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, target.held)
            self._wrapped = {}
            while self._undoings:
                self._undoings.pop()()
