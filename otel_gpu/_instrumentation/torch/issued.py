"""What is kept of a collective once it has been issued, for its wait and for the report of a stall."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from types import FrameType

from opentelemetry.util.types import AttributeValue

from otel_gpu._core.active import ActiveSpan
from otel_gpu._model import names
from otel_gpu._util import frames
from otel_gpu._util.clock import monotonic_ns

_IDENTITY = (names.GROUP, names.GROUP_RANKS, names.SEQUENCE, names.PEER)


@dataclass(slots=True)
class Issued:
    """It holds no `Work` or tensor, which would keep the collective's memory."""

    attributes: dict[str, AttributeValue]  # its span's
    at_ns: int = field(default_factory=monotonic_ns)
    folded: bool | None = None
    #: The GPU that holds its tensors.
    device: int | None = None
    #: Whether it holds a stream and lets the host go on, as NCCL's do. Only then is `line` noted.
    on_device: bool = False
    line: str = ""
    #: Whether the main stream has been told to wait for it.
    waited: bool = False

    @property
    def identity(self) -> dict[str, AttributeValue]:
        """What its wait has too: the group, its ranks, the sequence number and the peer."""
        return {key: self.attributes[key] for key in _IDENTITY if key in self.attributes}


class Communication(ActiveSpan):
    """The span of a collective, or of a wait for one."""

    collective: Issued | None = None

    @property
    def waits(self) -> bool:
        return names.ASYNC not in (self.spec.attributes or ())


def calling_line() -> str:
    """The innermost line of the program's own code on this thread, if there is one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frames.is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
