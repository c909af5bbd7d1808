"""Takes other libraries' spans in a program that has set no provider, and lets it still set one."""

from __future__ import annotations

from typing import Any

from opentelemetry import trace

from otel_gpu._compat import sdk
from otel_gpu._core import tracers
from otel_gpu._instrumentation.base import RUN, Instrumentation
from otel_gpu._util.patching import Patches


class ProxyTracerProvider(trace.ProxyTracerProvider):
    """By its class, and by that class's name, a program tells that no provider has been set."""

    def __init__(self, own: trace.TracerProvider) -> None:
        self._own = own

    def get_tracer(self, *scope: Any, **named: Any) -> trace.Tracer:
        return self._own.get_tracer(*scope, **named)


class StandInProvider(Instrumentation):
    name = "provider"
    summary = "stands in as OpenTelemetry's tracer provider, until the program sets one"
    entries = (RUN,)

    def install(self, patches: Patches) -> None:
        unset = type(trace.get_tracer_provider()) is trace.ProxyTracerProvider
        if unset and isinstance(own := tracers.own, trace.TracerProvider):
            sdk.lend_tracer_provider(ProxyTracerProvider(own))

    def uninstall(self) -> None:
        if isinstance(trace.get_tracer_provider(), ProxyTracerProvider):
            sdk.lend_tracer_provider(None)
