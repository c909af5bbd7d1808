"""Trains under each kind of parallelism, untraced and then with the hooks of `otel-gpu run`. Rank 0 is slow."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import otel_gpu
from otel_gpu._entry import automatic
from otel_gpu._instrumentation.torch.autosteps import finder

dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
delay = 0.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        time.sleep(delay)
        return self.down(self.up(x).relu())


class Loss(Block):
    def forward(self, x):
        return super().forward(x).square().mean()


def plain(model):
    def run(x):
        loss = model(x)
        loss.backward()
        return [loss]

    return model, run


def ddp():
    return plain(nn.parallel.DistributedDataParallel(Loss()))


def compressed():
    model = nn.parallel.DistributedDataParallel(Loss())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return plain(model)


def fsdp2():
    return plain(fully_shard(Loss(), mesh=mesh))


def tensor_parallel():
    return plain(parallelize_module(Loss(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}))


def pipeline():
    model = Block()
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_fn=nn.MSELoss())

    def run(x):
        losses = []
        schedule.step(target=x, losses=losses) if rank else schedule.step(x)
        return losses

    return model, run


def train(layout):
    global delay
    torch.manual_seed(0)
    model, run = layout()
    optimizer, results = torch.optim.Adam(model.parameters()), []
    for number in range(3):
        delay = 0.5 * (rank == 0 and number == 2 and finder.finds_steps)
        optimizer.zero_grad()
        dist.barrier()
        results += [*run(torch.randn(4, 4)), *(p.grad for p in model.parameters())]
        optimizer.step()
    return [getattr(each, "to_local", each.clone)() for each in results]


for layout in (ddp, compressed, fsdp2, tensor_parallel, pipeline):
    expected = train(layout)
    os.environ["OTEL_GPU_TRACE_DIR"] = layout.__name__
    otel_gpu.configure()
    automatic.install()
    assert all(torch.equal(a, b) for a, b in zip(train(layout), expected, strict=True)), layout
    automatic.uninstall()
    otel_gpu.shutdown()
dist.destroy_process_group()
