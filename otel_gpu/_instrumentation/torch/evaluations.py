"""The `evaluation` span: the module calls that one thread makes for one batch, without gradients."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import TYPE_CHECKING, TypeAlias

from opentelemetry import trace
from opentelemetry.context import Context

from otel_gpu._core import active, context
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._model import names
from otel_gpu._util.clock import monotonic_ns

if TYPE_CHECKING:
    from torch.nn import Module

#: In one step or one evaluation, so that no trace is endless.
MAX_CALLS = 10_000
_IDLE_NS = 250_000_000
#: By id, and by whether it was in training mode.
Modules: TypeAlias = "weakref.WeakValueDictionary[tuple[int, bool], Module]"


class _Batches(threading.local):
    """What this thread has fetched, and has given to no module yet."""

    exhausted = False
    #: Whether the loader has been asked since the last module call.
    asked = False
    _waiting = 0
    _source: weakref.ref[object] | None = None

    def add(self, iterator: object) -> None:
        if self._source is None or self._source() is not iterator:
            self._source, self._waiting = weakref.ref(iterator), 0
        self._waiting += 1
        self.exhausted = False

    def take(self) -> bool:
        """Whether this module call is the first for a batch.

        Accelerate reads one ahead, so its last batch comes after the fetch that found none.
        """
        fresh, self.asked = self.asked and self._waiting > 0, False
        self._waiting = min(self._waiting - fresh, 1)
        return fresh

    def more_may_come(self) -> bool:
        return not self.exhausted and self._source is not None and self._source() is not None


batches = _Batches()


class Evaluation(ActiveSpan):
    """It is known to be over only later, so it ends when its last call did. Between calls it is not current."""

    def __init__(self, parent: Context | None, has_batch: bool, in_training: bool) -> None:
        super().__init__(
            Spec(None, device="cpu", context=parent, role=names.EVALUATION_ROLE), names.EVALUATION_SPAN
        )
        self.has_batch, self._in_training = has_batch, in_training
        self.modules: Modules = weakref.WeakValueDictionary()
        #: Whether its last call left gradients on.
        self.has_gradients = False
        self.in_call = True
        self._calls = 0
        self._last_ns = 0
        self._around = trace.get_current_span(context.read())

    def is_idle(self) -> bool:
        return not self.in_call and monotonic_ns() - self._last_ns > _IDLE_NS

    def takes(self, module: Module) -> bool:
        """Whether a call that follows, with no fetch between, is for the same batch."""
        if self.end_ns or self.is_idle() or self._calls >= MAX_CALLS:
            return False
        if trace.get_current_span(context.read()) is not self._around:
            return False
        if self.has_batch and batches.more_may_come():
            return True
        return self._in_training and (id(module), module.training) not in self.modules

    def begin_call(self, module: Module) -> Context | None:
        """Gives the parent for the call's span."""
        self.modules[id(module), module.training] = module
        self._calls, self.has_gradients = self._calls + 1, sys.modules["torch"].is_grad_enabled()
        if not self.in_call:
            self.in_call = True
            self.resume()
        return self.as_parent() if self.entry else None

    def end_call(self) -> None:
        if self.in_call:
            self.in_call, self._last_ns = False, monotonic_ns()
            self.pause()

    def end_time(self) -> int:
        return monotonic_ns() if self.in_call else self._last_ns


class _Thread(threading.local):
    evaluation: Evaluation | None = None


thread = _Thread()
_unended: dict[Evaluation, None] = {}


def begin(evaluation: Evaluation) -> Evaluation:
    end()
    for other in list(_unended):  # its thread may be gone
        if other.is_idle():
            _end(other)
    thread.evaluation, _unended[evaluation] = evaluation, None
    if active.is_wanted(evaluation.spec):
        evaluation.open(make_current=False)
    return evaluation


def end() -> None:
    """Ends this thread's."""
    if (evaluation := thread.evaluation) is not None:
        _end(evaluation)
        thread.evaluation = None


def end_all() -> None:
    """One whose call is still running is left, to go as unfinished."""
    for evaluation in list(_unended):
        if not evaluation.in_call:
            _end(evaluation)


def _end(evaluation: Evaluation) -> None:
    evaluation.leave()
    _unended.pop(evaluation, None)
