"""Whether `torch.compile` is at work. Compiled regions have no spans."""

from __future__ import annotations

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


def in_compiled_region() -> bool:
    """True between the graphs of a compiled call, where Dynamo would try to compile our own code."""
    try:
        return bool(sys.modules["torch._C"]._dynamo.eval_frame.get_eval_frame_callback())
    except (KeyError, AttributeError):
        return False
