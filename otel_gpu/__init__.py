"""OpenTelemetry spans with CUDA time, peak memory and rank, for PyTorch.

Importing this package imports no torch, starts no thread and patches nothing.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from otel_gpu._assembly import assemble as _assemble
from otel_gpu._core.lifecycle import flush, shutdown
from otel_gpu._core.span import span
from otel_gpu._entry.configure import configure, set_level
from otel_gpu._entry.instrument import instrument
from otel_gpu._entry.worker import worker
from otel_gpu._training.record import record_image, record_scalars
from otel_gpu._training.steps import step
from otel_gpu._version import __version__

__all__ = [
    "__version__",
    "configure",
    "flush",
    "instrument",
    "record_image",
    "record_scalars",
    "set_level",
    "shutdown",
    "span",
    "step",
    "worker",
]


_assemble()
span.__module__ = step.__module__ = worker.__module__ = __name__  # which pickles name

if TYPE_CHECKING:
    from otel_gpu import testing as testing
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("profiling", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
