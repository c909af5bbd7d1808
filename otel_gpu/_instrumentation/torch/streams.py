"""Notes when the program uses a stream other than the default, since the default's idle time is then not the GPU's."""

from __future__ import annotations

from types import ModuleType

from otel_gpu._config import state
from otel_gpu._cuda.devices import devices
from otel_gpu._instrumentation.base import EVERY_ENTRY, OfTorch, intercept
from otel_gpu._util.patching import Args, Function, Kwargs, Patches


def _set_stream(original: Function, args: Args, kwargs: Kwargs) -> object:
    result = original(*args, **kwargs)
    stream = args[0] if args else kwargs.get("stream")
    if getattr(stream, "stream_id", 0) and (device := devices.get(getattr(stream, "device_index", -1))):
        device.stream_switches += 1
    return result


class Streams(OfTorch):
    name = "streams"
    summary = "wraps torch.cuda.set_stream, while OTEL_GPU_IDLE is on"
    entries = EVERY_ENTRY

    def is_wanted(self) -> bool:
        return super().is_wanted() and state.settings.idle

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        intercept(patches, torch.cuda, "set_stream", _set_stream)
