"""The one thread that waits for the GPU, so that no caller has to."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from otel_gpu._config import state
from otel_gpu._core import losses, outputs
from otel_gpu._cuda.devices import StreamState
from otel_gpu._cuda.pending import PendingEvent, take_done
from otel_gpu._cuda.usage import Usage
from otel_gpu._util import threads
from otel_gpu._util.background import Flush, Loop
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import own_failure
from otel_gpu._util.pacing import Pace

#: Finished spans, and bytes of their attributes, that may wait here. Past either, spans are shed.
MAX_SPANS = 32_768
MAX_BYTES = 128 * 1024 * 1024
_HEAVY_BYTES = 1024  # lighter spans are bounded by their number
_BEHIND = 2048
#: Spans that pile up past this grow old enough to bring on Python's full collections.
_A_TURNS_WORTH = 128

_POLL = 0.1  # each turn must win the GIL and warm the caches, so few long ones cost least
_HELD = 0.25  # seconds in one reading of events
_LINGER = 1.0  # polling this long after the last span spares callers the cost of a wake-up


class _Drain:
    """A request to be told when all that was submitted before it has gone to the outputs."""

    def __init__(self, give_up_at: float | None) -> None:
        self.give_up_at = give_up_at
        self.awaited: list[PendingEvent] = []
        self.done = threads.Event()


class _Resolver:
    def __init__(self) -> None:
        self.inbox: deque[PendingEvent | Usage | _Drain | Callable[[], object]] = deque()
        #: Spans that have ended and wait for their events, with the bytes of the heavy ones.
        self.held: set[Usage] = set()
        self.heavy: dict[Usage, int] = {}
        self.heavy_bytes = 0
        self.shed = 0  # and not yet counted as lost
        self.parked = False
        self.asleep = False
        self.in_driver_since = math.inf
        self.streams: dict[StreamState, deque[PendingEvent]] = defaultdict(deque)
        self._drains: list[_Drain] = []
        self._busy_at = 0.0
        #: The entries that came within about the last `_POLL`.
        self._recent = 0.0
        self.loop = Loop("resolver", self._run)

    def wake(self) -> None:
        self.parked = self.asleep = False
        self.loop.wake()

    def _run(self) -> float | None:
        self.parked = self.asleep = False
        if self.inbox or self.streams:
            before, self._busy_at = self._busy_at, monotonic()
            self._recent = self._recent * math.exp((before - self._busy_at) / _POLL) + len(self.inbox)
        pause = self._turn()
        self.asleep = True
        if monotonic() - self._busy_at > _LINGER:
            self.parked = True  # set before the look at the inbox, so that no caller is missed
            if not (self.inbox or self.streams):
                return 5.0 if losses.unreported() else None
        return pause

    def _turn(self) -> float:
        """Does all that can be done now, and says how many seconds to wait for more."""
        pace = Pace(lambda: self._is_behind() or bool(self._drains))
        count = len(self.inbox)
        if count or self.streams:
            outputs.choose()  # after the count, so that it goes by the settings under which these spans ended
        for _ in range(count):
            try:
                self._take(self.inbox.popleft(), pace)
            except Exception:
                own_failure()
        pause = self._poll(pace)
        shed, self.shed = self.shed, 0
        losses.count(shed, "backlog")
        for drain in list(self._drains):
            if all(pending.settled for pending in drain.awaited):
                self._drains.remove(drain)
                drain.done.set()
            else:
                pause = min(pause, 0.001)
        losses.report_if_due()
        return pause

    def _take(self, item: PendingEvent | Usage | _Drain | Callable[[], object], pace: Pace) -> None:
        if isinstance(item, PendingEvent):
            if (owner := item.owner) is not None:
                owner.waiting += 1
                item.on_taken(owner)
            if item.stream is None:
                self._settle(item, pace)
            else:
                self.streams[item.stream].append(item)
        elif isinstance(item, Usage):
            if item.waiting:
                self.held.add(item)
            else:
                self._finish(item, pace)
        elif isinstance(item, _Drain):
            item.awaited = [waiting[-1] for waiting in self.streams.values()]
            self._drains = [*self._drains[-99:], item]
        else:
            item()

    def _poll(self, pace: Pace) -> float:
        """Settles the events that are done. Each stream has its own queue, so a stuck one holds up no other."""
        pause = _POLL
        now = monotonic()
        giving_up = any(d.give_up_at is not None and now >= d.give_up_at for d in self._drains)
        timeout_ns = 0 if giving_up else int(state.settings.device_timeout * 1e9)
        for stream, waiting in list(self.streams.items()):
            more = True
            while waiting and more:
                try:
                    self.in_driver_since = monotonic()
                    done, more = take_done(stream.device, waiting, timeout_ns, self._is_behind())
                finally:
                    self.in_driver_since = math.inf
                for pending in done:
                    self._settle(pending, pace)
            if waiting:
                pause = min(pause, waiting[0].poll_interval() or _POLL)
            else:
                del self.streams[stream]
        return pause

    def _settle(self, pending: PendingEvent, pace: Pace) -> None:
        owner, pending.owner, pending.settled = pending.owner, None, True
        if owner is not None:
            pending.on_settled(owner)
            owner.waiting -= 1
            if not owner.waiting and owner in self.held:
                self.held.remove(owner)
                self._finish(owner, pace)

    def _finish(self, usage: Usage, pace: Pace) -> None:
        if self.heavy:
            weight = self.heavy.pop(usage, 0)
            self.heavy_bytes -= weight
        finish, usage.on_settled = usage.on_settled, None
        try:
            if finish is not None:
                finish()
        except Exception:
            own_failure()
        pace.pause_if_due()

    def _is_behind(self) -> bool:
        """Also while spans come so fast that only short turns keep them from piling up."""
        return max(len(self.inbox) + len(self.held), self._recent) > _BEHIND


_resolver = _Resolver()


def start() -> None:
    _resolver.loop.start()


def stop() -> list[Flush]:
    return _resolver.loop.stop()


def after_fork() -> None:
    global _resolver
    _resolver = _Resolver()


def submit(pending: PendingEvent) -> None:
    """Hands an event over. A second call changes nothing."""
    resolver = _resolver
    if len(resolver.inbox) >= 3 * MAX_SPANS:  # one generator's segments can outrun us too
        if not pending.submitted:
            pending.abandon()
        return
    if not pending.submitted:
        pending.submitted = True
        resolver.inbox.append(pending)
    if resolver.parked or (pending.urgent and resolver.asleep):
        resolver.wake()


def submit_span(usage: Usage, weight: int, on_settled: Callable[[], None]) -> None:
    """Hands over a span that has ended, after all of its events. A second call changes nothing."""
    resolver = _resolver
    waiting = len(resolver.inbox) // 2 + len(resolver.held)  # the inbox holds two entries for most spans
    if waiting >= MAX_SPANS or resolver.heavy_bytes + weight > MAX_BYTES:
        if not usage.ended:
            usage.ended = usage.shed = True
            resolver.shed += 1
        return
    if weight > _HEAVY_BYTES and not usage.ended and usage not in resolver.heavy:
        resolver.heavy[usage] = weight
        resolver.heavy_bytes += weight
    if not usage.ended:  # no jump from here to the append: Python 3.10 can be interrupted at any
        usage.ended, usage.on_settled = True, on_settled
        resolver.inbox.append(usage)
    if resolver.parked or (waiting >= _A_TURNS_WORTH and resolver.asleep):
        resolver.wake()


def run(action: Callable[[], object]) -> None:
    """Has the resolver's thread do something short, after what was submitted before."""
    _resolver.inbox.append(action)
    _resolver.wake()


def run_each(actions: Iterator[Callable[[], None]]) -> Iterator[None]:
    """Taking an item is `run` for the next action, with no bytecode: for a callback of the garbage collector."""
    return map(_resolver.loop.wake, map(_resolver.inbox.append, actions))


def drain(timeout: float, give_up_after: float | None = None) -> bool:
    """Waits until every span that has ended has gone to the outputs.

    After `give_up_after` seconds, spans whose GPU work has not ended go without their time.
    """
    resolver = _resolver
    if not resolver.loop.running or resolver.loop.is_current():
        return not resolver.inbox
    request = _Drain(None if give_up_after is None else monotonic() + give_up_after)
    resolver.inbox.append(request)
    resolver.wake()
    return request.done.wait(max(timeout, 0))


def unsettled() -> list[PendingEvent]:
    """Each stream's events in order. Any thread may ask, also while the resolver's is blocked in the driver."""
    resolver = _resolver
    newer = [item for item in resolver.inbox.copy() if isinstance(item, PendingEvent)]
    older = [each for waiting in list(resolver.streams.values()) for each in waiting.copy()]
    return list(dict.fromkeys(older + newer))


def is_held_by_the_driver() -> bool:
    """It takes no new events then."""
    return monotonic() - _resolver.in_driver_since > _HELD


def waiting_spans() -> int:
    resolver = _resolver
    return resolver.shed + len(resolver.held) + sum(isinstance(item, Usage) for item in resolver.inbox.copy())
