"""`otel_gpu.instrument`: gives a module PyTorch's hooks, and a library's object its integration."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from otel_gpu._evidence import checkpoints
from otel_gpu._hooks import instrument as hooks
from otel_gpu._hooks.modules import unwrapped
from otel_gpu._integrations import libraries
from otel_gpu._integrations.calls import selected

if TYPE_CHECKING:
    import torch


class Instrumentation:
    """What `instrument` returns for an object of one of the libraries."""

    def __init__(self) -> None:
        self._hooks: hooks.Instrumentation | None = None
        self._selected: list[weakref.ref[Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a model that keeps its handle is not instrumented

    def remove(self) -> None:
        """Takes every hook away. It may be called again."""
        if self._hooks is not None:
            self._hooks.remove()
        while self._selected:
            selected.remove(id(self._selected.pop()()))
        libraries.update()


_handles: dict[int, Instrumentation] = {}


def instrument(
    model: torch.nn.Module | object,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    depth: int = 1,
    name: str | None = None,
) -> Instrumentation | hooks.Instrumentation:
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

    checkpoints.watch()  # a resumed run loads one before its first span
    known, module_hooks = libraries.known_classes(), None
    things: list[object]
    if isinstance(model, torch.nn.Module):
        module_hooks = hooks.instrument(model, optimizer, depth=depth, name=name)
        things = [each for each in model.modules() if isinstance(each, known)]  # PEFT's wrappers hold one
        if not things:
            return module_hooks
        model = unwrapped(model)
    elif not isinstance(model, known):
        raise TypeError(
            f"model must be a torch.nn.Module, or a pipeline of transformers or diffusers, not {type(model).__name__}"
        )
    elif optimizer is not None or depth != 1:
        raise TypeError("a pipeline takes no optimizer and no depth: give those with one of its models")
    elif name is not None and (not isinstance(name, str) or not name):
        raise TypeError(f"name must be a string that is not empty, not {name!r}")
    else:
        things = [model]

    if (handle := _handles.get(id(model))) is None:
        handle = _handles[id(model)] = Instrumentation()
        weakref.finalize(model, _handles.pop, id(model), None)
    handle._hooks, handle._selected = module_hooks, [weakref.ref(each) for each in things]
    for each in things:
        selected.add(each, name, depth > 1)
    libraries.update()
    return handle
