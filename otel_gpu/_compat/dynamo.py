"""Whether `torch.compile` is at work. Compiled regions have no spans."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext

from opentelemetry.trace import INVALID_SPAN, Span

from otel_gpu._compat import falls_back, warn_missing
from otel_gpu._util import imports


def compiling() -> bool:
    """True only as Dynamo traces it. It reads nothing that changes, so it causes no recompile."""
    try:
        return sys.modules["torch.compiler"].is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):
        return False


def quickest_check() -> Callable[[], bool]:
    """`compiling`, less its detour if torch is imported already."""
    return getattr(imports.imported("torch.compiler"), "is_dynamo_compiling", compiling)


def _usable_nullcontext() -> str:
    """Dynamo runs this as it traces `span()` or `step()`, and keeps the answer as a constant.

    Before torch 2.14 it mishandles `nullcontext(x)`. An empty one still serves a `with` that has no `as`.
    """
    try:
        model = sys.modules["torch._dynamo.variables.ctx_manager"].NullContextVariable
        if "enter_result" in inspect.signature(model.__init__).parameters:
            return "any"
        # Dynamo's interpreter of the frame that has called one of them, which has called `stand_in`.
        caller = sys._getframe(1).f_locals["tx"].parent.parent
        following = [each.opname for each in caller.instructions[caller.instruction_pointer :][:2]]
        return "empty" if following in (["BEFORE_WITH", "POP_TOP"], ["SETUP_WITH", "POP_TOP"]) else "none"
    except (KeyError, AttributeError):
        return "none"


_usable_nullcontext._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Inert:
    def __enter__(self) -> Span:
        return INVALID_SPAN

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: object) -> object:
        return function


def stand_in() -> object:
    """A `with` block as Dynamo traces it. A graph can break inside nullcontext, but not inside `_Inert`."""
    usable = _usable_nullcontext()
    if usable == "any":
        return nullcontext(INVALID_SPAN)
    return nullcontext() if usable == "empty" else _Inert()


def in_compiled_region() -> bool:
    """True between the graphs of a compiled call, where Dynamo would try to compile our own code."""
    try:
        return bool(sys.modules["torch._C"]._dynamo.eval_frame.get_eval_frame_callback())
    except KeyError:  # torch is not imported
        return False
    except AttributeError:
        warn_missing("spans between the graphs of compiled code may cause graph breaks")
        return False


@falls_back(None, "torch.compile may try to compile the library's hooks")
def keep_dynamo_out(*functions: Callable[..., object] | None, and_callees: bool = True) -> None:
    """Dynamo may inline these, but never compiles one by itself: all models share their code and its cache."""
    if (core := sys.modules.get("torch._C")) is not None:
        frames = core._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        for function in filter(None, functions):
            strategy = frames._FrameExecStrategy(skip, skip if and_callees else default)
            frames.set_code_exec_strategy(function.__code__, strategy)
