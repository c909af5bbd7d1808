"""A span for an optimizer's step. `step` is wrapped, since an exception skips the second of a pair of hooks."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opentelemetry import trace

from otel_gpu._compat import torch_names
from otel_gpu._compat.dynamo import keep_dynamo_out
from otel_gpu._core import active, context, past
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import RUN, OfTorch, intercept, requested
from otel_gpu._instrumentation.torch import common, scalars
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.thread_state import thread
from otel_gpu._model import names
from otel_gpu._training import launch, steps
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches, is_wrapped, unwrapped

if TYPE_CHECKING:
    from torch.optim import Optimizer

#: Those that `instrument` was asked for, by id.
chosen: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
#: Those whose last step was given a closure that ran no backward pass, as under Lightning's manual optimization.
_with_idle_closure: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


class _Update:
    """One call of `step`. A closure's forward and backward are not the optimizer's time, so where there is one,
    the span opens when its first call has ended or, if that can't be seen, its first backward pass."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._span: ActiveSpan | None = None
        self._awaits_closure = self._ended = False
        self._device: int | None = None

    def begin(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Gives the arguments to pass on."""
        optimizer, self._began_ns, self._around = self._optimizer, monotonic_ns(), active.current()
        try:
            groups = getattr(optimizer, "param_groups", None)
            self._device = common.device_of(groups[0]["params"]) if groups else None
            given = [*args, *kwargs.values()]
            if len(given) == 1 and callable(given[0]) and _only_calls_closure(optimizer):
                self._awaits_closure, traced = True, functools.partial(self._call_closure, given[0])
                return (traced,) * len(args), dict.fromkeys(kwargs, traced)
            if any(map(callable, given)):
                thread.after_backward = self._after_backward
                self._awaits_closure = _with_idle_closure.get(id(optimizer)) is None
                _with_idle_closure[id(optimizer)] = optimizer
        except Exception:
            own_failure()
        if not self._awaits_closure:
            self._open()
        return args, kwargs

    def _call_closure(self, closure: Function) -> object:
        result = run_in(self._closure_span(), closure, (), {})
        if self._span is None:
            self._open()
        return result

    def _closure_span(self) -> ActiveSpan:
        try:
            finder.before_closure(self._device)
        except Exception:
            own_failure()
        spec = Spec(None, device=self._device, context=common.choose_parent(), role=names.CLOSURE_ROLE)
        return ActiveSpan(spec, names.CLOSURE_SPAN)

    def _after_backward(self) -> None:
        _with_idle_closure.pop(id(self._optimizer), None)
        if self._span is None:
            self._open()

    def _open(self) -> None:
        try:
            self._note_step()
            parent = common.choose_parent()
            if thread.after_backward and self._awaits_closure:  # a block inside the closure may be open now
                around = self._around or steps.enclosing()
                parent = None if around is None else around.as_parent()
            span = self._span = ActiveSpan(
                Spec(None, device=self._device, context=parent, role=names.OPTIMIZER_ROLE),
                names.OPTIMIZER_SPAN,
            )
            if active.is_wanted(span.spec):
                span.open()
        except Exception:
            own_failure()

    def _note_step(self) -> None:
        # A GradScaler calls a fused optimizer even to skip, and tells it so through this tensor.
        note_update(self._optimizer, getattr(self._optimizer, "found_inf", None))

    def end(self, error: BaseException | None) -> None:
        """It can be repeated."""
        if self._span is not None:
            self._span.leave(error)
        try:
            if error is not None:
                finder.after_failure(error)
            elif not self._ended:
                self._ended = True
                if self._span is None:
                    self._export_whole_call()
                finder.after_update(id(self._optimizer))
        except Exception:
            own_failure()

    def _export_whole_call(self) -> None:
        """No backward pass came. This once, the span has the host's time alone."""
        self._note_step()
        if active.is_wanted(Spec(None)):
            parent = active.current() or steps.current()
            span = past.describe(names.OPTIMIZER_SPAN, names.OPTIMIZER_ROLE, self._began_ns, monotonic_ns())
            past.export(span, parent.handle if parent else trace.get_current_span(context.read()))


def note_update(optimizer: Optimizer, overflow: object) -> None:
    thread.updater = id(optimizer)
    if thread.graph is not None:
        thread.graph.updaters.append(id(optimizer))
        return
    finder.before_update()
    if (step := steps.current()) is not None:
        scalars.note_update(step, optimizer)
        scalars.note_overflow(step, overflow)


def _only_calls_closure(optimizer: Optimizer) -> bool:
    """Whether nothing but torch's own code gets the closure, so that nothing can tell if a wrapper takes its place."""
    steps_seen = (type(optimizer).step, vars(optimizer).get("step", type(optimizer).step))
    return not torch_names.has_step_hooks(optimizer) and all(map(_is_torchs_own, steps_seen))


def _is_torchs_own(function: Any) -> bool:
    """With all the wrappers around it, but ours."""
    function = unwrapped(function)
    module = getattr(function, "__globals__", {}).get("__name__", "")
    if not module.startswith(("torch.optim.", "torch.utils._contextlib", "torch._dynamo.")):
        return False
    return not hasattr(function, "__wrapped__") or _is_torchs_own(function.__wrapped__)


def _is_traced(optimizer: Optimizer) -> bool:
    # A step inside another is a base class's, or that of an optimizer that the outer one wraps.
    wanted = not thread.in_optimizer and (RUN in requested or id(optimizer) in chosen)
    return wanted and not torch_names.is_tracing()


def is_watched(optimizer: Optimizer) -> bool:
    """Whether a call of its `step` would be seen."""
    return _is_traced(optimizer) and is_wrapped(getattr(type(optimizer), "step", None))


def _step(bound: weakref.ref[Optimizer] | None, original: Function, args: Args, kwargs: Kwargs) -> object:
    optimizer = bound() if bound is not None else args[0] if args else None
    if optimizer is None or not _is_traced(optimizer):
        return original(*args, **kwargs)
    update = _Update(optimizer)
    try:
        thread.in_optimizer = True
        own = args[:1] if bound is None else ()
        args, kwargs = update.begin(args[len(own) :], kwargs)
        result = original(*own, *args, **kwargs)
        thread.in_optimizer, thread.after_backward = False, None
        update.end(None)
    except BaseException as error:
        thread.in_optimizer, thread.after_backward = False, None
        update.end(error)
        raise
    return result


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


class Optimizers(OfTorch):
    name = "optimizers"
    summary = "wraps Optimizer.__init__, and step of each optimizer in use"

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        keep_dynamo_out(_step, and_callees=False)
        keep_dynamo_out(_is_traced, _Update.__init__, _Update.begin, _Update.end, _Update._open)
        keep_dynamo_out(_Update._closure_span)
        keep_dynamo_out(_Update._call_closure, and_callees=False)
        for name in ("__init__", "__setstate__"):  # an optimizer that is unpickled is not initialized
            intercept(patches, torch.optim.Optimizer, name, self._made)
        for optimizer in list(chosen.values()):
            self.trace(optimizer)
        # The level has risen in the middle of a run. torch marks the classes that have been used.
        used = {kind for kind in _with_subclasses(torch.optim.Optimizer) if hasattr(kind.step, "hooked")}  # type: ignore[attr-defined]
        if used and RUN in requested:
            for each in gc.get_referrers(*used):
                if type(each) in used:
                    self._found(each)

    def _made(self, original: Function, args: Args, kwargs: Kwargs) -> object:
        result = original(*args, **kwargs)
        try:
            if RUN in requested:
                self._found(args[0])
        except Exception:
            own_failure()
        return result

    def _found(self, optimizer: Optimizer) -> None:
        self.trace(optimizer)
        finder.optimizer_made(optimizer)

    def trace(self, optimizer: Optimizer) -> None:
        if (patches := self.patches) is None:
            return
        if not is_wrapped(type(optimizer).step):
            intercept(patches, type(optimizer), "step", functools.partial(_step, None), compiles=True)
        if "step" in vars(optimizer):  # a scheduler's, which calls the class's as it was then
            around = functools.partial(_step, weakref.ref(optimizer))
            intercept(patches, optimizer, "step", around, compiles=True)
        scalars.forget_optimizers()
        launch.ask()


optimizers = Optimizers()
