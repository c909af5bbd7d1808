"""The private names of `torch.distributed` through which collectives are followed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from otel_gpu._compat import falls_back, torch_names, warn_missing
from otel_gpu._util.patching import Function

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

#: Where a function is: its module and its name.
Place = tuple[str, str]

_C10D = "torch.distributed.distributed_c10d"
FUNCTIONAL = "torch.distributed._functional_collectives"
#: Every new group is passed to it, after its name.
REGISTER_GROUP: Place = _C10D, "_register_process_group"
#: DDP sends its buffers through it, at the start of forward.
BROADCAST_BUFFERS: Place = "torch.distributed", "_broadcast_coalesced"
#: DTensor and the functional collectives wait in it.
WAIT_TENSOR: Place = FUNCTIONAL, "wait_tensor"


def find(place: Place, consequence: str) -> Function | None:
    try:
        function: Function = getattr(sys.modules[place[0]], place[1])
    except (KeyError, AttributeError):
        warn_missing(consequence)
        return None
    return function


@falls_back((), "process groups that exist already are not traced in full")
def existing() -> tuple[ProcessGroup, ...]:
    world = sys.modules[_C10D]._world
    return tuple(group for group in world.pg_names if not isinstance(group, int))


@falls_back((), "the back ends of process groups and their timeouts are unknown")
def backends(*groups: ProcessGroup) -> tuple[tuple[str, Any], ...]:
    """Those of these groups, or else of all, each with its group's name."""
    if not groups and torch_names.process_group() is None:
        return ()
    each = groups or existing()
    return tuple((one.group_name, one._get_backend(kind)) for one in each for kind in one._device_types)


@falls_back(dict[str, float](), "a stall may be reported only after NCCL's timeout")
def nccl_timeouts() -> dict[str, float]:
    """By group: the seconds after which an unfinished collective makes the watchdog end the process."""
    return {name: each.options._timeout.total_seconds() for name, each in backends() if is_nccl(each)}


def is_nccl(backend: Any) -> bool:
    return bool(backend.name().startswith("nccl"))


@falls_back(False, "the bytes of coalesced collectives count twice")
def is_coalescing() -> bool:
    """Whether calls are only being gathered, to be issued as one."""
    return bool(sys.modules[_C10D]._world.pg_coalesce_state)
