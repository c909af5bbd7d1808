"""Finds the devices on which the program has a context, without making one."""

from __future__ import annotations

from types import ModuleType
from typing import Protocol

from otel_gpu._config import state
from otel_gpu._cuda import allocator, driver
from otel_gpu._cuda.devices import Device, devices
from otel_gpu._util import imports, threads
from otel_gpu._util.log import own_failure, warn_once

#: The names in `torch._C` without which nothing can be measured.
REQUIRED = (
    "_cuda_getDevice",
    "_cuda_getDeviceCount",
    "_cuda_getCurrentStream",
    "_cuda_hasPrimaryContext",
    "_cuda_isCurrentStreamCapturing",
    "_cuda_isInBadFork",
)


class Early(Protocol):
    has_peak: bool

    def adopt(self, device: Device) -> None: ...


#: Once it is imported, and only if it was built for CUDA.
torch: ModuleType | None = None
#: Segments that opened before their device had a context. The device's first use adopts them.
early: dict[Early, None] = {}
lock = threads.RLock()
_bound = False
#: When `others` next looks for new devices.
look_at_ns = 0
_LOOK_EVERY_NS = 200_000_000


def bind() -> None:
    """Takes torch if the program has wholly imported it. It never imports it, or waits for its import."""
    global torch, _bound
    if _bound or (imported := imports.imported("torch")) is None:
        return
    with lock:
        if getattr(getattr(imported, "version", None), "cuda", None) is None:
            pass
        elif gone := [name for name in REQUIRED if not hasattr(imported._C, name)]:
            warn_once("cuda", "spans carry no GPU figures: this torch lacks %s.", gone[0])
        else:
            if state.settings.memory != "off":
                allocator.watch_emptying(imported)
            if state.settings.memory == "peak":
                allocator.protect_peaks(imported, find_device)
            torch = imported
            if imported.cuda.is_initialized():  # the program may have reset the counters unseen
                for segment in list(early):
                    segment.has_peak = False
        _bound = True


def bind_on_import() -> None:
    """Without it, a span in which torch is imported and CUDA starts has no peak."""
    if imports.imported("torch") is None:
        imports.cancel("torch", _bind_after_import)
        imports.when_imported("torch", _bind_after_import)


def _bind_after_import() -> None:
    try:
        bind()
    except Exception:
        own_failure()


def release() -> None:
    """Unwraps the allocator's functions, unless they hold peaks that a span has erased from its counters."""
    global torch, _bound
    imports.cancel("torch", _bind_after_import)
    with lock:
        if not devices:
            allocator.unwrap()
            torch, _bound = None, False


def after_fork() -> None:
    global lock
    lock = threads.RLock()
    for inherited in (early, devices, allocator.emptying):
        inherited.clear()
    driver.context.cache_clear()


def find_device(index: int) -> Device | None:
    """That device, if the program has a context on it."""
    device = devices.get(index)
    if device is not None or torch is None or not torch.cuda.is_initialized():
        return device
    if not (0 <= index < torch._C._cuda_getDeviceCount() and torch._C._cuda_hasPrimaryContext(index)):
        return None
    with lock:
        if index not in devices:
            made = Device(torch, index, *allocator.tracker(torch, index))
            with made.lock:
                if devices.setdefault(index, made) is made:  # a finalizer may have been quicker
                    for segment in list(early):
                        segment.adopt(made)
        return devices[index]


def default_device() -> tuple[Device | None, bool]:
    """This thread's device or, if that has no context, the only one that has. Then: whether any has."""
    if torch is None or not torch.cuda.is_initialized():
        return None, False
    core = torch._C
    if (device := find_device(core._cuda_getDevice())) is not None:
        return device, True
    used = [index for index in range(core._cuda_getDeviceCount()) if core._cuda_hasPrimaryContext(index)]
    return find_device(used[0]) if len(used) == 1 else None, bool(used)


def others(device: Device, now_ns: int) -> list[Device]:
    """The other devices on which the program has a context. It looks for new ones a few times a second."""
    global look_at_ns
    if now_ns > look_at_ns and torch is not None:
        look_at_ns = now_ns + _LOOK_EVERY_NS
        for index in range(torch._C._cuda_getDeviceCount()):
            find_device(index)
    return [other for other in list(devices.values()) if other is not device]


def has_left(device: Device) -> bool:
    """Whether this thread's current device is another one that is in use."""
    index = device.index if torch is None else torch._C._cuda_getDevice()
    return index != device.index and find_device(index) is not None


def is_bad_fork() -> bool:
    return torch is not None and bool(torch._C._cuda_isInBadFork())
