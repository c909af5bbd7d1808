"""Reads spans from files and other byte streams, as people really have them."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from otel_gpu._analysis.model import Span, TraceError
from otel_gpu._analysis.readers import dumps, packing
from otel_gpu._analysis.readers.documents import TooLong, read_text
from otel_gpu._analysis.readers.skipped import Skipped
from otel_gpu._model import fault_files

Warn = Callable[[str], None]

TRACE_FILE = re.compile(r"\.(jsonl?|ndjson|(bin)?pb)(\.\d+)?(\.gz|\.zst)?$", re.IGNORECASE)


def files_in(folder: Path, warn: Warn) -> list[Path]:
    """The trace files and dumps in a folder and below it, without hidden ones."""

    def fail(error: OSError) -> None:
        raise TraceError(f"{error.filename}: {error.strerror}")

    found: list[Path] = []
    hidden: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        # macOS leaves a "._" file beside each file that it copies.
        unusual = [name for name in names if TRACE_FILE.search(name) and not name.startswith("._")]
        hidden += [Path(parent, name) for name in folders + unusual if name.startswith(".")]
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    traces = sorted(dumps.among(found).union(path for path in found if TRACE_FILE.search(path.name)))
    faults = sorted(path for path in found if path.suffix == fault_files.SUFFIX)
    _warn_of(hidden, "hidden", warn)
    _warn_of(set(found).difference(traces, faults), "not named *.jsonl or *.json", warn)
    if not traces:
        raise TraceError(f"{folder}: no *.jsonl or *.json file in this folder, and no Flight Recorder dump")
    return traces + faults


def _warn_of(paths: Iterable[Path], reason: str, warn: Warn) -> None:
    if ordered := sorted(paths):
        more = f" and {len(ordered) - 1:,} more" if ordered[1:] else ""
        warn(f"skipped {ordered[0]}{more}: {reason}")


def read_stream(
    stream: IO[bytes],
    name: str,
    warn: Warn,
    advance: Callable[[int], None],
    *,
    strict: bool = True,
    on_damage: Warn | None = None,
) -> Iterator[Span]:
    """The spans in a stream. Damaged lines, odd spans and other text are skipped with a warning.

    Args:
        advance: Is told how many bytes were consumed.
        strict: Whether input of another kind altogether, or past the limit, is an error or a warning.
        on_damage: Is told of each damaged line at once, and may raise.
    """
    chunks = packing.unpacked(stream, name, warn, advance)
    first = next(chunks, b"")
    # Zeros in a row are damage, not UTF-32. A byte that is not text becomes \xNN, which JSON allows nowhere.
    encoding = json.detect_encoding(first[:4].replace(b"\0\0", b""))
    text = codecs.iterdecode(chain([first], chunks), encoding, "backslashreplace")
    skipped = Skipped()
    refusal = ""
    total = 0

    def damaged(description: str) -> None:
        if on_damage:
            on_damage(f"{name}: {description}")
        skipped.damage(description)

    try:
        for span in read_text(text, skipped, damaged):
            total += 1
            yield span
    except TooLong as error:
        refusal = f"{name}, line {skipped.line}: {error}"
    except RecursionError:
        refusal = f"{name}, line {skipped.line}: the JSON is nested too deeply"
    warnings = list(skipped.warnings())
    if skipped.format and not total:
        refusal, warnings = f"{name}: {skipped.format}", []
    if not (total or warnings or refusal or strict) and first.strip():
        warnings = ["no spans"]
    for warning in warnings:
        warn(f"{name}: {warning}")
    if strict and not (total or refusal) and skipped.is_only_another_format:
        refusal = f"{name}: neither OTLP JSON, the console exporter's output, nor from Jaeger or Tempo"
    if refusal:
        if strict:
            raise TraceError(refusal)
        warn(f"{refusal}; skipped the rest of the file")
