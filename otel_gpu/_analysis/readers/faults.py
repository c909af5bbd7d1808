"""Reads a fault file as the end record that its process could not send."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from otel_gpu._analysis.model import Process, Span
from otel_gpu._model import fault_files, names

_MAX_BYTES = 1 << 20
_SIGNALS = {
    "Aborted": "SIGABRT",
    "Segmentation": "SIGSEGV",
    "Bus": "SIGBUS",
    "Illegal": "SIGILL",
    "Floating": "SIGFPE",
}
_FATAL = re.compile(rf"Fatal Python error: ({'|'.join(_SIGNALS)})")
_FRAME = re.compile(r'^(  File ".+", line \d+) (in .*)', re.MULTILINE)


def read_fault(path: Path) -> Iterator[Span]:
    """Nothing if the process is still there or was killed, or if the file is not one of ours."""
    try:
        with path.open("rb") as file:
            header, rest, time = (
                json.loads(file.readline(_MAX_BYTES)),
                file.read(_MAX_BYTES),
                path.stat().st_mtime_ns,
            )
        trace_id, parent, rank = (
            f"{int(header['trace_id'], 16):032x}",
            int(header["parent_id"]),
            header["rank"],
        )
        rank, process = None if rank is None else int(rank), Process(*map(str, header["process"]))
        attributes: dict[str, object] = {
            names.PROCESS_LINEAGE: str(header["lineage"]),
            names.NATIVE_THREAD: False,
        }
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return
    text = rest.decode(errors="replace")
    if rest[:-1] == fault_files.BEFORE_STATUS.encode():
        attributes |= {names.ENDED_BY: "exit", names.EXIT_STATUS: rest[-1]}
    elif fatal := _FATAL.search(text):
        # The main thread comes last, and in each the innermost frame first.
        threads = [each for each in text.split("\n\n") if _FRAME.search(each)]
        current = [each for each in threads if "Current thread" in each]
        frames = _FRAME.findall("".join((current or threads)[-1:]))
        stack = "".join(f"{place}, {function}\n" for place, function in reversed(frames))
        attributes |= {
            names.ENDED_BY: _SIGNALS[fatal[1]],
            names.STACKTRACE: stack,
            names.NATIVE_THREAD: not current,
        }
    else:
        return
    name, failed = names.PROCESS_END_SPAN, attributes.get(names.EXIT_STATUS) != 0
    yield Span(
        trace_id,
        parent ^ 1,
        parent,
        name,
        time,
        time,
        failed,
        True,
        rank,
        None,
        attributes,
        process,
        role=names.PROCESS_ROLE,
    )
