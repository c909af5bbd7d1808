"""A span for each checkpoint that is saved or loaded.

`torch.save` and `torch.load` stay as they are, since programs keep, inspect and patch them. Both do all their work
in a `with` block of one of two inner functions, which are wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, ModuleType

from otel_gpu._compat import torch_names
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import inside, run_in
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation, intercept, when_imported
from otel_gpu._model import names
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

_SAVE = Spec(names.CHECKPOINT_SAVE_SPAN, device="cpu", role=names.SAVE_ROLE)
_LOAD = Spec(names.CHECKPOINT_LOAD_SPAN, device="cpu", role=names.LOAD_ROLE)
_FUNCTIONS = {
    "torch.distributed.checkpoint.state_dict_saver": ("save", "async_save", "save_state_dict"),
    "torch.distributed.checkpoint.state_dict_loader": ("load", "load_state_dict"),
    "safetensors.torch": ("save", "save_file", "save_model", "load", "load_file", "load_model"),
}


class _Checkpoint(ActiveSpan):
    _beside_a_step = False

    def __init__(self, module: str, function: str) -> None:
        spec = _SAVE if "save" in function else _LOAD
        super().__init__(spec, spec.name or "", f"{module}.{function}")

    def open(self, *, make_current: bool = True) -> bool:
        self._beside_a_step = _is_beside_a_step(active.current())
        return super().open(make_current=make_current)

    def end_time(self) -> int:
        if self._beside_a_step or _is_beside_a_step(self.parent):
            self.handle.set_attribute(names.BACKGROUND, True)
        return super().end_time()


def _is_beside_a_step(parent: ActiveSpan | None) -> bool:
    """Whether another thread is training, which this one then does not hold up."""
    if parent is not None or threading.current_thread() is threading.main_thread():
        return False
    return any(span.step is not None for span in active.open_spans())


def _callers(frame: FrameType) -> list[str]:
    """The modules of the frames around it, innermost first."""
    return [str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame)][1:]


def _is_checkpoint(callers: list[str]) -> bool:
    """False for calls nested in another save or load, or made by a DataLoader."""
    nested = any(each == __name__ or each.startswith("torch.utils.data.") for each in callers)
    return not nested and not isinstance(active.current(), _Checkpoint)


def _around_function(module: str, name: str, original: Function, args: Args, kwargs: Kwargs) -> object:
    if not _is_checkpoint(_callers(sys._getframe())):
        return original(*args, **kwargs)
    return run_in(_Checkpoint(module, name), original, args, kwargs)


@contextlib.contextmanager
def _opened(span: ActiveSpan, original: Function, args: Args, kwargs: Kwargs) -> Iterator[object]:
    with inside(span), original(*args, **kwargs) as file:
        yield file


def _around_opener(original: Function, args: Args, kwargs: Kwargs) -> object:
    public = sys._getframe(3)  # past the wrapper and the forwarder
    if public.f_globals.get("__name__") == "torch.serialization" and public.f_code.co_name in (
        "save",
        "load",
    ):
        callers = _callers(public)
        # torch itself calls them too, as when a tensor is pickled.
        by_torch = any(each.startswith("torch.") and each != "torch.hub" for each in callers[:1])
        if not by_torch and _is_checkpoint(callers):
            return _opened(_Checkpoint("torch.serialization", public.f_code.co_name), original, args, kwargs)
    return original(*args, **kwargs)


def _wrap_openers(patches: Patches, torch: ModuleType) -> None:
    for name in torch_names.checkpoint_openers():
        intercept(patches, torch.serialization, name, _around_opener)


def _wrap_functions(patches: Patches, module: ModuleType) -> None:
    for name in _FUNCTIONS[module.__name__]:
        intercept(
            patches, module, name, functools.partial(_around_function, module.__name__, name), everywhere=True
        )


class Checkpoints(Instrumentation):
    name = "checkpoints"
    summary = "wraps the saving and loading of torch, its distributed checkpoints and safetensors"
    entries = EVERY_ENTRY

    def install(self, patches: Patches) -> None:
        when_imported(patches, "torch", functools.partial(_wrap_openers, patches))
        for name in _FUNCTIONS:
            when_imported(patches, name, functools.partial(_wrap_functions, patches))
