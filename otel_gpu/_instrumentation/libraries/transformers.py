"""transformers: `generate()` and pipelines.

Every decoding method asks its stopping criteria as soon as it has chosen a token. That call shows us the tokens.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Mapping
from types import GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any

from otel_gpu._core.active import is_wanted
from otel_gpu._instrumentation.base import Around
from otel_gpu._instrumentation.libraries import calls
from otel_gpu._instrumentation.libraries.calls import Call, Integration, Library, Seam, selected
from otel_gpu._instrumentation.libraries.generation import Generation
from otel_gpu._model import names, values
from otel_gpu._util.log import warn_once
from otel_gpu._util.patching import Args, Function, Kwargs

if TYPE_CHECKING:
    from torch import Tensor


def patch_generate(integration: Integration, module: ModuleType) -> None:
    # The loop is in the base class. An override, such as Whisper's, may run it several times.
    integration.method(module.GenerationMixin, "generate", functools.partial(_generate, integration, True))
    arounds: dict[str, Around] = {
        "generate": functools.partial(_generate, integration, False),
        "prepare_inputs_for_generation": _step,
    }
    integration.overrides(module.GenerationMixin, arounds)
    integration.method(module.StoppingCriteriaList, "__call__", functools.partial(_criteria, integration))


def patch_pipeline(integration: Integration, module: ModuleType) -> None:
    stages = ("preprocess", "forward", "postprocess")
    if missing := [name for name in stages if not hasattr(module.Pipeline, name)]:
        raise AttributeError(missing[0])
    arounds = {name: functools.partial(_stage, integration, name) for name in stages}
    integration.overrides(module.Pipeline, arounds | {"__call__": functools.partial(_pipeline, integration)})


class _Loop:
    """Counts the tokens of one run of the decoding loop."""

    def __init__(self, generation: Generation, args: Args, kwargs: Kwargs) -> None:
        self._generation = generation
        given = args[1] if len(args) > 1 else _first_tensor(kwargs, "inputs", "input_ids")
        ids = given if values.is_tensor(given) and given.ndim == 2 and not given.is_floating_point() else None
        if (prompt := _first_tensor(kwargs, "inputs_embeds")) is not None or (prompt := ids) is not None:
            mask = _first_tensor(kwargs, "attention_mask")
            rows, length = prompt.shape[:2]
            padded = mask is not None and mask.shape == (rows, length)
            generation.count_input(rows * length, lambda: mask if padded else None)
        #: The most that the output can hold before its new tokens. An assistant makes several at once.
        self._start = sys.maxsize if ids is None else ids.shape[1]
        if args[0].config.is_encoder_decoder:
            begun = _first_tensor(kwargs, "decoder_input_ids")
            self._start = 1 if begun is None else begun.shape[-1] + 1
        self._rows = self._length = 0
        self._end_tokens: Tensor | None = None
        #: For each step, which sequences ended there.
        self._ended: list[Tensor] = []

    def step(self, criteria: Any, tokens: Tensor, ended: Tensor) -> None:
        if not self._length:
            self._start, self._rows = min(self._start, tokens.shape[1] - 1), tokens.shape[0]
            self._end_tokens = next((c.eos_token_id for c in criteria if hasattr(c, "eos_token_id")), None)
        self._length = tokens.shape[1]
        if self._rows > 1:
            self._ended.append(ended)
        self._generation.token_chosen(tokens)

    def finish(self, result: object) -> None:
        if not self._length:
            return
        sequences: Any = getattr(result, "sequences", result)
        if not values.is_tensor(sequences) or sequences.ndim != 2:
            return
        rows, length = sequences.shape[0], sequences.shape[1] - self._start
        if length > 0:
            made = self._length - self._start
            self._generation.count_output(
                rows, length, made, lambda: self._unpadded(sequences[:, self._start :])
            )

    def _unpadded(self, new: Tensor) -> Tensor | None:
        """Marks each sequence's tokens up to the one that ended it."""
        rows, length = new.shape
        if rows == 1:
            return None
        if rows == self._rows and len(self._ended) == self._length - self._start:
            ended: Tensor = sys.modules["torch"].stack(self._ended[:length], 1)
        elif (ends := self._end_tokens) is not None and values.is_tensor(ends) and ends.device == new.device:
            # Beam search asks about its candidates, and not about the sequences that it gives.
            ended = (new[..., None] == ends.flatten()).any(2)
        else:
            return None
        return ended.cumsum(1) <= ended


def _first_tensor(kwargs: Kwargs, *keys: str) -> Any:
    return next(
        (each for each in map(kwargs.get, keys) if values.is_tensor(each) and getattr(each, "ndim", 0) >= 2),
        None,
    )


class _Thread(threading.local):
    generation: Generation | None = None
    loop: _Loop | None = None
    #: Calls belong to the loop's own work, as an assistant model's do, or one list of criteria inside another.
    nested = False


_thread = _Thread()


def _generate(
    integration: Integration, has_loop: bool, original: Function, args: Args, kwargs: Kwargs
) -> Any:
    if _thread.loop is not None:
        return _nested(original, args, kwargs)
    inner = functools.partial(_run_loop, integration, original) if has_loop else original
    model = args[0]
    if _thread.generation is not None:
        return inner(*args, **kwargs)
    if model not in selected:
        return original(*args, **kwargs)
    try:
        name = selected.name(model) or (calls.thread.call and calls.thread.call.name) or None
        attributes = calls.model_attributes(model, getattr(model, "name_or_path", None))
        generation = Generation(name, attributes, calls.device_of(model), "transformers")
    except Exception:
        integration.stand_aside()
        generation = None
    if generation is None or not is_wanted(generation.spec):
        return original(*args, **kwargs)
    with calls.without_forward_spans(model):
        return calls.run(
            Call(model, name, {}), generation, _run_stages, (integration, generation, inner, args, kwargs), {}
        )


def _run_stages(
    integration: Integration, generation: Generation, function: Function, args: Args, kwargs: Kwargs
) -> Any:
    if generation.entry is None:  # nothing takes spans
        return function(*args, **kwargs)
    try:
        _thread.generation = generation
        generation.begin_prefill()
        result = function(*args, **kwargs)
        if not generation.has_tokens and integration.patches.active:
            warn_once(
                "no tokens",
                "this way of generating hides its tokens, so `generate` has no stages and no counts.",
            )
        generation.end_stages(None)
    except BaseException as error:
        generation.end_stages(error)
        raise
    finally:
        _thread.generation = None
    return result


def _run_loop(integration: Integration, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (generation := _thread.generation) is None:
        return original(*args, **kwargs)
    try:
        loop = _Loop(generation, args, kwargs)
    except Exception:
        integration.stand_aside()
        loop = None
    try:
        _thread.loop = loop
        result = original(*args, **kwargs)
    finally:
        _thread.loop = None
    try:
        if loop is not None and integration.patches.active:
            loop.finish(result)
    except Exception:
        integration.stand_aside()
    return result


def _nested(original: Function, args: Args, kwargs: Kwargs) -> Any:
    before = _thread.nested
    try:
        _thread.nested = True
        return original(*args, **kwargs)
    finally:
        _thread.nested = before


def _step(original: Function, args: Args, kwargs: Kwargs) -> Any:
    if (generation := _thread.generation) is not None:
        generation.begin_token()
    return original(*args, **kwargs)


def _criteria(integration: Integration, original: Function, args: Args, kwargs: Kwargs) -> Any:
    if (loop := _thread.loop) is None or _thread.nested:
        return original(*args, **kwargs)
    ended = _nested(original, args, kwargs)
    try:
        loop.step(args[0], args[1] if len(args) > 1 else kwargs["input_ids"], ended)
    except Exception:
        integration.stand_aside()
    return ended


def _pipeline(integration: Integration, original: Function, args: Args, kwargs: Kwargs) -> Any:
    pipeline = args[0]
    # For a generator or a data set, the call returns before any work is done.
    lazy = args[1:] and isinstance(args[1], GeneratorType | sys.modules["torch"].utils.data.Dataset)
    if lazy or pipeline not in selected or calls.is_running(pipeline):
        return original(*args, **kwargs)
    try:
        name, model = selected.name(pipeline), pipeline.model
        attributes = calls.model_attributes(model, getattr(model, "name_or_path", None))
        label = calls.labelled(names.PIPELINE_SPAN, name or pipeline.task or type(pipeline).__name__)
        span = calls.make_span(label, model, attributes)
    except Exception:
        integration.stand_aside()
        span = None
    if span is None:
        return original(*args, **kwargs)
    return calls.run(Call(pipeline, name, {}), span, original, args, kwargs)


def _stage(integration: Integration, stage: str, original: Function, args: Args, kwargs: Kwargs) -> Any:
    pipeline, call = args[0], calls.thread.call
    if call is None or call.owner is not pipeline:
        # Outside a call, the pipeline is going through a data set. Each batch is then a call.
        return (
            _pipeline(integration, original, args, kwargs)
            if stage == "forward"
            else original(*args, **kwargs)
        )
    in_worker = sys.modules["torch"].utils.data.get_worker_info() is not None
    if call.in_stage or in_worker:
        return original(*args, **kwargs)
    model = getattr(pipeline, "model", None)
    attributes = None
    if stage == "forward" and args[1:] and isinstance(args[1], Mapping):
        attributes = calls.forward_attributes(
            model, (), {k: v for k, v in args[1].items() if values.is_tensor(v)}
        )
    span = calls.make_span(calls.labelled(stage, call.name), model, attributes)
    return calls.run(call._replace(in_stage=True), span, original, args, kwargs)


class Transformers(Library):
    name = "transformers"
    summary = "wraps generate(), its stopping criteria, and the pipelines' calls and stages"
    seams = (
        Seam("transformers.generation.utils", ("GenerationMixin",), patch_generate),
        Seam("transformers.pipelines.base", ("Pipeline",), patch_pipeline),
    )
