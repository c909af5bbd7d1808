"""The loss, the learning rate and the number of tokens, for a script that records nothing itself."""

from __future__ import annotations

import inspect
import numbers
import sys
from collections import UserDict
from typing import TYPE_CHECKING

from otel_gpu._model import values
from otel_gpu._training import record, steps
from otel_gpu._util.patching import Args, Function, Kwargs

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

LOSS, LEARNING_RATE, TOKENS = "backward_loss", "lr", "tokens"
_IDS = "input_ids"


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


def note_loss(step: steps.Step, roots: list[Tensor], gradients: object) -> None:
    """A backward pass that is given gradients, as a pipeline's earlier stages are, starts from no loss."""
    given = gradients if isinstance(gradients, list | tuple) else [gradients]
    if len(roots) == 1 and all(each is None for each in given) and (loss := _readable(roots[0])) is not None:
        record.add(step, step.recorded.automatic, {LOSS: [loss]})


def note_learning_rate(step: steps.Step, optimizer: Optimizer) -> None:
    if LEARNING_RATE in step.recorded.automatic or not getattr(optimizer, "param_groups", None):
        return
    rate = optimizer.param_groups[0].get("lr")
    if isinstance(rate, numbers.Real):
        record.add(step, step.recorded.automatic, {LEARNING_RATE: [float(rate)]})
    elif isinstance(rate, sys.modules["torch"].Tensor) and (rate := _readable(rate)) is not None:
        record.add(step, step.recorded.automatic, {LEARNING_RATE: [rate]})


def note_tokens(step: steps.Step, module: Module, args: Args, kwargs: Kwargs) -> None:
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
        step.recorded.totals[TOKENS] = step.recorded.totals.get(TOKENS, 0) + ids.numel()  # type: ignore[union-attr]


def _takes_ids_first(forward: Function) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and code.co_varnames[: code.co_argcount][1:2] == (_IDS,)
