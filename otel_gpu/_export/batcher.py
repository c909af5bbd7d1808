"""Feeds one destination from a thread of its own.

The SDK's batch processor does not count what it loses, ignores flush deadlines, and bounds neither its
queue nor its batches in bytes.
"""

from __future__ import annotations

import contextlib
import math
import queue
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from otel_gpu._compat import exporters
from otel_gpu._config import standard
from otel_gpu._core import losses
from otel_gpu._export import other_spans, resource
from otel_gpu._export.light_spans import PlainSpan
from otel_gpu._export.senders import Reply, Sender
from otel_gpu._model import names, values
from otel_gpu._util import pacing, threads
from otel_gpu._util.background import Flush
from otel_gpu._util.log import logger, own_failure, printable, warn_once

MAX_QUEUE_BYTES = 128 * 1024 * 1024
_MAX_BATCH_BYTES = 2 * 1024 * 1024  # a gRPC receiver refuses a request over 4 MiB
_REST_AFTER_FAILURE = 1.0
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0  # seconds between attempts, where the endpoint names no pause
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 3600.0


class Batch(list[ReadableSpan]):
    """An exporter encodes as it iterates, so this is where encoding can be cut into slices."""

    def __init__(self, hurry: Callable[[], bool]) -> None:
        self.hurry = hurry

    def __iter__(self) -> Iterator[ReadableSpan]:
        pace = pacing.Pace(self.hurry)
        for span in super().__iter__():
            yield span
            pace.breathe()


def weigh(span: ReadableSpan) -> int:
    """At least the bytes that it takes on the wire, apart from unusually long keys."""
    if type(span) is PlainSpan:
        return span.weight
    weight = 200 + len(span.status.description or "")
    holders: tuple[Any, ...] = (span, *span.events, *span.links)
    for holder in holders:
        if attributes := holder.attributes:
            held = attributes.copy() if hasattr(attributes, "copy") else attributes
            weight += values.size_of_all(held.values())
    return weight


class Batcher:
    def __init__(
        self, label: str, make_sender: Callable[[], Sender], sender: Sender | None, timeout: float = math.inf
    ) -> None:
        """Without a `sender`, one is made on the thread when the first batch is ready.

        `timeout` is the seconds for one batch with its retries. A pause that the endpoint asks for renews it.
        """
        self._label = label
        self._make_sender = make_sender
        self._sender = sender
        self._timeout = timeout
        self._queue_size = standard.QUEUE_SIZE.read()
        self._batch_size = min(standard.BATCH_SIZE.read(), self._queue_size)
        self._delay = standard.BATCH_DELAY_MS.read() / 1000
        self._lock = threads.RLock()
        self._queue: deque[tuple[ReadableSpan, int]] = deque()
        self._bytes = 0
        self._accepted = 0
        self._accounted = 0  # of the accepted: delivered, or counted as lost
        self._flushes: list[tuple[int, Flush]] = []  # each with how many spans it waits for
        self._trouble = ""  # with the batch that is being sent
        self._closing: Flush | None = None
        self._bell: threads.SimpleQueue[None] = threads.SimpleQueue()
        threads.Thread("export", self._run).start()

    def add(self, span: ReadableSpan, weight: int) -> None:
        with self._lock:
            waiting, before = len(self._queue), self._bytes
            if waiting >= self._queue_size or before + weight > MAX_QUEUE_BYTES:
                losses.count(1, "queue_full")
                return
            self._queue.append((span, weight))
            self._accepted += 1
            self._bytes += weight
            if not waiting or waiting + 1 == self._batch_size or before < _MAX_BATCH_BYTES <= self._bytes:
                self._bell.put(None)

    def flush(self) -> Flush:
        with self._lock:
            request = Flush(give_up=self.give_up)
            if self._accepted <= self._accounted:
                request.done.set()
            else:
                self._flushes = [*self._flushes[-99:], (self._accepted, request)]
                self._bell.put(None)
        return request

    def give_up(self) -> None:
        """Counts all that is not yet delivered as lost."""
        with self._lock:
            losses.count(self._accepted - self._accounted, "exit_timeout", self._cause())
            self._accounted, self._bytes = self._accepted, 0
            self._queue.clear()

    def close(self) -> Flush:
        self._closing = Flush()
        self._bell.put(None)
        return self._closing

    def _cause(self) -> str:
        return f"{self._label}: {self._trouble or 'no answer'}"

    def _run(self) -> None:
        exporters.suppress_instrumentation()
        while self._closing is None:
            if not self._queue:
                self._bell.get()
                continue
            self._wait(self._delay, self._batch_is_due)
            try:
                if not self._send():
                    self._wait(_REST_AFTER_FAILURE, lambda: bool(self._flushes))
            except Exception:
                own_failure()
        with contextlib.suppress(Exception):
            if self._sender is not None:
                self._sender.shutdown()
        self._closing.done.set()

    def _batch_is_due(self) -> bool:
        return bool(self._flushes) or len(self._queue) >= self._batch_size or self._bytes >= _MAX_BATCH_BYTES

    def _wait(self, seconds: float, enough: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not (self._closing or enough()) and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=left)

    def _send(self) -> bool:
        spans: list[ReadableSpan] = []
        size = 0
        with self._lock:
            waiting = self._queue
            while (
                waiting
                and len(spans) < self._batch_size
                and (not spans or size + waiting[0][1] <= _MAX_BATCH_BYTES)
            ):
                span, weight = waiting.popleft()
                spans.append(span)
                size += weight
            self._bytes -= size
            upto = self._accepted - len(waiting)
        reply = self._export(spans, upto) if spans else Reply()
        with self._lock:
            lost = min(reply.lost, upto - self._accounted)  # `give_up` may have counted them
            losses.count(lost, "rejected" if reply.rejected else "export_failed", self._cause())
            self._accounted, self._trouble = max(upto, self._accounted), ""
            for awaited, request in self._flushes:
                request.ok = request.ok and not reply.lost
                if awaited <= self._accounted:
                    request.done.set()
            self._flushes = [each for each in self._flushes if each[0] > self._accounted]
        if reply.message and not reply.lost:
            warn_once(self._label + " warns", "%s warns: %s", self._label, printable(reply.message))
        return reply.rejected or not reply.lost

    def _export(self, spans: list[ReadableSpan], upto: int) -> Reply:
        try:
            if self._sender is None:
                with standard.tidied():
                    self._sender = self._make_sender()
            batch = Batch(lambda: len(self._queue) > min(4096, self._queue_size // 2) or bool(self._flushes))
            ours = resource.of_this_process()
            for span in spans:
                if (scope := span.instrumentation_scope) is None or scope.name != names.SCOPE:
                    span = other_spans.repaired(span)
                if span.resource is not ours:  # in a forked child, the provider still has the parent's
                    exporters.set_resource(span, ours)
                batch.append(span)
            return self._send_with_retries(self._sender, batch, upto)
        except Exception as error:
            self._trouble = f"{type(error).__name__}: {error}"[:300]
            return Reply(len(spans))

    def _send_with_retries(self, sender: Sender, batch: Batch, upto: int) -> Reply:
        deadline, backoff = time.monotonic() + self._timeout, _FIRST_RETRY
        while True:
            reply = sender.send(batch, max(deadline - time.monotonic(), 0.001))
            self._trouble = reply.message
            if not reply.retryable:
                return reply
            if reply.pause is not None:
                pause = min(max(reply.pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                deadline = time.monotonic() + pause + self._timeout
                self._trouble += f", with a request to wait {pause:g} s"
                logger.debug("otel_gpu: %s", printable(self._cause()))
            else:
                pause, backoff = (
                    backoff * random.SystemRandom().uniform(0.8, 1.2),
                    min(2 * backoff, _LONGEST_RETRY),
                )
                if time.monotonic() + pause > deadline:
                    return reply
            self._wait(pause, lambda: False)  # a flush does not cut it short
            if self._closing is not None or upto <= self._accounted:
                return reply
