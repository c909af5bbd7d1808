"""A span as it was read back, whatever the format that it came in."""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple

from otel_gpu._model import names

Event = tuple[str, dict[str, Any]]  # its name and attributes
#: Spans with these say how a process stands, and are no calls.
STATUS_ROLES = (names.PROCESS_ROLE, names.STALL_ROLE, names.STOPPED_ROLE, names.HARDWARE_ERROR_ROLE)
_STATUS_CODES = ("http.response.status_code", "http.status_code")


class TraceError(Exception):
    """Input that cannot be read. The message names the source and the cause."""


class Process(NamedTuple):
    service: str = ""
    host: str = ""
    pid: str = ""
    instance: str = ""
    version: str = ""


class Span(NamedTuple):
    trace_id: str
    id: int
    parent: int  # 0 for a root
    name: str
    start: int  # nanoseconds, on the clock of the process's host
    end: int
    failed: bool
    ours: bool  # made by otel_gpu, not by another instrumentation
    rank: int | None
    gpu_ms: float | None
    attributes: dict[str, Any]
    process: Process = Process()
    events: tuple[Event, ...] = ()
    message: str = ""  # the error's
    kind: int = 0  # OTLP's number: 1 internal, 2 server, 3 client, 4 producer, 5 consumer
    role: str = ""  # one of the roles in `names`, or "" for a span of the user's
    links: tuple[tuple[str, int], ...] = ()  # the trace and the id of each span

    @property
    def host_ms(self) -> float:
        return (self.end - self.start) / 1e6

    @property
    def longest_ms(self) -> float:
        return max(self.host_ms, self.gpu_ms or 0)

    @property
    def is_timeline(self) -> bool:
        return self.attributes.get(names.TIMELINE) is True

    @property
    def is_stall(self) -> bool:
        return self.role == names.STALL_ROLE

    @property
    def is_unfinished(self) -> bool:
        return self.attributes.get(names.UNFINISHED) is True

    @property
    def is_overlapped(self) -> bool:
        return self.attributes.get(names.GPU_OVERLAPPED) is True

    @property
    def is_server(self) -> bool:
        return self.kind == 2

    @property
    def error_type(self) -> str:
        thrown = (values.get(names.EXCEPTION_TYPE) for _, values in reversed(self.events))
        answer = (f"HTTP {self.attributes[key]}" for key in _STATUS_CODES if key in self.attributes)
        return str(self.attributes.get(names.ERROR_TYPE) or next(filter(None, chain(thrown, answer)), ""))

    @property
    def error(self) -> str:
        """Its type and message."""
        said = self.message.startswith(self.error_type.rpartition(".")[2])
        return ": ".join(filter(None, ["" if said else self.error_type, self.message])) or "no message"

    def amount(self, key: str) -> float | None:
        return amount(self.attributes.get(key))

    def lists(self, *keys: str) -> list[list[object]]:
        """Each is empty unless that attribute is a list."""
        return [one if isinstance(one := self.attributes.get(key), list) else [] for key in keys]


def amount(value: object) -> float | None:
    """A time, size or count, or None for anything that is not a finite number from zero up."""
    if type(value) is int or type(value) is float:
        return value if 0 <= value < 2**63 else None
    try:
        return amount(float(value)) if type(value) is str else None
    except ValueError:
        return None
