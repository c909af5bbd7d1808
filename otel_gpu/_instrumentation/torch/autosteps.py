"""Finds the training steps of a program that does not mark them, and tells its evaluation from them."""

from __future__ import annotations

import functools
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
from otel_gpu._instrumentation.torch import evaluations, fetches, iterations
from otel_gpu._instrumentation.torch.thread_state import Role, thread
from otel_gpu._model import names, values
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._training import steps
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.interrupts import is_interrupt
from otel_gpu._util.patching import Args, Patches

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
    #: Where the program was at the last update, or at a fetch since, if it has several optimizers.
    place: iterations.Place = ()

    def __init__(self, subject: int, device: int | None) -> None:
        spec = Spec(_NAME, device=device, role=names.STEP_ROLE)
        super().__init__(spec, steps.take_number(_NAME, None, subject))
        self.turns = Turns(self)
        #: The ids of the optimizers that have stepped in it. 0 stands for all that step inside backward.
        self.updaters: set[int] = set()
        #: The ids of the models that were called in it.
        self.subjects = {subject}
        self.first_place: iterations.Place = ()

    def wait(self) -> None:
        """Its iteration may be over. If not, it goes on timing the same stream: two streams' times do not add up."""
        if (segment := self.gpu.segment if self.entry else None) is not None and segment.timed is not None:
            self.spec.stream = segment.timed.stream
        self.turns.pause()
        self.paused_ns = monotonic_ns()

    def go_on(self) -> None:
        if self.paused_ns:
            self.paused_ns = 0
            self.turns.resume()

    def rename_if_untrained(self) -> bool:
        """Predictions that were made with gradients left on are no step."""
        if untrained := not (self.has_backward or self.updaters):
            self.step, self.role = None, names.EVALUATION_ROLE
            self.handle.update_name(names.EVALUATION_SPAN)
        return untrained

    def leave(self, error: BaseException | None = None) -> None:
        """A block of another library's may have opened inside it, and must stay current."""
        if (entry := self.entry) is not None and trace.get_current_span(context.read()) is not entry.shown:
            entry.stale = True
        super().leave(error)

    def end_time(self) -> int:
        return self.paused_ns or super().end_time()

    def on_finished(self, finished: FinishedSpan) -> None:
        if self.step is not None:
            self.span.set_attribute(names.STEP, self.number)
            super().on_finished(finished)


class _Loop(threading.local):
    step: _FoundStep | None = None
    #: The id of the last model that it called with gradients. A backward pass on it is then its own loop's.
    subject = 0
    device: int | None = None  # that model's
    has_updated = False

    def __init__(self) -> None:
        #: The places of updates after which an iteration went on, although every optimizer had stepped.
        self.goes_on_after: set[iterations.Place] = set()


class AutoSteps:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: Until the program marks a step itself.
        self.finds_steps = False
        self._loop = _Loop()
        self._steps: dict[_FoundStep, None] = {}
        self._has_had_optimizer = False
        #: By id, each with the thread that last stepped it or, before that, made it.
        self._optimizers: dict[int, tuple[weakref.ref[Optimizer], Role]] = {}
        #: By id, and by whether they were in training mode: those that were called with gradients, and those that
        #: were called without on a training batch, as a teacher is.
        self._trained: evaluations.Modules = weakref.WeakValueDictionary()
        self._teachers: evaluations.Modules = weakref.WeakValueDictionary()

    # What the hooks report

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """A program without one does not train. A new one may begin a new training."""
        if id(optimizer) in self._optimizers:  # it loads a state
            return
        if (step := self._own_step()) is not None and (
            step.paused_ns or (step.has_backward and self._loop.has_updated)
        ):
            self._end(step)
        held = weakref.ref(optimizer, functools.partial(self._optimizers.pop, id(optimizer)))
        self._optimizers[id(optimizer)], self._has_had_optimizer = (held, thread.role), True

    def before_fetch(self) -> None:
        if self._is_on():
            self._pass_by()
            evaluations.end()
            evaluations.batches.asked = True

    def before_receive(self) -> None:
        """A later stage of a pipeline begins its step by waiting for the stage before."""
        if self._is_on() and self._trains_here() and sys.modules["torch"].is_grad_enabled():
            self._train()

    def before_forward(self, module: Module, inner: Module, args: Args, device: int | None) -> Context | None:
        """For an outermost call of `inner`, or of a wrapper such as DDP. Gives the evaluation that it is in, if any."""
        if not self._is_on():
            if steps.enclosing() is None:
                fetches.release()
            return None
        has_batch, evaluation = evaluations.batches.take(), evaluations.thread.evaluation
        is_trained = self._is_trained_call(module, args)
        is_taken = not is_trained and evaluation is not None and evaluation.takes(module)
        if not (has_batch or is_taken or self._own_step()) and self._is_metric(module):
            return None
        if is_trained:
            self._trained[id(module), module.training], self._loop.subject = module, id(module)
            self._loop.device = device
            self._trained[id(inner), module.training] = inner  # one rank may evaluate it without the wrapper
            if evaluation is not None and evaluation.has_batch and not evaluation.end_ns:
                self._learn_teachers(evaluation)
            self._train(id(module), device)
            return None
        self._pass_by()
        if evaluation is not None and is_taken:
            return evaluation.begin_call(module)
        trains_here = self._trains_here()
        if trains_here and self._serves_training(module, has_batch):
            self._train(id(module), device if self._loop.device is None else self._loop.device)
        elif has_batch or trains_here:
            parent = self._parent_of_evaluation()
            evaluation = evaluations.begin(evaluations.Evaluation(parent, has_batch, trains_here))
            fetches.release(evaluation)
            return evaluation.begin_call(module)
        else:
            evaluations.end()
        return None

    def before_closure(self, device: int | None) -> None:
        if self._is_on():
            self._train(0, device)

    def before_backward(self, device: int | None) -> None:
        if not self._is_on():
            return
        if (evaluation := evaluations.thread.evaluation) is not None and evaluation.has_gradients:
            self._trained.update(evaluation.modules)  # they are trained in eval mode
        # Threads that share out one model's batch, and leave the update to another, serve one step.
        loop, served = self._loop, self._served_step()
        shares = served is not None and loop.subject in served.subjects and not loop.has_updated
        self._train(0, device, own_loop=bool(loop.subject) and not shares)
        if (step := self._served_step()) is not None:
            step.has_backward = True

    def after_backward(self) -> None:
        if (step := self._served_step()) is not None and step.stepped_in_backward:
            step.stepped_in_backward = False
            self._updated(step, 0)

    def before_update(self) -> None:
        """An optimizer steps. Right after another, as with Muon and Adam, it belongs to the same step."""
        if (step := self._own_step()) is not None and self._is_on():
            step.go_on()

    def after_update(self, updater: int) -> None:
        """`updater` is the optimizer's id. A `GradScaler` may have skipped the update."""
        if not self._is_on():
            return
        if (step := self._own_step() or self._running_step()) is None:
            self._learn_place_to_wait()
        elif torch_names.in_backward():
            step.stepped_in_backward = True
        else:
            if step is self._loop.step and (known := self._optimizers.get(updater)) is not None:
                self._optimizers[updater] = known[0], thread.role
            self._updated(step, updater)

    def after_failure(self, error: BaseException) -> None:
        """An exception leaves a hook's span. After an ordinary one, the loop may go on with the same step."""
        if (step := self._own_step()) is not None and is_interrupt(error):
            self._end(step, None if step.paused_ns else error)

    def before_explicit_step(self) -> None:
        """The program marks its own steps."""
        if self.finds_steps:
            self.finds_steps = False
            self.end_all()
            steps.count_anew(_NAME)

    def choose_parent(self) -> Context | None:
        """The step, if another library's span has taken it out of the context by ending, or another thread has it."""
        step = self._own_step() or (self._running_step() if thread.in_optimizer else None)
        if step is None or step.paused_ns or step.entry is None:
            return None
        if (evaluation := evaluations.thread.evaluation) is not None and evaluation.in_call:
            return None
        return step.as_parent() if steps.enclosing() is None else None

    # Deciding

    def _is_on(self) -> bool:
        """What a CUDA graph captures happens only when it is replayed."""
        return self.finds_steps and steps.thread.captured is None

    def _own_step(self) -> _FoundStep | None:
        step = self._loop.step
        return None if step is None or step.end_ns else step

    def _served_step(self) -> _FoundStep | None:
        """This thread's or, on one that works for another's loop as autograd's does, the latest that runs."""
        if (step := self._own_step()) is not None or self._trains_here():
            return step
        return self._running_step()

    def _running_step(self) -> _FoundStep | None:
        return next((step for step in reversed([*self._steps]) if not (step.end_ns or step.paused_ns)), None)

    def _trains_here(self) -> bool:
        here = thread.role
        return self._own_step() is not None or any(role is here for _, role in [*self._optimizers.values()])

    def _place(self) -> iterations.Place:
        """With one optimizer, each update ends a step, wherever it is."""
        return iterations.place() if len(self._optimizers) > 1 else ()

    def _is_trained_call(self, module: Module, args: Args) -> bool:
        """False too for a validation that left gradients on: the model has been trained, and is now in eval mode."""
        if not (sys.modules["torch"].is_grad_enabled() or torch_names.in_autograd_function()):
            return False
        if module.training or (id(module), False) in self._trained or (id(module), True) not in self._trained:
            return True
        return any(values.is_tensor(each) and each.requires_grad for each in args)

    def _is_metric(self, module: Module) -> bool:
        """For a call between steps. One of a module with no weights belongs to the last iteration, and begins none."""
        return self._loop.has_updated and not torch_names.first_parameter(module)

    def _parent_of_evaluation(self) -> Context | None:
        """It has a trace of its own, unless it interrupts a step, as after the odd batches at an epoch's end."""
        if (step := self._own_step()) is None:
            return None
        if step.paused_ns or not step.has_backward or step.calls >= evaluations.MAX_CALLS:
            return Context()
        step.calls += 1
        return self.choose_parent()

    def _serves_training(self, module: Module, has_batch: bool) -> bool:
        """Whether a call without gradients is part of a step."""
        if (id(module), module.training) in self._teachers:
            return True
        step = self._own_step()
        step = None if step is None or step.paused_ns else step
        if module.training:
            return step is not None or not self._was_trained(id(module))
        return (
            step is not None and not has_batch and not (self._was_trained(id(module)) and step.has_backward)
        )

    def _was_trained(self, key: int) -> bool:
        return (key, True) in self._trained or (key, False) in self._trained

    def _learn_teachers(self, evaluation: evaluations.Evaluation) -> None:
        """Training follows with no fetch between, so the batch was a training batch."""
        for (key, training), module in list(evaluation.modules.items()):
            if training or not self._was_trained(key):
                self._teachers[key, training] = module

    def _pass_by(self) -> None:
        """For a fetch or a call without gradients, which may show that the loop has jumped back."""
        if (step := self._loop.step) is not None and step.place:
            at = self._place()
            step.place = at if iterations.follows(step.place, at) else ()
            if step.paused_ns and not step.place:
                self._end(step)

    def _goes_on(self, step: _FoundStep, at: iterations.Place, subject: int) -> bool:
        """After an update, where the program trains again: further down, or with the next model of a list."""
        is_next_model = subject and at == step.first_place and subject not in step.subjects
        return iterations.follows(step.place, at) or bool(at and is_next_model)

    def _learn_place_to_wait(self) -> None:
        """The last step has ended, but this is still its iteration."""
        if (step := self._loop.step) is not None and iterations.follows(step.place, self._place()):
            self._loop.goes_on_after.add(step.place)

    def _train(self, subject: int = 0, device: int | None = None, own_loop: bool = False) -> None:
        evaluations.end()
        step = self._own_step()
        at = self._place() if step is None or step.paused_ns else ()
        if step is None:
            self._learn_place_to_wait()
        elif step.calls >= evaluations.MAX_CALLS:
            step.rename_if_untrained()
            self._end(step)
        elif step.paused_ns and not self._goes_on(step, at, subject):
            self._end(step)
        if self._own_step() is None and self._has_had_optimizer and (own_loop or not self._served_step()):
            # Stored before it opens, so that no interrupt can leave it open and unknown.
            step = self._loop.step = _FoundStep(subject or self._loop.subject, device)
            self._steps[step], step.first_place = None, at
            active.begin(step)
        if (step := self._own_step()) is not None:
            step.go_on()
            step.calls, step.updated, step.place = step.calls + 1, False, ()
            step.subjects.add(subject)
        fetches.release(step)

    # Ending

    def _updated(self, step: _FoundStep, updater: int) -> None:
        loop = self._loop
        step.updated = loop.has_updated = True
        step.updaters.add(updater)
        step.place = self._place()
        may_go_on = len(step.updaters) < len(self._optimizers) or step.place in loop.goes_on_after
        if may_go_on and step is loop.step:
            step.wait()
        else:
            self._end(step)

    def _end(self, step: _FoundStep, error: BaseException | None = None) -> None:
        step.leave(error)
        step.end_ns = step.end_ns or monotonic_ns()  # it never opened: at level `off`, or for an interrupt
        self._steps.pop(step, None)

    def end_all(self) -> None:
        evaluations.end_all()
        for step in [*self._steps]:
            self._end(step)

    def wrap_up(self) -> None:
        """A step that has not reached its optimizer is cut short."""
        ran_to_its_end = not threading.main_thread().is_alive() and not hasattr(sys, "last_value")
        for step in [*self._steps]:
            is_open = step.entry is not None and not (step.end_ns or step.paused_ns)
            if is_open and not (ran_to_its_end and (step.updated or step.rename_if_untrained())):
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
