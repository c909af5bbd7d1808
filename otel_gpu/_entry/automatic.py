"""Tracing with no code change: `otel-gpu run`, its children and `opentelemetry-instrument`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from otel_gpu._config import settings, state
from otel_gpu._core import tracers
from otel_gpu._entry.configure import enter
from otel_gpu._entry.startup import _otel_gpu_startup as startup
from otel_gpu._instrumentation import table
from otel_gpu._instrumentation.base import CONFIGURE, RUN


def environment() -> dict[str, str]:
    """This process's environment, changed so that a Python which gets it is traced, and its children too."""
    ignored = "PYTHON" if sys.flags.ignore_environment else ()
    made = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    made |= settings.paths()
    folder = Path(startup.__file__).absolute().parent
    path = [
        str(folder),
        *(each for each in made.get("PYTHONPATH", "").split(os.pathsep) if each != str(folder)),
    ]
    # From a checkout, `python -m otel_gpu` finds the library in a folder that the program's path lacks.
    home = folder.parents[2]
    if home == Path(sys.path[0]) and home not in map(Path, sys.path[1:]):
        path.append(str(home))
    return made | {"PYTHONPATH": os.pathsep.join(filter(None, path)), startup.VARIABLE: f"{os.getpid()}:"}


def start(service_name: str | None) -> None:
    """Traces this process of a program under `otel-gpu run`."""
    enter(RUN, service_name)


def install() -> None:
    """The instrumentations of `otel-gpu run`, with whatever provider the process has."""
    state.read_settings()
    table.turn_on(RUN)


def uninstall() -> None:
    table.turn_off(RUN)


class Instrumentor:
    """The entry point that `opentelemetry-instrument` loads."""

    def instrumentation_dependencies(self) -> list[str]:
        return []

    def instrument(self, **options: object) -> None:
        if tracers.applications_provider() is not None:
            enter(CONFIGURE, None)
        elif settings.TRACE_DIR.read() is not None:
            start(None)
        install()

    def uninstrument(self, **options: object) -> None:
        uninstall()
