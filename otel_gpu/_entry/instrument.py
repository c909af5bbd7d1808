"""`otel_gpu.instrument`: chooses the modules, optimizers and libraries' objects that get spans."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from otel_gpu._config import state
from otel_gpu._core import components
from otel_gpu._instrumentation import table
from otel_gpu._instrumentation.base import INSTRUMENT
from otel_gpu._instrumentation.libraries.calls import Library, selected
from otel_gpu._instrumentation.torch import fetches, modules, optimizers
from otel_gpu._util.background import Flush
from otel_gpu._util.log import own_failure

if TYPE_CHECKING:
    import torch


class Handle:
    """What `instrument` returns. It keeps nothing of the model's alive."""

    def __init__(self, model: object) -> None:
        self._model = weakref.ref(model)
        self._optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = (
            weakref.WeakValueDictionary()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a model that keeps its handle is not instrumented

    def remove(self) -> None:
        """Ends the tracing of this model and its optimizers. It may be called again."""
        modules.forget(self)
        selected.forget(self)
        for key in list(self._optimizers):
            optimizers.chosen.pop(key, None)
        self._optimizers.clear()
        if self in _handles:
            _handles.remove(self)
            fetches.release()
            table.update() if _handles else table.turn_off(INSTRUMENT)


_handles: list[Handle] = []


class Handles(components.Component):
    def shutdown(self) -> Iterable[Flush]:
        for handle in _handles.copy():
            handle.remove()
        return ()


def instrument(
    model: torch.nn.Module | object,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    depth: int = 1,
    name: str | None = None,
) -> Handle:
    """Traces a model or a pipeline, until `remove()` is called on what it returns.

    A module gets spans for forward, backward, the optimizer's step, data loading and collectives. The calls
    of transformers, diffusers and sentence-transformers, such as `generate()`, get spans of their own.
    A second call for the same model replaces the first, and returns the same handle.

    Args:
        model: A module, or a pipeline of transformers or diffusers. Give the outermost wrapper, such as DDP or
            the result of `torch.compile`.
        optimizer: One, or several.
        depth: How many levels of submodules get spans. `ModuleList` and `ModuleDict` are no level. Inside
            `generate()` and `encode()`, modules get spans only with a depth above 1.
        name: Tells this model's spans from another's: `forward unet`, and `forward unet.mid_block` under it.
    """
    import torch

    known = tuple(kind for each in table.TABLE if isinstance(each, Library) for kind in each.known_classes())
    if not isinstance(model, (torch.nn.Module, *known)):
        raise TypeError(
            f"model must be a torch.nn.Module, or a pipeline of transformers or diffusers, not {type(model).__name__}"
        )
    if not isinstance(model, torch.nn.Module) and (optimizer is not None or depth != 1):
        raise TypeError("a pipeline takes no optimizer and no depth: give those with one of its models")
    if isinstance(depth, bool) or not isinstance(depth, int) or depth < 0:
        raise ValueError(f"depth must be a whole number, 0 or more, not {depth!r}")
    if name is not None and (not isinstance(name, str) or not name):
        raise TypeError(f"name must be a string that is not empty, not {name!r}")
    given = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    given = [getattr(each, "optimizer", each) for each in given]  # Accelerate's and Lightning's wrappers
    if wrong := [each for each in given if not isinstance(each, torch.optim.Optimizer)]:
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(wrong[0]).__name__}")

    inner = modules.unwrapped(model) if isinstance(model, torch.nn.Module) else model
    _handles[:] = [each for each in _handles if each._model() is not None]
    if (handle := next((each for each in _handles if each._model() is inner), None)) is None:
        _handles.append(handle := Handle(inner))
    try:
        things: Iterable[object] = [model]
        if isinstance(model, torch.nn.Module):
            modules.forget(handle)
            modules.choose(model, depth, name, handle)
            things = [each for each in model.modules() if isinstance(each, known)]  # PEFT's wrappers hold one
        for thing in things:
            selected.add(thing, name, depth > 1, handle)
        if not components.prepared:
            state.read_settings()
        table.turn_on(INSTRUMENT)
        for each in given:
            if id(each) not in optimizers.chosen:
                optimizers.chosen[id(each)] = handle._optimizers[id(each)] = each
                optimizers.optimizers.trace(each)
    except Exception:
        own_failure()
    return handle
