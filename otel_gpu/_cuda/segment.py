"""Measures one uninterrupted run of a span: two events, and two readings of the allocator."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add, sub
from typing import TYPE_CHECKING

from otel_gpu._config import state
from otel_gpu._cuda import allocator, discovery, driver
from otel_gpu._cuda.clock import DRIFT, TIGHT_NS
from otel_gpu._cuda.devices import Device, StreamState, devices
from otel_gpu._cuda.native import Sampler, Samples, Tracker
from otel_gpu._cuda.pending import PendingEvent
from otel_gpu._cuda.usage import Usage
from otel_gpu._model.finished import Memory
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.interrupts import reraise_interrupt

if TYPE_CHECKING:
    import torch

_PROBE_INTERVAL_NS = 500_000_000
_FAR_MORE = 1000


class Segment(PendingEvent):
    """An interrupt may cut `open` or `close` short at any point. A further `close` then cleans up."""

    __slots__ = (
        "_closed", "_elapsed_ms", "_elsewhere", "_end_event", "_gpu_end_ns", "_gpu_start_ns", "_has_grown",
        "_index", "_is_early", "_is_first", "_mark", "_opened_ns", "_peak_before", "_retries_before",
        "_sampled_before", "_sampler", "_samples", "_started_ns", "_stream", "_switches_before", "_usage",
        "device", "has_peak", "may_be_elsewhere", "memory", "start_bytes", "timed",
    )  # fmt: skip

    def __init__(self, usage: Usage, index: int | None, stream: torch.Stream | None) -> None:
        PendingEvent.__init__(self, usage)
        self._usage = usage
        self._index, self._stream = index, stream
        self.device: Device | None = None
        #: The stream that it times.
        self.timed: StreamState | None = None
        self.start_bytes: int | None = None
        self.memory: Memory | None = None
        self._mark: int | None = None
        self.has_peak = True
        self._peak_before = self._retries_before = 0
        #: Nothing says which device the span's work is on.
        self.may_be_elsewhere = False
        #: Marks on the other devices' peaks, each with the bytes in use then.
        self._elsewhere: Sequence[tuple[Device, Tracker, int, int]] = ()
        self._closed = self._has_grown = self._is_early = self._is_first = False
        self._end_event: torch.cuda.Event | None = None  # set aside, so that the end never lacks one
        self._started_ns = 0
        self._sampler: Sampler | None = None
        self._sampled_before: tuple[int, ...] | None = None
        self._samples: Samples | None = None
        self._elapsed_ms: float | None = None
        self._gpu_start_ns: int | None = None
        self._gpu_end_ns: int | None = None

    # On the span's thread

    def open(self, now_ns: int) -> PendingEvent | None:
        """Gives an event for the device's clock, if that needs one now."""
        self._opened_ns = now_ns
        device = None
        if devices and (torch := discovery.torch) is not None:
            device = devices.get(torch._C._cuda_getDevice() if self._index is None else self._index)
        if device is None and (device := self._find_device()) is None:
            return None
        self.device = device
        with device.lock:
            if not device.updating:
                try:
                    device.updating = True
                    while device.deferred:
                        device.deferred[0]()
                        del device.deferred[0]
                    device.overlaps.enter(self._usage)
                    self._begin_memory(device)
                finally:
                    device.updating = False
        if (len(devices) > 1 or now_ns > discovery.look_at_ns) and self.may_be_elsewhere:
            self._watch(discovery.others(device, now_ns))
        try:
            return self._record_start(device, device.stream(self._stream))
        except RuntimeError:
            reraise_interrupt()
            self.unmeasured = "device_error"
            return None

    def _find_device(self) -> Device | None:
        discovery.bind()
        if discovery.is_bad_fork():
            self.unmeasured = "forked"
            return None
        with discovery.lock:
            index = self._index
            device, unclear = (
                discovery.default_device() if index is None else (discovery.find_device(index), False)
            )
            if device is None:
                self.unmeasured = "no_device"
                if not unclear:
                    self._is_early, discovery.early[self] = True, None
            return device

    def adopt(self, device: Device) -> None:
        """CUDA started on that device after we opened, so all that its allocator has seen is ours."""
        if self._index not in (None, device.index):
            return
        discovery.early.pop(self, None)
        self.device, self.unmeasured = device, "cuda_starting"
        device.overlaps.enter(self._usage)
        if device.tracker is not None and state.settings.memory != "off":
            self.start_bytes, self._peak_before = 0, -1
            if state.settings.memory == "peak" and device.tracker.can_reset:
                self._mark = device.tracker.mark()

    def _begin_memory(self, device: Device) -> None:
        tracker, mode = device.tracker, state.settings.memory
        if tracker is None or mode == "off" or allocator.emptying:
            return
        if mode == "peak" and tracker.can_reset:
            if not allocator.protects_peaks and discovery.torch is not None:  # the setting has changed
                allocator.protect_peaks(discovery.torch, discovery.find_device)
            self._mark, self.start_bytes, self._retries_before = tracker.begin()
        else:
            self._peak_before, self.start_bytes, _, self._retries_before = tracker.now()

    def _watch(self, others: list[Device]) -> None:
        self._elsewhere = marks = list[tuple[Device, Tracker, int, int]]()
        for other in others if self._mark is not None else ():
            with other.lock:
                if other.tracker is not None and not (
                    other.updating or other.overlaps.has_other(self._usage)
                ):
                    marks.append((other, other.tracker, *other.tracker.begin()[:2]))

    def _allocated_elsewhere(self) -> int:
        """The most bytes on a device that no other thread's span is using."""
        found, marks, self._elsewhere = 0, self._elsewhere, ()
        for other, tracker, mark, start_bytes in marks:
            with other.lock:
                if not (allocator.emptying or other.overlaps.has_other(self._usage)):
                    found = max(found, tracker.since(mark)[0] - start_bytes)
                tracker.release(mark)
        return found

    def _worked_elsewhere(self, device: Device) -> bool:
        """It allocated next to nothing here, and far more on another device, or has made another the current one."""
        there = self._allocated_elsewhere() if self._elsewhere else 0
        if (memory := self.memory) is None or memory.peak is None:
            return False
        here = memory.peak - memory.start
        return there > _FAR_MORE * here or (not here and discovery.has_left(device))

    def has_allocated(self) -> bool:
        """Once it is closed. True if that is not known."""
        return self.memory is None or self.memory.peak != self.memory.start

    def _record_start(self, device: Device, stream: StreamState) -> PendingEvent | None:
        if not stream.is_default and stream.is_capturing():
            self.unmeasured = "graph_capture"
            return None
        if stream.is_backed_up() or (first := device.event()) is None:
            self.unmeasured = "backlog"
            return None
        if (second := device.event()) is None:
            device.spare_events.append(first)
            self.unmeasured = "backlog"
            return None
        self._started_ns = now = monotonic_ns()
        first.record(stream.stream)
        self.start_event, self._end_event, self.timed = first, second, stream
        if state.settings.idle and stream.is_default and device.sampler is not None:
            self._sampler = device.sampler  # with no interrupt possible before the call
            self._switches_before = device.stream_switches
            self._sampled_before = device.sampler.start()
        if now < device.clock.stale_from or now - device.clock_probed_ns <= _PROBE_INTERVAL_NS:
            return None
        # By the time that a long span ends, its start is too far back for the clock to place.
        device.clock_probed_ns = now
        if state.settings.timeline == "off" or (event := device.event()) is None:
            return None
        probe = PendingEvent()
        probe.record(stream, event)
        probe.urgent = True
        return probe

    def close(self) -> None:
        if self._is_early:
            self._stop_waiting()
        if (device := self.device) is None or self._closed:
            return
        if (sampler := self._sampler) is not None:
            self._sampler = None
            totals = sampler.stop()
            # While the default stream is idle, the card may be busy with another.
            if (
                before := self._sampled_before
            ) is not None and device.stream_switches == self._switches_before:
                self._samples = Samples(monotonic_ns() - self._started_ns, *map(sub, totals, before))
        try:
            if self.event is None:
                self._record_end(device)
        except RuntimeError:
            reraise_interrupt()
            self.unmeasured = "device_error"
        with device.lock:
            if device.updating:
                device.deferred.append(self._leave_device)
            else:
                try:
                    device.updating = True
                    if self.start_bytes is not None and not allocator.emptying:
                        self._end_memory(device, self.start_bytes)
                finally:
                    device.updating = False
                    self._leave_device()
        if (
            self.may_be_elsewhere
            and (self._elsewhere or not self._has_grown)
            and self._worked_elsewhere(device)
        ):
            self.memory, self._usage.is_elsewhere = None, True
        self._closed = True

    def _end_memory(self, device: Device, start_bytes: int) -> None:
        if (tracker := device.tracker) is not None and self.memory is None:
            peak: int | None
            peak, current, reserved, retries = (
                tracker.now() if self._mark is None else tracker.since(self._mark)
            )
            if (self._mark is None and peak <= self._peak_before) or (self._is_early and not self.has_peak):
                peak = None
            self._has_grown = peak != start_bytes
            figures = peak, start_bytes, current, reserved, retries - self._retries_before
            self.memory = tuple.__new__(Memory, figures)  # in a third of the time of Memory(...)

    def _leave_device(self) -> None:
        if (device := self.device) is not None:
            mark, self.start_bytes = self._mark, None
            if mark is not None and device.tracker is not None:
                device.tracker.release(mark)
            device.overlaps.leave(self._usage)

    def _stop_waiting(self) -> None:
        discovery.bind()
        with discovery.lock:
            if self.device is None:
                discovery.default_device() if self._index is None else discovery.find_device(self._index)
            discovery.early.pop(self, None)

    def _record_end(self, device: Device) -> None:
        if self._is_early and self.timed is None:
            self.timed, self._end_event = device.stream(self._stream), device.event()
        if (stream := self.timed) is None or (event := self._end_event) is None:
            return
        if not stream.is_default and stream.is_capturing():
            self.unmeasured, self.event, self._end_event = "graph_capture", event, None
            self.release_events(device)
            return
        self.wants_clock = self._is_early or state.settings.timeline != "off"
        self.record(stream, event)
        self.urgent = self.wants_clock and self.recorded_ns >= device.clock.stale_from

    # On the resolver's thread

    def on_taken(self, owner: Usage) -> None:
        if self.device is None:
            if owner.card is None:
                owner.unmeasured = self.unmeasured
            return
        if owner.card is None:  # segments from before CUDA started had no GPU time
            owner.card, owner.unmeasured, self._is_first = self.device.card, None, True
            if self.timed is not None and not self.timed.is_default:
                owner.stream = self.timed.stream.stream_id
        owner.add_memory(self.memory)

    def on_reached(self, device: Device, elapsed_ms: float | None, at: int | None, latest_ns: int) -> None:
        self._elapsed_ms, clock = elapsed_ms, device.clock
        if at is None:
            return
        if elapsed_ms is not None:
            elapsed = int(elapsed_ms * 1e6)
            earliest = self._started_ns + int(elapsed * (1 - DRIFT))
            if earliest < self.earliest_ns:
                earliest = self.earliest_ns
            clock.observe(at, earliest, latest_ns)
            self._gpu_end_ns = clock.place(at, earliest)
            self._gpu_start_ns = clock.place(at - elapsed, self._started_ns)
            return
        # It has no start event. Starting CUDA takes long enough that a looser clock gives its time within 2%.
        clock.observe(at, self.earliest_ns, latest_ns)
        end_ns = clock.place(at, self.earliest_ns, max(TIGHT_NS, (self.recorded_ns - self._opened_ns) // 50))
        if end_ns is not None:
            self._elapsed_ms, self.unmeasured = (end_ns - self._opened_ns) / 1e6, None
            if clock.place(at, self.earliest_ns) is not None:
                self._gpu_start_ns, self._gpu_end_ns = self._opened_ns, end_ns

    def on_settled(self, owner: Usage) -> None:
        if self.device is None:
            return
        if self._elapsed_ms is None:
            # With no reason of its own, it was interrupted before its first event.
            owner.unmeasured = owner.unmeasured or self.unmeasured or "interrupted"
            return
        owner.elapsed_ms += self._elapsed_ms
        owner.end_ns = self._gpu_end_ns
        if self._samples is None or owner.samples is None:
            owner.samples = None
        else:
            owner.samples = Samples(*map(add, owner.samples, self._samples))
        if self._is_first and (start_ns := self._gpu_start_ns) is not None:
            owner.start_ns = start_ns
            if self._started_ns:
                owner.queue_ms = (start_ns - self._started_ns) / 1e6

    def stream_is_behind(self) -> bool | None:
        """Whether the stream has work that is not done, while the span is open. None if that can't be told."""
        if (stream := self.timed) is None or (start := self.start_event) is None:
            return False
        try:
            driver.select(stream.device.index)
            if stream.is_default:
                return not driver.stream_is_done(stream.handle)
            # Asking any other stream could end a capture that has just begun on it.
            newest = list(stream.recent)[-1:]
            behind = not driver.event_is_done(start.cuda_event) or any(not each.reached for each in newest)
            return behind or None
        except driver.DriverError:
            return False
