"""`otel_gpu.configure` and `otel_gpu.set_level`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from otel_gpu._config import state
from otel_gpu._core import components, tracers
from otel_gpu._cuda import discovery
from otel_gpu._export import setup
from otel_gpu._export.setup import export
from otel_gpu._instrumentation import table
from otel_gpu._instrumentation.base import CONFIGURE, requested
from otel_gpu._instrumentation.runtime import children
from otel_gpu._util.background import Flush
from otel_gpu._util.log import own_failure


def configure(*, service_name: str | None = None) -> None:
    """Sets up export from the `OTEL_*` environment variables. Call it once, early, on the main thread.

    A second call changes nothing. A provider that the application has set is kept. A bad setting gets a
    warning, never an exception.

    Args:
        service_name: Used unless the environment names the service. By default, the script's name.
    """
    if service_name is not None and (not isinstance(service_name, str) or not service_name):
        raise TypeError(f"service_name must be a string that is not empty, not {service_name!r}")
    enter(CONFIGURE, service_name)


def enter(entry: str, service_name: str | None) -> None:
    """Opens the export unless it is open, and turns that entry point's instrumentations on. It can be repeated."""
    try:
        if entry not in requested or export.pipeline is None:
            state.read_settings()
        if state.settings.disabled:
            return
        if export.pipeline is None:
            setup.import_all()
        with components.lock:
            if export.pipeline is None:
                state.exporting_began = True
                theirs = tracers.applications_provider()
                export.open(service_name, through_theirs=entry == CONFIGURE and theirs is not None)
            if entry == CONFIGURE:
                state.configured = True
                export.become_global()
            table.turn_on(entry)
        tracers.get()
        _start_unless_off()
    except Exception:
        own_failure()


def _start_unless_off() -> None:
    if state.threshold and export.pipeline is not None:
        if not components.prepared:
            components.prepare()
        components.start()
        discovery.bind_on_import()


def set_level(level: Literal["off", "info", "debug"]) -> None:
    """Sets which spans are made from now on, on every thread. It wins over `OTEL_GPU_LEVEL`."""
    if not isinstance(level, str) or level.strip().lower() not in state.LEVELS:
        raise ValueError(f"level must be 'off', 'info' or 'debug', not {level!r}")
    state.chosen_level = level.strip().lower()
    state.read_settings()
    table.update()
    _start_unless_off()


class Inheritance(components.Component):
    """The spawned child of a configured process is configured too. A forked one has it all already."""

    def prepare(self) -> None:
        if export.pipeline is None and (name := children.inherited_service_name()) is not None:
            configure(service_name=name or None)

    def shutdown(self) -> Iterable[Flush]:
        children.forget_inheritance()
        return ()
