"""Calls to the CUDA driver that let other Python threads run.

Any call can wait for a lock inside the driver, and PyTorch's own `Event.query` would wait with the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_void_p

from otel_gpu._native import Helper
from otel_gpu._util.clock import monotonic_ns

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NOT_READY = 600


class DriverError(RuntimeError):
    pass


def _check(error: int) -> None:
    if error:
        raise DriverError(f"the CUDA driver answered with error {error}")


@functools.cache
def library(keep_gil: bool = False) -> ctypes.CDLL:
    loaded = (ctypes.PyDLL if keep_gil else ctypes.CDLL)(
        "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    )
    loaded.cuEventQuery.argtypes = loaded.cuStreamQuery.argtypes = [c_void_p]
    loaded.cuEventElapsedTime.argtypes = [c_void_p] * 3
    return loaded


def _is_done(answer: int) -> bool:
    if answer != _NOT_READY:
        _check(answer)
    return not answer


def event_is_done(event: int) -> bool:
    return _is_done(library().cuEventQuery(event))


def stream_is_done(stream: int) -> bool:
    return _is_done(library().cuStreamQuery(stream))


def read_events(events: list[int], helper: Helper | None, keep_gil: bool) -> tuple[int, list[float]]:
    """Reads events up to the first that is not done. Each is three handles: its own, its start's and an anchor's.

    It gives a moment by which those had ended, and for each the milliseconds since its start and since the anchor.
    A handle of 0 is not asked about. Each poll begins with a plain query; for later events, asking for the time
    also says whether they are done. Without the helper, each call must win the GIL back, which is too slow for a
    thread that is far behind.
    """
    times: list[float]
    if helper is not None:
        answer, seen_ns, times = helper.read_events(events)
        _is_done(answer)
        return seen_ns, times
    seen_ns, times = 0, []
    if events[0] and not event_is_done(events[0]):  # if the driver's lock is taken, we wait here
        return seen_ns, times
    query, between = library(keep_gil).cuEventQuery, library(keep_gil).cuEventElapsedTime
    since_start, since_anchor, handles = c_float(), c_float(), iter(events)
    for event, start, anchor in zip(handles, handles, handles, strict=True):
        if event and not _is_done(between(byref(since_start), start, event) if start else query(event)):
            break
        seen_ns = monotonic_ns()
        if anchor:
            _check(between(byref(since_anchor), anchor, event))
        times += since_start.value, since_anchor.value
    return seen_ns, times


def is_capturing(stream: int) -> bool:
    """Whether that stream is being captured into a graph. An error counts as yes: then nothing is recorded."""
    if not stream:  # the NULL stream can't be captured, nor asked about on a thread with no context
        return False
    status = c_int()
    return bool(library().cuStreamIsCapturing(c_void_p(stream), byref(status)) or status.value)


def _exchange_capture_mode(mode: c_int) -> c_int:
    _check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))
    return mode


@functools.cache
def context(index: int) -> c_void_p:
    """The primary context of a device on which the program has one."""
    device, found = c_int(), c_void_p()
    _check(library().cuDeviceGet(byref(device), index))
    _check(library().cuDevicePrimaryCtxRetain(byref(found), device))
    return found


class _Selected(threading.local):
    index: int | None = None


_selected = _Selected()


def select(index: int) -> None:
    """Readies a thread of ours for queries: they must make no context, and end no graph capture."""
    if _selected.index != index:
        _check(library().cuCtxSetCurrent(context(index)))
        _exchange_capture_mode(c_int(_RELAXED))
        _selected.index = index


@contextlib.contextmanager
def querying(index: int) -> Iterator[None]:
    """Makes a query safe on one of the program's threads, and leaves that thread as it was."""
    with sys.modules["torch"].cuda.device(index):
        mode = _exchange_capture_mode(c_int(_RELAXED))
        try:
            yield
        finally:
            _exchange_capture_mode(mode)


def keep_forever(thing: object) -> None:
    """Destroying an event calls CUDA, which a forked child, or a process that is ending, must not."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
