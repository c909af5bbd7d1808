"""A span for each checkpoint that is saved or loaded."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import threading
import traceback
from types import FunctionType
from typing import Any

from otel_gpu._compat.dynamo import compiling, keep_dynamo_out
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.components import Component
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import run_in
from otel_gpu._model import names
from otel_gpu._util.imports import when_imported
from otel_gpu._util.patching import Function

_SAVE, _LOAD = names.CHECKPOINT_SAVE_SPAN, names.CHECKPOINT_LOAD_SPAN
_FUNCTIONS = {
    "torch.serialization": {"save": _SAVE, "load": _LOAD},
    "torch.distributed.checkpoint.state_dict_saver": dict.fromkeys(
        ("save", "async_save", "save_state_dict"), _SAVE
    ),
    "torch.distributed.checkpoint.state_dict_loader": dict.fromkeys(("load", "load_state_dict"), _LOAD),
    "safetensors.torch": dict.fromkeys(("save", "save_file", "save_model"), _SAVE)
    | dict.fromkeys(("load", "load_file", "load_model"), _LOAD),
}
_SPEC = Spec(None, device="cpu")


class _CheckpointSpan(ActiveSpan):
    _beside_a_step = False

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


def _is_checkpoint(module: str) -> bool:
    """Not so a part of one, a dataset's sample, or torch's own use, as when a tensor is pickled."""
    forwarder = sys._getframe(2)
    callers = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(forwarder)][1:]
    if any(caller == __name__ or caller.startswith("torch.utils.data.") for caller in callers):
        return False
    by_torch = any(caller.startswith("torch.") and caller != "torch.hub" for caller in callers[:1])
    return not (by_torch and module == "torch.serialization")


def _forward(*args: Any, _otel_gpu_target: Function, **kwargs: Any) -> Any:
    return _otel_gpu_target(*args, **kwargs)


def _trace(function: FunctionType, span_name: str) -> None:
    """Changes the function in place, so that every reference to it is traced, and still pickles."""
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    del vars(original)["__wrapped__"]
    module, qualified = function.__module__, f"{function.__module__}.{function.__qualname__}"

    def traced(*args: Any, **kwargs: Any) -> Any:
        if compiling() or not _is_checkpoint(module):
            return original(*args, **kwargs)
        return run_in(_CheckpointSpan(_SPEC, span_name, qualified), original, args, kwargs)

    keep_dynamo_out(_forward, traced)
    vars(function).update(__signature__=inspect.signature(original), __wrapped__=original)
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_otel_gpu_target": traced}
    function.__code__ = _forward.__code__


def _trace_module(name: str) -> None:
    module = importlib.import_module(name)  # already there; this waits if another thread is importing it
    for attribute, span_name in _FUNCTIONS[name].items():
        function = inspect.unwrap(vars(module).get(attribute, id))
        if isinstance(function, FunctionType) and function.__closure__ is None:
            _trace(function, span_name)


@functools.cache
def watch() -> None:
    for name in _FUNCTIONS:
        when_imported(name, functools.partial(_trace_module, name))


class Checkpoints(Component):
    def start(self) -> None:
        watch()
