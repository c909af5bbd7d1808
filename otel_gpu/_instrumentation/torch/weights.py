"""Spans for loading a pretrained model, and for moving a model's weights between the host and a device."""

from __future__ import annotations

import functools
import itertools
import sys
from types import ModuleType
from typing import Any

from otel_gpu._compat import torch_names
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import OfTorch, intercept, when_imported
from otel_gpu._instrumentation.torch import common
from otel_gpu._model import names
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

#: By module, the class whose `from_pretrained` all others reach.
_PRETRAINED = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
}


def _span(name: str, kind: type) -> ActiveSpan | None:
    """None inside another load or move, whose time it is part of."""
    if getattr(active.current(), "role", None) == names.MODEL_ROLE or torch_names.is_tracing():
        return None
    attributes = {names.MODULE_CLASS: kind.__name__}
    return ActiveSpan(Spec(None, attributes, context=common.choose_parent(), role=names.MODEL_ROLE), name)


def _load(original: Function, args: Args, kwargs: Kwargs) -> object:
    span = _span(names.MODEL_LOAD_SPAN, args[0])
    return original(*args, **kwargs) if span is None else run_in(span, original, args, kwargs)


def _weights(module: object) -> list[Any]:
    """With no call of a subclass's own methods."""
    base = sys.modules["torch"].nn.Module
    return list(itertools.chain(base.parameters(module), base.buffers(module)))


def _move(original: Function, args: Args, kwargs: Kwargs) -> object:
    try:
        before = [each.device for each in _weights(args[0])]
        span = _span(names.MODEL_MOVE_SPAN, type(args[0])) if before else None
    except Exception:
        own_failure()
        span = None
    if span is None:
        return original(*args, **kwargs)
    result = run_in(span, _moving, (span, before, original, args, kwargs), {})
    try:
        if span.measured and (stage := span.parent) is not None and stage.role == names.INFERENCE_ROLE:
            stage.gpu.restart_peak(stage.spec)
    except Exception:
        own_failure()
    return result


def _moving(span: ActiveSpan, before: list[Any], original: Function, args: Args, kwargs: Kwargs) -> object:
    result = original(*args, **kwargs)
    try:
        lazy = sys.modules["torch"].nn.parameter.is_lazy
        pairs = zip(_weights(args[0]), before, strict=False)
        moved = [each for each, was in pairs if each.device != was and not (each.is_meta or lazy(each))]
        if not moved:  # as when only the type changes
            span.discard()
        elif span.entry is not None:
            span.handle.set_attribute(
                names.MOVED_BYTES, sum(each.numel() * each.element_size() for each in moved)
            )
    except Exception:
        own_failure()
    return result


def _wrap_load(patches: Patches, module: ModuleType) -> None:
    intercept(patches, getattr(module, _PRETRAINED[module.__name__], None), "from_pretrained", _load)


class Weights(OfTorch):
    name = "weights"
    summary = "wraps Module.to, cuda and cpu, and from_pretrained of transformers and diffusers"

    def install(self, patches: Patches) -> None:
        super().install(patches)
        for name in _PRETRAINED:
            when_imported(patches, name, functools.partial(_wrap_load, patches))

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        for name in ("to", "cuda", "cpu"):
            intercept(patches, torch.nn.Module, name, _move)
