"""A span for each collective, and for each wait for one.

The functions of `torch.distributed` are wrapped, which covers their wait. The groups' own hooks number them, and
show those that no wrapper sees: DDP's buckets, DTensor's, `isend` and `irecv`.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from opentelemetry.util.types import AttributeValue

from otel_gpu._compat import process_groups, torch_names
from otel_gpu._core import active
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import INSTRUMENT, RUN, Instrumentation, intercept, when_imported
from otel_gpu._instrumentation.torch import backward, common, groups
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.folding import CollectiveSpan
from otel_gpu._instrumentation.torch.holds import Holds
from otel_gpu._instrumentation.torch.issued import Issued, calling_line
from otel_gpu._model import names
from otel_gpu._training import steps
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

if TYPE_CHECKING:
    from torch import Tensor

# Each with the position and the name of what this rank puts in, or for `recv` and `scatter` gets.
# `isend` and `irecv` can't be wrapped: `P2POp` compares them by identity.
_PAYLOADS: dict[str, tuple[int, str] | None] = {
    **dict.fromkeys(
        ("all_reduce", "broadcast", "gather", "recv", "reduce", "scatter", "send"), (0, "tensor")
    ),
    **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), (1, "input_tensor")),
    **dict.fromkeys(("all_to_all_single", "reduce_scatter_single", "reduce_scatter_tensor"), (1, "input")),
    "all_gather": (1, "tensor"),
    "all_to_all": (1, "input_tensor_list"),
    "reduce_scatter": (1, "input_list"),
    **dict.fromkeys(("all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list")),
    **dict.fromkeys(("barrier", "monitored_barrier", "recv_object_list", "send_object_list")),
}
# The methods of a group that give a `Work`.
_METHODS = (
    *("send", "recv", "recv_anysource", "barrier", "broadcast", "gather", "scatter", "reduce"),
    *("allreduce", "allreduce_coalesced", "allgather", "all_gather_single", "alltoall", "alltoall_base"),
    *("all_to_all_single", "reduce_scatter", "reduce_scatter_single"),
)
_MAX_UNWAITED = 4096


class _Thread(threading.local):
    #: The span of the wrapped function that is running.
    wrapped: CollectiveSpan | None = None
    #: The span that a group's first hook has opened, for its second to end.
    issuing: CollectiveSpan | None = None
    #: Gathers the collectives that start, for a caller that is about to get their `Work`.
    started: list[Issued] | None = None


_thread = _Thread()
_by_work: weakref.WeakKeyDictionary[object, Issued] = weakref.WeakKeyDictionary()
_by_address: OrderedDict[int, Issued] = OrderedDict()
_holds = Holds(Patches())


# The groups' hooks


def _on_issuing(collective: groups.Collective) -> None:
    if (
        refused := _thread.issuing
    ) is not None:  # the backend or a signal handler raised before the second hook
        refused.discard()
        _on_issued()
    if (span := _thread.wrapped) is not None:
        if names.GROUP not in span.attributes:
            span.attributes.update(collective.identity)
            _locate(span.collective, collective.on_device)
        return
    attributes = {names.OPERATION: collective.operation, **collective.identity, **collective.payload}
    if collective.is_async:
        attributes[names.ASYNC] = True
    if collective.operation == "recv":
        finder.before_receive()
    span = _thread.issuing = CollectiveSpan(
        collective.operation, attributes, common.device_of(collective.results)
    )
    try:
        if active.is_wanted(span.spec):
            span.open(make_current=False)
        _locate(started := span.collective, collective.on_device)
        if collective.is_async and names.PEER not in collective.identity:
            backward.note_started(started)
        if _thread.started is not None:
            _thread.started.append(started)
        elif collective.is_async:
            _remember(collective.results, started)
    except BaseException as interrupt:
        span.leave(interrupt)
        raise


def _on_issued() -> None:
    if (span := _thread.issuing) is not None:
        span.leave()
        _thread.issuing = None
        _holds.note(span)


def _locate(issued: Issued, on_device: bool) -> None:
    """By the time that it is found stuck, the host has gone on."""
    if on_device:
        issued.on_device, issued.line = True, calling_line() or backward.line()


def _remember(results: list[Tensor], started: Issued) -> None:
    for tensor in results:
        if address := _address(tensor):
            _by_address.pop(address, None)
            _by_address[address] = started
    while len(_by_address) > _MAX_UNWAITED:
        _by_address.popitem(last=False)


def _address(tensor: Tensor) -> int:
    """That of its storage, which its views share; or 0."""
    try:
        return tensor.untyped_storage().data_ptr() if type(tensor) is sys.modules["torch"].Tensor else 0
    except (RuntimeError, NotImplementedError):  # it is sparse, or is being traced
        reraise_interrupt()
        return 0


hooks = groups.Groups(_on_issuing, _on_issued)


# The wrappers


def _run(span: CollectiveSpan, original: Function, args: Args, kwargs: Kwargs) -> object:
    try:
        _thread.wrapped = span
        result = run_in(span, original, args, kwargs)
    finally:
        _thread.wrapped = None
    try:
        _holds.note(span)
    except Exception:
        own_failure()
    return result


def _around_function(
    operation: str, payload: tuple[int, str] | None, original: Function, args: Args, kwargs: Kwargs
) -> object:
    if _thread.wrapped is not None or (hooks.complete and process_groups.is_coalescing()):
        return original(*args, **kwargs)
    attributes: dict[str, AttributeValue] = {names.OPERATION: operation}
    try:
        tensors: Sequence[object] = ()
        if payload is not None:
            value = args[payload[0]] if payload[0] < len(args) else kwargs.get(payload[1])
            attributes |= groups.describe_payload(
                tensors := value if isinstance(value, list | tuple) else [value]
            )
        if operation.startswith("recv"):
            finder.before_receive()
        span = CollectiveSpan(operation, attributes, common.device_of(tensors))
    except Exception:
        own_failure()
        span = None
    if span is None:
        return original(*args, **kwargs)

    def call() -> object:
        result = original(*args, **kwargs)
        if isinstance(result, sys.modules["torch"].distributed.Work):
            attributes[names.ASYNC], _by_work[result] = True, span.collective
            backward.note_started(span.collective)  # a communication hook starts DDP's buckets this way
        elif type(result) is int and result >= 0:  # a receive gives the sender
            attributes[names.PEER] = result
        return result

    return _run(span, call, (), {})


def _around_start(original: Function, args: Args, kwargs: Kwargs) -> object:
    """Ties the `Work` that a call gives, or each of a batch's, to the collective that it stands for."""
    if _thread.wrapped is not None:
        return original(*args, **kwargs)
    outer, started = _thread.started, list[Issued]()
    try:
        _thread.started = started
        result = original(*args, **kwargs)
    except BaseException as error:
        if _thread.issuing is not None:
            _thread.issuing.leave(error)
        raise
    finally:
        _thread.started = outer
    if outer is not None:
        outer.extend(started)
    works = result if isinstance(result, list) else [] if result is None else [result]
    if len(works) != len(started):  # NCCL gives one for a whole batch, which its receives hold up
        started = sorted(started, key=lambda each: each.attributes[names.OPERATION] != "recv")[:1] * len(
            works
        )
    _by_work.update(zip(works, started, strict=False))
    return result


def _wait(started: Issued, original: Function, args: Args, kwargs: Kwargs) -> object:
    backward.note_waited(started)
    return _run(CollectiveSpan.wait_for(started), original, args, kwargs)


def _around_work_wait(original: Function, args: Args, kwargs: Kwargs) -> object:
    if _thread.wrapped is not None:
        return original(*args, **kwargs)
    return _wait(_by_work.get(args[0]) or Issued({}), original, args, kwargs)


def _around_tensor_wait(original: Function, args: Args, kwargs: Kwargs) -> object:
    given = args[0] if args else next(iter(kwargs.values()), None)
    tensors = given if isinstance(given, list | tuple) else [given]
    addresses = [address for each in tensors if (address := _address(each))]  # type: ignore[arg-type]
    found = [started for address in addresses if (started := _by_address.pop(address, None))]
    if not hooks.complete and addresses:
        found = [Issued({})]
    if not found or _thread.wrapped is not None:  # a tensor is often waited for again
        return original(*args, **kwargs)
    return _wait(found[0], original, args, kwargs)


def _wrap_tensor_waits(patches: Patches, module: ModuleType) -> None:
    if process_groups.find(process_groups.WAIT_TENSOR, "waits for DTensor's collectives are not traced"):
        name = process_groups.WAIT_TENSOR[1]
        for each in (name, f"{name}s"):
            intercept(patches, module, each, _around_tensor_wait)


def _wrap(patches: Patches, torch: ModuleType) -> None:
    distributed = torch.distributed
    if not distributed.is_available():
        return
    for name, payload in _PAYLOADS.items():
        intercept(patches, distributed, name, functools.partial(_around_function, name, payload))
    if process_groups.find(process_groups.BROADCAST_BUFFERS, "the wait for DDP's buffers is not traced"):
        around = functools.partial(_around_function, "broadcast", (1, "tensors"))
        intercept(patches, distributed, process_groups.BROADCAST_BUFFERS[1], around)
    intercept(patches, distributed.Work, "wait", _around_work_wait)
    when_imported(patches, process_groups.FUNCTIONAL, functools.partial(_wrap_tensor_waits, patches))
    hooks.install(patches)
    if groups.can_be_hooked():
        intercept(patches, distributed, "batch_isend_irecv", _around_start)
        for name in _METHODS:
            intercept(patches, distributed.ProcessGroup, name, _around_start)


def _mark_if_untraced(step: steps.Step) -> None:
    if not hooks.complete and (group := torch_names.process_group()) is not None and group.size() > 1:
        step.handle.set_attribute(names.UNTRACED_COLLECTIVES, True)


class Collectives(Instrumentation):
    name = "collectives"
    summary = "wraps torch.distributed's collectives and waits, and hooks its process groups"
    entries = (INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        global _holds
        _holds = Holds(patches)
        patches.append(steps.after_opening, _mark_if_untraced)
        when_imported(patches, "torch", functools.partial(_wrap, patches))

    def uninstall(self) -> None:
        hooks.remove()
