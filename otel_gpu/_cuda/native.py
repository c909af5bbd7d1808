"""A device's figures from the C++ helper."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from otel_gpu import _native
from otel_gpu._cuda import driver
from otel_gpu._cuda.memory import PeakTracker, Reader, Stats, plain_counters, restore
from otel_gpu._native import Helper
from otel_gpu._native.cache import NativeError
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.patching import unwrapped

#: As shares of the GPU time: the largest standard error of an idle time, and the most time that may go unsampled.
_MAX_ERROR, _MAX_UNSEEN = 0.045, 0.075
_SAMPLE_NS = 1_400_000  # what a span's edges may leave unsampled


def checked_helper(index: int, read: Reader) -> Helper:
    """Raises NativeError if there is none, or unless it reads every counter of that device as torch does."""
    helper = _native.load()
    try:
        for _ in range(5):  # another thread may allocate between two readings
            torchs_own = {path: (c["current"], c["peak"]) for path, c in plain_counters(read(index))}
            if helper.counters(index) == torchs_own:
                return helper
    except RuntimeError as error:
        reraise_interrupt()
        raise NativeError(f"the helper can't read the allocator ({str(error).splitlines()[0]})") from None
    raise NativeError("the helper's reading of the allocator differs from torch's")


def status() -> tuple[bool, str]:
    """Whether a program would use the helper here, and a line that says why. It imports torch."""
    import torch

    try:
        helper, checked = _native.load(), "there is no GPU here to check it on"
        if torch.cuda.is_available():
            torch.empty(1, device="cuda")
            checked_helper(torch.cuda.current_device(), unwrapped(torch._C._cuda_memoryStats))
            checked = "it reads the allocator as torch does"
    except NativeError as error:
        return False, f"the Python path is in use: {error}"
    return True, f"the helper is in use: {helper.__file__}; {checked}"


class NativeTracker:
    """`PeakTracker`, with no Python in the way."""

    can_reset = True

    def __init__(self, helper: Helper, index: int) -> None:
        self.begin = functools.partial(helper.begin, index)
        self.mark = functools.partial(helper.mark, index)
        self.since = functools.partial(helper.since, index)
        self.release = functools.partial(helper.release, index)
        self.now = functools.partial(helper.now, index)
        self.before_program_reset = functools.partial(helper.before_program_reset, index)
        self._erased = functools.partial(helper.erased, index)

    def restore(self, stats: Stats) -> None:
        restore(stats, self._erased())


Tracker = PeakTracker | NativeTracker


class Samples(NamedTuple):
    """What the sampler saw of the default stream while a span was open."""

    open_ns: int = 0
    covered_ns: int = 0
    idle_ns: int = 0
    squares_us2: int = 0  # of the times that the samples stand for
    variance_us2: int = 0  # of the idle time, from how the answers changed

    def idle_ms(self, elapsed_ms: float) -> float | None:
        """None if they are too few to say. The stream can be idle in a span's GPU time only while it is open."""
        unseen = max(self.open_ns - self.covered_ns - _SAMPLE_NS, 0)
        if unseen > _MAX_UNSEEN * elapsed_ms * 1e6 or self._error_ns() > _MAX_ERROR * elapsed_ms * 1e6:
            return None
        return min(self.open_ns * self.idle_ns / (self.covered_ns or 1) / 1e6, elapsed_ms)

    def _error_ns(self) -> float:
        """Samples that all agree may have missed a few gaps. And none do worse than tosses of a coin."""
        if not self.covered_ns:
            return self.open_ns
        interval_us = self.squares_us2 / (self.covered_ns / 1e3)
        variance = min(self.variance_us2 + 1.5 * interval_us**2, self.squares_us2 / 4)
        return math.sqrt(variance) * 1e3 * self.open_ns / self.covered_ns


class Sampler:
    """Each `start` needs one `stop`. Both give the totals so far of all fields of `Samples` but the first."""

    def __init__(self, helper: Helper, index: int) -> None:
        context = driver.context(index).value or 0
        self.start = functools.partial(helper.start_sampling, index, context)
        self.stop = functools.partial(helper.stop_sampling, index, context)
