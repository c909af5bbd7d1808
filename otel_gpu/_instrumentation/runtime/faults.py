"""A file in the trace folder for what happens when Python can send nothing more. `readers/faults.py` reads it.

Its first line says whose it is. `faulthandler` adds the stack of a fatal signal, and C's `exit` a status.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import json
import os
import weakref
from pathlib import Path

from opentelemetry.trace import SpanContext

from otel_gpu._model import fault_files, names
from otel_gpu._util import descriptors, unmocked


class _Descriptor:
    """`faulthandler` alone holds it, so it goes when the program disables that or gives it another file."""

    def __init__(self, path: Path) -> None:
        self._number = descriptors.moved_up(unmocked.open_descriptor(path, os.O_WRONLY | os.O_APPEND))
        self._close = functools.partial(os.close, self._number)

    def __del__(self) -> None:
        # Not `weakref.finalize`: its first use registers its hook at exit. Were that before multiprocessing's,
        # a program that stops its children in a finalizer, as vLLM does, would wait for them for ever.
        if hasattr(self, "_close"):
            self._close()

    def fileno(self) -> int:
        return self._number


class FaultFile:
    def __init__(self, folder: str | Path, start: SpanContext, lineage: str, rank: int | None) -> None:
        """`start` is the process's first record."""
        from otel_gpu._export import resource  # it imports the SDK

        keys = (names.SERVICE_NAME, names.HOST_NAME, names.PID, names.SERVICE_INSTANCE)
        process = [resource.of_this_process().attributes.get(key, "") for key in keys]
        trace_id = f"{start.trace_id:032x}"
        header = {
            "trace_id": trace_id,
            "parent_id": start.span_id,
            "lineage": lineage,
            "rank": rank,
            "process": process,
        }
        self._path, self._header = Path(folder, trace_id + fault_files.SUFFIX), json.dumps(header) + "\n"
        self._descriptor: weakref.ref[_Descriptor] | None = None

    def catch_signals(self) -> None:
        if not faulthandler.is_enabled():
            with contextlib.suppress(OSError):  # the exporter warns of a folder that it can't write to
                self._path.write_text(self._header)
                faulthandler.enable(descriptor := _Descriptor(self._path), all_threads=True)
                self._descriptor = weakref.ref(descriptor)

    def release_signals(self) -> None:
        if self._descriptor is not None and self._descriptor() is not None:
            faulthandler.disable()

    def close(self, *, await_status: bool) -> None:
        """With `await_status`, glibc calls `fputc(status, file)` once Python has ended. That can't be undone."""
        self.release_signals()
        with contextlib.suppress(OSError, AttributeError, TypeError):  # the last two where there is no glibc
            self._path.unlink(missing_ok=True)
            if await_status:
                libc = ctypes.CDLL(None)
                on_exit, libc.fopen.restype = libc.on_exit, ctypes.c_void_p
                self._path.write_text(self._header + fault_files.BEFORE_STATUS)
                if file := libc.fopen(os.fsencode(self._path), b"a"):
                    on_exit(libc.fputc, ctypes.c_void_p(file))
