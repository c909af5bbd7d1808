"""The loss, the learning rate and the number of tokens, for a script that records nothing itself."""

from __future__ import annotations

import bisect
import inspect
import itertools
import numbers
import sys
import threading
import traceback
import weakref
from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_gpu._compat import torch_names
from otel_gpu._instrumentation.torch.issued import calling_line
from otel_gpu._model import values
from otel_gpu._training import record, steps
from otel_gpu._training.values import LOSS, Part
from otel_gpu._util.patching import Args, Function, Kwargs

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

LEARNING_RATE, LOSS_SCALE, TOKENS = "lr", "loss_scale", "tokens"
_IDS = "input_ids"
_MAX_CALLS = 4096
_MAX_SCALED = 32
_DIVIDING = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


@dataclass
class _Call:
    """A model's call with gradients, and the numbers of the autograd nodes that it made."""

    tokens: int
    first_node: int
    end_node: int | None = None


class _LossName(NamedTuple):
    name: str
    optimizer: weakref.ref[Optimizer]
    parameters: frozenset[int]


class _Thread(threading.local):
    def __init__(self) -> None:
        #: Those that no backward pass has reached yet.
        self.calls: list[_Call] = []
        #: The last losses that a `GradScaler` has scaled, by the number of their autograd node.
        self.scalers: dict[int, weakref.ref[object]] = {}
        #: By the optimizer's id.
        self.loss_names: dict[int, _LossName] = {}


_thread = _Thread()


def _readable(tensor: Tensor) -> Tensor | None:
    """The one number in it, if that can be copied with no wait and no collective."""
    torch = sys.modules["torch"]
    if (placements := getattr(tensor, "placements", None)) is not None:
        if not all(placement.is_replicate() for placement in placements):
            return None
        tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if tensor.numel() != 1 or not tensor.is_floating_point() or not (tensor.is_cpu or tensor.is_cuda):
        return None
    return tensor if type(tensor) is torch.Tensor else tensor.detach().as_subclass(torch.Tensor)


def _read(step: steps.Step, value: Any) -> list[Part]:
    if isinstance(value, numbers.Real):
        return record.read(step, [float(value)])
    return (
        record.read(step, [tensor])
        if values.is_tensor(value) and (tensor := _readable(value)) is not None
        else []
    )


# The loss


def note_scaling(scaler: object, scaled: object) -> None:
    for each in scaled if isinstance(scaled, list | tuple) else [scaled]:
        if (node := getattr(each, "grad_fn", None)) is not None:
            latest = torch_names.node_number(node), weakref.ref(scaler)
            _thread.scalers = dict([*_thread.scalers.items(), latest][-_MAX_SCALED:])


def _last_nodes(root: Tensor) -> Iterator[Any]:
    """Of the last few operations that made it, the nearest first."""
    nodes: list[Any] = [] if root.grad_fn is None else [root.grad_fn]
    for node in itertools.islice(nodes, _MAX_SCALED):
        yield node
        nodes += (each for each, _ in node.next_functions if each is not None)


def _factor(root: Tensor) -> object:
    """That of the scaler whose output the root was made from."""
    for node in _last_nodes(root) if _thread.scalers else ():
        if (held := _thread.scalers.get(torch_names.node_number(node))) is not None:
            return None if (scaler := held()) is None else torch_names.loss_scale(scaler)
    return 1


def _origin(root: Tensor) -> tuple[str, int]:
    """The line, and the id of the nearest weight. The micro-batches of one loss share both."""
    leaves = (getattr(node, "variable", None) for node in _last_nodes(root))
    weight = next((each for each in leaves if isinstance(each, sys.modules["torch"].nn.Parameter)), None)
    return calling_line(), id(weight)


def _is_a_share() -> bool:
    """Whether the pass was started by a library that has divided the loss among the micro-batches."""
    packages = (
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next((each for each in packages if each not in ("otel_gpu", "torch")), "") in _DIVIDING


def note_backward(step: steps.Step, roots: list[Tensor], gradients: object, inputs: object) -> None:
    """One that is given gradients, as a pipeline's earlier stages are, starts from no loss."""
    asked = [inputs] if values.is_tensor(inputs) else inputs if isinstance(inputs, list | tuple) else ()
    if asked and not any(isinstance(each, sys.modules["torch"].nn.Parameter) for each in asked):
        return  # it trains nothing, as in an adversarial attack
    _count_tokens(step, _reached(roots) if _thread.calls[1:] else _thread.calls)
    given = gradients if isinstance(gradients, list | tuple) else [gradients]
    if len(roots) != 1 or any(each is not None for each in given):
        return
    for loss, factor in zip(_read(step, roots[0]), _read(step, _factor(roots[0])), strict=False):
        losses, origin = step.recorded.losses, _origin(roots[0])
        adds_up = any(each.origin == origin for each in losses) and _is_a_share()
        losses.append(Part(loss.value, 1, factor.value, origin, adds_up))


def note_update(step: steps.Step, optimizer: Optimizer) -> None:
    """The losses since the last update are this optimizer's."""
    recorded, found = step.recorded, step.recorded.automatic
    if not (recorded.losses or recorded.last_loss or recorded.totals):  # `autograd.grad` gave the gradients
        _count_tokens(step, _thread.calls)
    losses, recorded.losses = recorded.losses, []
    if not losses and (earlier := found.get(recorded.last_loss)):
        # All backward passes came before all updates.
        losses = [each for each in earlier if each.origin != earlier[0].origin]
        earlier[:] = [each for each in earlier if each.origin == earlier[0].origin]
    if losses:
        recorded.last_loss = _loss_name(optimizer, set(found))
        found.setdefault(recorded.last_loss, []).extend(losses)
    rate = LEARNING_RATE + recorded.last_loss.removeprefix(LOSS)
    if rate not in found and getattr(optimizer, "param_groups", None):
        found[rate] = _read(step, optimizer.param_groups[0].get("lr"))
    _thread.calls = []


def note_scaled_update(step: steps.Step, scaler: object) -> None:
    step.recorded.automatic[LOSS_SCALE] = _read(step, torch_names.loss_scale(scaler))


def note_overflow(step: steps.Step, overflow: object) -> None:
    """`overflow` is a number or a tensor, and not 0 if the update is skipped."""
    step.recorded.overflows += _read(step, overflow)


def forget_optimizers() -> None:
    """A new optimizer may begin a new training, whose loss is the first again."""
    _thread.loss_names = {}


def _loss_name(optimizer: Optimizer, in_step: set[str]) -> str:
    """It keeps the name. One that takes another's parameters over in later steps takes that one's name too."""
    known = _thread.loss_names
    if (own := known.get(id(optimizer))) is None or own.optimizer() is not optimizer:
        groups = getattr(optimizer, "param_groups", ())
        parameters = frozenset(id(each) for group in groups for each in group["params"])
        others = [each for each in known.values() if each.optimizer() is not None]
        taken = in_step | {each.name for each in others if parameters.isdisjoint(each.parameters)}
        names = itertools.chain([LOSS], (f"{LOSS}_{number}" for number in itertools.count(2)))
        name = next(each for each in names if each not in taken)
        own = known[id(optimizer)] = _LossName(name, weakref.ref(optimizer), parameters)
    return own.name


# Tokens


def begin_call(module: Module, args: Args, kwargs: Kwargs) -> None:
    """For an outermost call with gradients. Its tokens count once a backward pass reaches it."""
    ids = kwargs.get(_IDS)
    if ids is None and args:
        # A tokenizer gives a UserDict. The batch's own methods are not called, since they may change it.
        if isinstance(batch := args[0].data if isinstance(args[0], UserDict) else args[0], dict):
            ids = dict.get(batch, _IDS)
        elif (
            values.is_tensor(args[0])
            and not args[0].is_floating_point()
            and _takes_ids_first(inspect.getattr_static(type(module), "forward"))
        ):
            ids = args[0]
    if values.is_tensor(ids):
        del _thread.calls[:-_MAX_CALLS]
        _thread.calls.append(_Call(ids.numel(), torch_names.next_node_number()))  # type: ignore[union-attr]


def end_call() -> None:
    if (calls := _thread.calls) and calls[-1].end_node is None:
        calls[-1].end_node = torch_names.next_node_number()


def _reached(roots: list[Tensor]) -> list[_Call]:
    """The calls whose outputs the roots were computed from. It reads only the part of the graph between the two."""
    calls, seen = _thread.calls, set[object]()
    if not calls[-1].end_node:  # the backward pass is inside the call, or nodes have no numbers
        return calls
    reached: dict[int, _Call] = {}
    nodes: list[Any] = [root.grad_fn for root in roots]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        number = torch_names.node_number(node)
        index = bisect.bisect(calls, number, key=lambda call: call.first_node) - 1
        if index >= 0 and number < (calls[index].end_node or 0):
            reached[index] = calls[index]
        else:
            nodes += (each for each, _ in node.next_functions)
    return list(reached.values())


def _count_tokens(step: steps.Step, trained: list[_Call]) -> None:
    if trained:
        totals, counted = step.recorded.totals, set(map(id, trained))
        totals[TOKENS] = totals.get(TOKENS, 0) + sum(call.tokens for call in trained)
        _thread.calls = [call for call in _thread.calls if id(call) not in counted]


def _takes_ids_first(forward: Function) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and code.co_varnames[: code.co_argcount][1:2] == (_IDS,)
