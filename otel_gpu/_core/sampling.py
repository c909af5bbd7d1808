"""Warns when the default sampler drops every span because each has an unsampled parent, as under BentoML."""

from __future__ import annotations

import sys

from otel_gpu._config.standard import SAMPLER
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import warn_once

_WARN_AFTER = 10.0  # seconds from the first such span, in which a sampled one may still come

#: Until such a span is sampled, or the user turns out to have chosen the sampler.
watching = True
_first_dropped: float | None = None


def note(tracer: object, recording: bool) -> None:
    """For each span under another library's, while `watching`. A root, such as a model's load, says nothing."""
    global watching, _first_dropped
    default = getattr(sys.modules.get("opentelemetry.sdk.trace.sampling"), "DEFAULT_ON", object())
    if recording or getattr(tracer, "sampler", None) is not default or SAMPLER.text():
        watching = False
    elif _first_dropped is None:
        _first_dropped = monotonic()
    elif monotonic() - _first_dropped > _WARN_AFTER:
        report()


def report() -> None:
    global watching
    if watching and _first_dropped is not None:
        watching = False
        problem = "no span inside a request was exported: every one so far had an unsampled parent"
        warn_once(
            problem, "%s. Set %s=always_on, or have the server sample its requests.", problem, SAMPLER.name
        )


def after_fork() -> None:
    global _first_dropped
    _first_dropped = None
