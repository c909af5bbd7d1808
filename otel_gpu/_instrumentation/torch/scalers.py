"""Takes a `GradScaler`'s factor out of the loss, and ends a step whose update it skips."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from otel_gpu._compat.dynamo import keep_dynamo_out
from otel_gpu._instrumentation.base import INSTRUMENT, RUN, Instrumentation, intercept, when_imported
from otel_gpu._instrumentation.torch import optimizers, scalars
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.thread_state import thread
from otel_gpu._training import steps
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

_CLASSES = {"torch": "GradScaler", "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler"}


def _scale(original: Function, args: Args, kwargs: Kwargs) -> object:
    result = original(*args, **kwargs)
    if args[0].is_enabled():
        scalars.note_scaling(args[0], result)
    return result


def _step(original: Function, args: Args, kwargs: Kwargs) -> object:
    optimizer = args[1] if args[1:] else kwargs.get("optimizer")
    if optimizer is None or not args[0].is_enabled():
        return original(*args, **kwargs)
    _before_step(args[0])
    result = original(*args, **kwargs)
    _after_step(optimizer)
    return result


def _before_step(scaler: object) -> None:
    try:
        thread.updater = 0
        finder.before_update()
        if (step := steps.current()) is not None:
            scalars.note_scaled_update(step, scaler)
    except Exception:
        own_failure()


def _after_step(optimizer: Any) -> None:
    try:
        if not thread.updater and optimizers.is_watched(optimizer):
            optimizers.note_update(optimizer, 1)
            finder.after_update(id(optimizer))
    except Exception:
        own_failure()


def _wrap(patches: Patches, module: ModuleType) -> None:
    keep_dynamo_out(_scale, _step, and_callees=False)
    keep_dynamo_out(_before_step, _after_step, scalars.note_scaling)
    kind = getattr(module, _CLASSES[module.__name__])
    for name, around in (("scale", _scale), ("step", _step)):
        if name in vars(kind):
            intercept(patches, kind, name, around, compiles=True)


class Scalers(Instrumentation):
    name = "scalers"
    summary = "wraps GradScaler's scale and step"
    entries = (INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        for name in _CLASSES:
            when_imported(patches, name, functools.partial(_wrap, patches))
