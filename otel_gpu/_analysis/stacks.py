"""Reads the stacks and tracebacks that spans carry as text."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

from otel_gpu._analysis.model import Span
from otel_gpu._model import names
from otel_gpu._util.text import LIBRARY_PATH

#: Of the spans that say where a process stood.
ROLES = (names.STALL_ROLE, names.STOPPED_ROLE, names.PROCESS_ROLE)
_FRAME = re.compile(r'^[ |]*File "(.+)", line (\d+)', re.MULTILINE)
_COLLECTIVES = re.compile(r"distributed_c10d\.py$|_functional_collectives\.py$|[/\\]rendezvous\.py$")
_TRAINING = re.compile(r'torch[/\\](autograd[/\\]|nn[/\\]modules[/\\]module\.py", line \d+, in _call_impl)')
_CHAINED = re.compile(r"\n(?:The above exception was the direct|During handling of the above) .*\n\n")
#: What a rank is told when another has gone or never comes.
PEER_ERROR = re.compile(
    r"Dist(Backend|Network|Store)Error|gloo/transport|remote process exited"
    r"|RuntimeError.*(Connection (closed|reset)|[Tt]imed out waiting|monitoredBarrier|NCCL communicator was aborted)"
)


def thrown(span: Span | None) -> str:
    """The traceback of its exception."""
    texts = (values.get(names.EXCEPTION_STACKTRACE) for _, values in (span.events if span else ()))
    return str(next(filter(None, texts), ""))


def of(span: Span | None) -> str:
    """Where the span says that its process stood, or else its exception's traceback."""
    return str((span and span.attributes.get(names.STACKTRACE)) or thrown(span))


def line(stack: str) -> str:
    """The innermost line of the program's own code, such as `train.py:88`."""
    frames = _FRAME.findall(stack)
    own = [frame for frame in frames if not LIBRARY_PATH.search(frame[0])] or frames
    return f"{PureWindowsPath(own[-1][0]).name}:{own[-1][1]}" if own else ""  # it knows both separators


def in_collective(stack: str) -> bool:
    files = [file for file, _ in _FRAME.findall(stack) if "otel_gpu" not in PureWindowsPath(file).parts]
    return any(map(_COLLECTIVES.search, files[-1:]))


def chain(traceback: str) -> list[tuple[str, str]]:
    """Each exception of a traceback, the first first: its text, and the part from its type on."""
    texts = _CHAINED.split(traceback)
    return [(text, re.sub(r"\ATraceback .*\n(  .*\n)*", "", text).strip()) for text in texts]


def was_handled(error: tuple[str, str], later: tuple[str, str]) -> bool:
    """Whether the first of two exceptions was no failure, or the training went on in its `except` clause."""
    went_on = PEER_ERROR.search(later[1]) and _TRAINING.search(later[0]) and not PEER_ERROR.search(error[1])
    return bool(went_on) or error[1].startswith("StopIteration")
