"""Finds the requests among the spans of processes that do not train, and what each spent its time on."""

from __future__ import annotations

import math
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from statistics import fmean, median

from otel_gpu._analysis.model import Process, amount
from otel_gpu._analysis.service.notes import ELEMENTS, Notes
from otel_gpu._analysis.store import Record, Records, Role, State
from otel_gpu._analysis.summary import percentile
from otel_gpu._model import names

MIN_CALLS = 10
#: Of one name, so many are looked at closely.
SAMPLE = 10_000
#: These stop every request of a process, wherever their span is.
PAUSES = (names.GC_ROLE, names.BLOCKED_ROLE)
_CAUSES = (names.COMPILE_ROLE, names.MODEL_ROLE, *PAUSES)
_QUEUE = re.compile(
    r"(?<![a-z])(queue(d|ing)?|lock|semaphore|acquire|pending|admission)(?![a-z])|^wait(ing)?$", re.I
)
_SUMMED = (names.INPUT_TOKENS, names.OUTPUT_TOKENS, ELEMENTS)
#: The trait of a call that ended well, for the name of a span in it that failed.
CAUGHT = "otel_gpu.caught"
_BEFORE_WORK = "a queue with no span"
_MOST_PARTS, _FIRST_STAYS = 2000, 10
_EMPTY_QUEUE_NS = 10**6
#: A span, its depth in a call, and the name of the batch that it is in.
_Part = tuple[int, Record, str]


@dataclass(eq=False, slots=True)
class Call:
    """One request. Its times are milliseconds, and its moments count from the epoch."""

    name: str
    trace_id: str
    process: Process
    start: float
    ms: float  # until the host and the GPU were both done with it
    parts: dict[tuple[int, str], float] = field(default_factory=dict)  # by the depth and name of its spans
    causes: dict[str, float] = field(default_factory=dict)  # by role
    traits: dict[str, str | float] = field(default_factory=dict)
    queue: str = ""  # the span in which it waited for its turn, if that is known
    batch: tuple[str, int] = ("", 0)  # the name and the id of the first that served it
    wait: float = 0.0  # for its turn
    gpu_wait: float = 0.0  # for the GPU to finish earlier work
    core_wait: float = 0.0  # of its thread, for a CPU core. It is a part of the work
    expected: float = 0.0  # the usual work for its size

    @property
    def end(self) -> float:
        return self.start + self.ms

    @property
    def work(self) -> float:
        return max(
            1e-3, self.ms - (self.wait + self.gpu_wait if self.queue else max(self.wait, self.gpu_wait))
        )


@dataclass(eq=False)
class Route:
    """The requests of one name."""

    name: str
    is_server: bool
    first: float = math.inf  # the first start, and the last end
    last: float = 0.0
    is_nested: bool = False  # in calls of another name, each of which makes many
    #: Of those that ended well, in the order of their start.
    places: array[int] = field(default_factory=lambda: array("q"))
    starts: array[float] = field(default_factory=lambda: array("d"))
    times: array[float] = field(default_factory=lambda: array("d"))
    #: The starts of the others.
    failed: list[float] = field(default_factory=list)
    cancelled: list[float] = field(default_factory=list)
    cancelled_places: list[int] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.places) + len(self.failed) + len(self.cancelled)

    def spread(self) -> Sequence[int]:
        """The places of calls from the whole run."""
        return self.places[:: math.ceil(len(self.places) / SAMPLE) or 1]

    def worst(self) -> Sequence[int]:
        """The places of the successive calls that took the most time."""
        sums = array("d", accumulate(self.times, initial=0))
        first = max(range(len(sums) - SAMPLE), key=lambda at: sums[at + SAMPLE] - sums[at], default=0)
        return self.places[first : first + SAMPLE]


class Account:
    """A span's place is its process's position in the high bits, and its own in the low ones."""

    def __init__(self, processes: Sequence[Records], notes: Notes) -> None:
        self.notes, self._processes = notes, processes
        self._labels = processes[0].labels if processes else []
        self._keys = [(label.name, label.module_class) for label in self._labels]
        self._counts: Counter[tuple[str, str]] = Counter()
        self._below: dict[int, list[int]] = defaultdict(list)  # by id: the places of its children and batches
        self._servers: dict[bytes, Record] = {}  # by trace
        #: Those of each process, in the order of their end.
        self.pauses: dict[Process, list[Record]] = defaultdict(list)
        #: From the end of each process's first request to that of its last.
        self.serving: dict[Process, tuple[float, float]] = {}
        wanted = set(notes.links)
        for _, record in self._all():
            self._counts[self._keys[record.label]] += 1
            wanted.add(record.parent)
            if self._labels[record.label].name in notes.servers:
                known = self._servers.setdefault(record.trace, record)
                self._servers[record.trace] = record if record.start < known.start else known
        self._places = {record.id: place for place, record in self._all() if record.id in wanted}
        self._nested: Counter[tuple[object, object]] = Counter()  # by a span's name and its parent's
        self._gpu_done_ms: dict[int, float] = {}  # by an evaluation's id, since it has no GPU time of its own
        for _, one in self._all():
            if above := self._parent(one):
                self._nested[self._keys[one.label], self._keys[above.label]] += 1
                if self.role(above) == names.EVALUATION_ROLE:
                    done_ms = (one.start - above.start) / 1e6 + self._latency(one)
                    self._gpu_done_ms[above.id] = max(done_ms, self._gpu_done_ms.get(above.id, 0))
        self._batches = set(self._follow_links())
        self.routes = sorted(self._find_routes(), key=lambda route: (not route.is_server, -sum(route.times)))
        for pauses in self.pauses.values():
            pauses.sort(key=lambda one: one.end)

    def _all(self) -> Iterator[tuple[int, Record]]:
        for number, records in enumerate(self._processes):
            yield from enumerate(records, number << 32)

    def record(self, place: int) -> Record:
        return self._processes[place >> 32][place & 0xFFFF_FFFF]

    def _process(self, place: int) -> Process:
        return self._processes[place >> 32].process

    def _latency(self, record: Record) -> float:
        """Until the host and the GPU were both done with it. A shared device's time may be another call's."""
        if math.isnan(record.gpu_ms) or self._labels[record.label].overlapped:
            return max(record.host_ms, self._gpu_done_ms.get(record.id, 0))
        return max(record.host_ms, record.gpu_ms + (0 if math.isnan(record.queue_ms) else record.queue_ms))

    def role(self, record: Record) -> str:
        return self._labels[record.label].span_role

    def below(self, record: Record) -> Iterator[Record]:
        return map(self.record, self._below.get(record.id, ()))

    def _parent(self, record: Record) -> Record | None:
        """A framework's own spans between its request and ours are not read."""
        if not record.parent:
            return None
        if record.parent in self._places:
            return self.record(self._places[record.parent])
        server = self._servers.get(record.trace)
        return server if server and server.id != record.id else None

    def _is_request(self, record: Record, parent: Record | None) -> bool:
        """A span around a whole loop of calls is none, and they are."""
        if parent is None:
            return True
        key = self._keys[parent.label]
        own, above = self._nested[self._keys[record.label], key], self._counts[key]
        return own >= MIN_CALLS * above and (above < MIN_CALLS or not self.role(record))

    def _follow_links(self) -> Iterator[int]:
        """Whichever end has the link, a batch begins while its requests are open. It becomes their child."""

        def request(record: Record) -> Record:
            for _ in range(100):
                if (parent := self._parent(record)) is None or self._is_request(record, parent):
                    break
                record = parent
            return record

        for ids in zip(self.notes.links[::2], self.notes.links[1::2], strict=True):
            if all(one in self._places for one in ids):
                ends = sorted((request(record := self.record(self._places[one])), record) for one in ids)
                (first, above), (second, batch) = ends
                if first.start < second.start < first.end:
                    self._below[above.id].append(self._places[batch.id])
                    yield second.id

    def _find_routes(self) -> Iterable[Route]:
        routes: dict[tuple[tuple[str, str], str], Route] = {}  # by name and service
        classes = Counter(name for name, _ in self._counts)
        for place, record in self._all():
            label, key = self._labels[record.label], self._keys[record.label]
            process = self._process(place)
            if parent := self._parent(record):
                self._below[parent.id].append(place)
            if label.span_role in PAUSES:
                self.pauses[process].append(record)
            # A rank that waits long for another is not the slow one.
            judged = label.role == Role.WORK and label.span_role not in _CAUSES and record.state != State.OPEN
            judged = judged and label.span_role != names.ENGINE_ROLE  # a step is no request
            if not judged or record.id in self._batches or not self._is_request(record, parent):
                continue
            if (route := routes.get((key, process.service))) is None:
                name = f"{key[0]} ({key[1]})" if key[1] and classes[key[0]] > 1 else key[0]
                route = routes[key, process.service] = Route(name, key[0] in self.notes.servers)
                route.is_nested = parent is not None and self._counts[self._keys[parent.label]] >= MIN_CALLS
            start, end = record.start / 1e6, record.start / 1e6 + self._latency(record)
            route.first, route.last = min(route.first, start), max(route.last, end)
            if self._counts[key] >= MIN_CALLS:
                since, until = self.serving.get(process, (end, end))
                self.serving[process] = min(since, end), max(until, end)
            if record.state == State.FAILED:
                route.failed.append(start)
            elif record.id in self.notes.cancelled:
                route.cancelled.append(start)
                route.cancelled_places.append(place)
            else:
                route.places.append(place)
                route.starts.append(start)
                route.times.append(self._latency(record))
        services = Counter(key for key, _ in routes)
        for (key, service), route in routes.items():
            route.name += f" ({service})" * (services[key] > 1)
            order = sorted(range(len(route.places)), key=route.starts.__getitem__)
            route.places = array("q", map(route.places.__getitem__, order))
            route.starts = array("d", map(route.starts.__getitem__, order))
            route.times = array("d", map(route.times.__getitem__, order))
        return routes.values()

    def name(self, record: Record) -> str:
        return self._labels[record.label].name

    def stuck_in(self, record: Record) -> str:
        """Its name or, if a timeout cancelled spans in it, that of the innermost one which had most of its time."""
        inside = self._inside(record)
        if not any(one.id in self.notes.cancelled for _, one, _ in inside):
            return self.name(record)
        return self.name(max(part for part in inside if part[1].host_ms >= record.host_ms / 2)[1])

    def failures(self) -> Iterator[tuple[Record, Record, Process]]:
        """Each failure's outermost span and its innermost. Requests that are cancelled late have timed out."""
        for route in self.routes:
            times = [self.record(place).host_ms for place in route.cancelled_places]
            if times and median(times) >= percentile(sorted(route.times) or [0], 0.9):
                for place in route.cancelled_places:
                    yield self.record(place), self.record(place), self._process(place)
        for place, record in self._all() if self.notes.errors else ():
            if record.state == State.FAILED and record.id not in self._batches:
                parent = self._parent(record)
                if parent is None or parent.state != State.FAILED:
                    failed = (part for part in self._inside(record) if part[1].state == State.FAILED)
                    yield record, max(failed)[1], self._process(place)

    def like(self, record: Record) -> Iterator[Record]:
        """All spans of its name."""
        key = self._keys[record.label]
        return (one for _, one in self._all() if self._keys[one.label] == key)

    def _inside(self, record: Record) -> list[_Part]:
        """It and its descendants, the outermost first."""
        found, seen = [(0, record, "")], {record.id}
        for depth, above, batch in found:
            for one in self.below(above) if len(found) < _MOST_PARTS else ():
                if one.id not in seen:
                    seen.add(one.id)
                    linked = self._labels[one.label].name if one.trace != above.trace else ""
                    found.append((depth + 1, one, batch or linked))
        return found

    def calls(self, route: Route, places: Sequence[int]) -> list[Call]:
        insides: dict[Call, list[_Part]] = {}
        owners: dict[int, list[tuple[Call, int]]] = defaultdict(list)  # by span: its calls, and its depth
        for place in places:
            record = self.record(place)
            call = Call(
                route.name, record.trace_id, self._process(place), record.start / 1e6, self._latency(record)
            )
            insides[call] = self._inside(record)
            for depth, one, _ in insides[call]:
                owners[one.id].append((call, depth))
        queues = self._queues(insides)
        for call, inside in insides.items():
            self._divide(call, inside, queues)
        depths: dict[tuple[Call, str], int] = {}  # the outermost span with an attribute speaks for its call
        for own, name, value in self.notes.traits(owners):
            for call, depth in owners[own]:
                if depth < (known := depths.get((call, name), _MOST_PARTS)):
                    depths[call, name], call.traits[name] = depth, value
                elif depth == known and name.startswith(_SUMMED) and isinstance(value, float):
                    call.traits[name] = value + (amount(call.traits[name]) or 0)
        return list(insides)

    def _stays(self, inside: list[_Part]) -> Iterator[tuple[str, int, int]]:
        """Where a call can wait, from when until when: in each span until its first child or a batch begins."""
        record = inside[0][1]
        served = min((one.start for _, one, batch in inside if batch), default=record.end)
        for _, one, batch in inside:
            if not batch and self.role(one) in ("", names.QUEUE_ROLE):
                work = (child.start for child in self.below(one) if self.role(child) not in PAUSES)
                end = max(one.start, min([one.end, served, *work]))
                if one is not record:
                    yield self._labels[one.label].name, one.start, end
                elif end < served:
                    yield _BEFORE_WORK, one.start, end

    def _queues(self, insides: dict[Call, list[_Part]]) -> set[str]:
        stays: dict[tuple[str, Process], list[tuple[int, int]]] = defaultdict(list)
        later: dict[tuple[str, Process], list[int]] = defaultdict(list)  # the ends of the spans that follow
        for call, inside in insides.items():
            for name, start, end in islice(self._stays(inside), _FIRST_STAYS):
                stays[name, call.process].append((start, end))
                later[name, call.process] += (
                    one.end for _, one, _ in inside[:_FIRST_STAYS] if one.start >= end
                )
        found = {label.name for label in self._labels if label.span_role == names.QUEUE_ROLE}
        found |= {name for name, _ in stays if name != _BEFORE_WORK and _QUEUE.search(name)}
        return found | {key[0] for key in stays if key[0] in found or _is_queue(stays[key], later[key])}

    def _divide(self, call: Call, inside: list[_Part], queues: set[str]) -> None:
        record = inside[0][1]
        if waits := [(end - start, name) for name, start, end in self._stays(inside) if name in queues]:
            call.queue, call.wait = max(waits)[1], min(call.ms, sum(ns for ns, _ in waits) / 1e6)
        elif served := min((one.start for _, one, batch in inside if batch), default=0):
            call.queue, call.wait = "the queue for a batch", max(0, served - record.start) / 1e6
        for depth, one, batch in inside[1:]:
            name, role = self._labels[one.label].name, self.role(one)
            if batch:
                call.batch = call.batch if call.batch[0] else (batch, one.id)
                name = f"the linked {name}" if batch == name else f"{name} in the linked {batch}"
            ms = one.host_ms if self._labels[one.label].overlapped else one.ms
            call.parts[depth, name] = call.parts.get((depth, name), 0) + ms
            if one.state == State.FAILED:
                call.traits[CAUGHT] = name
            if role in _CAUSES and role not in PAUSES:
                call.causes[role] = min(call.ms, call.causes.get(role, 0) + one.host_ms)
        # The first span to reach the GPU waits for other calls' work. Later ones wait for this call's own.
        on_gpu = min((one for _, one, _ in inside if not math.isnan(one.queue_ms)), default=None)
        if on_gpu and on_gpu.start / 1e6 + self._latency(on_gpu) <= call.end + 1:
            call.gpu_wait = on_gpu.queue_ms
        call.core_wait = max(self.notes.core_waits.get(one.id, 0) for _, one, _ in inside)
        pauses = self.pauses.get(call.process, [])
        for at in range(bisect_left(pauses, record.start, key=lambda one: one.end), len(pauses)):
            if (shared := min(record.end, pauses[at].end) - max(record.start, pauses[at].start)) <= 0:
                break
            call.causes[self.role(pauses[at])] = call.causes.get(self.role(pauses[at]), 0) + shared / 1e6


def _is_queue(stays: list[tuple[int, int]], ends: list[int]) -> bool:
    """It takes no time when it is empty. Calls leave it in the order they came, or as another's work ends."""
    pairs = [(a, b) for a, b in pairwise(sorted(stays)) if b[0] + _EMPTY_QUEUE_NS < a[1]]
    if len(pairs) < MIN_CALLS or min(end - start for start, end in stays) > _EMPTY_QUEUE_NS:
        return False
    ends = [0, *sorted(ends), 2**63]

    def nearness(moments: Iterable[int]) -> float:
        return median(min(ends[(at := bisect_right(ends, one))] - one, one - ends[at - 1]) for one in moments)

    hands_over = 4 * nearness(a[1] for a, _ in pairs) < nearness(sum(a) // 2 for a, _ in pairs)
    return hands_over or fmean(a[1] <= b[1] for a, b in pairs) >= 0.95


def by_process(calls: Iterable[Call]) -> Iterable[list[Call]]:
    """Hosts' clocks differ, and each process has a queue of its own."""
    groups: dict[Process, list[Call]] = defaultdict(list)
    for call in calls:
        groups[call.process].append(call)
    return groups.values()


def episodes(calls: Iterable[Call]) -> list[list[Call]]:
    """The calls of each process, in groups that overlap in time."""
    found: list[list[Call]] = []
    for own in by_process(calls):
        end = -math.inf
        for call in own:
            if call.start >= end:
                found.append([])
            found[-1].append(call)
            end = max(end, call.end)
    return found


def typical(calls: Sequence[Call]) -> Call:
    return sorted(calls, key=lambda call: call.ms)[len(calls) // 2]


def where(slow: Sequence[Call], usual: Sequence[Call]) -> tuple[str, float]:
    """The innermost span that takes most of the extra work in most slow calls, and how much."""
    found = []
    for part, count in Counter(part for call in slow for part in call.parts).items():
        if count > len(slow) / 2 and part[1] != slow[0].queue:
            share = median([call.parts.get(part, 0) / call.work for call in usual] or [0])
            extra = [(call.parts.get(part, 0) - share * call.expected, call) for call in slow]
            enough = [ms for ms, call in extra if ms >= (call.work - call.expected) / 2]
            if len(enough) > len(slow) / 2:
                found.append((part[0], median(enough), part[1]))
    _, ms, name = max(found, default=(0, 0.0, ""))
    return name, ms
