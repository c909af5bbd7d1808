"""Numbers the collectives of each process group, through the hooks that groups have from torch 2.14 on."""

from __future__ import annotations

import atexit
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry.util.types import AttributeValue

from otel_gpu._compat import process_groups
from otel_gpu._compat.dynamo import keep_dynamo_out
from otel_gpu._instrumentation.base import intercept
from otel_gpu._model import names, values
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Function, Patches

if TYPE_CHECKING:
    from torch import Tensor
    from torch._C._distributed_c10d import PostHookArgs, PreHookArgs
    from torch.distributed import ProcessGroup

_HOOK_ID = 4317
# By the start of the hook's name for them, which has variants such as ALLGATHER_BASE.
_OPERATIONS = {
    "ALLGATHER": "all_gather",
    "ALLREDUCE": "all_reduce",
    "ALLTOALL": "all_to_all",
    "REDUCE_SCATTER": "reduce_scatter",
    **{
        name: name.lower() for name in ("BARRIER", "BROADCAST", "GATHER", "RECV", "REDUCE", "SCATTER", "SEND")
    },
}


class Collective(NamedTuple):
    operation: str
    #: What its wait has too: the group, its ranks, the sequence number and the peer.
    identity: dict[str, AttributeValue]
    payload: dict[str, AttributeValue]
    is_async: bool
    on_device: bool
    results: list[Tensor]


def describe_payload(tensors: Sequence[Any]) -> dict[str, AttributeValue]:
    """Their size and the first one's type, unless one of them is no dense tensor."""
    if not tensors or not all(values.is_tensor(each) and not each.is_sparse for each in tensors):
        return {}
    size = sum(each.numel() * each.element_size() for each in tensors)
    return {names.PAYLOAD_BYTES: size, names.DTYPE: str(tensors[0].dtype).removeprefix("torch.")}


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as `0-3,8`."""
    runs = itertools.groupby(enumerate(sorted(ranks)), key=lambda item: item[1] - item[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in spans)


def can_be_hooked() -> bool:
    return hasattr(sys.modules["torch"].distributed.ProcessGroup, "register_pre_hook")


class _Group:
    """An exception from a hook fails the collective, so only the program's own may leave one."""

    def __init__(self, group: ProcessGroup, groups: Groups) -> None:
        self._group = weakref.ref(group)  # it holds our hooks, where the collector can't see them
        self._groups = groups
        #: By operation and peer for sends and receives, and under None for all the others.
        self._counts: dict[tuple[str, int] | None, int] = {}
        self._issuing: dict[int, tuple[tuple[str, int] | None, int]] = {}
        self._receives_from_anyone = False

    @cached_property
    def _ranks(self) -> list[int]:
        """They are not known yet when the group is registered."""
        try:
            return list(sys.modules["torch"].distributed.get_process_group_ranks(self._group()))
        except (KeyError, ValueError):  # it has been destroyed
            return []

    @cached_property
    def _identity(self) -> dict[str, AttributeValue]:
        if (group := self._group()) is None or not self._ranks:
            return {}
        return {names.GROUP: str(group.group_name), names.GROUP_RANKS: format_ranks(self._ranks)}

    @cached_property
    def _is_nccl(self) -> bool:
        backends = process_groups.backends(group) if (group := self._group()) is not None else ()
        return any(process_groups.is_nccl(backend) for _, backend in backends)

    def before(self, args: PreHookArgs) -> None:
        try:
            kind = args.name.name
            if operation := next(
                (name for start, name in _OPERATIONS.items() if kind.startswith(start)), None
            ):
                self._groups.on_issuing(self._describe(operation, args))
        except Exception:
            own_failure()

    def _describe(self, operation: str, args: PreHookArgs) -> Collective:
        identity, inputs, outputs = dict(self._identity), args.input_tensors, args.output_tensors
        counter = None
        if operation in ("send", "recv"):
            counter = operation, args.root
            if 0 <= args.root < len(self._ranks):
                identity[names.PEER] = self._ranks[args.root]
            else:  # it is not known whose count this one belongs to
                self._receives_from_anyone = True
        if not (operation == "recv" and self._receives_from_anyone):
            identity[names.SEQUENCE] = sequence = self._counts.get(counter, 0) + 1
            self._issuing[args.op_id] = counter, sequence
        payload = () if operation == "barrier" else outputs if operation in ("recv", "scatter") else inputs
        tensors = () if operation == "barrier" else inputs or outputs
        # gloo takes CUDA tensors too, and holds the host for them.
        on_device = self._is_nccl
        if tensors and not tensors[0].is_cuda:
            on_device = not tensors[0].is_cpu
        # On the host a blocking call only starts here too, and its caller waits afterwards.
        is_async = args.async_op or not on_device
        return Collective(
            operation, identity, describe_payload(payload), is_async, on_device, outputs or inputs
        )

    def after(self, args: PostHookArgs) -> None:
        try:
            self._issued(args)
        except BaseException:
            self._issued(args)
            raise

    def _issued(self, args: PostHookArgs) -> None:
        """A collective that the backend refuses does not get here, and takes no number. It can be repeated."""
        try:
            if (numbered := self._issuing.get(args.op_id)) is not None:
                self._counts[numbered[0]] = numbered[1]
                del self._issuing[args.op_id]
            self._groups.on_issued()
        except Exception:
            own_failure()


class Groups:
    """Calls `on_issuing` before, and `on_issued` after, any collective is handed to its backend."""

    def __init__(self, on_issuing: Callable[[Collective], None], on_issued: Callable[[], None]) -> None:
        self.on_issuing, self.on_issued = on_issuing, on_issued
        self._hooked: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
        #: Whether every group has the hooks.
        self.complete = False
        self._installed = False

    def install(self, patches: Patches) -> None:
        if not can_be_hooked():
            return
        # C++ frees a group that was never destroyed after Python has ended, and would crash on our hooks then.
        atexit.register(self.remove)
        self._installed = True
        keep_dynamo_out(_Group.before, _Group.after)
        module, name = place = process_groups.REGISTER_GROUP
        self.complete = process_groups.find(place, "new process groups are not traced in full") is not None
        intercept(patches, sys.modules[module], name, self._registering)
        for group in process_groups.existing():
            self._hook(group)

    def _registering(self, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        try:
            self._hook(args[1])
        except Exception:
            own_failure()
        return original(*args, **kwargs)

    def _hook(self, group: ProcessGroup) -> None:
        if self._installed and group not in self._hooked:
            self._hooked.add(group)
            hooks = _Group(group, self)
            group.register_pre_hook(_HOOK_ID, hooks.before)
            group.register_post_hook(_HOOK_ID, hooks.after)

    def remove(self) -> None:
        self._installed = self.complete = False
        for group in list(self._hooked):
            group.unregister_pre_hook(_HOOK_ID)
            group.unregister_post_hook(_HOOK_ID)
        self._hooked.clear()
        atexit.unregister(self.remove)
