"""A span for each piece of work that `torch.compile` does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from opentelemetry.context import Context

from otel_gpu._compat import compiles, torch_names
from otel_gpu._config import state
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation, when_imported
from otel_gpu._model import names, values
from otel_gpu._util.patching import Patches

_MAX_REASON_BYTES = 2048


def _parent() -> Context | None:
    """On a GPU, autograd compiles the backward graph on a thread of its own, which has no context."""
    if active.current() is not None or not torch_names.in_backward():
        return None
    waiting = active.open_spans()
    waiting = (
        [span for span in waiting if span.role == names.BACKWARD_ROLE]
        or [span for span in waiting if span.step is not None]
        or waiting
    )
    return waiting[-1].as_parent() if waiting else None


@contextlib.contextmanager
def _traced(work: compiles.Compile) -> Iterator[None]:
    if not state.threshold or getattr(active.current(), "role", None) == names.COMPILE_ROLE:
        yield
        return
    attributes = {}
    if work.function:
        attributes[names.COMPILE_FUNCTION] = work.function
    if work.reason:
        attributes[names.COMPILE_REASON] = values.text(str(work.reason).strip(), _MAX_REASON_BYTES)
    spec = Spec(None, attributes, device="cpu", context=_parent(), role=names.COMPILE_ROLE)
    span = ActiveSpan(spec, names.COMPILE_SPAN)
    try:
        span.open()
        yield
        span.leave()
    finally:
        # Never as a failure: Dynamo gives a frame up by raising, and what reaches the program fails its span.
        span.leave()


class Compiles(Instrumentation):
    name = "compiles"
    summary = "wraps the callbacks that Dynamo runs around each compile"
    entries = EVERY_ENTRY

    def install(self, patches: Patches) -> None:
        when_imported(patches, compiles.MODULE, lambda _: compiles.watch(patches, _traced))
