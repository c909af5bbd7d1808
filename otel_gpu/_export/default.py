"""Where spans go when no setting says: to the default endpoint, or to a private folder while nothing listens there."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from urllib.parse import urlsplit

from otel_gpu._config import settings
from otel_gpu._core import ranks
from otel_gpu._export import otlp, transports
from otel_gpu._export.files import FileSender
from otel_gpu._export.senders import Batch, Reply, Sender
from otel_gpu._util import children
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import warn_once
from otel_gpu._util.text import plain

MAX_BYTES = 1_000_000_000
_RESTART = 10.0  # seconds for which a Collector that was there is waited for, so that its traces stay whole


class DefaultSender(Sender):
    def __init__(self, to: otlp.Destination, opened_by: int) -> None:
        """`opened_by` is the pid of the process that set the export up."""
        self._to, self._opened_by = to, opened_by
        self._endpoint = transports.OtlpSender(to)
        self._limit = settings.TRACE_DIR_MAX_BYTES.read() or MAX_BYTES
        self._files: FileSender | None = None
        self._listens = False
        self._wait_until = 0.0

    def send(self, batch: Batch, timeout: float) -> Reply:
        if self._listens or transports.listens(self._to):
            reply = self._endpoint.send(batch, timeout)
            self._listens = not reply.lost or transports.listens(self._to)
            if self._listens:
                return reply
            self._wait_until = monotonic() + _RESTART
        if monotonic() < self._wait_until and not batch.hurry():
            return Reply(len(batch.spans), "connection refused", retryable=True, pause=0)
        try:
            reply = self._keep(batch, timeout)
        except (OSError, RuntimeError) as error:  # the second where the user has no home folder
            reply = Reply(len(batch.spans), str(error))
        cause = f"nothing listens, and the spans can't be kept in a folder ({reply.message})"
        return Reply(reply.lost, cause) if reply.lost else reply

    def _keep(self, batch: Batch, timeout: float) -> Reply:
        if self._files is None:
            self._files = FileSender(str(folder := settings.default_trace_dir()), self._limit, private=True)
            if not self._another_says_it(folder):
                where = f"nothing listens at {urlsplit(self._to.url).netloc}, so spans are kept in {folder}"
                warn_once(where, "%s. See them with `otel-gpu show` or `otel-gpu report`.", plain(where))
        return self._files.send(batch, timeout)

    def _another_says_it(self, folder: Path) -> bool:
        """A job says it once on each host: in its first rank there, or in the parent of its workers."""
        if (rank := ranks.current()) and (rank.rank if rank.local_rank is None else rank.local_rank):
            return True
        parent_writes = children.is_of_multiprocessing() and any(folder.glob(f"*-{os.getppid()}-*.jsonl"))
        return parent_writes or os.getpid() != self._opened_by

    def rest(self) -> None:
        self._endpoint.rest()

    def shutdown(self) -> None:
        self._endpoint.shutdown()


def folder_in_use() -> Path | None:
    """The one that spans would be kept in now, since nothing listens."""
    with contextlib.suppress(OSError, RuntimeError):
        if not transports.listens(otlp.destination("traces")):
            FileSender(str(folder := settings.default_trace_dir()), private=True)
            return folder
    return None
