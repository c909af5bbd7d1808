"""GPU work of a chosen length, and the spans that a block gives."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from unittest import mock

import torch
from opentelemetry.sdk.trace import ReadableSpan

from otel_gpu.testing import capture

_SIDE = 4096
_WARM_UP_SECONDS = 0.5


class Products:
    """Matrix products on the current device, measured by the wall clock once the card's clocks are up."""

    def __init__(self) -> None:
        self._matrix = torch.ones(_SIDE, _SIDE, device="cuda")
        self._result = torch.empty_like(self._matrix)
        self._time(1)  # loads cuBLAS and its kernel
        times: list[float] = []
        until = time.monotonic() + _WARM_UP_SECONDS
        while len(times) < 2 or time.monotonic() < until:
            times.append(self._time(8) / 8)
        self._each_ms = min(times)

    def _launch(self, count: int) -> None:
        for _ in range(count):
            torch.mm(self._matrix, self._matrix, out=self._result)

    def _time(self, count: int) -> float:
        start = time.perf_counter()
        self._launch(count)
        torch.cuda.synchronize()
        return ms_since(start)

    def queue(self, ms: float) -> None:
        """Queues about that much work, and returns at once."""
        self._launch(max(round(ms / self._each_ms), 1))


def ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3


@contextlib.contextmanager
def traced(**variables: str) -> Iterator[dict[str, ReadableSpan]]:
    """Starts with the device idle, and those variables set. After the block, the dictionary has its spans by name."""
    found: dict[str, ReadableSpan] = {}
    torch.cuda.synchronize()
    with mock.patch.dict(os.environ, variables), capture(timeout=10) as spans:
        yield found
    found |= {span.name: span for span in spans}


def figure(span: ReadableSpan, name: str) -> float | None:
    value = (span.attributes or {}).get(name)
    return value if isinstance(value, int | float) else None
