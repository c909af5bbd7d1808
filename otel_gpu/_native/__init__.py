"""The optional C++ helper: finding it, loading it, and checking it against torch."""

from __future__ import annotations

import functools
import importlib.util
import pathlib
import sys
from typing import Protocol, cast

from otel_gpu._config import settings
from otel_gpu._native import cache
from otel_gpu._native.cache import NativeError
from otel_gpu._util.interrupts import reraise_interrupt

Path = tuple[object, ...]


class Helper(Protocol):
    """The first argument is a device's index. `PeakTracker` in `_cuda/memory.py` explains the first seven."""

    __file__: str

    def now(self, index: int, /) -> tuple[int, int, int, int]: ...
    def begin(self, index: int, /) -> tuple[int, int, int]: ...
    def mark(self, index: int, /) -> int: ...
    def since(self, index: int, mark: int, /) -> tuple[int, int, int, int]: ...
    def release(self, index: int, mark: int, /) -> None: ...
    def before_program_reset(self, index: int, /) -> None: ...
    def erased(self, index: int, /) -> dict[Path, int]: ...
    def counters(self, index: int, /) -> dict[Path, tuple[int, int]]: ...
    def read_events(self, events: list[int], /) -> tuple[int, int, list[float]]: ...
    def start_sampling(self, index: int, context: int, /) -> tuple[int, ...]: ...
    def stop_sampling(self, index: int, context: int, /) -> tuple[int, ...]: ...


def load() -> Helper:
    """The helper for the torch that is imported. Raises NativeError, with the reason, if none is to be used."""
    if not settings.NATIVE.read():
        raise NativeError(f"{settings.NATIVE.name} switches the helper off")
    try:
        file = cache.path(sys.modules["torch"])
        if file.exists():
            return load_file(file)
    except OSError as error:
        reraise_interrupt()
        raise NativeError(f"the helper can't be looked for ({error})") from None
    raise NativeError("no helper is built for this torch and Python: run `otel-gpu native build`")


def load_file(file: pathlib.Path) -> Helper:
    try:
        return _load(str(cache.trusted(file)))
    except ImportError as error:
        raise NativeError(f"the helper does not load ({error}): run `otel-gpu native build`") from None


@functools.cache
def _load(file: str) -> Helper:
    spec = importlib.util.spec_from_file_location(cache.MODULE, file)
    assert spec is not None  # as for any file that ends in .so
    return cast(Helper, importlib.util.module_from_spec(spec))
