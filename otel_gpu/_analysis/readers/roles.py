"""The roles of spans from release 0.1, which did not write `otel_gpu.role`."""

from __future__ import annotations

from typing import Any

from otel_gpu._model import names

_BY_NAME = {
    names.DATALOADER_SPAN: names.DATA_ROLE,
    names.PREFETCH_SPAN: names.PREFETCH_ROLE,
    names.FORWARD_SPAN: names.FORWARD_ROLE,
    names.BACKWARD_SPAN: names.BACKWARD_ROLE,
    names.OPTIMIZER_SPAN: names.OPTIMIZER_ROLE,
    names.GRADIENT_WAIT_SPAN: names.WAIT_ROLE,
    names.COLLECTIVE_WAIT_SPAN: names.WAIT_ROLE,
    names.COMPILE_SPAN: names.COMPILE_ROLE,
    names.GC_SPAN: names.GC_ROLE,
    names.CHECKPOINT_SAVE_SPAN: names.SAVE_ROLE,
    names.CHECKPOINT_LOAD_SPAN: names.LOAD_ROLE,
    names.EVALUATION_SPAN: names.EVALUATION_ROLE,
    names.STALL_SPAN: names.STALL_ROLE,
    names.STOPPED_SPAN: names.STOPPED_ROLE,
    names.HARDWARE_ERROR_SPAN: names.HARDWARE_ERROR_ROLE,
}


def inferred_role(name: str, attributes: dict[str, Any]) -> str:
    if names.TIMELINE in attributes:  # a copy of its parent on the GPU's clock, with the parent's name
        return ""
    if names.STEP in attributes:
        return names.STEP_ROLE
    if role := _BY_NAME.get(name):
        return role
    if name.startswith(("forward ", "recompute ")):
        return names.FORWARD_ROLE
    return names.COLLECTIVE_ROLE if names.OPERATION in attributes else ""
