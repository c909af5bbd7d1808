"""What the overhead benchmark runs. One process serves one contender, and answers lines of JSON."""

import ast
import contextvars
import functools
import json
import math
import os
import sys
import threading
import time
import timeit
from pathlib import Path
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import otel_gpu
from benchmarks.contenders import CONTENDERS, UNCHANGED, VARIANTS, no_code_change
from tests.nccl.job import Busy
from tests.support import gpu

_TREE = ast.parse("y = f(x, 1) + 2")


def compute(rounds):
    """Host work. It is a fixed amount, not a fixed time, so what other threads take from it shows.

    It is varied Python, as a program's is. A tight loop can be a quarter slower once any other Python runs between its
    turns, even with no tracing, and every contender would be charged for that.
    """
    for _ in range(rounds):
        ast.unparse(_TREE)


def allocate():
    """The smallest region that moves the peak, so that the counter must really be reset."""
    torch.empty(1024, device="cuda")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _layers(width):
    return [
        torch.nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True, device="cuda")
        for _ in range(16)
    ]


class Workloads:
    def __init__(self, contender):
        if "RANK" in os.environ:
            torch.cuda.set_device(int(os.environ["RANK"]))
        gpu.start()
        self.trace, self.flush = (CONTENDERS | VARIANTS | {UNCHANGED: no_code_change})[contender]()

    def rounds_per_ms(self):
        """At the machine's fastest: a host that finished early would hide a span's cost behind the GPU."""
        seconds = min(timeit.repeat(functools.partial(compute, 50), number=1, repeat=10_000)) / 50
        return math.ceil(0.001 / seconds)

    def device(self):
        return torch.cuda.get_device_name()

    def spans(self, count):
        """CPU seconds of the caller, and of the whole process until all is delivered."""
        region = self.trace(allocate)
        process, caller = time.process_time(), time.thread_time()
        for _ in range(count):
            region()
        caller = time.thread_time() - caller
        self.flush()
        return caller, time.process_time() - process

    def _timed(self, action, times):
        """Wall seconds. They include the export of all spans, so that none gains by putting it off."""
        start = time.perf_counter()
        for _ in range(times):
            action()
        torch.cuda.synchronize()
        self.flush()
        return (time.perf_counter() - start) / times

    def pipelined(self, rounds, times):
        """Seconds for a region, traced and untraced. Half of the untraced ones go before, and half after."""

        def region():
            compute(rounds)
            allocate()
            gpu.work(1)

        before = self._timed(region, times // 2)
        traced = self._timed(self.trace(region), times)
        return traced, (before + self._timed(region, times // 2)) / 2

    @functools.cached_property
    def _training_step(self):
        """Twenty spans: the step, forward, sixteen layers, backward and the optimizer."""
        layers = _layers(768)
        optimizer = torch.optim.SGD([p for layer in layers for p in layer.parameters()], lr=1e-4)
        inputs = torch.randn(32, 256, 768, device="cuda")
        run_layer = self.trace(lambda layer, x: layer(x))
        forward = self.trace(
            lambda: functools.reduce(lambda x, layer: run_layer(layer, x), layers, inputs).mean()
        )
        backward = self.trace(lambda loss: loss.backward())
        update = self.trace(lambda: (optimizer.step(), optimizer.zero_grad()))

        @self.trace
        def step():
            with sdpa_kernel(SDPBackend.MATH):
                backward(loss := forward())
            update()
            loss.item()

        step()
        return step

    def training(self, times):
        return self._timed(self._training_step, times)

    def join_group(self, layout, store):
        """Makes the transformer one rank's part of a DDP or FSDP2 job on NCCL."""
        from torch.distributed.fsdp import fully_shard

        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.distributed.init_process_group("nccl", store, rank=rank, world_size=size)
        # The simulator copies real bytes, so the layers are narrow, and a kernel makes up their time.
        layers = _layers(48)
        for layer in layers:
            layer.register_forward_hook(lambda module, args, output: Busy.apply(output, 2.5))
        model = torch.nn.Sequential(*layers)
        if layout == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*layers, model):
                fully_shard(module)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        inputs = torch.randn(4, 32, 48, device="cuda")

        def step():
            with sdpa_kernel(SDPBackend.MATH):
                (loss := model(inputs).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

        self._training_step = step

    def pauses(self, seconds):
        """A caller that runs small operators, and a span each millisecond. For each span: the longest gap."""
        region, tensor, clock = self.trace(allocate), torch.ones(1), time.perf_counter
        longest, end = [], clock() + seconds
        while clock() < end:
            region()
            gap, last = 0, clock()
            until = last + 0.001
            while last < until:
                tensor.add_(1)
                now = clock()
                gap, last = max(gap, now - last), now
            longest.append(gap)
        self.flush()
        longest.sort()
        return longest[len(longest) * 99 // 100], longest[-1]

    def switched_off(self):
        """Seconds more than the bare call: at level off, for a debug span at info, and for a block at off."""

        def bare(x):
            return x

        def block(x):
            with otel_gpu.span("block"):
                return x

        def cost(function):
            return timeit.timeit(lambda: function(1), number=10_000) / 10_000

        def extra(function):
            return median(cost(function) - cost(bare) for _ in range(300))

        debug = extra(otel_gpu.span(level="debug")(bare))
        otel_gpu.set_level("off")
        off, block_off = extra(otel_gpu.span(bare)), extra(block)
        otel_gpu.set_level("info")
        return off, debug, block_off

    def idle(self, seconds):
        """The share of a core."""
        self.spans(100)
        time.sleep(2)
        start = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - start) / seconds

    def sampling(self, seconds, count, flickers):
        """The share of a core that the sampler's thread takes, during that many spans of that length."""
        self.spans(100)
        tasks = Path("/proc/self/task").iterdir()
        (sampler,) = (task for task in tasks if (task / "comm").read_text() == "otel_gpu.idle\n")

        def spent():
            return int((sampler / "schedstat").read_text().split()[0]) / 1e9

        cpu, wall = spent(), time.perf_counter()
        for _ in range(count):
            self.trace(gpu.flicker if flickers else time.sleep)(seconds)
        return (spent() - cpu) / (time.perf_counter() - wall)

    def while_open(self, others, nested, count):
        """The caller's CPU seconds for a span, with that many others open: nested, or side by side."""
        shared = contextvars.Context()
        opened = [(shared if nested else contextvars.Context(), otel_gpu.span("open")) for _ in range(others)]
        for context, block in opened:
            context.run(block.__enter__)
        caller, _ = shared.run(self.spans, count)
        for context, block in reversed(opened):
            context.run(block.__exit__, None, None, None)
        self.flush()
        return caller / count

    def marathon(self, count, threads, rate):
        """For each tenth of the spans: the callers' CPU seconds a span, and the resident bytes after it."""
        region, tenths = self.trace(allocate), []

        def work(spent):
            start, cpu = time.perf_counter(), time.thread_time()
            for done in range(0, count // 10 // threads, 25):
                for _ in range(25):
                    region()
                time.sleep(max(start + (done + 25) * threads / rate - time.perf_counter(), 0))
            spent.append(time.thread_time() - cpu)

        for _ in range(10):
            spent = []
            workers = [threading.Thread(target=work, args=[spent]) for _ in range(threads)]
            for action in (threading.Thread.start, threading.Thread.join):
                for worker in workers:
                    action(worker)
            tenths.append((sum(spent) / (count / 10), resident_bytes()))
        self.flush()
        return tenths


if __name__ == "__main__":
    workloads = Workloads(sys.argv[1])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(workloads, name)(*arguments)), flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
