"""PyTorch's own record of collectives, which also has those that no span shows."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import NamedTuple

from otel_gpu._compat import process_groups, warn_missing


class Pending(NamedTuple):
    created_ns: int  # on the wall clock
    operation: str
    group: str
    ranks: list[int]


def oldest_pending(*, ask_driver: bool) -> Pending | None:
    """The first collective that this rank has started and not finished. It takes about 20 ms.

    Up to torch 2.14, NCCL's recorder asks the driver about each entry. So it is read only with `ask_driver`, which
    changes the calling thread's device.
    """
    found = []
    try:
        for record in map(json.loads, _dumps(ask_driver)):
            # A receive is often posted long before it is waited for.
            for entry in record.get("entries", ()):
                if not (entry["is_p2p"] or entry["retired"] or entry["state"] == "completed"):
                    group, operation = entry["process_group"][0], entry["profiling_name"].rpartition(":")[2]
                    ranks = json.loads(record["pg_config"].get(group, {}).get("ranks", "[]"))
                    found.append(Pending(entry["time_created_ns"], operation.strip("_"), group, ranks))
    except (AttributeError, LookupError, TypeError, ValueError):
        warn_missing("a stall report does not name a collective that has no span")
    return min(found, default=None)


def _dumps(ask_driver: bool) -> Iterator[bytes]:
    """Each back end has a recorder of its own."""
    for name in {backend.name() for _, backend in process_groups.backends()}:
        torch = sys.modules["torch"]
        c10d = torch._C._distributed_c10d
        if name == "gloo" and torch.__version__ >= "2.8":
            yield c10d._dump_fr_trace_json(True, True)
        elif name == "nccl" and ask_driver and torch.cuda.is_initialized():
            # From a thread that has chosen no device, the recorder would make a context on GPU 0.
            for index in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
                torch.cuda.set_device(index)
                yield c10d._dump_nccl_trace_json(True, True)
                break
        elif name != "nccl" and name.startswith("nccl"):
            yield c10d._dump_fr_trace_json(True, True, backend=name)
