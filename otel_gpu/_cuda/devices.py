"""The devices that the program uses, their streams, and our events on them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

from otel_gpu._cuda import driver
from otel_gpu._cuda.clock import Clock
from otel_gpu._cuda.native import Sampler, Tracker
from otel_gpu._cuda.overlap import Overlaps
from otel_gpu._model.finished import Card
from otel_gpu._native import Helper

if TYPE_CHECKING:
    import torch
    from torch.cuda import Event

#: CUDA events per device. Past it, spans go untimed.
MAX_EVENTS = 32_768
#: Timed spans that may wait on one stream. A launch blocks once about 1,024 entries are queued, and our
#: events alone must never bring that about.
MAX_AHEAD = 400
_AHEAD_STEP = 16

#: Those on which the program has a context and a span has been.
devices: dict[int, Device] = {}


class Queued(Protocol):
    event: Event | None
    reached: bool


class StreamState:
    def __init__(self, device: Device, stream: torch.cuda.Stream) -> None:
        self.device = device
        self.stream = stream
        self.is_default = stream.stream_id == 0  # which can't be captured
        self.recent: deque[Queued] = deque(maxlen=MAX_AHEAD)
        self.handle: int = stream.cuda_stream

    def is_capturing(self) -> bool:
        if self.is_default:
            return False
        core, index = self.device.core, self.device.index
        if core._cuda_getDevice() == index and core._cuda_getCurrentStream(index)[0] == self.stream.stream_id:
            return bool(core._cuda_isCurrentStreamCapturing())
        return driver.is_capturing(self.handle)

    def is_backed_up(self) -> bool:
        recent = self.recent
        if len(recent) < MAX_AHEAD or recent[0].reached:
            return False
        # The resolver may only be late, so ask the device.
        asked = list(recent)
        if len(asked) < MAX_AHEAD:  # another thread has just done so
            return False
        with driver.querying(self.device.index):
            for count in (MAX_AHEAD - _AHEAD_STEP, _AHEAD_STEP):
                event = asked[count].event
                if event is None or driver.event_is_done(event.cuda_event) or asked[count].reached:
                    self.recent = deque(list(self.recent)[count:], MAX_AHEAD)
                    return False
        return True


class Device:
    def __init__(
        self, torch_module: ModuleType, index: int, tracker: Tracker | None, helper: Helper | None
    ) -> None:
        self.index = index
        self.core = torch_module._C
        self._cuda = torch_module.cuda
        facts = self._cuda.get_device_properties(index)
        self.card = Card(f"cuda:{index}", facts.name, f"GPU-{facts.uuid}", facts.total_memory)
        #: Guards the tracker and the overlaps. A finalizer or a signal handler may run a span while its own
        #: thread holds it: `updating` shows that, and such a span leaves its cleaning up in `deferred`.
        self.lock = threading.RLock()
        self.updating = False
        self.deferred: list[Callable[[], None]] = []
        self.tracker = tracker
        self.helper = helper
        self.sampler = None if helper is None else Sampler(helper, index)
        #: How often a thread has turned to a stream other than the default, while idle time is sampled.
        self.stream_switches = 0
        self.overlaps = Overlaps()
        self.clock = Clock()
        self.clock_probed_ns = 0
        #: The event from which the device's clock is counted, and its time on that clock.
        self.anchor: tuple[Event, int] | None = None
        self.spare_events: list[Event] = []
        self.pinned: dict[int, list[torch.Tensor]] = {}  # spare host buffers, by size
        self._events: list[Event] = []
        self._streams: dict[int, StreamState] = {}
        driver.keep_forever(self._events)

    def stream(self, stream: torch.Stream | None) -> StreamState:
        """That of the stream, or of this thread's current one."""
        key = self.core._cuda_getCurrentStream(self.index)[0] if stream is None else stream.stream_id
        state = self._streams.get(key)
        if state is None:
            kind = self._cuda.current_stream(self.index).device_type
            own = self._cuda.Stream(stream_id=key, device_index=self.index, device_type=kind)
            state = self._streams.setdefault(key, StreamState(self, own))
        return state

    def event(self) -> Event | None:
        """A pooled event, or None at the limit."""
        try:
            return self.spare_events.pop()
        except IndexError:
            if len(self._events) >= MAX_EVENTS:
                return None
        # The base class, whose methods torch.cuda.Event only wraps in Python.
        event: Event = getattr(self.core, "_CudaEventBase", self._cuda.Event)(enable_timing=True)
        self._events.append(event)
        return event
