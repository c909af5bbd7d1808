"""Feeds one destination from a thread of its own.

The SDK's batch processor does not count what it loses, ignores flush deadlines, and bounds neither its
queue nor its batches in bytes.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from otel_gpu._compat import sdk
from otel_gpu._config import standard
from otel_gpu._core import losses
from otel_gpu._export import records
from otel_gpu._export.records import AnySpan
from otel_gpu._export.senders import Batch, Reply, Sender
from otel_gpu._model import names
from otel_gpu._util import threads
from otel_gpu._util.background import Flush
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import logger, own_failure, warn_once
from otel_gpu._util.text import plain

MAX_QUEUE_BYTES = 128 * 1024 * 1024
_MAX_BATCH_BYTES = 2 * 1024 * 1024  # a gRPC receiver refuses a request over 4 MiB
_REST_AFTER_FAILURE = 1.0
_IDLE = 2.0  # seconds without a span, after which a connection is closed
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0  # seconds between attempts, where the endpoint names no pause
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 3600.0
#: A batch does not wait to fill when it is the first after this many seconds, or when no more spans come.
_LULL = 1.0
_AFTER_A_LULL, _NO_MORE_COME = 0.02, 0.11  # the resolver hands spans over every 0.1 s


def _is_anothers(span: AnySpan) -> TypeGuard[ReadableSpan]:
    return (scope := span.instrumentation_scope) is None or scope.name != names.SCOPE


class Destination(NamedTuple):
    label: str
    make_sender: Callable[[], Sender]
    #: Seconds for one batch with its retries. A pause that the endpoint asks for renews it.
    timeout: float = math.inf
    url: str | None = None
    is_folder: bool = False


class Batcher:
    def __init__(self, to: Destination, sender: Sender | None) -> None:
        """Without a `sender`, one is made on the thread when the first batch is ready."""
        self._label, self._make_sender, self._timeout = to.label, to.make_sender, to.timeout
        self._sender = sender
        self._queue_size = standard.QUEUE_SIZE.read()
        self._batch_size = min(standard.BATCH_SIZE.read(), self._queue_size)
        self._delay = standard.BATCH_DELAY_MS.read() / 1000
        self._lock = threads.RLock()
        self._queue: deque[tuple[AnySpan, Resource, int]] = deque()
        self._bytes = 0
        self._accepted = 0
        self._accounted = 0  # of the accepted: delivered, or counted as lost
        self._flushes: list[tuple[int, Flush]] = []  # each with how many spans it waits for
        self._trouble = ""  # with the batch that is being sent
        self._closing = False
        self._sent_at = -math.inf
        self._wakeup = threads.Wakeup()
        self._thread = threads.Thread("export", self._run)

    def add(self, span: AnySpan, resource: Resource, weight: int) -> None:
        with self._lock:
            waiting, before = len(self._queue), self._bytes
            if waiting >= self._queue_size or before + weight > MAX_QUEUE_BYTES:
                losses.count(1, "queue_full")
                return
            self._queue.append((span, resource, weight))
            self._accepted += 1
            self._bytes += weight
            if not waiting or waiting + 1 == self._batch_size or before < _MAX_BATCH_BYTES <= self._bytes:
                self._wakeup.notify()

    def flush(self) -> Flush:
        with self._lock:
            request = Flush(give_up=self.give_up)
            if self._accepted <= self._accounted:
                request.done.set()
            else:
                self._flushes = [*self._flushes[-99:], (self._accepted, request)]
                self._wakeup.notify()
        return request

    def give_up(self) -> None:
        """Counts all that is not yet delivered as lost."""
        with self._lock:
            losses.count(self._accepted - self._accounted, "exit_timeout", self._cause())
            self._accounted, self._bytes = self._accepted, 0
            self._queue.clear()

    def close(self) -> Flush:
        self._closing = True
        self._wakeup.notify()
        return Flush(self._thread.ended)

    def _cause(self) -> str:
        return f"{self._label}: {self._trouble or 'no answer'}"

    def _run(self) -> None:
        sdk.suppress_instrumentation()
        while not self._closing:
            if not self._queue:
                if not self._wakeup.wait(_IDLE):
                    with contextlib.suppress(Exception):
                        if self._sender is not None:
                            self._sender.rest()
                    self._wakeup.wait(None)
                continue
            self._gather()
            try:
                if not self._send():
                    self._wait(_REST_AFTER_FAILURE, lambda: bool(self._flushes))
            except Exception:
                own_failure()
        with contextlib.suppress(Exception):
            if self._sender is not None:
                self._sender.shutdown()

    def _gather(self) -> None:
        """Lets a batch fill while spans keep coming. A span that has left can't be lost."""
        if monotonic() - self._sent_at > _LULL:
            self._wait(min(_AFTER_A_LULL, self._delay), self._batch_is_due)
            return
        deadline, seen = monotonic() + self._delay, -1
        while seen != self._accepted and not self._batch_is_due() and (left := deadline - monotonic()) > 0:
            seen = self._accepted
            self._wait(min(_NO_MORE_COME, left), self._batch_is_due)

    def _batch_is_due(self) -> bool:
        return bool(self._flushes) or len(self._queue) >= self._batch_size or self._bytes >= _MAX_BATCH_BYTES

    def _wait(self, seconds: float, enough: Callable[[], bool]) -> None:
        deadline = monotonic() + seconds
        while not (self._closing or enough()) and (left := deadline - monotonic()) > 0:
            self._wakeup.wait(left)

    def _send(self) -> bool:
        spans: list[tuple[AnySpan, Resource]] = []
        size = 0
        with self._lock:
            waiting = self._queue
            while (
                waiting
                and len(spans) < self._batch_size
                and (not spans or size + waiting[0][2] <= _MAX_BATCH_BYTES)
            ):
                span, resource, weight = waiting.popleft()
                spans.append((span, resource))
                size += weight
            self._bytes -= size
            upto = self._accepted - len(waiting)
        reply = self._export(spans, upto) if spans else Reply()
        self._sent_at = monotonic()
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
            warn_once(self._label + " warns", "%s warns: %s", self._label, plain(reply.message))
        return reply.rejected or not reply.lost

    def _export(self, spans: list[tuple[AnySpan, Resource]], upto: int) -> Reply:
        try:
            self._sender = self._sender or self._make_sender()
            batch = Batch(
                [(records.repaired(span) if _is_anothers(span) else span, of) for span, of in spans],
                lambda: len(self._queue) > min(4096, self._queue_size // 2) or bool(self._flushes),
            )
            return self._send_in_parts(self._sender, batch, upto)
        except Exception as error:
            self._trouble = f"{type(error).__name__}: {error}"[:300]
            return Reply(len(spans))

    def _send_in_parts(self, sender: Sender, batch: Batch, upto: int) -> Reply:
        """Halves a batch for as long as it is too large."""
        reply, half = self._send_with_retries(sender, batch, upto), len(batch.spans) // 2
        if not (reply.too_large and half) or self._closing or upto <= self._accounted:
            return reply
        parts = (Batch(spans, batch.hurry) for spans in (batch.spans[:half], batch.spans[half:]))
        first, second = (self._send_in_parts(sender, part, upto) for part in parts)
        reply = replace(second if second.lost else first, lost=first.lost + second.lost)
        self._trouble = reply.message
        return reply

    def _send_with_retries(self, sender: Sender, batch: Batch, upto: int) -> Reply:
        deadline, backoff = monotonic() + self._timeout, _FIRST_RETRY
        while True:
            reply = sender.send(batch, max(deadline - monotonic(), 0.001))
            self._trouble = reply.message
            if not reply.retryable:
                return reply
            if reply.pause is not None:
                pause = min(max(reply.pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                deadline = monotonic() + pause + self._timeout
                self._trouble += f", with a request to wait {pause:g} s"
                logger.debug("otel_gpu: %s", plain(self._cause()))
            else:
                pause = backoff * random.SystemRandom().uniform(0.8, 1.2)
                backoff = min(2 * backoff, _LONGEST_RETRY)
                if monotonic() + pause > deadline:
                    return reply
            self._wait(pause, lambda: False)  # a flush does not cut it short
            if self._closing or upto <= self._accounted:
                return reply
