"""Spans for the backward pass, and for the wait for other ranks' gradients at its end."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from otel_gpu._compat import torch_names
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import OfTorch, intercept
from otel_gpu._instrumentation.torch import common, scalars
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.issued import Communication, Issued, calling_line
from otel_gpu._instrumentation.torch.thread_state import is_inside, thread
from otel_gpu._model import names, values
from otel_gpu._training import steps
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.hooks import RemovableHandle


class _Backward(ActiveSpan):
    """Its `gradient_wait` runs from the last gradient to the end, which is where DDP waits."""

    wait: Communication | None = None
    #: The program's, for the collectives that autograd's thread issues.
    line = ""
    _queued = False

    def __init__(self, device: int | None) -> None:
        spec = Spec(None, device=device, context=common.choose_parent(), role=names.BACKWARD_ROLE)
        super().__init__(spec, names.BACKWARD_SPAN)
        self._hooks: list[RemovableHandle] = []
        #: The last collective in it that has had no wait: DDP's last bucket.
        self.last_collective: Issued | None = None

    def run(self, roots: list[Tensor], original: Function, args: Args, kwargs: Kwargs) -> object:
        if self.entry is None:
            return original(*args, **kwargs)
        try:
            common.backward_passes.append(self)
            self._watch(roots)
            return original(*args, **kwargs)
        finally:
            try:
                self._end()
            except BaseException:  # an interrupt
                self._end()
                raise

    def _watch(self, roots: list[Tensor]) -> None:
        try:
            if (group := torch_names.process_group()) is not None and group.size() > 1:
                self.line = calling_line()
                # Queued first, our callback runs before those in which DDP and FSDP wait.
                for root in roots:
                    if root.grad_fn is not None:
                        self._hooks.append(torch_names.register_first_hook(root, self._queue))
        except Exception:
            own_failure()

    def _queue(self, gradient: Tensor) -> None:
        if not self._queued:
            self._queued = True
            torch_names.after_gradients(self._open_wait)

    def _open_wait(self) -> None:
        try:
            segment = self.gpu.segment
            stream = segment and segment.timed and segment.timed.stream
            identity = self.last_collective.identity if self.last_collective else None
            spec = Spec(None, identity, context=self.as_parent(), stream=stream, role=names.WAIT_ROLE)
            self.wait = Communication(spec, names.GRADIENT_WAIT_SPAN)
            self.wait.collective = self.last_collective
            if active.is_wanted(spec):
                self.wait.open(make_current=False)  # it ends on the caller's thread
        except Exception:
            own_failure()

    def _end(self) -> None:
        if self in common.backward_passes:
            common.backward_passes.remove(self)
        for hook in self._hooks:
            hook.remove()
        if self.wait is not None:
            self.wait.leave()


def _running() -> _Backward | None:
    """The backward pass for which this thread works."""
    latest = common.backward_passes[-1:]
    return latest[0] if latest and isinstance(latest[0], _Backward) and torch_names.in_backward() else None


def line() -> str:
    return span.line if (span := _running()) else ""


def note_started(collective: Issued) -> None:
    if span := _running():
        span.last_collective = collective


def note_waited(collective: Issued) -> None:
    if (span := _running()) and span.last_collective is collective:
        span.last_collective = None


def cover(collective: Issued) -> bool:
    """If `gradient_wait` is open, makes it the wait for this collective, and says so."""
    if (span := _running()) is None or span.wait is None or span.wait.entry is None:
        return False
    span.wait.collective = collective
    span.wait.handle.set_attributes(collective.identity)
    return True


def _around(original: Function, args: Args, kwargs: Kwargs) -> object:
    # Reentrant checkpointing calls backward inside backward.
    if torch_names.in_backward() or thread.in_module == "hidden" or torch_names.is_tracing():
        return original(*args, **kwargs)
    given: Any = args[0] if args else kwargs.get("tensors")
    roots = [
        each for each in (given if isinstance(given, list | tuple) else [given]) if values.is_tensor(each)
    ]
    try:
        gradients = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
        span = _Backward(_before(roots, gradients, args[5] if args[5:] else kwargs.get("inputs")))
        result = run_in(span, span.run, (roots, original, args, kwargs), {})
        finder.after_backward()
        if thread.after_backward is not None:
            thread.after_backward()
    except BaseException as error:
        finder.after_failure(error)
        raise
    return result


def _before(roots: list[Tensor], gradients: object, inputs: object) -> int | None:
    """Gives the device."""
    try:
        device = common.device_of(roots)
        if thread.graph is not None:
            thread.graph.has_backward = True
            return device
        if thread.in_module is None and not is_inside(thread.takeover):
            finder.before_backward(device)
        if (step := steps.current()) is not None:
            scalars.note_backward(step, roots, gradients, inputs)
    except Exception:
        own_failure()
        return None
    return device


class Backward(OfTorch):
    name = "backward"
    summary = "wraps torch.autograd.backward"

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        intercept(patches, torch.autograd, "backward", _around)

    def after_fork(self) -> None:
        common.backward_passes.clear()
