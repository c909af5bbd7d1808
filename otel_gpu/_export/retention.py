"""Keeps a trace folder under `OTEL_GPU_TRACE_DIR_MAX_BYTES`. Each process that writes there does so, with no lock."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import uuid
from pathlib import Path

from otel_gpu._util import unmocked
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import warn_once

_NAME = re.compile(r"[\w.-]*-\d+-[0-9a-f]{8}\.jsonl")
_FIRST_BYTES = b'{"resourceSpans":[{"resource":'
_SLOW_LISTING = 0.05  # seconds


def new_file_name() -> str:
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return f"{host}-{os.getpid()}-{uuid.uuid4().hex[:8]}.jsonl"


class Retention:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._is_ours: dict[str, bool] = {}
        self._unchecked_bytes = 0
        self._listing_is_slow = False

    def wrote(self, size: int, newest: Path) -> None:
        """Deletes the oldest files that are over the limit, but never `newest`."""
        self._unchecked_bytes += size
        if self._listing_is_slow and self._unchecked_bytes < self._limit // 1000:
            return
        start = monotonic()
        try:
            files = sorted(self._our_files())
            self._unchecked_bytes, self._listing_is_slow = 0, monotonic() - start > _SLOW_LISTING
            excess = sum(size for _, _, size in files) - self._limit
            for _, name, size in files:
                if excess > 0 and name != newest.name:
                    Path(self._folder, name).unlink(missing_ok=True)
                    excess -= size
        except OSError as error:
            warn_once((self._folder, "retention"), "old trace files can't be deleted: %s", str(error))

    def _our_files(self) -> list[tuple[int, str, int]]:
        """When each was last written, its name and its size."""
        found = []
        known, self._is_ours = self._is_ours, {}
        with os.scandir(self._folder) as entries:
            for entry in entries:
                # Another process may have just deleted it, or it may be another user's.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        self._is_ours[entry.name] = known.get(entry.name) or _begins_as_ours(entry.path)
                        if self._is_ours[entry.name]:
                            found.append((entry.stat().st_mtime_ns, entry.name, entry.stat().st_size))
        return found


def _begins_as_ours(path: str) -> bool:
    with unmocked.open_file(path, "rb") as file:
        return bool(file.read(len(_FIRST_BYTES)) == _FIRST_BYTES)
