"""One module for each profiler."""

from __future__ import annotations

import importlib

from otel_gpu.profiling._recorders.base import Recorder

_MODULES = {"pyinstrument": "samples", "cprofile": "calls", "torch": "operators"}


def load(profiler: str) -> type[Recorder]:
    """Raises ImportError if this process can't run it."""
    recorder: type[Recorder] = importlib.import_module(f"{__name__}.{_MODULES[profiler]}").RECORDER
    return recorder
