"""Whether `torch.compile` is at work. Compiled regions have no spans."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable


def compiling() -> bool:
    """True only as Dynamo traces it. It reads nothing that changes, so it causes no recompile."""
    try:
        return sys.modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):
        return False


def quickest_check() -> Callable[[], bool]:
    """`compiling`, less its detour if torch is imported already."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return getattr(compiler, "is_dynamo_compiling", compiling)


def nullcontext_will_do() -> bool:
    """Dynamo runs this as it traces `span()`, and keeps the answer as a constant.

    Before torch 2.14, `nullcontext(x)` gives None, which matters only to a `with` that has an `as`.
    """
    try:
        model = sys.modules["torch._dynamo.variables.ctx_manager"].NullContextVariable
        if "enter_result" in inspect.signature(model.__init__).parameters:
            return True
        caller = sys._getframe(1).f_locals["tx"].parent  # Dynamo's interpreter of the frame that calls `span`
        following = [each.opname for each in caller.instructions[caller.instruction_pointer :][:2]]
        return following in (["BEFORE_WITH", "POP_TOP"], ["SETUP_WITH", "POP_TOP"])
    except (KeyError, AttributeError):
        return False


nullcontext_will_do._dynamo_marked_constant = True  # type: ignore[attr-defined]


def in_compiled_region() -> bool:
    """True between the graphs of a compiled call, where Dynamo would try to compile our own code."""
    try:
        return bool(sys.modules["torch._C"]._dynamo.eval_frame.get_eval_frame_callback())
    except (KeyError, AttributeError):
        return False
