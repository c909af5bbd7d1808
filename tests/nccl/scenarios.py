"""Runs several of `job.py`'s jobs in one set of processes, then some single calls. A span marks the start of each.

Each rank writes what it saw to `seen-RANK.json`.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager, barrier

import otel_gpu
from otel_gpu._compat import flight_recorder, process_groups
from otel_gpu._cuda import discovery
from otel_gpu._cuda.devices import devices
from otel_gpu._instrumentation.torch import folding
from otel_gpu._util.background import call_within
from tests import cudasim
from tests.nccl import job
from tests.support import gpu, nccl

rank, seen = int(os.environ["RANK"]), {}


def begin(name):
    torch.cuda.synchronize()
    gc.collect()
    with otel_gpu.span("scenario", attributes={"name": name}):
        pass


def train(arguments):
    """`folded` folds all but a step's first collectives, and `untimed` leaves the GPU unmeasured, as under ROCm."""
    layout, *words = arguments.split()
    folding.MAX_COLLECTIVES = 3 if "folded" in words else 100
    measured = dict(devices)
    if "untimed" in words:
        otel_gpu.flush(60)
        discovery.torch = None
        devices.clear()
    begin(arguments)
    job.train(layout, job.words_for(rank, ["steps=8", *set(words) - {"folded", "untimed"}]))
    discovery.torch = torch
    devices.update(measured)


def single_calls():
    begin("barrier")
    barrier(device_ids=[rank])

    begin("coalesced")
    with _coalescing_manager():
        for size in (3, 5):
            dist.all_reduce(torch.zeros(size, device="cuda"))

    begin("side streams")
    copies, first, second = (torch.cuda.Stream() for _ in range(3))
    for wait in (torch.cuda.current_stream().wait_stream, lambda _: torch.cuda.synchronize()):
        with otel_gpu.step(name="sides"):
            with torch.cuda.stream(first):
                dist.all_reduce(torch.zeros(1, device="cuda"))
            second.wait_stream(first)
            torch.cuda.current_stream().wait_stream(copies)
            wait(second)
            torch.cuda.current_stream().wait_stream(first)

    begin("recorder")
    if rank:
        dist.all_reduce(torch.zeros(1, device="cuda"))
        while True:  # until the watchdog has seen the earlier ones end
            pending = call_within(60, "recorder", lambda: flight_recorder.oldest_pending(ask_driver=True))
            if pending is None or time.time_ns() - pending.created_ns > 10**9:
                break
        seen["pending"] = pending and pending[1:3]
    nccl.host_barrier()
    if not rank:
        dist.all_reduce(torch.zeros(1, device="cuda"))
    seen["timeout"] = process_groups.nccl_timeouts()["0"]
    seen["contexts"] = None if cudasim.has_real_gpu() else cudasim.contexts()


torch.cuda.set_device(rank)
gpu.start(rank)
dist.init_process_group("nccl")
for arguments in sys.argv[1:]:
    train(arguments)
single_calls()
Path(f"seen-{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
