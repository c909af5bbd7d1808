"""What the model libraries' integrations share: patching classes, and which objects' calls are traced.

Only classes are patched, so a copy or a saved file of a model holds nothing of ours.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, NamedTuple

from otel_gpu._compat import torch_names
from otel_gpu._compat.dynamo import in_compiled_region, keep_dynamo_out
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import (
    INSTRUMENT,
    RUN,
    Around,
    Instrumentation,
    intercept,
    requested,
    when_imported,
)
from otel_gpu._instrumentation.torch import common, modules
from otel_gpu._model import names
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure, warn_once
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

#: What stands in the place of the libraries' methods. A thread that has one as its target joins the trace.
methods: weakref.WeakSet[Function] = weakref.WeakSet()


class Call(NamedTuple):
    """A traced call of a library's object, while it runs."""

    owner: object
    #: From `instrument(..., name=)`.
    name: str | None
    #: The names of its owner's models, by their ids.
    parts: Mapping[int, str]
    #: One of its stages is running.
    in_stage: bool = False


class _Thread(threading.local):
    call: Call | None = None


thread = _Thread()


class _Choice(NamedTuple):
    name: str | None = None
    #: `instrument` was asked for more of its layers than it shows by default.
    in_depth: bool = False
    owner: object = None
    thing: weakref.ref[Any] | None = None


class Selection:
    """The objects whose calls are traced: those that were given to `instrument`, or all under `otel-gpu run`."""

    def __init__(self) -> None:
        self.chosen: dict[int, _Choice] = {}

    def add(self, thing: object, name: str | None, in_depth: bool, owner: object) -> None:
        held = weakref.ref(thing, functools.partial(self.chosen.pop, id(thing)))
        self.chosen[id(thing)] = _Choice(name, in_depth, owner, held)

    def forget(self, owner: object) -> None:
        for key, choice in list(self.chosen.items()):
            if choice.owner is owner:
                self.chosen.pop(key, None)

    def __contains__(self, thing: object) -> bool:
        return RUN in requested or id(thing) in self.chosen or thread.call is not None

    def name(self, thing: object) -> str | None:
        return self.chosen.get(id(thing), _Choice()).name

    def in_depth(self, thing: object) -> bool:
        return self.chosen.get(id(thing), _Choice()).in_depth


selected = Selection()


class Seam(NamedTuple):
    """A module of a library. None is imported, or even looked for, before the program imports it."""

    module: str
    #: Its classes whose objects `instrument` takes.
    classes: tuple[str, ...]
    patch: Callable[[Integration, ModuleType], None]


class Library(Instrumentation):
    entries = (INSTRUMENT, RUN)
    seams: tuple[Seam, ...]

    def is_wanted(self) -> bool:
        return RUN in requested or (INSTRUMENT in requested and bool(selected.chosen))

    def install(self, patches: Patches) -> None:
        for seam in self.seams:
            when_imported(patches, seam.module, functools.partial(self._patch, patches, seam))

    def _patch(self, patches: Patches, seam: Seam, module: ModuleType) -> None:
        integration = Integration(self.name)
        patches.on_undo(integration.patches.undo)
        try:
            seam.patch(integration, module)
        except Exception:
            integration.stand_aside()

    def known_classes(self) -> list[type]:
        """Those that are imported."""
        found = (
            getattr(sys.modules.get(seam.module), name, None) for seam in self.seams for name in seam.classes
        )
        return [each for each in found if isinstance(each, type)]


def _outside_compiled_code(around: Around, original: Function, args: Args, kwargs: Kwargs) -> Any:
    return original(*args, **kwargs) if not args or in_compiled_region() else around(original, args, kwargs)


class Integration:
    """The patches of one seam, which end together if the library turns out to have changed."""

    def __init__(self, library: str) -> None:
        self._library = library
        self.patches = Patches()
        keep_dynamo_out(_outside_compiled_code, and_callees=False)

    def stand_aside(self) -> None:
        """Call it while handling the error that showed the library to have changed."""
        reraise_interrupt()
        self.patches.undo()
        error = sys.exc_info()[1]
        warn_once(
            self._library,
            "this version of %s is not one that otel_gpu knows (%s), so its calls get no spans of their own.",
            self._library,
            type(error).__name__,  # its message could hold a prompt
        )

    def method(self, owner: type, name: str, around: Around) -> None:
        """Has calls of a method, which may be inherited, go to `around`. A second time changes nothing."""
        if self.patches.active and _is_plain(inspect.getattr_static(owner, name)):
            intercept(
                self.patches, owner, name, functools.partial(_outside_compiled_code, around), compiles=True
            )
            methods.add(getattr(owner, name))

    def overrides(self, base: type, arounds: Mapping[str, Around]) -> None:
        """Patches these methods wherever the class or a subclass defines them, now or later."""

        def patch(owner: type) -> None:
            for name in arounds.keys() & vars(owner).keys():
                self.method(owner, name, arounds[name])
            subclasses: list[type] = owner.__subclasses__()
            for subclass in subclasses:
                patch(subclass)

        def subclassed(original: Function, args: Args, kwargs: Kwargs) -> None:
            original(*args, **kwargs)
            try:
                patch(args[0])
            except Exception:
                self.stand_aside()

        patch(base)
        intercept(self.patches, base, "__init_subclass__", subclassed)


def _is_plain(method: object) -> bool:
    """Whether it is a function that has done its work when it returns."""
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return inspect.isfunction(method) and not any(test(inspect.unwrap(method)) for test in lazy)


def run(call: Call, span: ActiveSpan, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Runs the function in the span, as the thread's current call."""
    outer = thread.call
    try:
        thread.call = call
        with modules.taken_over():
            return run_in(span, function, args, kwargs)
    finally:
        thread.call = outer


def without_forward_spans(model: object) -> AbstractContextManager[object]:
    return nullcontext() if selected.in_depth(model) else modules.quiet()


def is_running(owner: object) -> bool:
    """Whether we are in a call of that object already, as when an override calls `super()`."""
    return (call := thread.call) is not None and call.owner is owner


def labelled(verb: str, name: str | None) -> str:
    return f"{verb} {name}" if name else verb


def make_span(name: str, model: object = None, attributes: Mapping[str, Any] | None = None) -> ActiveSpan:
    spec = Spec(name, attributes, device=device_of(model), role=names.INFERENCE_ROLE)
    return ActiveSpan(spec, spec.name or name)


def device_of(model: Any) -> int | None:
    is_module = isinstance(model, sys.modules["torch"].nn.Module)
    return common.device_of(torch_names.first_parameter(model)) if is_module else None


def forward_attributes(model: object, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    try:
        return {
            names.MODULE_CLASS: type(model).__name__,
            names.INPUTS: modules.describe_arguments(args, kwargs),
        }
    except Exception:
        own_failure()
        return {}


def model_attributes(model: object, source: object) -> dict[str, Any]:
    """`source` is where the model was loaded from, if anywhere."""
    return {names.MODEL: str(source or type(model).__name__)}
