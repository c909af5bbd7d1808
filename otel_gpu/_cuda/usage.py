"""What one span has used of a device."""

from __future__ import annotations

from collections.abc import Callable

from otel_gpu._cuda.native import Samples
from otel_gpu._model.finished import Card, GpuFigures, Memory

_NO_SAMPLES = Samples()


class Usage:
    """Adds up the segments in which a span ran: one, unless it is a generator's."""

    __slots__ = (
        "card", "elapsed_ms", "end_ns", "ended", "is_elsewhere", "memory", "on_settled", "overlapped",
        "parent", "queue_ms", "samples", "shed", "start_ns", "stream", "timed_out", "unmeasured", "waiting",
    )  # fmt: skip

    def __init__(self, parent: Usage | None) -> None:
        self.parent = parent
        # Set on the span's own thread.
        self.ended = False
        self.overlapped = False
        #: It allocated only on another device, so this one's figures are not its work's.
        self.is_elsewhere = False
        #: Some of its events found no room at the resolver, so its sums would be short.
        self.shed = False
        #: NCCL is about to give up on what it waits for. The abort lets kernels end that have not done their work.
        self.timed_out = False
        #: Called once, on the resolver's thread, when the span has ended and its events are settled.
        self.on_settled: Callable[[], None] | None = None
        # Set on the resolver's thread.
        self.waiting = 0  # events that are not settled
        self.card: Card | None = None
        self.stream: int | None = None
        self.unmeasured: str | None = None
        self.memory: Memory | None = None
        self.elapsed_ms = 0.0
        #: None unless every segment was sampled.
        self.samples: Samples | None = _NO_SAMPLES
        self.queue_ms: float | None = None
        self.start_ns: int | None = None
        self.end_ns: int | None = None

    def add_memory(self, later: Memory | None) -> None:
        earlier = self.memory
        if earlier is None or later is None:
            self.memory = later
        else:
            # A later segment with no peak of its own stayed under the process's high, but maybe not under ours.
            peak = None if later.peak is None else max(earlier.peak or 0, later.peak)
            self.memory = Memory(
                peak, earlier.start, later.end, later.reserved, earlier.retries + later.retries
            )

    def figures(self, unfinished: bool) -> GpuFigures:
        unmeasured = "timeout" if self.timed_out else "backlog" if self.shed else self.unmeasured
        if self.is_elsewhere:
            return GpuFigures(None, "other_device")
        memory = None if unfinished or self.shed else self.memory
        if unfinished or unmeasured is not None or self.card is None:
            return GpuFigures(self.card, unmeasured, self.overlapped, memory)
        start, end = self.start_ns, self.end_ns
        return GpuFigures(
            self.card,
            None,
            self.overlapped,
            memory,
            self.elapsed_ms,
            self.queue_ms,
            None if self.samples is None else self.samples.idle_ms(self.elapsed_ms),
            None if start is None or end is None else (start, end),
            self.stream,
        )
