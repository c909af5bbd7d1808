"""One rank of a small job whose last rank is slow, or hangs."""

from __future__ import annotations

import functools
import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import otel_gpu
from otel_gpu._cli._checks.work import Products

_STEPS = 16
_HEALTHY_MS, _SLOW_MS = 30, 150
_HANG_TIMEOUT = timedelta(seconds=15)


def train(backend: str, job: str, folder: Path) -> None:
    """`job` is ddp, fsdp2 or hang. Under NCCL the delay is GPU work, of which the host sees nothing."""
    if job == "hang":
        import resource  # NCCL runs only on Linux

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the watchdog aborts the process
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    ms = _SLOW_MS if rank == size - 1 and job != "hang" else _HEALTHY_MS
    if backend == "nccl":
        torch.cuda.set_device(rank)
        device, delay = "cuda", functools.partial(Products().queue, ms)
    else:
        device, delay = "cpu", functools.partial(time.sleep, ms / 1e3)
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=size)
    layers = [torch.nn.Linear(256, 256, device=device) for _ in range(3)]
    layers[0].register_forward_pre_hook(lambda module, args: delay())
    model: torch.nn.Module = torch.nn.Sequential(*layers)
    inputs = torch.ones(32, 256, device=device)
    if job == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for module in (*layers, model):
            fully_shard(module)
    else:
        dist.barrier()  # the short timeout must not cover a rank's start
        group = dist.new_group(timeout=_HANG_TIMEOUT) if job == "hang" else None
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def one_step() -> None:
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    for _ in range(2):  # NCCL connects, and DDP rebuilds its buckets
        one_step()
    otel_gpu.configure(service_name="verify")
    otel_gpu.instrument(model, optimizer)
    for number in range(_STEPS):
        if (job, rank, number) == ("hang", size - 1, 3):
            time.sleep(3600)
        with otel_gpu.step():
            one_step()
    otel_gpu.flush(10)
    dist.destroy_process_group()
