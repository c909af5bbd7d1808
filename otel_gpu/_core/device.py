"""A span's use of the device, on the span's own thread."""

from __future__ import annotations

from otel_gpu._core import resolver
from otel_gpu._core.spec import Spec
from otel_gpu._cuda.devices import Device
from otel_gpu._cuda.segment import Segment
from otel_gpu._cuda.usage import Usage
from otel_gpu._util.clock import monotonic_ns


class DeviceUsage(Usage):
    __slots__ = ("device", "segment")

    def __init__(self, parent: Usage | None) -> None:
        Usage.__init__(self, parent)
        #: The one that is open.
        self.segment: Segment | None = None
        #: That of its last segment: a generator may go on in a thread with another default.
        self.device: Device | None = None

    @property
    def span(self) -> object:
        """Its span, from the end of that until its events are settled."""
        return getattr(self.on_settled, "__self__", None)

    def open_segment(self, spec: Spec, now_ns: int) -> None:
        index = spec.device if self.device is None else self.device.index
        self.segment = segment = Segment(self, index, spec.stream)
        segment.may_be_elsewhere = spec.device is None and spec.role is None
        if (probe := segment.open(now_ns)) is not None:
            resolver.submit(probe)

    def restart_peak(self, spec: Spec) -> None:
        """After another model was evicted. Unless the span has allocated by now, that one is not in its peak."""
        if self.segment is not None:
            self.close_segment(keep_idle_memory=False)
            self.open_segment(spec, monotonic_ns())

    def close_segment(self, keep_idle_memory: bool = True) -> None:
        """It may be called again after an interrupt."""
        if (segment := self.segment) is not None:
            segment.close()
            if not keep_idle_memory and not segment.has_allocated():
                segment.memory = None
            self.device = segment.device or self.device
            # Another thread has cut the span short. If that has closed this segment too, the span waits for it.
            if self.ended and not segment.submitted:
                segment.owner = None
            resolver.submit(segment)
            self.segment = None
