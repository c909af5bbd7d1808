"""Reads what is new in a folder, a file or Jaeger. With some spans comes whether earlier ones were passed over."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from otel_gpu._analysis.model import Span, TraceError
from otel_gpu._analysis.readers import documents, faults, files
from otel_gpu._analysis.readers.jaeger import Jaeger
from otel_gpu._analysis.readers.skipped import Skipped
from otel_gpu._model import fault_files, names

Batches = Iterator[tuple[Iterable[Span], bool]]
_LINES_START = b'{"resourceSpans"'
#: Of what is there at first, so much is read from the files of the last minute, and as much from the others.
_BACKLOG_BYTES = 16 << 20
#: How far back Jaeger is searched: at first, at most, and from the last call's end each time and now and then.
FIRST_S, _MOST_S, _OVERLAP_S, _SWEEP_S = 300, 1800, 5, 90


class Files:
    def __init__(self, source: str, warn: files.Warn) -> None:
        self._source, self._warn = os.path.expanduser(source), warn
        # By inode, which outlasts a renaming: the size, the offset, and the bytes before it, which a new file lacks.
        self._places: dict[tuple[int, int], tuple[object, int, bytes]] = {}

    def read(self) -> Batches:
        found, places = sorted(self._listing(), key=lambda entry: entry[1].st_mtime), {}
        older = sum(status.st_mtime < found[-1][1].st_mtime - 60 for _, status in found)
        for at, (path, status) in enumerate(found):
            key, state = (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns)
            seen, offset, before = places[key] = self._places.get(key, (None, 0, b""))
            share = _BACKLOG_BYTES // (older if at < older else len(found) - older)
            start = 0 if self._places else max(0, status.st_size - share)
            try:
                if seen != state and status.st_size > len(_LINES_START):
                    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                        yield from self._new_in(file, offset, before, start)
                        file.seek(-min(offset := file.tell(), 256), os.SEEK_CUR)
                        places[key] = state, offset, file.read(min(offset, 256))
            except (OSError, ValueError, TraceError, documents.TooLong, RecursionError) as error:
                self._warn(f"skipped {path}: {error}")
                places[key] = state, offset, before
        self._places = places or self._places

    def _listing(self) -> Iterator[tuple[str, os.stat_result]]:
        if not os.access(self._source, os.R_OK):
            raise TraceError(f"{self._source} is not there, or can't be read")
        paths = [self._source] * os.path.isfile(self._source)
        for parent, folders, entries in os.walk(self._source):
            folders[:] = [name for name in folders if name[0] != "."]
            ours = (
                name for name in entries if files.TRACE_FILE.search(name) or name.endswith(fault_files.SUFFIX)
            )
            paths += [parent + os.sep + name for name in ours if name[0] != "."]
        for path in paths:
            with contextlib.suppress(OSError):  # a running job deletes its oldest files
                yield path, os.stat(path)

    def _new_in(self, file: io.BufferedReader, offset: int, before: bytes, start: int) -> Batches:
        """Leaves the file after its last whole line. One that is not OTLP's JSON lines is read whole."""
        if file.name.endswith(fault_files.SUFFIX):
            yield faults.read_fault(Path(file.name)), False
        elif not file.peek(len(_LINES_START)).startswith(_LINES_START):
            yield files.read_stream(file, file.name, self._warn, lambda _: None, strict=False), False
        else:
            if start:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
                    start = whole.rfind(b"\n", 0, start) + 1
            file.seek(offset - len(before))
            offset = file.seek(offset if before and file.read(len(before)) == before else start)
            while data := b"".join(line for line in file.readlines(_BACKLOG_BYTES) if line[-1:] == b"\n"):
                skipped, text = Skipped(), data.decode(errors="backslashreplace")
                yield documents.read_text(iter([text]), skipped, skipped.damage), offset == start > 0
                for warning in skipped.warnings():
                    self._warn(f"{file.name}, from byte {offset:,}: {warning}")
                offset = file.seek(offset + len(data))
                if len(data) < _BACKLOG_BYTES:
                    break
            file.seek(offset)


class Search:
    """Jaeger has no cursor, and finds a span by its start. So a search begins before the last call's end."""

    def __init__(self, url: str, service: str | None, warn: files.Warn) -> None:
        self._jaeger = Jaeger(url, warn, lambda _: None)
        self._service, self._latest, self._swept = self._jaeger.service or service, 0.0, 0.0
        if not self._service:
            raise TraceError(f"{url}: name a service with --service")

    def read(self) -> Batches:
        sweeps = (now := time.time()) > self._swept + _SWEEP_S / 3  # for long calls, and hosts that are late
        since = self._latest - (_SWEEP_S if sweeps else _OVERLAP_S) if self._latest else now - FIRST_S
        yield (
            map(self._noted, self._jaeger.spans(self._service, None, min(_MOST_S, now - since))),
            not self._swept,
        )
        self._swept = now if sweeps else self._swept

    def _noted(self, span: Span) -> Span:
        if span.role not in (names.PROCESS_ROLE, names.STALL_ROLE, names.GC_ROLE):
            self._latest = max(self._latest, min(time.time(), span.end / 1e9))
        return span
