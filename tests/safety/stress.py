"""Mixes every form of span with collections, raising signal handlers, threads and cancelled tasks.

    python stress.py SEED ROUNDS [cuda]

It prints, as JSON, what the program itself saw.
"""

import asyncio
import contextlib
import faulthandler
import gc
import json
import random
import signal
import sys
import threading

from opentelemetry import trace

import otel_gpu
from otel_gpu._core import active, losses

faulthandler.enable()
rng = random.Random(int(sys.argv[1]))
if cuda := sys.argv[3:] == ["cuda"]:
    import torch

    kept = torch.empty(1, device="cuda")
otel_gpu.configure()
made, raised, caught = [], [], []
shared = otel_gpu.span("shared")


class Interrupt(Exception):
    pass


def work():
    if cuda:
        torch.empty(512, device="cuda")
    if (span := active.current()) is not None:
        made.append(span.ids.span_id)
    [[] for _ in range(rng.randrange(8))]  # moves the next collection


@otel_gpu.span
def plain(depth):
    work()
    if depth:
        rng.choice(FORMS)(depth - 1)


@otel_gpu.span
def failing():
    work()
    raise KeyError


@otel_gpu.span
def generator():
    with otel_gpu.span("in generator"):
        for _ in range(3):
            work()
            yield


def undecorated_generator():
    with otel_gpu.span("in plain generator"):
        work()
        yield


@otel_gpu.span
@contextlib.contextmanager
def manager():
    work()
    yield


class Garbage:
    """Only the collector frees it. That closes its generator, or runs spans in its finalizer."""

    def __init__(self, stream):
        self.cycle, self.stream = self, stream
        next(stream)


class Finalized:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        with otel_gpu.span("in finalizer"):
            plain(0)


def kept():
    """An interrupt can skip `__exit__`, and only a block that the program lets go of is then ended."""
    return otel_gpu.span("block") if threading.current_thread() is threading.main_thread() else shared


def block(depth):
    with rng.choice([kept, otel_gpu.step])():
        plain(depth)


def empty_block(depth):
    with kept():
        pass


def failure(depth):
    with contextlib.suppress(KeyError):
        failing()


def iteration(depth):
    with contextlib.closing(generator()) as stream:
        for _ in stream:
            work()


def managed(depth):
    with manager():
        plain(depth)


def garbage(depth):
    Garbage(generator())
    Finalized()
    with otel_gpu.span("consumer"):
        Garbage(undecorated_generator())


@otel_gpu.span
async def async_generator():
    for _ in range(3):
        async with shared:
            work()
            await asyncio.sleep(0)
        yield


@otel_gpu.span
async def request(drops):
    work()
    stream = async_generator()
    async with contextlib.nullcontext() if drops else contextlib.aclosing(stream):
        async for _ in stream:
            if rng.random() < 0.3:
                break
            rng.choice(FORMS)(1)


async def serve(rounds, drops):
    for _ in range(rounds):
        tasks = [asyncio.create_task(request(drops)) for _ in range(3)]
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        rng.choice(tasks).cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def on_alarm(*_):
    raised.append(kind := rng.choice([Interrupt, TimeoutError, KeyboardInterrupt]))
    raise kind("time is up")


def run_until_alarm():
    before = len(raised)
    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
    while len(raised) == before:
        rng.choice(FORMS)(2)


def interrupted():
    try:
        run_until_alarm()  # no loop here: on Python 3.13.0 an interrupt at its jump would pass the `except`
    except (Interrupt, TimeoutError, KeyboardInterrupt) as error:
        caught.append(type(error))


def dropped(unraisable):
    """Python itself drops an exception that lands in a finalizer."""
    if unraisable.exc_type in (Interrupt, TimeoutError, KeyboardInterrupt):
        caught.append(unraisable.exc_type)
    else:
        sys.__unraisablehook__(unraisable)


FORMS = [plain, block, empty_block, failure, iteration, managed, garbage]
rounds, adopted = int(sys.argv[2]), 0
sys.unraisablehook = dropped
sys.setswitchinterval(1e-4)
gc.set_threshold(50)
signal.signal(signal.SIGALRM, on_alarm)
threads = [
    threading.Thread(target=lambda: [rng.choice(FORMS)(3) for _ in range(rounds)]),
    threading.Thread(target=asyncio.run, args=[serve(rounds // 4, False)]),
]
for thread in threads:
    thread.start()
for _ in range(rounds):
    interrupted()
    with otel_gpu.span("later") as later:
        work()
        adopted += active.current().parent is not None
for thread in threads:
    thread.join()
asyncio.run(
    serve(rounds // 10, True)
)  # only now: an interrupt can keep asyncio from closing a dropped generator
otel_gpu.flush(120)
gc.disable()  # a collection does nothing while another thread's is under way
otel_gpu.flush(120)
gc.collect()
otel_gpu.flush(120)
seen = {
    "made": sorted(set(made)),
    "lost": sum(losses.totals().values()),
    "open": [span.name for span in active.open_spans()],
    "current": trace.get_current_span().is_recording(),
    "swallowed": len(raised) - len(caught),
    "adopted": adopted,
}
if cuda:
    with otel_gpu.span("alone"):
        torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
print(json.dumps(seen))
