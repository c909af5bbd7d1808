"""Puts the library together. It names the outputs and the components that are always there."""

from __future__ import annotations

import os

from otel_gpu import _pickles
from otel_gpu._config import settings
from otel_gpu._core import components, outputs
from otel_gpu._core.lifecycle import Core
from otel_gpu._entry.configure import Inheritance
from otel_gpu._entry.instrument import Handles
from otel_gpu._export.application import ApplicationProviders
from otel_gpu._export.setup import export
from otel_gpu._instrumentation.table import Table
from otel_gpu._outputs.log_line import LogLine
from otel_gpu._outputs.metrics import span_metrics
from otel_gpu._outputs.out_of_memory import OutOfMemory
from otel_gpu._outputs.outline import Outline
from otel_gpu._outputs.progress import ProgressMetrics
from otel_gpu._outputs.timeline import Timeline
from otel_gpu._training import launch, steps
from otel_gpu._training.windows import training_log


class _StartProfiler(components.Component):
    """The profiler is imported, and registers itself, only where it is asked for."""

    def prepare(self) -> None:
        if settings.PROFILE_DIR.read() is not None:
            from otel_gpu.profiling import _follow

            _follow.start()


def assemble() -> None:
    outputs.registered += span_metrics, LogLine(), Timeline(), Outline(), ProgressMetrics(launch.identify)
    components.registered += (
        Core(),
        Inheritance(),
        export,
        ApplicationProviders(),
        steps.Steps(),
        training_log,
    )
    components.registered += OutOfMemory(), Handles(), Table(), _StartProfiler()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=components.after_fork)
    _pickles.migrate()
