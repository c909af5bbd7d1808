"""GPU work of a known length, the same on a GPU and on the simulated runtime."""

import functools
import time

import torch

MIB = 2**20


@functools.cache
def _cycles_per_ms():
    from tests import cudasim

    if not cudasim.has_real_gpu():
        return 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(2):  # the first round wakes the clock up
        start.record()
        torch.cuda._sleep(200_000_000)
        end.record()
        end.synchronize()
    return 200_000_000 / start.elapsed_time(end)


def start(device="cuda"):
    """Makes a context, and leaves the device idle."""
    torch.zeros(1, device=device)
    with torch.cuda.device(device):
        _cycles_per_ms()
    torch.cuda.synchronize(device)


def work(ms):
    """Queues that much work on the current stream, and returns at once."""
    torch.cuda._sleep(int(ms * _cycles_per_ms()))


def flicker(seconds):
    """Keeps the stream idle for half of that time, in gaps of 0.3 ms."""
    for _ in range(round(seconds / 0.0006)):
        until = time.perf_counter() + 0.0006
        work(0.3)
        while time.perf_counter() < until:
            pass


def allocate(mib, device="cuda"):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)
