"""A training script on NCCL with no tracing code in it, and faults to plant.

    torchrun --nproc-per-node 3 -m otel_gpu run job.py LAYOUT [WORD[@RANK]]...

The layouts are those of `LAYOUTS`. A word applies to every rank, or to the one after `@`. A healthy step takes 240 ms
of each GPU, a third of it in forward, and the host runs ahead.

    steps=N     run that many steps, not 14
    deep        20 layers and 3 microbatches, for a step of 720 ms with well over a hundred collectives under FSDP
    compile     run the model through torch.compile, with the back end aot_eager
    clip        clip the gradients
    metrics     all-reduce a number in each step
    item        read a number from the GPU in each step
    loader      sleep 400 ms before each step
    slow_gpu    kernels take half as long again
    watchdog    collectives time out after 15 s, or with watchdog=N after N s

These strike in step 5, counted from 0, or with `at_once` in the first:

    stuck       sleep on the host
    late=N      sleep for N s
    raises      raise an error, and then wait in a barrier, as `finally: barrier()` does
    gil         sleep in C code that keeps the interpreter's lock
    frozen      the same, and no signal ends it
    gpu_hang    launch a kernel that does not end
    xid=N       the simulated GPU fails, with that Xid
    mismatch    with `metrics`: all-reduce two numbers, not one
"""

import ctypes
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from tests import cudasim
from tests.support import gpu

WIDTH, BATCH = 12, 6
FOREVER = 600  # seconds


class Busy(torch.autograd.Function):
    """Passes a tensor on, and occupies the GPU for that long in forward and twice as long in backward."""

    @staticmethod
    def forward(context, x, ms):
        context.ms = ms
        gpu.work(ms)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        gpu.work(2 * context.ms)
        return gradient, None


class Block(nn.Module):
    def __init__(self, forward_ms):
        super().__init__()
        self.forward_ms, self.busy = forward_ms, Busy.apply
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.busy(self.down(self.up(x)), self.forward_ms)


def batch(rows=BATCH):
    return torch.ones(rows, WIDTH, device="cuda", requires_grad=True)


class Layout:
    """A way to spread the model over the ranks."""

    def __init__(self, model):
        self.model = model

    def forward_and_backward(self):
        output = self.model(batch())
        output.backward(torch.ones_like(output))  # no loss: simulated kernels would leave any number in it
        return output

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)


class Ddp(Layout):
    def __init__(self, model):
        self.model = nn.parallel.DistributedDataParallel(model, device_ids=[torch.cuda.current_device()])


class Fsdp1(Layout):
    def __init__(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        self.model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Block]))

    def clip(self):
        self.model.clip_grad_norm_(1.0)


class Fsdp2(Layout):
    def __init__(self, model, mesh=None):
        from torch.distributed.fsdp import fully_shard

        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        self.model = model


class Hsdp(Fsdp2):
    """Two replicas, each sharded over half of the ranks."""

    def __init__(self, model):
        shape = 2, dist.get_world_size() // 2
        super().__init__(model, dist.init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")))


class TensorParallel(Layout):
    def __init__(self, model):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
        for block in model:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        self.model = model


class Pipeline(Layout):
    """Each rank's model is a stage of a 1F1B schedule, whose chunks share the step's GPU time."""

    CHUNKS = 8

    def __init__(self, model):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        class Stage(PipelineStage):
            def _warmup_backward_result(self, *arguments, **options):
                """Torch 2.14 counts the votes for static shapes in a kernel, which the simulator can't compute."""
                super()._warmup_backward_result(*arguments, **options)
                return torch.ones(1)

        for block in model:
            block.forward_ms /= self.CHUNKS
        self.model, device = model, torch.device("cuda", torch.cuda.current_device())
        # Given the shapes, stages exchange no pickled objects, which takes kernels that compute.
        self.stage = Stage(model, dist.get_rank(), dist.get_world_size(), device, batch(), batch())
        self.schedule = Schedule1F1B(self.stage, self.CHUNKS, loss_fn=lambda output, _: output.sum())

    def forward_and_backward(self):
        rows = batch(BATCH * self.CHUNKS)
        inputs = [rows] if self.stage.is_first else []
        self.schedule.step(*inputs, target=rows if self.stage.is_last else None)
        return rows


LAYOUTS = {
    "ddp": Ddp,
    "fsdp1": Fsdp1,
    "fsdp2": Fsdp2,
    "hsdp": Hsdp,
    "tp": TensorParallel,
    "pipeline": Pipeline,
}
WORDS = {"steps", "deep", "clip", "metrics", "item", "loader", "slow_gpu", "watchdog"}
WORDS |= {"compile", "frozen", "xid", "at_once", "stuck", "late", "raises", "gil", "gpu_hang", "mismatch"}


def words_for(rank, arguments):
    """The words that apply to the rank, each with its number or None."""
    words = {}
    for argument in arguments:
        word, _, only = argument.partition("@")
        name, _, number = word.partition("=")
        if name not in WORDS:
            raise ValueError(f"{name!r} is not one of {sorted(WORDS)}")
        if only in ("", str(rank)):
            words[name] = int(number) if number else None
    return words


def train(layout_name, words, after_step=lambda: None):
    layers, microbatches = (20, 3) if "deep" in words else (4, 1)
    forward_ms = 80 / layers * (1.5 if "slow_gpu" in words else 1)
    layout = LAYOUTS[layout_name](nn.Sequential(*(Block(forward_ms) for _ in range(layers))).cuda())
    optimizer = torch.optim.SGD(layout.model.parameters(), lr=0.01)
    if "compile" in words:
        for block in layout.model.modules():
            if isinstance(block, Block):
                block.busy = torch.compiler.disable(Busy.apply)
                block.compile(backend="aot_eager")
    dist.barrier(device_ids=[torch.cuda.current_device()])
    if "watchdog" in words:  # only now, since ranks can start far apart
        for group in list(dist.distributed_c10d._world.pg_names):
            dist.set_timeout(timedelta(seconds=words["watchdog"] or 15), group)

    for step in range(words.get("steps", 14)):
        faults = words if step == (0 if "at_once" in words else 5) else {}
        if "loader" in words:
            time.sleep(0.4)
        if "stuck" in faults:
            time.sleep(FOREVER)
        if "late" in faults:
            time.sleep(faults["late"])
        if "raises" in faults:
            try:
                {}["label"]
            finally:
                dist.barrier(device_ids=[torch.cuda.current_device()])
        if "gil" in faults:
            ctypes.PyDLL(None).sleep(FOREVER)
        if "frozen" in faults:
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        if "xid" in faults:
            cudasim.xid(device := torch.cuda.current_device(), faults["xid"])
            cudasim.fail(device)
            time.sleep(FOREVER)
        if "gpu_hang" in faults:
            gpu.work(FOREVER * 1000)
        for _ in range(microbatches):
            output = layout.forward_and_backward()
        if "clip" in words:
            layout.clip()
        if "metrics" in words:
            dist.all_reduce(torch.ones(2 if "mismatch" in faults else 1, device="cuda"))
        optimizer.step()
        optimizer.zero_grad()
        if "item" in words:
            output[0, 0].item()
        after_step()
    torch.cuda.synchronize()


def main(layout_name, *arguments):
    words = words_for(int(os.environ["RANK"]), arguments)
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    gpu.start(device)
    dist.init_process_group("nccl")
    train(layout_name, words)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
