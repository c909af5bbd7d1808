"""Checks that tracing spoils no graph capture, touches no other card, and reads the right one's health."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable

import torch

from otel_gpu._cli._checks.memory import allocate
from otel_gpu._cli._checks.results import Outcome, compared, skipped
from otel_gpu._cli._checks.work import Products, figure, traced
from otel_gpu._core.span import span
from otel_gpu._cuda import driver
from otel_gpu._instrumentation.hardware import nvml
from otel_gpu._model import names
from otel_gpu._util.text import size

_PENDING = 4


def _capture_and_replay(launch: Callable[[], object]) -> None:
    """Not through `torch.cuda.graph`, which would first wait for the pending spans' work."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin()
        try:
            launch()
        finally:
            graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()


def graph_capture(work: Products) -> Outcome:
    tensor, trouble = torch.zeros(8, device="cuda").add_(1), None
    _capture_and_replay(lambda: tensor.add_(1))  # the first one loads kernels, which can wait for the GPU

    def launch() -> None:
        with span("captured"):
            tensor.add_(1)
        time.sleep(0.2)  # the library asks about the pending spans meanwhile

    with traced() as spans:
        for number in range(_PENDING):
            with span(f"pending {number}"):
                work.queue(100)
        try:
            _capture_and_replay(launch)
        except RuntimeError as error:
            trouble = str(error).partition("\n")[0]
    timed = sum(bool(figure(spans[f"pending {n}"], names.GPU_ELAPSED_MS)) for n in range(_PENDING))
    return compared(
        trouble is None and timed == _PENDING,
        f"{timed} of {_PENDING} pending spans timed",
        trouble or "CUDA took the capture, and replayed it",
        "the capture must hold, and every span be timed",
    )


def _contexts() -> list[str]:
    found, library = [], driver.library()
    for index in range(torch.cuda.device_count()):
        device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        if library.cuDeviceGet(ctypes.byref(device), index) or library.cuDevicePrimaryCtxGetState(
            device, ctypes.byref(flags), ctypes.byref(active)
        ):
            raise driver.DriverError(f"the driver does not say whether cuda:{index} has a context")
        if active.value:
            found.append(f"cuda:{index}")
    return found


def no_other_context() -> Outcome:
    """Before the process's first span, on a device other than the first, which is each new thread's."""
    if torch.cuda.device_count() < 2:
        return skipped("it needs two GPUs")
    if "cuda:0" in (before := _contexts()):
        return skipped("torch has made a context on cuda:0 by itself")
    with traced():
        with span("on this card"):
            allocate(1)
        thread = threading.Thread(target=span("on a new thread")(lambda: None))
        thread.start()
        thread.join()
    after = _contexts()
    return compared(
        after == before,
        f"contexts on {', '.join(after)}",
        f"on {', '.join(before)} before the first span, by the driver",
        "tracing must make none",
    )


def nvml_card() -> Outcome:
    try:
        nvml.library()
    except nvml.UnavailableError as error:
        return skipped(f"NVML is not available: {error}")
    with traced() as spans, span("call"):
        pass
    sensors = nvml.Sensors(str((spans["call"].attributes or {})[names.GPU_UUID]))
    torch.cuda.empty_cache()
    used, reserved = sensors.read().memory_used, torch.cuda.memory_reserved()
    held = allocate(256)
    torch.cuda.synchronize()
    used_after, taken = sensors.read().memory_used, torch.cuda.memory_reserved() - reserved
    del held
    if used is None or used_after is None:
        return skipped("NVML does not give this card's memory")
    return compared(
        abs(used_after - used - taken) <= taken / 10,
        f"{(used_after - used) / 2**20:+.0f} MiB in NVML",
        f"{size(taken)} taken by torch on cuda:{torch.cuda.current_device()}",
        "they must agree within a tenth",
    )
