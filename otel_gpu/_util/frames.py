"""Tells the program's own frames from those of libraries."""

from __future__ import annotations

import functools
import os
import re
from types import FrameType

from otel_gpu._util.text import LIBRARY_PATH

_COMMAND = re.compile(r"/bin/[^/.]+$")  # the script that pip makes for an entry point


@functools.lru_cache(4096)
def _is_library(file: str) -> bool:
    return bool(LIBRARY_PATH.search(file) or _COMMAND.search(file))


def own(top: FrameType) -> FrameType:
    """The innermost frame of the program's own code or, if all of it is installed, `top`."""
    frame: FrameType | None = top
    while frame is not None and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame or top


def describe(frame: FrameType) -> str:
    """Such as `reward (train.py:88)`."""
    code = frame.f_code
    return f"{code.co_name} ({os.path.basename(code.co_filename)}:{frame.f_lineno or code.co_firstlineno})"
