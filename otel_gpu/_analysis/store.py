"""The shape and times of every span, by process, in 97 bytes each."""

from __future__ import annotations

import math
import re
import struct
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Final, NamedTuple

from otel_gpu._analysis.model import Process, Span, amount
from otel_gpu._analysis.summary import module_class
from otel_gpu._model import names

# The GPU had work, so the host's time says little, but the GPU's was not read.
_GPU_TIME_LOST = ("backlog", "device_error")
_IN_LABEL = (
    *(names.GPU_DEVICE, names.GPU_STREAM, names.GPU_THROTTLED, names.RUN_ID, names.MODULE_CLASS),
    *(names.OPERATION, names.ASYNC, names.GROUP, names.GROUP_RANKS, names.PEER, names.BACKGROUND),
    *(names.UNTIMED, names.GPU_UNMEASURED, names.GPU_OVERLAPPED, names.LOADER_START),
)
_TOKENS = names.SCALAR_PREFIX + "tokens"
_PAIRWISE = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")


class Role:
    """An Enum's members take several times as long to look up, which shows in a million spans."""

    WORK: Final = 0
    STEP: Final = 1
    WAIT: Final = 2  # a collective that blocks, or the wait for one that did not
    LAUNCH: Final = 3  # a collective that only starts
    FOLDED: Final = 4  # many waits in one span


class State:
    DONE: Final = 0
    FAILED: Final = 1
    GPU_TIME_LOST: Final = 2
    OPEN: Final = 3  # it had not ended, on the host or on the GPU, when the process did


class Label(NamedTuple):
    """What many spans have in common."""

    name: str
    role: int
    stream: tuple[str, str]  # the device, and the stream unless it is the default one
    throttled: str
    run_id: str = ""
    operation: str = ""
    group: str = ""
    group_ranks: str = ""
    peer: int | None = None
    module_class: str = ""
    background: bool = False  # another thread ran it, and the training loop did not wait
    span_role: str = ""  # of work, as in `Span.role`
    untimed: bool = False  # it ran on a device whose time is not measured
    captured: bool = False  # into a CUDA graph, whose replays wait with no span
    overlapped: bool = False  # its GPU time may include another thread's work
    starts_loader: bool = False

    @property
    def pairwise(self) -> bool:
        return self.peer is not None or self.operation in _PAIRWISE


class Record(NamedTuple):
    start: int
    end: int
    gpu_ms: float  # NaN when unknown, as is the next
    queue_ms: float
    trace: bytes
    id: int
    parent: int
    number: int  # a step's, or a collective's in its group; -1 when unknown
    label: int
    state: int
    size: float  # a step's tokens, a collective's bytes, or the elements of a module's inputs; 0 when unknown
    core_wait_ms: float

    @property
    def trace_id(self) -> str:
        return self.trace.rstrip(b"\0").decode(errors="replace")

    @property
    def host_ms(self) -> float:
        return (self.end - self.start) / 1e6

    @property
    def ms(self) -> float:
        """NCCL does not block the host, so the GPU's time is the true one wherever there is one."""
        return self.host_ms if math.isnan(self.gpu_ms) else self.gpu_ms


class Outline(NamedTuple):
    """What a step's span says of its whole iteration."""

    waited_ms: float
    spans: tuple[str, ...]
    work_ms: Sequence[float]
    peers: tuple[int, ...]
    label: int  # that stands for its waits


_ALL_WAITS = Label("", Role.WAIT, ("", ""), "")
_PACKED = struct.Struct("=qqdf32sqqqIBff")
_TIMES = struct.Struct(f"=qq{_PACKED.size - 16}x")
_record: Callable[[tuple[object, ...]], Record] = partial(tuple.__new__, Record)


class Records:
    """The spans of one process. Times are compared only within one, since hosts' clocks differ."""

    def __init__(self, rank: int | None, process: Process, labels: list[Label]) -> None:
        self.rank, self.process, self.labels = rank, process, labels
        self.world_size = 0
        self.has_steps = False
        #: The positions of the steps, the collectives, and the spans that did not end well.
        self.notable = array("q")
        self.packed = bytearray()
        #: By a span's id: where Python was sampled in it, as frame, time, and the part of that before a step.
        self.samples: dict[int, list[tuple[str, float, float]]] = {}
        self.outlines: dict[int, Outline] = {}  # by a step's id

    def __len__(self) -> int:
        return len(self.packed) // _PACKED.size

    def __iter__(self) -> Iterator[Record]:
        return map(_record, _PACKED.iter_unpack(self.packed))

    def __getitem__(self, index: int) -> Record:
        return _record(_PACKED.unpack_from(self.packed, index * _PACKED.size))

    def by_start(self, since: int = 0) -> Iterator[Record]:
        """Parents come before their children."""
        first = bisect_left(self._order, since, key=lambda index: self[index].start)
        offsets = map(_PACKED.size.__mul__, islice(self._order, first, None))
        return map(_record, map(partial(_PACKED.unpack_from, self.packed), offsets))

    @cached_property
    def notable_by_start(self) -> Sequence[int]:
        return array("q", filter(set(self.notable).__contains__, self._order))

    def finished_steps(self) -> Records:
        steps = Records(self.rank, self.process, self.labels)
        for one in map(self.__getitem__, self.notable_by_start if self.has_steps else ()):
            if self.labels[one.label].role == Role.STEP and one.state in (State.DONE, State.GPU_TIME_LOST):
                steps.packed += _PACKED.pack(*one)
        return steps

    @cached_property
    def start(self) -> int:
        return int(min(_TIMES.iter_unpack(self.packed))[0])

    @cached_property
    def last(self) -> Record:
        ends = array("q", (end for _, end in _TIMES.iter_unpack(self.packed)))
        return self[ends.index(max(ends))]

    @cached_property
    def _order(self) -> Sequence[int]:
        # One integer for each span sorts in a quarter of the memory that a tuple would take.
        times = enumerate(_TIMES.iter_unpack(self.packed))
        keys = sorted((start << 96) - (end << 32) - index for index, (start, end) in times)
        return array("q", (-key & 0xFFFF_FFFF for key in keys))


class Store:
    def __init__(self) -> None:
        self.processes: dict[tuple[int | None, Process], Records] = {}
        self.labels: list[Label] = []
        self._positions: dict[Label, int] = {}
        self._known: dict[tuple[object, ...], int] = {}  # by the values that a label is made from

    def add(self, span: Span) -> None:
        if (records := self.processes.get((span.rank, span.process))) is None:
            records = self.processes[span.rank, span.process] = Records(span.rank, span.process, self.labels)
            records.world_size = int(span.amount(names.WORLD_SIZE) or 0)
        get = span.attributes.get
        key = (span.name, span.role, get(names.STEP) is None, not get(names.FOLDED), *map(get, _IN_LABEL))
        try:
            position = self._known[key]
        except KeyError:
            position = self._known[key] = self._position(label_of(span))
        except TypeError:  # one of the values is a list
            position = self._position(label_of(span))
        role, state, number = self.labels[position].role, _state(span), None
        if role or state:
            records.notable.append(len(records))
            records.has_steps |= role == Role.STEP
            number = span.amount(names.STEP if role == Role.STEP else names.SEQUENCE)
            size = amount(get(_TOKENS if role == Role.STEP else names.PAYLOAD_BYTES))
            if role == Role.STEP and (waited_ms := span.amount(names.WAITED_MS)) is not None:
                spans, times, peers = span.lists(names.WORK_SPANS, names.WORK_MS, names.PEERS)
                records.outlines[hash(span.id)] = Outline(
                    waited_ms,
                    tuple(sys.intern(str(name)) for name in spans),
                    array("d", (amount(ms) or 0 for ms in times[: len(spans)])),
                    tuple(peer for peer in peers if type(peer) is int),
                    self._position(_ALL_WAITS),
                )
        else:
            size = _elements(inputs) if type(inputs := get(names.INPUTS)) is str else 0
        if get(names.SAMPLED_FRAMES):
            records.samples[hash(span.id)] = _samples(span)
        queue_ms = amount(get(names.GPU_QUEUE_MS))
        records.packed += _PACKED.pack(
            span.start,
            span.end,
            math.nan if span.gpu_ms is None else span.gpu_ms,
            math.nan if queue_ms is None else queue_ms,
            span.trace_id.encode(),
            hash(span.id),
            hash(span.parent),
            -1 if number is None else int(number),
            position,
            state,
            size or 0,
            (role == Role.STEP and span.amount(names.HOST_CORE_WAIT_MS)) or 0,
        )

    def _position(self, label: Label) -> int:
        if label not in self._positions:
            self._positions[label] = len(self.labels)
            self.labels.append(label)
        return self._positions[label]


def label_of(span: Span) -> Label:
    get = span.attributes.get
    stream = str(get(names.GPU_DEVICE, "")), str(get(names.GPU_STREAM, ""))
    throttled = str(get(names.GPU_THROTTLED, ""))
    overlapped = get(names.GPU_OVERLAPPED) is True
    if get(names.STEP) is not None:
        return Label(
            span.name, Role.STEP, stream, throttled, str(get(names.RUN_ID, "")), overlapped=overlapped
        )
    if (operation := get(names.OPERATION)) is None and span.role != names.WAIT_ROLE:
        background = span.role == names.PREFETCH_ROLE or get(names.BACKGROUND) is True
        label = Label(span.name, Role.WORK, stream, throttled, module_class=module_class(span))
        label = label._replace(overlapped=overlapped, starts_loader=get(names.LOADER_START) is True)
        return label._replace(background=background, span_role=span.role)
    role = Role.LAUNCH if get(names.ASYNC) is True else Role.FOLDED if get(names.FOLDED) else Role.WAIT
    group, members = str(get(names.GROUP, "")), str(get(names.GROUP_RANKS, ""))
    peer = span.amount(names.PEER)
    peer = None if peer is None else int(peer)
    label = Label(span.name, role, stream, throttled, "", str(operation or ""), group, members, peer)
    return label._replace(
        untimed=get(names.UNTIMED) is True, captured=get(names.GPU_UNMEASURED) == "graph_capture"
    )


@lru_cache(maxsize=4096)
def _elements(inputs: str) -> float:
    shapes = re.findall(r"\[(\d[\d, ]*)\]", inputs)
    return min(2.0**63, sum(math.prod(map(float, re.findall(r"\d+", shape))) for shape in shapes))


def _samples(span: Span) -> list[tuple[str, float, float]]:
    frames, times, between = span.lists(names.SAMPLED_FRAMES, names.SAMPLED_MS, names.SAMPLED_BETWEEN_MS)
    return [
        (sys.intern(str(frame)), amount(ms) or 0, amount(before) or 0)
        for frame, ms, before in zip(frames, times, between or [0] * len(frames), strict=False)
    ]


def _state(span: Span) -> int:
    unmeasured = span.attributes.get(names.GPU_UNMEASURED)
    if span.attributes.get(names.UNFINISHED) is True or unmeasured == "timeout":
        return State.OPEN
    return (
        State.FAILED if span.failed else State.GPU_TIME_LOST if unmeasured in _GPU_TIME_LOST else State.DONE
    )
