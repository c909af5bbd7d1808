"""Which provider spans go through. It is bound late, and again whenever the global provider changes."""

from __future__ import annotations

import copy
import os
import socket
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import get_tracer_provider

from otel_gpu._config import settings, state
from otel_gpu._core import components, ids
from otel_gpu._model import names
from otel_gpu._util.log import warn_once
from otel_gpu._version import __version__


class OwnProvider:
    """The provider that `configure()` and `otel-gpu run` build."""

    def library_tracer(self) -> trace.Tracer:
        raise NotImplementedError


own: OwnProvider | None = None
#: The parent of spans that would be roots, from TRACEPARENT.
inherited_parent: trace.Span | None = None
#: Only `otel-gpu run` has asked for instrumentation, so the application's provider must see nothing of it.
uninvited = False
#: For the instrumentations' spans, while they are kept from the application's provider. Valid after `get`.
apart: trace.Tracer | None = None
_bound: trace.Tracer | None = None
_bound_for: object = None
_captured_by: trace.TracerProvider | None = None


def applications_provider() -> trace.TracerProvider | None:
    provider = get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | OwnProvider) else provider


def get() -> trace.Tracer | None:
    """Our tracer, or None while the process has no provider."""
    if get_tracer_provider() is not _bound_for:
        _bind()
    return _bound


def for_instrumentation() -> trace.Tracer | None:
    tracer = get()
    return apart or tracer


def for_process() -> trace.Tracer | None:
    """For the records of the process's life, which are no part of what a `capture()` collects."""
    return for_instrumentation() if _captured_by is None else None


def _bind() -> None:
    global _bound, _bound_for, apart
    with components.lock:
        seen, theirs = get_tracer_provider(), applications_provider()
        ours = None if own is None else _adapted(own.library_tracer())
        if theirs is not None:
            components.tell_each(lambda component: component.use_provider(theirs))
        apart = ours if theirs is not None and uninvited and _captured_by is None else None
        if (provider := _captured_by or theirs) is None:
            _bound = ours
        elif isinstance(provider, trace.NoOpTracerProvider):
            _bound = None
        else:
            _bound = _adapted(provider.get_tracer(names.SCOPE, __version__))
        _bound_for = seen
    is_isolated = "_OTEL_GPU_RUN" in os.environ  # under `otel-gpu run`, and left out on purpose
    if not (state.exporting_began or is_isolated) and _captured_by is None and settings.TRACE_DIR.text():
        fix = "call otel_gpu.configure() before the first span, or start the program with `otel-gpu run`"
        warn_once(fix, "%s is set, but nothing writes spans there: %s.", settings.TRACE_DIR.name, fix)


def rebind() -> None:
    """Call it after changing `own` or `uninvited`."""
    global _bound_for
    _bound_for = None


def capture(provider: trace.TracerProvider | None) -> trace.TracerProvider | None:
    """Sends all spans to that provider, or as usual for None. Gives the one before."""
    global _captured_by
    before, _captured_by = _captured_by, provider
    rebind()
    return before


def _adapted(tracer: Any) -> trace.Tracer:
    """The tracer is ours alone, so the application's other tracers stay as they are."""
    # An application's own scheme, such as X-Ray's, stays.
    if type(getattr(tracer, "id_generator", None)).__name__ == "RandomIdGenerator":
        tracer.id_generator = ids.IdGenerator()
    if (resource := getattr(tracer, "resource", None)) is not None:
        # Without a host, Jaeger warns of clock skew on timeline spans. A forked child has a new pid.
        host = resource.attributes.get(names.HOST_NAME) or socket.gethostname()
        tracer.resource = resource.merge(type(resource)({names.HOST_NAME: host, names.PID: os.getpid()}))
    return tracer  # type: ignore[no-any-return]


def _with(tracer: trace.Tracer, part: str, value: object) -> trace.Tracer:
    if hasattr(tracer, part):
        setattr(tracer := copy.copy(tracer), part, value)
    return tracer


def with_ids(tracer: trace.Tracer, trace_id: int, span_id: int) -> trace.Tracer:
    return _with(tracer, "id_generator", ids.FixedIds(trace_id, span_id))


def always_sampling(tracer: trace.Tracer) -> trace.Tracer:
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON

    return _with(tracer, "sampler", ALWAYS_ON)
