"""An event of ours on a stream, which the resolver settles once the stream has reached it."""

from __future__ import annotations

import itertools
from collections import deque
from typing import TYPE_CHECKING

from otel_gpu._cuda import driver
from otel_gpu._cuda.devices import Device, StreamState
from otel_gpu._cuda.usage import Usage
from otel_gpu._util.clock import monotonic_ns

if TYPE_CHECKING:
    from torch.cuda import Event

#: Events that are read at once: as a rule, and where the first was still waiting a moment ago.
_BATCH, _SMALL_BATCH = 256, 8
_MOMENT_NS = 2_000_000
_REANCHOR_NS = 10 * 10**9  # elapsed times are 32-bit floats: this far apart they still resolve a microsecond


class PendingEvent:
    """By itself it only shows the device's clock when it ended. Times are on the monotonic clock."""

    __slots__ = (
        "earliest_ns", "event", "owner", "reached", "recorded_ns", "settled", "start_event", "stream",
        "submitted", "unmeasured", "urgent", "wants_clock",
    )  # fmt: skip

    def __init__(self, owner: Usage | None = None) -> None:
        self.owner = owner
        #: Where it waits. None if there is nothing to wait for.
        self.stream: StreamState | None = None
        self.event: Event | None = None
        #: An earlier event, from which it is timed.
        self.start_event: Event | None = None
        #: Whether it needs its time on the device's clock.
        self.wants_clock = True
        #: Whether the clock wants to see exactly when it ends.
        self.urgent = False
        self.submitted = False
        self.reached = False
        self.settled = False
        self.unmeasured: str | None = None
        self.recorded_ns = 0
        #: It had not ended by then.
        self.earliest_ns = 0

    def record(self, stream: StreamState, event: Event) -> None:
        self.recorded_ns = self.earliest_ns = monotonic_ns()
        event.record(stream.stream)
        self.event, self.stream = event, stream
        stream.recent.append(self)

    def on_taken(self, owner: Usage) -> None:
        """The resolver has it. An owner's events are taken in the order in which they were submitted."""

    def on_reached(self, device: Device, elapsed_ms: float | None, at: int | None, latest_ns: int) -> None:
        """It ended by `latest_ns`, at `at` on the device's clock if it wants that."""
        if at is not None:
            device.clock.observe(at, self.earliest_ns, latest_ns)

    def on_settled(self, owner: Usage) -> None:
        """It was reached, or given up."""

    def poll_interval(self) -> float | None:
        """Seconds until the next poll, while the clock needs to see the end closely."""
        now = monotonic_ns()
        if self.stream is None or now < self.stream.device.clock.stale_from or not self.wants_clock:
            return None
        waited = now - self.recorded_ns
        return 0.00015 if waited < 2e9 else 0.0005 if waited < 30e9 else None

    def release_events(self, device: Device) -> None:
        start, end = self.start_event, self.event
        self.start_event, self.event, self.reached = None, None, True
        if start is not None:
            device.spare_events.append(start)
        if end is not None:
            device.spare_events.append(end)

    def abandon(self) -> None:
        """There is no room to wait for it."""
        if self.owner is not None:
            self.owner.shed = True
        self.owner = None
        if self.stream is not None:
            self.release_events(self.stream.device)


def take_done(
    device: Device, waiting: deque[PendingEvent], timeout_ns: int, hurry: bool
) -> tuple[list[PendingEvent], bool]:
    """Takes the oldest of one stream's events off the queue, with their results, as far as they are done.

    Then: whether the next may be done too.
    """
    asked = monotonic_ns()
    size = _BATCH if asked - waiting[0].earliest_ns > _MOMENT_NS else _SMALL_BATCH
    batch = list(itertools.islice(waiting, size))
    try:
        driver.select(device.index)
        done = batch[: _read(device, batch, hurry)]
        if len(done) < len(batch):
            batch[len(done)].earliest_ns = asked
        if not done:
            done = [each for each in batch if asked - each.recorded_ns >= timeout_ns]
            for each in done:
                each.unmeasured = "timeout"
    except driver.DriverError:
        done = batch
        for each in done:
            each.unmeasured, each.reached = "device_error", True
    return [waiting.popleft() for _ in done], len(done) == len(batch)


def _read(device: Device, batch: list[PendingEvent], hurry: bool) -> int:
    """Says how many were done."""
    anchor = device.anchor or next(((e.event, 0) for e in batch if e.wants_clock and e.event), None)
    origin, origin_ns = (0, 0) if anchor is None else (anchor[0].cuda_event, anchor[1])
    handles: list[int] = []
    for each in batch:
        if (event := each.event) is None:
            handles += 0, 0, 0
        else:
            start = each.start_event
            handles += event.cuda_event, 0 if start is None else start.cuda_event, each.wants_clock and origin
    seen_ns, times = driver.read_events(handles, device.helper, hurry)
    if times and batch[0].wants_clock:
        device.clock.note_reading(seen_ns)
    for each, since_start, since_anchor in zip(batch, times[::2], times[1::2], strict=False):
        elapsed_ms, at = None if each.start_event is None else since_start, None
        if each.wants_clock and (event := each.event) is not None:
            at = origin_ns + int(since_anchor * 1e6)
            if device.anchor is None:
                each.event, device.anchor = None, (event, at)
            elif at - device.anchor[1] > _REANCHOR_NS:
                each.event, device.anchor = device.anchor[0], (event, at)
        each.release_events(device)
        each.on_reached(device, elapsed_ms, at, seen_ns)
    return len(times) // 2
