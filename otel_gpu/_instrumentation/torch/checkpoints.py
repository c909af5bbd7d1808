"""A span for each checkpoint that is saved or loaded.

Programs keep, inspect, pickle and patch `torch.save` and its like, so those stay as they are. The inner functions
that do their work are wrapped, and the caller's frame tells which public one is running.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, ModuleType

from opentelemetry import trace
from opentelemetry.context import Context

from otel_gpu._compat.dynamo import keep_dynamo_out
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import inside, run_in
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation, intercept, when_imported
from otel_gpu._model import names
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import warn_once
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

_SAVE = Spec(names.CHECKPOINT_SAVE_SPAN, device="cpu", role=names.SAVE_ROLE)
_LOAD = Spec(names.CHECKPOINT_LOAD_SPAN, device="cpu", role=names.LOAD_ROLE)
_DISTRIBUTED = "torch.distributed.checkpoint"
#: By module: the inner functions that give a `with` block around the work, and those that do it themselves.
_SEAMS = {
    "torch.serialization": (("_open_file_like", "_open_zipfile_writer"), ()),
    f"{_DISTRIBUTED}.state_dict_saver": (("_profile",), ()),
    f"{_DISTRIBUTED}.state_dict_loader": (("_profile",), ()),
    "safetensors.torch": (("safe_open",), ("serialize", "serialize_file", "deserialize")),
}
#: safetensors copies the tensors to the host first, in one of these.
_PREPARATIONS = ("_flatten", "_flatten_as_ptr")


class _Thread(threading.local):
    #: When the last preparation began, and the id of its caller's frame.
    prepared = 0, 0


_thread = _Thread()


class _Checkpoint(ActiveSpan):
    def __init__(self, module: str, function: str, began_ns: int = 0) -> None:
        spec = _SAVE if "save" in function else _LOAD
        super().__init__(spec, spec.name or "", f"{module}.{function}")
        self._began_ns, self._beside_a_step = began_ns, _is_beside_a_step(active.current())

    def start_span(self, tracer: trace.Tracer, parent: Context) -> trace.Span:
        self.start_ns = self._began_ns or self.start_ns
        return super().start_span(tracer, parent)

    def end_time(self) -> int:
        if self._beside_a_step or _is_beside_a_step(self.parent):
            self.handle.set_attribute(names.BACKGROUND, True)
        return super().end_time()


def _is_beside_a_step(parent: ActiveSpan | None) -> bool:
    """Whether another thread is training, which this one then does not hold up."""
    if parent is not None or threading.current_thread() is threading.main_thread():
        return False
    return any(span.step is not None for span in active.open_spans())


def _checkpoint(module: str, caller: FrameType) -> _Checkpoint | None:
    """None for calls nested in another save or load, made by a DataLoader, or made inside torch."""
    stack = [
        (str(frame.f_globals.get("__name__")), frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(caller)
    ]
    own = [name for _, name in itertools.takewhile(lambda entry: entry[0] == module, stack)]
    outer = [each for each, _ in stack[len(own) :]]
    if not own or not own[-1].startswith(("save", "load")) or isinstance(active.current(), _Checkpoint):
        return None
    if any(
        each in _SEAMS or each.startswith(("torch.utils.data.", f"{_DISTRIBUTED}.filesystem"))
        for each in outer
    ):
        return None
    if module == "torch.serialization" and any(
        each.startswith("torch.") and each != "torch.hub" for each in outer[:1]
    ):
        return None  # as when a tensor is pickled
    (began_ns, frame_id), _thread.prepared = _thread.prepared, (0, 0)
    return _Checkpoint(module, own[-1], began_ns if frame_id == id(caller) else 0)


def _caller() -> FrameType:
    """Of the function that has been intercepted."""
    return sys._getframe(4)


def _prepare(original: Function, args: Args, kwargs: Kwargs) -> object:
    _thread.prepared = monotonic_ns(), id(_caller())
    return original(*args, **kwargs)


def _call(module: str, original: Function, args: Args, kwargs: Kwargs) -> object:
    span = _checkpoint(module, _caller())
    return original(*args, **kwargs) if span is None else run_in(span, original, args, kwargs)


def _block(module: str, original: Function, args: Args, kwargs: Kwargs) -> object:
    span = _checkpoint(module, _caller())
    return (
        original(*args, **kwargs)
        if span is None
        else contextlib.contextmanager(_within)(span, original, args, kwargs)
    )


def _within(span: ActiveSpan, original: Function, args: Args, kwargs: Kwargs) -> Iterator[object]:
    with inside(span), original(*args, **kwargs) as value:
        yield value


def _wrap_seams(patches: Patches, module: ModuleType) -> None:
    blocks, calls = _SEAMS[module.__name__]
    if not all(hasattr(module, name) for name in (*blocks, *calls)):
        warn_once(
            module, "checkpoints may get no spans: this version of %s is not one we know.", module.__name__
        )
    keep_dynamo_out(_within)
    for around, wrapped in ((_block, blocks), (_call, calls)):
        for name in wrapped:
            intercept(patches, module, name, functools.partial(around, module.__name__))
    for name in _PREPARATIONS:
        intercept(patches, module, name, _prepare)


def _async_save(original: Function, args: Args, kwargs: Kwargs) -> object:
    """It has no inner function for all its work."""
    return run_in(_Checkpoint(f"{_DISTRIBUTED}.state_dict_saver", "async_save"), original, args, kwargs)


class Checkpoints(Instrumentation):
    name = "checkpoints"
    summary = "wraps inner functions of torch.save and load, distributed checkpoints and safetensors"
    entries = EVERY_ENTRY

    def install(self, patches: Patches) -> None:
        for name in _SEAMS:
            when_imported(patches, name, functools.partial(_wrap_seams, patches))
        when_imported(
            patches, _DISTRIBUTED, lambda module: intercept(patches, module, "async_save", _async_save)
        )
