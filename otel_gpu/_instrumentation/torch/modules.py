"""A span for a module's call.

`Module.__call__` is wrapped, and no module gets a hook. Export, TorchScript, CUDA graphs and fused layers refuse
modules with hooks or treat them differently, and a KeyboardInterrupt skips the second hook of a pair.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_gpu._compat import torch_names
from otel_gpu._compat.dynamo import keep_dynamo_out, quickest_check
from otel_gpu._compat.torch_names import first_parameter
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._instrumentation.base import RUN, OfTorch, intercept, requested
from otel_gpu._instrumentation.torch import common, evaluations, fetches, scalars
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.thread_state import is_inside, thread
from otel_gpu._model import names, values
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

if TYPE_CHECKING:
    from torch.nn import Module

_MAX_ITEMS = 12
_MAX_DEPTH = 3


class Chosen(NamedTuple):
    """A module that `instrument` was asked for."""

    #: It follows the verb in the span's name.
    label: str
    path: str
    #: The handle that `instrument` gave.
    owner: object
    #: Its callback takes the entry out when the module goes.
    module: weakref.ref[Module]


#: By the module's id.
chosen: dict[int, Chosen] = {}


def choose(model: Module, depth: int, name: str | None, owner: object) -> None:
    for module, path in _walk(model, "", depth):
        if id(module) not in chosen:  # another model may share it
            # A callback written in Python could run at exit, when this module's names are gone.
            held = weakref.ref(module, functools.partial(chosen.pop, id(module)))
            chosen[id(module)] = Chosen(".".join(filter(None, (name, path))), path, owner, held)


def forget(owner: object) -> None:
    for key, choice in list(chosen.items()):
        if choice.owner is owner:
            chosen.pop(key, None)


def _walk(module: Module, path: str, depth: int) -> Iterator[tuple[Module, str]]:
    """Each module that gets a span, with its path."""
    nn, inner = sys.modules["torch"].nn, unwrapped(module)
    if not isinstance(inner, nn.ModuleList | nn.ModuleDict):
        yield module, path
        depth -= 1
    elif not path:
        depth = max(depth - 1, 0)
    if depth >= 0 and torch_names.wrapped_module(module, compiled_only=True) is None:
        for name, child in inner.named_children():
            yield from _walk(child, f"{path}.{name}" if path else name, depth)


def taken_over() -> AbstractContextManager[object]:
    """A block in which this thread gets no steps, evaluations or fetches, and `forward` only from `instrument`."""
    return thread.takeover


def quiet() -> AbstractContextManager[object]:
    """A block in which no module gets a span on this thread, not even one of `instrument`'s."""
    return thread.quiet


def unwrapped(module: Module) -> Module:
    """The module inside DDP, FSDP, a checkpoint wrapper or torch.compile."""
    parallel = sys.modules["torch"].nn.parallel
    while True:
        if isinstance(module, (parallel.DistributedDataParallel, parallel.DataParallel)):
            module = module.module
        elif (inner := torch_names.wrapped_module(module)) is not None:
            module = inner
        else:
            return module


def describe(value: object, depth: int = 0) -> str:
    """Shapes and types, never a value. A subclass's own methods are not called."""
    if values.is_tensor(value):
        return values.describe_tensor(value)
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        items = list.__iter__(value) if isinstance(value, list) else tuple.__iter__(value)
        return f"({describe_arguments(items, {}, depth + 1)})"
    if depth < _MAX_DEPTH and isinstance(value, dict):
        return f"{{{describe_arguments((), value, depth + 1)}}}"
    return "None" if value is None else type(value).__name__


def describe_arguments(args: Iterable[object], kwargs: dict[Any, Any], depth: int = 0) -> str:
    named = (
        f"{key}={describe(value, depth)}"
        if isinstance(key, str) and key.isidentifier()
        else describe(value, depth)
        for key, value in dict.items(kwargs)
        if value is not None
    )
    parts = list(
        itertools.islice(itertools.chain((describe(each, depth) for each in args), named), _MAX_ITEMS + 1)
    )
    return ", ".join(parts if len(parts) <= _MAX_ITEMS else [*parts[:-1], "…"])


class _ModuleSpan(ActiveSpan):
    #: The id of the module inside, if this is the span of its compiled wrapper.
    stands_for: int | None = None


def _open(opened: list[_ModuleSpan], module: Module, outer: str | None, args: Args, kwargs: Kwargs) -> None:
    try:
        if _is_hidden(outer):
            thread.in_module = "hidden"
            return
        choice, stands_for, parent = chosen.get(id(module)), None, None
        if choice is None and (inner := torch_names.wrapped_module(module, compiled_only=True)) is not None:
            choice, stands_for = chosen.get(id(inner)), id(inner)
        elif isinstance(above := active.current(), _ModuleSpan) and above.stands_for == id(module):
            return
        in_backward = torch_names.in_backward()
        # A dataset's transforms are modules too.
        is_call = outer is None and not (thread.fetching or is_inside(thread.takeover) or _in_loader_worker())
        is_traced = choice is not None or (is_call and RUN in requested)
        device = common.device_of(first_parameter(module), args, kwargs.values()) if is_traced else None
        if is_call and not in_backward and _is_model(module):
            parent = finder.before_forward(module, unwrapped(module), args, device) if is_traced else None
            if sys.modules["torch"].is_grad_enabled():
                scalars.begin_call(unwrapped(module), args, kwargs)
        if not is_traced:
            return
        kind = type(unwrapped(module)).__name__
        name = (
            f"{'recompute' if in_backward else 'forward'} {kind if choice is None else choice.label}".rstrip()
        )
        parent = parent or common.choose_parent()
        opened.append(
            span := _ModuleSpan(Spec(name, device=device, context=parent, role=names.FORWARD_ROLE), name)
        )
        span.stands_for = choice and stands_for
        if active.is_wanted(span.spec) and span.open() and span.recording:
            path = {names.MODULE_PATH: choice.path} if choice and choice.path else {}
            span.handle.set_attributes(
                {names.MODULE_CLASS: kind, names.INPUTS: describe_arguments(args, kwargs), **path}
            )
    except Exception:
        own_failure()


def _is_hidden(outer: str | None) -> bool:
    """A call that only records a graph, or a replica's, which is part of `DataParallel`'s call."""
    if is_inside(thread.quiet):
        return True
    return torch_names.is_tracing() or (outer is None and torch_names.runs_replica(sys._getframe(4)))


def _in_loader_worker() -> bool:
    return sys.modules["torch"].utils.data.get_worker_info() is not None


def _is_model(module: Module) -> bool:
    """A thread that reads ahead may call modules too, to augment its batches, but those have no parameters."""
    if not thread.role.runs_models and (
        threading.current_thread() is threading.main_thread() or first_parameter(module)
    ):
        fetches.note_loop()
    return thread.role.runs_models


def _device_of_output(output: Any) -> int | None:
    try:
        for kind, items in (tuple, tuple.__iter__), (list, list.__iter__), (dict, dict.values):
            if issubclass(type(output), kind):
                return common.device_of(itertools.islice(items(output), _MAX_ITEMS))
        return common.device_of([output])
    except Exception:  # a tensor's subclass may refuse the question
        own_failure()
        return None


def _close(
    opened: list[_ModuleSpan], outer: str | None, error: BaseException | None, output: object = None
) -> None:
    """It can be repeated."""
    if error is not None and torch_names.is_early_stop(error):
        error = None
    for span in opened:
        # A model that is split over GPUs. Had its output come back, the first one would have waited for it.
        if span.entry and span.spec.device is not None:
            span.gpu.is_elsewhere |= _device_of_output(output) not in (None, span.spec.device)
        span.leave(error)
    if outer is None:
        scalars.end_call()
        if (evaluation := evaluations.thread.evaluation) is not None:
            evaluation.end_call()
        if error is not None:
            finder.after_failure(error)


def _wrap(original: Function) -> Function:
    compiling = quickest_check()

    def call(self: Module, /, *args: Any, **kwargs: Any) -> object:
        # Nearly all calls are of submodules, and end here.
        if compiling() or (thread.in_module and (id(self) not in chosen or thread.in_module == "hidden")):
            return original(self, *args, **kwargs)
        outer = thread.in_module
        opened: list[_ModuleSpan] = []
        try:
            thread.in_module = "traced"
            _open(opened, self, outer, args, kwargs)
            result = original(self, *args, **kwargs)
            thread.in_module = outer
            _close(opened, outer, None, result)
        except BaseException as error:
            thread.in_module = outer
            _close(opened, outer, error)
            raise
        return result

    keep_dynamo_out(call, and_callees=False)
    return call


def _hiding(original: Function, args: Args, kwargs: Kwargs) -> object:
    outer = thread.in_module
    try:
        thread.in_module = "hidden"
        return original(*args, **kwargs)
    finally:
        thread.in_module = outer


class Modules(OfTorch):
    name = "modules"
    summary = "wraps Module.__call__, and the functions that trace, export or graph a module"

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        keep_dynamo_out(_open, _close)
        keep_dynamo_out(patches.wrap(torch.nn.Module, "__call__", _wrap), and_callees=False)
        # These also run the module for real, to warm it up or to check the graph.
        intercept(patches, torch.jit, "trace", _hiding)
        intercept(patches, torch.jit, "trace_module", _hiding)
        intercept(patches, torch.cuda, "make_graphed_callables", _hiding)
        # In older releases a strict export shows in no other way.
        intercept(patches, torch.export, "export", _hiding)
        intercept(patches, torch.export, "export_for_training", _hiding)
