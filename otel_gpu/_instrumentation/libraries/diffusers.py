"""diffusers: a pipeline's call, and under it each call of one of its models."""

from __future__ import annotations

import functools
import sys
import weakref
from types import ModuleType
from typing import Any

from otel_gpu._instrumentation.base import intercept
from otel_gpu._instrumentation.libraries import calls
from otel_gpu._instrumentation.libraries.calls import Call, Integration, Library, Seam, selected
from otel_gpu._instrumentation.torch.modules import unwrapped
from otel_gpu._model import names
from otel_gpu._util import threads
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

#: A pipeline calls these on an autoencoder, in place of the module itself.
_METHODS = ("encode", "decode")
_SIZES = {
    "height": names.HEIGHT,
    "width": names.WIDTH,
    "num_frames": names.FRAMES,
    "num_inference_steps": names.INFERENCE_STEPS,
}


class _OwnMethods:
    """A method that a program has put on one model is wrapped only while a pipeline runs, on any thread."""

    def __init__(self) -> None:
        self.patches = Patches()
        self._calls: set[object] = set()
        self._lock = threads.RLock()

    def enter(self, call: object) -> None:
        with self._lock:
            self._calls.add(call)

    def leave(self, call: object) -> None:
        with self._lock:
            self._calls.discard(call)
            if not self._calls:
                ended, self.patches = self.patches, Patches()
                ended.undo()


_own_methods = _OwnMethods()


def patch_pipeline(integration: Integration, module: ModuleType) -> None:
    integration.overrides(module.DiffusionPipeline, {"__call__": functools.partial(_pipeline, integration)})


def patch_modular(integration: Integration, module: ModuleType) -> None:
    integration.overrides(module.ModularPipeline, {"__call__": functools.partial(_pipeline, integration)})


def _pipeline(integration: Integration, original: Function, args: Args, kwargs: Kwargs) -> Any:
    pipeline = args[0]
    if pipeline not in selected or calls.is_running(pipeline):
        return original(*args, **kwargs)
    call = object()
    try:
        _own_methods.enter(call)
        try:
            name, models = selected.name(pipeline), _models(pipeline)
            parts = _patch_models(integration, models)
            attributes = calls.model_attributes(pipeline, getattr(pipeline, "name_or_path", None))
            if isinstance(prompts := kwargs.get("prompt", args[1] if args[1:] else None), str | list):
                attributes[names.INPUT_COUNT] = 1 if isinstance(prompts, str) else len(prompts)
            attributes |= {name: kwargs[key] for key, name in _SIZES.items() if type(kwargs.get(key)) is int}
            label = calls.labelled(names.PIPELINE_SPAN, name or type(pipeline).__name__)
            on_gpu = next((each for each in models.values() if calls.device_of(each) is not None), None)
            span = calls.make_span(label, on_gpu, attributes)
        except Exception:
            integration.stand_aside()
            span = None
        if span is None:
            return original(*args, **kwargs)
        return calls.run(Call(pipeline, name, parts), span, original, args, kwargs)
    finally:
        _own_methods.leave(call)


def _models(pipeline: object) -> dict[str, Any]:
    """Found anew for each call, since a program may replace or compile them at any time."""
    module = sys.modules["torch"].nn.Module
    return {name: value for name, value in vars(pipeline).items() if isinstance(value, module)}


def _patch_models(integration: Integration, models: dict[str, Any]) -> dict[int, str]:
    parts: dict[int, str] = {}
    for name, model in models.items():
        inner = unwrapped(model)
        parts.setdefault(id(model), name)
        parts.setdefault(id(inner), name)
        integration.method(type(model), "__call__", functools.partial(_part, ""))
        for method in _METHODS:
            if callable(vars(inner).get(method)):  # as after `vae.decode = torch.compile(vae.decode)`
                around = functools.partial(_bound, weakref.ref(inner), method)
                intercept(_own_methods.patches, inner, method, around, compiles=True)
            elif hasattr(type(inner), method):
                integration.method(type(inner), method, functools.partial(_part, method))
    return parts


def _bound(model: weakref.ref[Any], method: str, original: Function, args: Args, kwargs: Kwargs) -> Any:
    def unbound(_: object, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    return _part(method, unbound, (model(), *args), kwargs)


def _part(method: str, original: Function, args: Args, kwargs: Kwargs) -> Any:
    model, call = args[0], calls.thread.call
    if call is None or call.in_stage or (part := call.parts.get(id(model))) is None:
        return original(*args, **kwargs)
    attributes = calls.forward_attributes(unwrapped(model), args[1:], kwargs)
    span = calls.make_span(".".join(filter(None, (call.name, part, method))), model, attributes)
    return calls.run(call._replace(in_stage=True), span, original, args, kwargs)


class Diffusers(Library):
    name = "diffusers"
    summary = "wraps the pipelines' calls, and those of their models' classes"
    seams = (
        Seam("diffusers.pipelines.pipeline_utils", ("DiffusionPipeline",), patch_pipeline),
        Seam("diffusers.modular_pipelines.modular_pipeline", ("ModularPipeline",), patch_modular),
    )
