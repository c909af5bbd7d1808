"""`otel_gpu.record_scalars` and `otel_gpu.record_image`."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from otel_gpu._compat.dynamo import compiling
from otel_gpu._config import state
from otel_gpu._core import resolver
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import run_in
from otel_gpu._cuda.readback import Readback
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._model.values import is_tensor, text
from otel_gpu._training import steps, windows
from otel_gpu._training.values import Part, Recorded
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure, warn_once

MAX_IMAGES = 256
MAX_IMAGE_VALUES = 2**24
_REDUCE_ON_DEVICE_PAST = 4096


def record_scalars(values: Mapping[str, Any]) -> None:
    """Records numbers on the current step, without waiting for the GPU.

    A value is a number, a tensor, a NumPy array, or a list of those. What is recorded under one name
    within one step is averaged. Tensors are detached and copied, so they may be changed afterwards.
    """
    if compiling():
        return
    if not isinstance(values, Mapping):
        raise TypeError(
            f"record_scalars takes a mapping such as {{'loss': loss}}, not {type(values).__name__}"
        )
    flat = {_checked_name(name): list(_leaves(name, value)) for name, value in values.items()}
    if (step := steps.current()) is not None:
        add(step, step.recorded.scalars, flat)
    elif state.threshold and steps.thread.captured is None:
        span = _Scalars(Spec("scalars", device="cpu"), "scalars")
        span.recorded = Recorded()
        run_in(span, _record_outside_steps, (span, flat), {})


class _Scalars(ActiveSpan):
    recorded: Recorded

    def on_finished(self, finished: FinishedSpan) -> None:
        self.recorded.write_scalars(self.span)


def _record_outside_steps(span: _Scalars, flat: dict[str, list[Any]]) -> None:
    if span.entry is not None:
        warn_once(
            "no step",
            "scalars recorded outside a step go on a span of their own, and not in the training log.",
        )
        add(span, span.recorded.scalars, flat)


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"a name must be a string that is not empty, not {name!r}")
    return text(name, 256)


def _leaves(name: str, value: Any) -> Iterator[Any]:
    """Numbers, and tensors that are not empty."""
    numpy = sys.modules.get("numpy")
    if is_tensor(value) and not value.is_complex() and not value.is_meta:
        if hasattr(value, "placements"):
            if not all(placement.is_replicate() for placement in value.placements):
                raise TypeError(f"{name!r} is spread over the ranks: record its full_tensor() or to_local()")
            value = value.to_local()
        if value.numel():
            yield value
    elif isinstance(value, numbers.Real):
        yield float(value)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(name, each)
    elif (
        numpy is not None and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf"
    ):
        yield from map(float, value.ravel().tolist())
    else:
        raise TypeError(
            f"{name!r} must be a real number, a tensor or a list of them, not {type(value).__name__}"
        )


def add(span: ActiveSpan, scalars: dict[str, list[Part]], flat: dict[str, list[Any]]) -> None:
    for name, leaves in flat.items():
        if parts := read(span, leaves):
            scalars.setdefault(name, []).extend(parts)


def read(span: ActiveSpan, leaves: list[Any]) -> list[Part]:
    """Starts reading floats and tensors, unless nothing will show them."""
    try:
        return [_part(span, leaf) for leaf in leaves] if span.recording or windows.is_kept_here() else []
    except Exception as error:
        _explain(error)
        return []


def _part(span: ActiveSpan, leaf: Any) -> Part:
    if isinstance(leaf, float):
        return Part(leaf)
    count: int = leaf.numel()
    if count > _REDUCE_ON_DEVICE_PAST:
        torch = sys.modules["torch"]
        leaf = leaf.detach().mean(dtype=torch.float64 if leaf.dtype == torch.float64 else torch.float32)
    return Part(_copy(span, leaf), count)


def _copy(span: ActiveSpan, tensor: Any) -> Readback:
    copy = Readback(span.gpu, tensor)
    if copy.stream is not None:
        resolver.submit(copy)
    return copy


def _explain(error: Exception) -> None:
    reraise_interrupt()
    if isinstance(error, RuntimeError):  # the device has failed or is full, or the layout can't be copied
        warn_once("readback", "a tensor could not be recorded: %s", str(error).partition("\n")[0])
    else:
        own_failure()


def record_image(name: str, images: Any) -> None:
    """Shows pictures of the current step as one grid in TensorBoard, without waiting for the GPU.

    It does nothing unless `OTEL_GPU_TENSORBOARD_DIR` is set and this is rank 0.

    Args:
        name: The grid's tag.
        images: A tensor or NumPy array shaped (H, W), (C, H, W) or (N, C, H, W) with 1, 3 or 4 channels, which
            may also come last; or a list of those, of one size. Floats run from 0 to 1, integers from 0 to 255.
            At most 256 pictures and 2**24 values.
    """
    if compiling():
        return
    name = _checked_name(name)
    batches = [_batch(each) for each in (images if isinstance(images, list | tuple) else [images])]
    if len({batch.shape[1:] for batch in batches}) != 1:
        raise ValueError("images must hold at least one picture, and all of one size")
    if sum(map(len, batches)) > MAX_IMAGES or sum(batch.numel() for batch in batches) > MAX_IMAGE_VALUES:
        raise ValueError(
            f"a grid holds at most {MAX_IMAGES} pictures and 2**24 values: pass fewer, or smaller"
        )
    if (step := steps.current()) is None:
        if state.threshold:
            warn_once("no step for image", "record_image is ignored outside `with otel_gpu.step():`.")
    elif step.policy.always_measured:  # which is when TensorBoard is written here
        try:
            step.recorded.images[name] = [_copy(step, batch) for batch in batches]
        except Exception as error:
            _explain(error)


def _batch(image: Any) -> Any:
    """A view shaped (N, C, H, W)."""
    import torch

    if not isinstance(image, torch.Tensor):
        if not hasattr(image, "__array__"):
            raise TypeError(f"images must be tensors or NumPy arrays, not {type(image).__name__}")
        image = torch.from_numpy(image.__array__().copy())
    batch = image.detach()[(None,) * max(4 - image.dim(), 0)]
    if batch.dim() == 4 and batch.shape[1] not in (1, 3, 4):
        batch = batch.permute(0, 3, 1, 2)
    if image.dim() not in (2, 3, 4) or batch.shape[1] not in (1, 3, 4) or not batch.numel():
        raise ValueError(
            f"images must be (H, W), (C, H, W) or (N, C, H, W) with C 1, 3 or 4, not {tuple(image.shape)}"
        )
    return batch
