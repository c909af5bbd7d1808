"""Living beside the providers that the application has set."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable
from typing import Any

from opentelemetry import metrics

from otel_gpu._compat import sdk
from otel_gpu._config import settings, state
from otel_gpu._core import components, lifecycle, resolver, tracers
from otel_gpu._export.setup import export
from otel_gpu._util.background import BackgroundTask, Flush
from otel_gpu._util.log import warn_once


def _is_sdks(provider: object, signal: str, name: str) -> bool:
    """Without importing the SDK."""
    return isinstance(provider, getattr(sys.modules.get(f"opentelemetry.sdk.{signal}"), name, ()))


class _Processor:
    """Goes first in the application's provider. It changes no span.

    It copies spans to our own destinations, and ends those that wait for the GPU before the application's
    processors flush or shut down.
    """

    def __init__(self, provider: Any, owner: ApplicationProviders) -> None:
        self.provider, self._owner = provider, owner
        self.is_shut_down = False

    def on_start(self, *args: object, **kwargs: object) -> None: ...

    _on_ending = on_start

    def on_end(self, span: Any) -> None:
        if (pipeline := export.pipeline) is not None:
            pipeline.add(span, self.provider)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        if not self._owner.is_flushing():
            resolver.drain(min(timeout_millis / 2000, state.settings.exit_timeout))
        return True  # in some releases of the SDK, False would keep the other processors from flushing

    def shutdown(self) -> None:
        self.is_shut_down = True
        if components.started:
            exiting = not threading.main_thread().is_alive()
            allowance = (
                lifecycle.exit_allowance() if exiting else contextlib.nullcontext(state.settings.exit_timeout)
            )
            with allowance as timeout:
                lifecycle.last_drain(timeout)


class ApplicationProviders(components.Component):
    _processor: _Processor | None = None
    _task: BackgroundTask | None = None  # `force_flush` keeps no deadline

    def start(self) -> None:
        tracers.get()
        if self._processor is not None:
            self._task = self._task or BackgroundTask("flush", self._flush_all)

    def use_provider(self, provider: Any) -> None:
        if self._processor is None:
            self._processor = _Processor(provider, self)
            self._join(provider, self._processor)
        if components.started:
            self._task = self._task or BackgroundTask("flush", self._flush_all)

    @staticmethod
    def _join(provider: Any, processor: _Processor) -> None:
        if _is_sdks(provider, "trace", "TracerProvider") and sdk.add_processor_first(provider, processor):
            return
        if hasattr(provider, "add_span_processor"):
            provider.add_span_processor(processor)
        elif export.pipeline is not None and tracers.own is None and settings.TRACE_DIR.read() is not None:
            reason = "the application's tracer provider takes no span processor"
            warn_once(reason, "%s is ignored: %s.", settings.TRACE_DIR.name, reason)

    def is_flushing(self) -> bool:
        """Whether this thread is ours, in a provider's `force_flush`."""
        return self._task is not None and self._task.is_current()

    def flush(self, last: bool) -> Iterable[Flush]:
        if self._task is None and export.meters is None and sdk.meter_provider() is not None:
            with contextlib.suppress(RuntimeError):  # Python starts no thread at exit, where the SDK flushes
                self._task = BackgroundTask("flush", self._flush_all)
        return () if self._task is None or self.is_flushing() else [self._task.request()]

    def _flush_all(self) -> bool:
        providers: list[Any] = []
        if self._processor is not None and not self._processor.is_shut_down:
            providers.append(self._processor.provider)
        meters = metrics.get_meter_provider()
        if export.meters is None and _is_sdks(meters, "metrics", "MeterProvider"):
            providers += [] if sdk.meters_are_shut_down(meters) else [meters]
        answers = [provider.force_flush() for provider in providers if hasattr(provider, "force_flush")]
        return False not in answers

    def shutdown(self) -> Iterable[Flush]:
        if components.started:  # spans are still open
            return ()
        if self._processor is not None and _is_sdks(self._processor.provider, "trace", "TracerProvider"):
            sdk.remove_processor(self._processor.provider, self._processor)
            self._processor = None
            tracers.rebind()
        task, self._task = self._task, None
        return () if task is None else task.stop()

    def after_fork(self) -> None:
        self._task = None
