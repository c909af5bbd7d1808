"""Finds the training steps of a program that does not mark them, and tells its evaluation from them."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context

from otel_gpu._compat import torch_names
from otel_gpu._core import active, context
from otel_gpu._core.generators import Turns
from otel_gpu._core.spec import Spec
from otel_gpu._instrumentation.base import RUN, Instrumentation
from otel_gpu._instrumentation.torch import evaluations, fetches
from otel_gpu._instrumentation.torch.thread_state import Role, thread
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._training import steps
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.interrupts import is_interrupt
from otel_gpu._util.patching import Patches

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

_NAME = "step"


class _FoundStep(steps.Step):
    numbered_at_start = False
    calls = 0
    has_backward = False
    stepped_in_backward = False
    #: Whether an optimizer's step is the last thing that happened in it.
    updated = False
    #: Where it ends, unless another optimizer steps next.
    paused_ns = 0
    #: The id of the optimizer after which it was paused, or 0 for those inside backward.
    last_updater: int | None = None
    is_training = True

    def __init__(self) -> None:
        super().__init__(Spec(_NAME, role=names.STEP_ROLE), *steps.take_number(_NAME, None))
        self.turns = Turns(self)

    def leave(self, error: BaseException | None = None) -> None:
        """A block of another library's may have opened inside it, and must stay current."""
        if (entry := self.entry) is not None and trace.get_current_span(context.read()) is not entry.shown:
            entry.stale = True
        super().leave(error)

    def end_time(self) -> int:
        return self.paused_ns or super().end_time()

    def on_finished(self, finished: FinishedSpan) -> None:
        if self.is_training:
            self.span.set_attribute(names.STEP, self.number)
            super().on_finished(finished)


class AutoSteps:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: Until the program marks a step itself.
        self.finds_steps = False
        self._step: _FoundStep | None = None
        #: The thread that opened the last step or, before that, made the optimizer.
        self._loop: Role | None = None
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        #: The id of the optimizer that ends a step, and that of the last one that follows it at once.
        self._first: int | None = None
        self._last: int | None = None
        self._trained: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        #: Called without gradients on a training batch, as a teacher is. The keys are `Evaluation.modules`'.
        self._teachers: weakref.WeakValueDictionary[tuple[int, bool], Module] = weakref.WeakValueDictionary()

    # What the hooks report

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """A program without one does not train. A new one may begin a new training."""
        if id(optimizer) in self._optimizers:  # it loads a state
            return
        self._end_if_paused()
        self._optimizers[id(optimizer)] = optimizer
        self._first = self._last = None
        if self._open_step() is None:
            self._loop = thread.role

    def before_fetch(self) -> None:
        if self.finds_steps:
            self._end_if_paused()
            evaluations.end()
            evaluations.batches.asked = True

    def before_receive(self) -> None:
        """A later stage of a pipeline begins its step by waiting for the stage before."""
        if self.finds_steps and self._loop is thread.role and sys.modules["torch"].is_grad_enabled():
            self._train()

    def before_forward(self, module: Module) -> Context | None:
        """For an outermost call. Gives the parent for its span, if that is an evaluation."""
        if not self.finds_steps:
            if steps.enclosing() is None:
                fetches.release()
            return None
        self._end_if_paused()
        has_batch, evaluation = evaluations.batches.take(), evaluations.thread.evaluation
        if sys.modules["torch"].is_grad_enabled() or torch_names.in_autograd_function():
            self._trained[id(module)] = module
            if evaluation is not None and evaluation.has_batch and not evaluation.end_ns:
                self._learn_teachers(evaluation)
            self._train()
        elif evaluation is not None and evaluation.takes(module):
            return evaluation.begin_call(module)
        elif self._serves_training(module, has_batch):
            self._train()
        elif has_batch or self._loop is thread.role:
            root = None if self._open_step() is None or self._loop is not thread.role else Context()
            evaluation = evaluations.begin(evaluations.Evaluation(root, has_batch, self._loop is thread.role))
            fetches.release(evaluation)
            return evaluation.begin_call(module)
        else:
            evaluations.end()
        return None

    def before_backward(self) -> None:
        if self.finds_steps:
            self._train()
            if (step := self._open_step()) is not None:
                step.has_backward = True

    def after_backward(self) -> None:
        if (step := self._open_step()) is not None and step.stepped_in_backward:
            step.stepped_in_backward = False
            self._may_end(step, 0)

    def before_update(self) -> None:
        """An optimizer steps. Right after another, as with Muon and Adam, it belongs to the same step."""
        if (step := self._open_step()) is not None and step.paused_ns and self._loop is thread.role:
            step.paused_ns = 0
            step.turns.resume()

    def after_update(self, optimizer: Optimizer) -> None:
        if (step := self._open_step()) is None:
            return
        if torch_names.in_backward():
            step.stepped_in_backward = True
            return
        if self._first not in self._optimizers:
            self._first = id(optimizer)
        # GradScaler calls a fused optimizer even to skip. On a GPU, finding that out would mean waiting.
        overflow = getattr(optimizer, "found_inf", None)
        skipped = overflow is not None and overflow.device.type == "cpu" and bool(overflow)
        step.updated = True
        if step.last_updater is not None or (self._first == id(optimizer) and not skipped):
            self._may_end(step, id(optimizer))

    def after_failure(self, error: BaseException) -> None:
        """An exception leaves a hook's span. After an ordinary one, the loop may go on with the same step."""
        if (step := self._open_step()) is not None and self._loop is thread.role and is_interrupt(error):
            self._end(None if step.paused_ns else error)

    def before_explicit_step(self) -> None:
        """The program marks its own steps."""
        if self.finds_steps:
            self.finds_steps = False
            self.end_all()
            steps.count_anew(_NAME)

    def choose_parent(self) -> Context | None:
        """The step, if another library's span has taken it out of the context by ending."""
        step = self._open_step()
        if step is None or step.paused_ns or step.entry is None or self._loop is not thread.role:
            return None
        if (evaluation := evaluations.thread.evaluation) is not None and evaluation.in_call:
            return None
        return step.as_parent() if steps.enclosing() is None else None

    # Deciding

    def _open_step(self) -> _FoundStep | None:
        step = self._step
        return None if step is None or step.end_ns else step

    def _serves_training(self, module: Module, has_batch: bool) -> bool:
        """Whether a call without gradients is part of a step."""
        if self._loop is not thread.role:
            return False
        if (id(module), module.training) in self._teachers:
            return True
        step, is_trained = self._open_step(), id(module) in self._trained
        if module.training:
            return step is not None or not is_trained
        return step is not None and not has_batch and not (is_trained and step.has_backward)

    def _learn_teachers(self, evaluation: evaluations.Evaluation) -> None:
        """Training follows with no fetch between, so the batch was a training batch."""
        for (key, training), module in list(evaluation.modules.items()):
            if training or key not in self._trained:
                self._teachers[key, training] = module

    def _train(self) -> None:
        self._end_if_paused()
        evaluations.end()
        if (step := self._open_step()) is not None and step.calls >= evaluations.MAX_CALLS:
            self._end()
        if (step := self._open_step()) is None and self._loop is not None:
            # Stored before it opens, so that no interrupt can leave it open and unknown.
            step = self._step = _FoundStep()
            self._loop = thread.role
            active.begin(step)
        if step is not None:
            step.calls, step.updated, step.last_updater = step.calls + 1, False, None
        fetches.release(step if self._loop is thread.role else None)

    # Ending

    def _may_end(self, step: _FoundStep, updater: int) -> None:
        if len(self._optimizers) < 2 or updater == self._last or self._loop is not thread.role:
            self._end()
        else:
            step.turns.pause()
            step.paused_ns, step.last_updater = monotonic_ns(), updater

    def _end_if_paused(self) -> None:
        if (step := self._step) is not None and step.paused_ns and self._loop is thread.role:
            self._last = step.last_updater
            self._end()

    def _end(self, error: BaseException | None = None) -> None:
        if (step := self._step) is not None:
            step.leave(error)
            self._step = None

    def end_all(self) -> None:
        evaluations.end_all()
        self._end()

    def wrap_up(self) -> None:
        """A step that has not reached its optimizer is cut short."""
        if (step := self._open_step()) is not None and step.entry is not None and not step.paused_ns:
            ran_to_its_end = not threading.main_thread().is_alive() and not hasattr(sys, "last_value")
            if ran_to_its_end and not step.has_backward:  # predictions after training, with gradients left on
                step.is_training, step.step, step.role = False, None, names.EVALUATION_ROLE
                step.handle.update_name(names.EVALUATION_SPAN)
            elif not (ran_to_its_end and step.updated):
                step.close(unfinished=True)
        self.end_all()


finder = AutoSteps()


class FoundSteps(Instrumentation):
    name = "steps"
    summary = "finds steps and evaluations, from the calls that the next four see"
    entries = (RUN,)

    def install(self, patches: Patches) -> None:
        finder.finds_steps = True
        patches.append(steps.before_explicit_step, finder.before_explicit_step)

    def uninstall(self) -> None:
        finder.end_all()
        finder.reset()

    def wrap_up(self) -> None:
        finder.wrap_up()
