"""Facts about torch that need no device."""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from otel_gpu._util import imports


def parse_target(device: Any, stream: Any) -> tuple[bool, int | None]:
    """From a span's arguments: whether it measures the host only, and which device, if it names one."""
    index = None
    if isinstance(device, int) and not isinstance(device, bool) and device >= 0:
        index = device
    elif device is not None:
        match = re.fullmatch(r"(cuda|cpu|mps|xpu|meta)(?::(\d+))?", str(device))
        if match is None:
            raise ValueError(
                f"device must be 'cpu', 'cuda', 'cuda:N', an index or a torch.device, not {device!r}"
            )
        if match[1] != "cuda":
            if stream is not None:
                raise ValueError(f"stream= can't go with device={device!r}")
            return True, None
        index = None if match[2] is None else int(match[2])
    if stream is None:
        return False, index
    if not hasattr(stream, "stream_id") or getattr(stream.device, "type", None) != "cuda":
        raise TypeError(f"stream must be a torch.cuda.Stream, not {type(stream).__name__}")
    if index not in (None, stream.device_index):
        raise ValueError(f"the stream is on {stream.device}, but device is {device!r}")
    return False, stream.device_index


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("torch._C"), "OutOfMemoryError", ()))


@functools.cache
def versions() -> tuple[str | None, str | None]:
    """Of torch and of the CUDA that it was built for, without importing torch."""
    if (module := getattr(imports.imported("torch"), "version", None)) is None:
        package = PathFinder.find_spec("torch")
        path = package and package.origin and Path(package.origin).with_name("version.py")
        spec = importlib.util.spec_from_file_location("version", path) if path and path.exists() else None
        if spec is None or spec.loader is None:
            return None, None
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return str(module.__version__), module.cuda
