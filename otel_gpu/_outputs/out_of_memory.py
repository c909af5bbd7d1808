"""Says more about a span that ran out of GPU memory: what it asked for, and who else was there."""

from __future__ import annotations

import re

from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.components import Component
from otel_gpu._cuda import allocator, discovery
from otel_gpu._cuda.devices import Device
from otel_gpu._cuda.facts import is_out_of_memory
from otel_gpu._model import names

MAX_HOLDERS = 32
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# As the native allocator and cudaMallocAsync word it.
_REQUEST = re.compile(rf"(?:Tried to allocate|Requested\s*:) (\d+(?:\.\d+)?) ({'|'.join(_UNITS)})")
_DEVICE = re.compile(r"GPU (\d+) has a total")


class OutOfMemory(Component):
    def span_failed(self, error: BaseException) -> None:
        if not is_out_of_memory(error) or (span := active.current()) is None:
            return
        message = str(error)
        if request := _REQUEST.search(message):
            span.handle.set_attribute(names.MEMORY_REQUESTED, round(float(request[1]) * _UNITS[request[2]]))
        named = _DEVICE.search(message)
        if (device := discovery.find_device(int(named[1])) if named else span.gpu.device) is not None:
            span.handle.set_attribute(names.MEMORY_TOTAL, device.card.total_bytes)
            for holder in _holders(device, span):
                span.handle.add_event(names.HOLDER_EVENT, holder)


def _holders(device: Device, failed: ActiveSpan) -> list[dict[str, str | int]]:
    """The other open spans on the device, by growth. Of equals the newest is first: it saw all of it."""
    reading = allocator.read(device)
    found: list[tuple[int, dict[str, str | int]]] = []
    for span in reversed(active.open_spans()):
        segment, earlier = span.gpu.segment, span.gpu.memory  # a generator has had earlier segments
        if span is failed or (span.gpu.device if segment is None else segment.device) is not device:
            continue
        holder: dict[str, str | int] = {names.HOLDER_SPAN: span.name}
        if trace_id := span.handle.get_span_context().trace_id:
            holder[names.HOLDER_TRACE_ID] = f"{trace_id:032x}"
        start = earlier.start if earlier is not None else None if segment is None else segment.start_bytes
        growth = 0
        if reading is not None and start is not None:
            holder[names.HOLDER_GROWTH] = growth = reading[1] - start
        found.append((growth, holder))
    found.sort(key=lambda entry: -entry[0])
    return [holder for _, holder in found[:MAX_HOLDERS]]
