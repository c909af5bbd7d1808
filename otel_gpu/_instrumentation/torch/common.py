"""What all hooks share: how a span finds its parent and its device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from opentelemetry.context import Context

from otel_gpu._compat import torch_names
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._model import values

#: The backward passes under way. CUDA's run on autograd's own threads, which have no context.
backward_passes: list[ActiveSpan] = []


def choose_parent() -> Context | None:
    """The parent for a hook's span, where that is not the current span."""
    latest = backward_passes[-1:]
    if latest and active.current() is None and torch_names.in_backward():
        return latest[0].as_parent()
    return finder.choose_parent()


def device_of(*groups: Iterable[Any]) -> int | None:
    """The GPU that holds the first tensor of one of the groups. It need not be the current one."""
    for group in groups:
        first: Any = next(filter(values.is_tensor, group), None)
        if first is not None and first.is_cuda:
            return int(first.get_device())
    return None
