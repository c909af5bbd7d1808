"""Decodes a large file on a second core, while this process analyses the spans that came before."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO

from otel_gpu._analysis.model import Span, TraceError
from otel_gpu._analysis.readers.files import Warn

Advance = Callable[[int], None]
Reader = Callable[[Warn, Advance], Iterator[Span]]

MIN_BYTES = 8 << 20
_BATCH_SPANS = 1000


def pays(size: int) -> bool:
    """A fork is safe only where no other thread can hold a lock."""
    is_safe = sys.platform == "linux" and threading.active_count() == 1
    return size >= MIN_BYTES and is_safe and len(os.sched_getaffinity(0)) > 1


def read(reader: Reader, name: str, warn: Warn, advance: Advance) -> Iterator[Span]:
    """What `reader(warn, advance)` gives, says and raises."""
    ours, theirs = os.pipe()
    with open(ours, "rb") as incoming:
        with open(theirs, "wb") as outgoing:
            if not (pid := os.fork()):
                try:
                    incoming.close()
                    _send(reader, outgoing)
                finally:
                    os._exit(0)
        try:
            while (message := pickle.load(incoming)) is not None:
                if isinstance(message, Exception):
                    raise message
                spans, warnings, count = message
                advance(count)
                yield from map(Span._make, spans)
                for warning in warnings:
                    warn(warning)
        except (EOFError, pickle.UnpicklingError):
            raise TraceError(
                f"{name}: the process that read it was ended, perhaps for lack of memory"
            ) from None
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _send(reader: Reader, pipe: IO[bytes]) -> None:
    spans, warnings, counts = list[tuple[object, ...]](), list[str](), list[int]()

    def flush() -> None:
        pipe.write(pickle.dumps((spans, warnings, sum(counts))))
        pipe.flush()
        del spans[:], warnings[:], counts[:]

    failure = None
    try:
        for span in reader(warnings.append, counts.append):
            spans.append(tuple(span))
            if len(spans) == _BATCH_SPANS:
                flush()
    except Exception as error:
        failure = error
    flush()
    pipe.write(pickle.dumps(failure))
    pipe.flush()
