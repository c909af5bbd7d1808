"""sentence-transformers: `encode()`, and a cross-encoder's `predict()`."""

from __future__ import annotations

import functools
from collections.abc import Sized
from types import ModuleType
from typing import Any

from otel_gpu._instrumentation.libraries import calls
from otel_gpu._instrumentation.libraries.calls import Call, Integration, Library, Seam, selected
from otel_gpu._model import names
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.patching import Args, Function, Kwargs

#: Not every release has these.
_OTHERS = {"SparseEncoder": "encode", "MultiVectorEncoder": "encode", "CrossEncoder": "predict"}


def patch(integration: Integration, module: ModuleType) -> None:
    present = {name: method for name, method in _OTHERS.items() if hasattr(module, name)}
    for name, method in ({"SentenceTransformer": "encode"} | present).items():
        around = functools.partial(_call, integration, method)
        integration.method(getattr(module, name), method, around)
        integration.overrides(getattr(module, name), {method: around})


def _call(integration: Integration, method: str, original: Function, args: Args, kwargs: Kwargs) -> Any:
    model = args[0]
    if model not in selected or calls.is_running(model):
        return original(*args, **kwargs)
    try:
        name = selected.name(model)
        source = getattr(getattr(model, "transformers_model", None), "name_or_path", None)
        attributes = calls.model_attributes(model, source)
        inputs = args[1] if args[1:] else kwargs.get("inputs", kwargs.get("sentences"))
        if (count := _count(model, method, inputs)) is not None:
            attributes[names.INPUT_COUNT] = count
        span = calls.make_span(calls.labelled(method, name), model, attributes)
    except Exception:
        integration.stand_aside()
        span = None
    if span is None:
        return original(*args, **kwargs)
    with calls.without_forward_spans(model):
        return calls.run(Call(model, name, {}), span, original, args, kwargs)


def _count(model: Any, method: str, inputs: Any) -> int | None:
    if inputs is None:
        return None
    try:
        if hasattr(model, "is_singular_input"):
            single = model.is_singular_input(inputs)
        else:
            single = isinstance(inputs[0], str) if method == "predict" else isinstance(inputs, str)
        return 1 if single else len(inputs) if isinstance(inputs, Sized) else None
    except Exception:  # the call itself will say what is wrong with its input
        reraise_interrupt()
        return None


class SentenceTransformers(Library):
    name = "sentence_transformers"
    summary = "wraps encode() and predict()"
    seams = (Seam("sentence_transformers", ("SentenceTransformer", *_OTHERS), patch),)
