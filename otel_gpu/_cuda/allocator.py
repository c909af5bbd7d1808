"""Wraps the functions through which the program reads, resets and empties PyTorch's allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

from otel_gpu._config import settings, state
from otel_gpu._cuda.devices import Device, devices
from otel_gpu._cuda.memory import PeakTracker, Reader, Reading, Stats, pooled_bytes
from otel_gpu._cuda.native import NativeTracker, Tracker, checked_helper
from otel_gpu._native import Helper
from otel_gpu._native.cache import NativeError
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure, warn_once
from otel_gpu._util.patching import Function, Patches, unwrapped

_READ, _RESET = "_cuda_memoryStats", "_cuda_resetPeakMemoryStats"
_FAST_READ, _OTHER_RESET = "_accelerator_getDeviceStats", "_accelerator_resetPeakStats"
_EMPTY = ("_cuda_emptyCache", "_accelerator_emptyCache")

#: One entry for each thread in `empty_cache`. That holds the allocator's lock while it waits for the GPU, so
#: a reading would wait too, with the GIL.
emptying: list[None] = []

protects_peaks = False
_patches = Patches()


def watch_emptying(torch: ModuleType) -> None:
    for name in _EMPTY:
        _patches.wrap(torch._C, name, _emptier)


def protect_peaks(torch: ModuleType, find_device: Callable[[int], Device | None]) -> None:
    """From now on our resets are hidden from the program, and its resets lose no span's peak."""
    global protects_peaks
    if hasattr(torch._C, _READ) and hasattr(torch._C, _RESET):
        for name in (_READ, _FAST_READ):
            _patches.wrap(torch._C, name, _reader)
        for name in (_RESET, _OTHER_RESET):
            _patches.wrap(torch._C, name, functools.partial(_resetter, find_device))
        protects_peaks = True


def unwrap() -> None:
    global _patches, protects_peaks
    _patches.undo()
    _patches, protects_peaks = Patches(), False


def _emptier(original: Function) -> Function:
    def empty(*args: object) -> object:
        try:
            emptying.append(None)
            for device in list(devices.values()):
                with device.lock:  # lets a reading that has just begun go first
                    pass
            return original(*args)
        finally:
            del emptying[-1:]

    return empty


def _reader(original: Reader) -> Reader:
    def read(index: int) -> Stats:
        device = devices.get(index)
        if device is None or device.tracker is None:
            return original(index)
        with device.lock:
            stats = original(index)
            try:
                device.tracker.restore(stats)
            except Exception:
                own_failure()
        return stats

    return read


def _resetter(find_device: Callable[[int], Device | None], original: Function) -> Function:
    def reset(index: int) -> object:
        try:
            device = find_device(index)  # a span may have been waiting for CUDA to start
        except Exception:  # a bad index, of which the original will tell
            reraise_interrupt()
            device = None
        if device is None or device.tracker is None:
            return original(index)
        with device.lock:
            try:
                device.tracker.before_program_reset()
            except Exception:
                own_failure()
            return original(index)

    return reset


def tracker(torch: ModuleType, index: int) -> tuple[Tracker | None, Helper | None]:
    """None if the device's allocator keeps no statistics. Then: the C++ helper, if it is used on this device."""
    core = torch._C
    try:
        read = unwrapped(getattr(core, _READ, torch.cuda.memory_stats_as_nested_dict))
        fast, reset = (unwrapped(getattr(core, name, None)) for name in (_FAST_READ, _RESET))
        if reset is None or not hasattr(core, _READ):
            warn_once(_RESET, "spans have a peak only if they set a new high: this torch lacks %s.", _RESET)
            reset = None
        made = PeakTracker(
            index, read, fast, reset if torch.cuda.get_allocator_backend() == "native" else None
        )
        made.now()
    except Exception as error:  # a pluggable allocator
        reraise_interrupt()
        warn_once("allocator", "spans carry no memory figures: the allocator gives none (%s).", str(error))
        return None, None
    try:
        helper = checked_helper(index, read)
    except NativeError as error:
        if state.settings.idle:
            warn_once("idle", "%s has no effect: %s.", settings.IDLE.name, str(error))
        return made, None
    return NativeTracker(helper, index) if made.can_reset else made, helper


def read(device: Device) -> Reading | None:
    """None if there are no statistics, or reading them now would mean waiting."""
    with device.lock:
        return None if device.tracker is None or emptying else device.tracker.now()


def read_pooled(device: Device) -> int | None:
    with device.lock:
        if device.tracker is None or emptying or not hasattr(device.core, _READ):
            return None
        return pooled_bytes(unwrapped(getattr(device.core, _READ))(device.index))
