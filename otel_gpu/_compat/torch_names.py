"""PyTorch's private names for modules, autograd and data loading."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from otel_gpu._compat import falls_back, warn_missing
from otel_gpu._util.interrupts import reraise_interrupt

if TYPE_CHECKING:
    from torch import Tensor
    from torch._C._distributed_c10d import Store
    from torch.distributed import ProcessGroup
    from torch.nn import Module
    from torch.utils.hooks import RemovableHandle

_C10D = "torch.distributed.distributed_c10d"
_COMPILED = "_orig_mod"
#: Under these, FSDP, activation checkpointing and torch.compile keep the module that they wrap.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", _COMPILED)


def process_group() -> ProcessGroup | None:
    """The default process group, if there is one. Every span asks, and the public way takes much longer."""
    try:
        return sys.modules[_C10D]._world.default_pg  # type: ignore[no-any-return]
    except KeyError:
        return None
    except AttributeError:
        if hasattr(sys.modules[_C10D], "new_group"):  # else it is still being imported
            warn_missing("ranks are known only from the launcher's variables")
        return None


@falls_back(None, "each rank's steps get traces of their own")
def default_store() -> Store | None:
    return sys.modules[_C10D]._get_default_store()  # type: ignore[no-any-return]


@falls_back(None, "data loading is not traced")
def loader_iterator_class() -> type | None:
    return sys.modules["torch"].utils.data.dataloader._BaseDataLoaderIter  # type: ignore[no-any-return]


@falls_back(False, "what runs inside backward may be misnamed")
def in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


@falls_back(False, "reentrant checkpointing may be taken for evaluation")
def in_autograd_function() -> bool:
    """Inside an `autograd.Function`'s forward, as under reentrant checkpointing, gradients only seem to be off."""
    torch = sys.modules["torch"]
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@falls_back(False, "exporting a model may add spans")
def is_tracing() -> bool:
    """Whether this thread runs modules only to record a graph, as `torch.export` and `torch.jit.trace` do."""
    core = sys.modules["torch"]._C
    keys = core._TorchDispatchModeKey
    return bool(
        core._is_tracing() or core._get_dispatch_mode(keys.FAKE) or core._get_dispatch_mode(keys.PROXY)
    )


@falls_back(None, "there are no `gradient_wait` spans")
def after_gradients(callback: Callable[[], None]) -> None:
    """From inside backward: runs it once all gradients are computed, before callbacks that are queued later."""
    sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(callback)


def register_first_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """As `tensor.register_hook`, but it runs before the hooks that are there."""
    handle: RemovableHandle = tensor.register_hook(hook)  # type: ignore[no-untyped-call]
    try:
        hooks = tensor._backward_hooks or {}
    except AttributeError:
        warn_missing("`gradient_wait` may open late")
        return handle
    # Autograd reads the plain dictionary underneath, whose order `move_to_end` does not change.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


@falls_back(0, "tokens of calls that were not trained on may be counted")
def next_node_number() -> int:
    """Autograd numbers each thread's nodes in the order in which they are made."""
    return int(sys.modules["torch"]._C._autograd._get_sequence_nr())


@falls_back(0, "tokens of calls that were not trained on may be counted")
def node_number(node: Any) -> int:
    return int(node._sequence_nr())


@falls_back(None, "losses under a GradScaler are not recorded")
def loss_scale(scaler: Any) -> Tensor | None:
    """As `get_scale()`, which would wait for the GPU."""
    return scaler._get_scale_async()  # type: ignore[no-any-return]


@falls_back(True, "closures get no spans")
def has_step_hooks(optimizer: Any) -> bool:
    """They are given the arguments of `step`."""
    shared = sys.modules["torch.optim.optimizer"]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or shared._global_optimizer_pre_hooks or shared._global_optimizer_post_hooks)


def is_early_stop(error: BaseException) -> bool:
    """Activation checkpointing ends a recomputation by raising."""
    return type(error).__name__ == "_StopRecomputationError"


@falls_back(None, "spans may name a wrapper in place of the model")
def wrapped_module(module: Module, *, compiled_only: bool = False) -> Module | None:
    """What this module wraps, if it is one of PyTorch's wrappers."""
    children = module._modules
    for name in (_COMPILED,) if compiled_only else _WRAPPED:
        if name in children:
            return children[name]
    return None


def first_parameter(module: Module) -> list[object]:
    """It or nothing, with no call of a subclass's own method."""
    try:
        return list(itertools.islice(sys.modules["torch"].nn.Module.parameters(module), 1))
    except TypeError:  # torch can't list those of a module that has no hash
        reraise_interrupt()
        return []


def runs_replica(caller: FrameType) -> bool:
    """Whether this frame is `DataParallel`'s, on one of the threads that it starts."""
    return caller.f_globals.get("__name__") == "torch.nn.parallel.parallel_apply"
