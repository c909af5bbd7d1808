"""Learns from Dynamo when it compiles, what, and why."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import NamedTuple

from otel_gpu._compat import falls_back, warn_missing
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Function, Patches

MODULE = "torch._dynamo.callback"
_LATER_PHASES = {"LAZY_BACKWARD": "backward", "CUDAGRAPH_RECORDING": "CUDA graph"}
_MAX_REMEMBERED = 4096
_NAMED_KEY = r"\b(?:L|G|kwargs|_modules|_parameters|_buffers|__dict__)\['\w+'\]"
_WITHOUT_TEXT = re.compile(
    rf"""(?:tensor '(?:{_NAMED_KEY}|[^'"\n])*'(?= )|{_NAMED_KEY}|<class '[\w.]+'>|[^'"\n])*"""
)
_GUARD = re.compile(r"([\d/]+: )?(.*?)(?:\s+#.*?( \S+:\d+ in \S+).*|\s+#.*)?")
_OF_A_SHAPE = re.compile(r"^(?:tensor '|len\()|\.(?:size|stride|storage_offset|dim|ndimension)\(\)")
#: A short subscript is a position, and a long one may be a key.
_KEY = re.compile(r"(?<=\[)-?\d{3,}(?=\])")
_NUMBER = re.compile(r"(?<![\w.'])(?!(?<=[\w\])]\[)\d+\])-?\d[\w.]*(?:[+-]\d+)?")


class Compile(NamedTuple):
    function: str | None = None
    #: The guard that failed, if it is a recompile.
    reason: str | None = None


#: By compile id, for the phases that come after the function's frame is gone.
_functions: dict[str, str] = {}


@falls_back(None, "compiles get no spans")
def watch(patches: Patches, around: Callable[[Compile], AbstractContextManager[object]]) -> None:
    """Has each compile run inside `around(compile)`.

    Dynamo's own callbacks would not do: `torch.compiler.reset()` drops them, and threads share one count.
    """

    def make(original: Function) -> Function:
        @contextlib.contextmanager
        def install_callbacks(*args: object, **kwargs: object) -> Iterator[None]:
            try:
                found = _describe(*args[1:3])
            except Exception:
                own_failure()
                found = Compile()
            with around(found), original(*args, **kwargs):
                yield

        return install_callbacks

    handler = sys.modules[MODULE].CompilationCallbackHandler
    if not hasattr(handler, "install_callbacks"):
        raise AttributeError("install_callbacks")
    patches.wrap(handler, "install_callbacks", make)


def _describe(trigger: object = None, compile_id: object = None) -> Compile:
    """Before torch 2.8 there are no arguments."""
    if phase := _LATER_PHASES.get(getattr(trigger, "name", "")):
        function = _functions.get(str(compile_id))
        return Compile(function and f"{function} ({phase})")
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (
            frame.f_code.co_name == "_compile"
            and frame.f_globals["__name__"] == "torch._dynamo.convert_frame"
        ):
            try:
                function, reason = _name(frame.f_locals["code"]), frame.f_locals["recompile_reason"]
            except KeyError:
                warn_missing("compile spans name no function and no reason")
                break
            if len(_functions) >= _MAX_REMEMBERED:
                _functions.clear()
            _functions[str(compile_id)] = function
            return Compile(function, reason and _without_values(str(reason)))
    return Compile()


def _without_values(reason: str) -> str:
    """A guard shows an argument's value. Only sizes, strides, lengths and types stay, and the guard's line.

    It is cut at the first quote that is not part of a name, since nothing says where a text ends.
    """
    named = _WITHOUT_TEXT.match(reason)
    if named is None or (parts := _GUARD.fullmatch(named[0])) is None:
        return "…"
    compile_id, guard, line = parts.groups("")
    is_cut = parts.end(2) == named.end() and reason[named.end() :].startswith(("'", '"'))
    guard = _KEY.sub("…", guard)
    if not _OF_A_SHAPE.search(guard):
        guard = _NUMBER.sub("…", guard)
    return f"{compile_id}{guard}{'…' * is_cut}{line and f', at{line}'}"


def _name(code: CodeType) -> str:
    qualified: str = getattr(code, "co_qualname", "")
    return qualified if qualified.endswith(code.co_name) else code.co_name
