"""One rank of a scorecard's job: a training script whose work is sleeps, on the host or on the simulated GPU.

    planted.py CASE.json

It trains with the case's fault. Then it stops tracing and trains without, so that rank 0 can write what the fault cost.
"""

import gc
import io
import json
import os
import random
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import otel_gpu

gc.freeze()  # a collection would copy what the launcher has imported
os.setsid()  # as under torchrun, so that the kernel schedules each rank by itself
WIDTH, LAYERS, HEALTHY_STEPS, LATE_STEPS, PERIOD = 12, 2, 7, 7, 4
case = SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text()))
rank, on_gpu = int(os.environ.get("RANK", 0)), case.backend == "nccl"
device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
noise = random.Random(case.seed + rank)
fault, step, pace = case.fault, 0, 1.0


def extra_ms(kind):
    """What the fault adds to this rank's step."""
    return case.extra_ms * (fault == kind and (not case.ranks or rank in case.ranks))


def work(ms):
    ms *= pace * noise.lognormvariate(0, case.noise)
    torch.cuda._sleep(int(ms * 1e6)) if on_gpu else time.sleep(ms / 1000)


def pause(ms):
    if ms:
        time.sleep(ms / 1000)


class Busy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        work(case.step_ms / 3 / LAYERS / case.chunks)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        work(case.step_ms * 2 / 3 / LAYERS / case.chunks)
        return gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return Busy.apply(self.down(self.up(x)))


class Samples(torch.utils.data.Dataset):
    """Each is a batch, with a length."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pause(extra_ms("loader"))
        lengths = [4, 4, 8, 32] if fault == "lengths" else [12]
        return torch.ones(noise.choice(lengths), WIDTH)


class Checkpoint:
    def __reduce__(self):
        pause(PERIOD * extra_ms("checkpoint"))
        return int, ()


def reward():
    pause(extra_ms("user_code"))


def groups(rows):
    """The group of this rank, among those of these ranks."""
    return next(group for group, row in [(dist.new_group(row), row) for row in rows] if rank in row)


def plain(x):
    output = model(x)
    reward()
    output.backward(torch.ones_like(output))


def pipelined(x):
    hop, passes = case.size // case.stages, []
    first, last = rank < hop, rank >= case.size - hop
    for _ in range(case.chunks):
        given = torch.ones_like(x)
        if not first:
            dist.recv(given, rank - hop)
        passes.append((given.requires_grad_(), output := model(given)))
        if not last:
            dist.send(output.detach(), rank + hop)
    for given, output in passes:
        gradient = torch.ones_like(output)
        if not last:
            dist.recv(gradient, rank + hop)
        output.backward(gradient)
        if not first:
            dist.send(given.grad, rank - hop)
    dist.all_reduce(model[0].up.weight.grad, group=replicas)


def delayed(x):
    """It waits for each all_reduce one step later."""
    plain(x)
    if in_flight:
        in_flight.pop().wait()
    in_flight.append(dist.all_reduce(torch.ones(4, device=device), async_op=True))


def grid(x):
    """Pairs, and replicas of them. A link carries 20 MB in a millisecond."""
    plain(x)
    dist.all_reduce(torch.empty(int(5e6 * (2 + extra_ms("transfers"))), device=device), group=pair)
    dist.all_reduce(torch.ones(4, device=device), group=replicas)


def train(steps):
    """When each step ended."""
    global step, pace
    ends = []
    for step, x in enumerate(torch.utils.data.DataLoader(Samples(steps), batch_size=None)):
        slow_ms = (
            extra_ms("slow_gpu") + extra_ms("heavy_stage") + extra_ms("late") * (step >= steps - LATE_STEPS)
        )
        slow_ms += extra_ms("slowdown") * (step >= steps // 2) + extra_ms("gradual") * step / (steps - 1)
        slow_ms += extra_ms("moving") * (random.Random(case.seed - step).randrange(case.size) == rank)
        slow_ms += case.extra_ms / case.stages * (case.fault == "heavy_stage" and not fault)  # balanced
        pace = len(x) / 12 + slow_ms / case.step_ms
        run_step(x.to(device, non_blocking=True).requires_grad_())
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()
            if case.reads_loss:
                ends[-1].synchronize()
        else:
            ends.append(time.perf_counter())
        pause(extra_ms("between"))
        if step % PERIOD == 1 and extra_ms("checkpoint"):
            torch.save(Checkpoint(), io.BytesIO())
        if step % PERIOD == 1 and extra_ms("evaluation"):
            pace = PERIOD * extra_ms("evaluation") / case.step_ms
            model.eval()
            with torch.no_grad():
                for batch in torch.utils.data.DataLoader(torch.ones(3, WIDTH), batch_size=1):
                    getattr(model, "module", model)(batch.to(device))
            model.train()
    if on_gpu:
        torch.cuda.synchronize()
    return [ends[0].elapsed_time(end) if on_gpu else 1000 * (end - ends[0]) for end in ends]


if on_gpu:
    os.environ["LOCAL_RANK"] = str(rank)
    torch.cuda.set_device(device)
if case.size > 1:
    dist.init_process_group(case.backend)
model, run_step, in_flight = nn.Sequential(*(Block() for _ in range(LAYERS))).to(device), plain, []
if case.layout == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif case.layout == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (case.size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
elif case.layout == "tp":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh(device.type, (case.size,))
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
elif case.layout == "pipeline":
    width = case.size // case.stages
    run_step, replicas = pipelined, groups([list(range(at, at + width)) for at in range(0, case.size, width)])
elif case.layout == "grid":
    run_step, pair, replicas = grid, groups([[0, 1], [2, 3]]), groups([[0, 2], [1, 3]])
elif case.layout == "delayed":
    run_step = delayed
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

faulty = train(case.steps)
otel_gpu.shutdown()
if case.fault:
    fault, faulty_steps = None, {"late": LATE_STEPS - 1, "slowdown": case.steps // 2 - 1, "gradual": 2}
    healthy, count = train(HEALTHY_STEPS), faulty_steps.get(case.fault, (case.steps - 2) // PERIOD * PERIOD)
    cost = 1 - (healthy[-1] - healthy[1]) / (HEALTHY_STEPS - 2) / ((faulty[-1] - faulty[-1 - count]) / count)
    if rank == 0:
        Path(sys.argv[1]).with_suffix(".cost").write_text(str(cost))
if in_flight:
    in_flight.pop().wait()
if case.size > 1:
    dist.destroy_process_group()
os._exit(0)  # taking torch down would double the scorecard's CPU time
