"""Turns what the user named (folders, files, URLs) into one stream that has each span once."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from otel_gpu._analysis.model import Span, TraceError
from otel_gpu._analysis.phrases import listed, moment
from otel_gpu._analysis.readers import ahead, dumps
from otel_gpu._analysis.readers.faults import read_fault
from otel_gpu._analysis.readers.files import Warn, files_in, read_stream
from otel_gpu._analysis.readers.jaeger import Jaeger, is_url
from otel_gpu._analysis.readers.progress import Progress
from otel_gpu._model import fault_files
from otel_gpu._util.text import counted

_STDIN = Path("-")


@dataclass(frozen=True)
class Query:
    sources: Sequence[str]
    service: str | None = None
    since_s: float | None = None  # how far back to read
    trace_id: str | None = None  # a whole id, which spares a Jaeger the search

    def __str__(self) -> str:
        more = f" and {len(self.sources) - 3} more" if self.sources[3:] else ""
        return ", ".join(self.sources[:3]) + more


def read(query: Query, warn: Warn, dumped: list[dumps.Dump] | None = None) -> Iterator[Span]:
    """Every span once, with `ours` false on those of other instrumentations and other services."""
    seen: set[int] = set()
    services: set[str] = set()
    useful: set[str] = set()
    others = backwards = latest = 0
    since = time.time_ns() - query.since_s * 1e9 if query.since_s else 0
    for source, service, spans in _streams(query, warn):
        if isinstance(spans, Path) and dumped is not None:
            dumped.append(dump := dumps.read(spans, warn))
            useful |= {source} if dump.written else set()
        for span in () if isinstance(spans, Path) else spans:
            if since and span.end < since and not is_url(source):  # Jaeger gives whole traces
                latest = max(latest, span.end)
                continue
            if span.ours:
                services.add(span.process.service)
                if service and span.process.service != service:
                    span = span._replace(ours=False)
                elif span.end >= span.start:
                    useful.add(source)
            # Ids alone will not do: processes that seed `random` draw the same ones from the SDK.
            # Some formats round a time to microseconds, and others cut it.
            key = hash((span.trace_id, span.id, span.rank)) + span.start // 1000
            if key in seen or key - 1 in seen or key + 1 in seen:
                continue
            seen.add(key)
            if span.end < span.start:
                backwards += 1
                continue
            others += not span.ours
            yield span
    if backwards:
        warn(f"{query}: skipped {counted(backwards, 'span')} with an end before the start")
    if not useful:
        if latest:
            raise TraceError(
                f"{query}: no spans as recent as --since; the last ended at {moment(latest / 1e6)}"
            )
        if services and others:
            raise TraceError(f"{query}: no spans of that service, only of {', '.join(sorted(services))}")
        only = f" of otel_gpu, only {others:,} of other programs" if others else ""
        raise TraceError(f"{query}: no spans{only}{', and no dump that can be read' * bool(dumped)}")
    if unused := [source for source in query.sources if source not in useful]:
        warn(f"{listed(unused)}: no spans of {f'service {query.service}' if query.service else 'otel_gpu'}")


def _streams(query: Query, warn: Warn) -> Iterator[tuple[str, str | None, Iterator[Span] | Path]]:
    """For each file or Jaeger: its source, the service that was asked of it, and its spans or a dump's path."""
    urls = list(filter(is_url, query.sources))
    files: list[tuple[str, Path, bool]] = []  # the last says whether the user named the file itself
    for source in dict.fromkeys(query.sources):
        if source not in urls:
            with _naming(path := Path(source).expanduser()):
                if path != _STDIN and path.is_dir():
                    files += [(source, file, False) for file in files_in(path, warn)]
                else:
                    files.append((source, path, True))
    total, dumped = 0, {path: path for path in dumps.among(path for _, path, _ in files)}
    for _, path, named in files:
        if path != _STDIN:
            with _naming(path), contextlib.suppress(*([] if named else [FileNotFoundError])):
                total += path.stat().st_size
    progress = Progress(None if urls else total)

    def warn_between_bars(message: str) -> None:
        progress.clear()
        warn(message)

    try:
        for source, path, named in files:
            yield source, query.service, dumped.get(path) or _file(path, named, warn_between_bars, progress)
        for url in urls:
            jaeger = Jaeger(url, warn_between_bars, progress.advance)
            service = jaeger.service or query.service
            yield url, service, jaeger.spans(service, query.trace_id, query.since_s)
    finally:
        progress.clear()


def _file(path: Path, named: bool, warn: Warn, progress: Progress) -> Iterator[Span]:
    if path == _STDIN:
        yield from read_stream(sys.stdin.buffer, "standard input", warn, progress.advance)
        return
    if path.suffix == fault_files.SUFFIX:
        yield from read_fault(path)
        return
    with _naming(path):
        try:
            stream = path.open("rb")
        except FileNotFoundError:
            if named:
                raise
            warn(f"skipped {path}: it is no longer there")  # a running job deletes its oldest files
            return
        with stream:
            reader: ahead.Reader = functools.partial(read_stream, stream, str(path), strict=named)
            if ahead.pays(os.fstat(stream.fileno()).st_size):
                reader = functools.partial(ahead.read, reader, str(path))
            yield from reader(warn, progress.advance)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror or error}") from None
