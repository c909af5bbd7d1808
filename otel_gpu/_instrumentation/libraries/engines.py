"""What the serving engines share: the spans of a request and of a step.

A request comes to a front end, waits at a scheduler, and is worked on by every rank. Each may be a process.
So the front end writes a ticket with the request's ids, and the scheduler a plan for each step. Both are plain values,
which travel with the engine's own messages. The work for one step grows with the requests that change, not with all.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import socket
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from itertools import islice, repeat
from types import ModuleType
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_gpu._config import state
from otel_gpu._core import active, components, ids, lifecycle, past, resolver, sampling, tracers, watchdog
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.policy import Policy
from otel_gpu._core.spec import Spec
from otel_gpu._instrumentation.base import RUN, Around, Instrumentation, intercept, when_imported
from otel_gpu._instrumentation.libraries.generation import latencies
from otel_gpu._instrumentation.torch import modules
from otel_gpu._model import names, values
from otel_gpu._model.engines import STALL_S
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util import threads
from otel_gpu._util.background import call_within
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.finalizers import set_if_safe
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import logger, warn_once
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

#: The name under which a ticket or a plan travels.
KEY = "_otel_gpu"
MAX_FOLDED = 50
#: The first is the SDK's default. Under load nearly every step has a prefill, and can't be folded.
MAX_LINKS, MAX_PREFILL_LINKS = 128, 16
_DELIVERY_S = 1.5  # by then, a process has sent the spans that have ended
_SLOW, _SLOW_NS = 2, 10**7  # a slow step takes so many times the usual, and so much more
_TOKENS = (names.ENGINE_PREFILL_TOKENS, names.ENGINE_DECODE_TOKENS)
_GIVEN = (*_TOKENS, names.ENGINE_WAITING, names.ENGINE_CACHE_USAGE)
_PLANNED = (*_GIVEN, names.ENGINE_REQUESTS, names.ENGINE_PREEMPTIONS)
_SUMMED = (names.ENGINE_DECODE_TOKENS, names.ENGINE_HOST_MS, names.ENGINE_STEPS)
_BLOCKING = ("all_reduce", "all_gather", "all_gather_into_tensor", "gather", "broadcast", "barrier")
_LINK = struct.Struct("16s8s")
_SPEC = Spec(None, context=Context(), role=names.ENGINE_ROLE)
_W3C, _IDS, _HOST = TraceContextTextMapPropagator(), ids.IdGenerator(), socket.gethostname()
_headers: ContextVar[Mapping[str, str] | None] = ContextVar("otel_gpu.headers", default=None)

#: A step's number, bytes that only the same step of other ranks has, its figures, and its requests' ids.
Plan = tuple[int, bytes, tuple[float, ...], bytes]


def note_headers(headers: Mapping[str, str] | None) -> None:
    """Those of the call that this task is about to hand to the engine."""
    set_if_safe(_headers, {key: headers.get(key, "") for key in _W3C.fields} if headers else None)


def ticket(age_s: float, offline: bool = False) -> str:
    """For a request that came so long ago, and goes to the scheduler now."""
    current, called = trace.get_current_span(), trace.get_current_span(_W3C.extract(_headers.get() or {}))
    inside = called.get_span_context().trace_id in (0, current.get_span_context().trace_id)
    parent = current if inside else called
    parent = parent if parent.get_span_context().is_valid else tracers.inherited_parent or parent
    _W3C.inject(carrier := dict[str, str](), context := trace.set_span_in_context(parent, Context()))
    trace_id = parent.get_span_context().trace_id or _IDS.generate_trace_id()
    sampler = getattr(tracers.for_instrumentation(), "sampler", None)
    sampled = sampler and sampler.should_sample(context, trace_id, names.GENERATE_SPAN).decision.is_sampled()
    span_id, age_s = _IDS.generate_span_id(), max(0, age_s)
    return json.dumps([carrier, trace_id, span_id, sampled, _HOST, monotonic_ns(), age_s, offline])


class _Request:
    """Its times are on the monotonic clock, and 0 until they come."""

    def __init__(self, ticket: str, handle: Any, attributes: dict[str, Any]) -> None:
        self.carrier, self.trace_id, self.span_id, self.sampled, host, sent_ns, age_s, offline = json.loads(
            ticket
        )
        # An offline job hands all its prompts in at once, so their wait is part of its work.
        self.queue_role = names.INFERENCE_ROLE if offline else names.QUEUE_ROLE
        self.queued: int = min(sent_ns, monotonic_ns()) if host == _HOST else monotonic_ns()
        self.arrived = self.queued - int(age_s * 1e9)
        self.ids = self.trace_id.to_bytes(16, "big") + self.span_id.to_bytes(8, "big")
        self.handle, self.attributes = handle, attributes
        self.scheduled = self.first_token = self.preempted = self.preemptions = self.lost_ns = self.made = 0

    def export(self, library: str, end: int, failure: str | None, **how: Any) -> None:
        """On the resolver's thread."""
        span = past.describe(names.GENERATE_SPAN, names.INFERENCE_ROLE, self.arrived, end)._replace(**how)
        found = {
            names.OUTPUT_TOKENS: self.made,
            names.ENGINE_PREEMPTIONS: self.preemptions,
            **self.attributes,
        }
        if self.preemptions:
            ongoing_ns = self.preempted and end - self.preempted
            found[names.ENGINE_PREEMPTED_MS] = (self.lost_ns + ongoing_ns) / 1e6
        first = (self.first_token - self.arrived) / 1e9
        whole = not (failure or span.cancelled or span.unfinished)
        if self.first_token:
            found[names.FIRST_TOKEN_MS] = round(first * 1e3, 3)
            if whole:
                found[names.TOKENS_PER_SECOND] = round(self.made * 1e9 / (end - self.arrived), 3)
        tracer = span.tracer if self.sampled else None
        own = span._replace(tracer=tracer and tracers.with_ids(tracer, self.trace_id, self.span_id))
        parent = trace.get_current_span(_W3C.extract(self.carrier))
        exported = past.export(own, parent, found, failure=failure, always=True, counted=True)
        if self.first_token and whole:
            per_token = (end - self.first_token) / 1e9 / (self.made - 1) if self.made > 1 else None
            latencies.record(span._replace(exported=exported), library, found[names.MODEL], first, per_token)
        for name, role, start, stop in (
            (names.QUEUE_SPAN, self.queue_role, self.queued, self.scheduled),
            (names.PREFILL_SPAN, names.INFERENCE_ROLE, self.scheduled, self.first_token),
            (names.DECODE_SPAN, names.INFERENCE_ROLE, self.first_token, 0),
        ):
            if start:
                stage = FinishedSpan(name, start, stop or end, span.wall_offset_ns, span.rank, tracer, role)
                if not stop:
                    stage = stage._replace(cancelled=span.cancelled, unfinished=span.unfinished)
                past.export(stage, exported, always=True, counted=True)


class Requests:
    """Those of a scheduler, by the engine's ids. `made` counts the tokens in the engine's object for one."""

    def __init__(self, library: str, made: Callable[[Any], int]) -> None:
        self._library, self._made = library, made
        self.open: dict[str, _Request] = {}
        self._links: dict[str, bytes] = {}
        #: Those that have a prefill to come, and those whose token from it has yet to arrive.
        self._waiting: dict[str, _Request] = {}
        self._due: dict[str, _Request] = {}
        self._preemptions = 0

    def admit(self, key: str, handle: object, ticket: str, model: str | None, input_tokens: int) -> None:
        """With no `model`, another rank exports it."""
        attributes = {names.MODEL: values.text(model), names.INPUT_TOKENS: input_tokens} if model else {}
        request = _Request(ticket, handle, attributes)
        if self.open.setdefault(key, request) is request:  # a streamed input comes in parts
            self._waiting[key], self._links[key] = request, request.ids if request.sampled else b""

    def preempt(self, key: str) -> None:
        if (request := self.open.get(key)) is not None:
            self._due.pop(key, None)
            self._waiting[key], request.preempted = request, request.preempted or monotonic_ns()
            request.preemptions, self._preemptions = request.preemptions + 1, self._preemptions + 1

    def schedule(self, batch: Mapping[str, object], is_last_chunk: Callable[[Any], bool]) -> Collection[str]:
        """Gives those of the batch that are in their prefill."""
        prefilling = batch.keys() & self._waiting.keys()
        for key in prefilling:
            request = self._waiting[key]
            request.scheduled = request.scheduled or monotonic_ns()
            if is_last_chunk(request.handle):
                self._due[key], request.made = self._waiting.pop(key), self._made(request.handle)
        return prefilling

    def plan(
        self, number: int, batch: Collection[str], prefilling: Collection[str], *given: float
    ) -> Plan | None:
        """None for a batch with no request that is traced, such as a health check's. `given` are `_GIVEN`."""
        if (first := next(filter(None, map(self.open.get, batch)), None)) is None:
            return None
        figures = (*given, len(batch), self._preemptions)
        self._preemptions, linked = 0, islice(batch, MAX_LINKS)
        if prefilling:
            keys = dict.fromkeys([*prefilling, *islice(batch, MAX_PREFILL_LINKS)])
            linked = islice(keys, max(len(prefilling), MAX_PREFILL_LINKS))
        return number, first.ids, figures, b"".join(map(self._links.get, linked, repeat(b"")))

    def note_tokens(self) -> None:
        """The results of a step have come."""
        for key, request in list(self._due.items()):
            if self._made(request.handle) > request.made:
                now = monotonic_ns()
                request.lost_ns += request.preempted and now - request.preempted
                request.first_token, request.preempted = request.first_token or now, 0
                del self._due[key]

    def finish(self, key: str, error: str | None = None, **how: bool) -> None:
        """`how` is `cancelled` or `unfinished`."""
        if (request := self.open.pop(key, None)) is None:
            return
        for each in (self._links, self._waiting, self._due):
            each.pop(key, None)
        request.made, request.handle = self._made(request.handle), None
        if request.attributes and state.threshold:
            failure = error and "the engine ended the request"
            end = monotonic_ns()
            resolver.run(lambda: request.export(self._library, end, failure, error_type=error, **how))

    def finish_all(self, error: str | None = None, **how: bool) -> None:
        for key in list(self.open):
            self.finish(key, error, **how)


class _Step(ActiveSpan):
    """It is measured as any span, but only its fold is exported."""

    policy = Policy(always_followed=True, always_measured=True)
    waits_in, returned = "", False

    def __init__(self, steps: Steps, plan: Plan, stage: int) -> None:
        super().__init__(_SPEC, names.ENGINE_STEP_SPAN)
        self.steps, self.plan, self.stage, self.waited_ns = steps, plan, stage, 0

    def start_span(self, tracer: trace.Tracer, parent: Context) -> trace.Span:
        self.muted, sampling.watching = True, False  # it is held back by us, and not by a parent
        return trace.INVALID_SPAN

    def on_finished(self, finished: FinishedSpan) -> None:
        self.steps.add(self, finished)


class _Fold:
    """One step, or a run of ordinary ones. Of their figures it has the sum or the highest."""

    def __init__(self, step: _Step, span: FinishedSpan, figures: dict[str, float]) -> None:
        self.first, self.span, self.figures, self.links = step, span, figures, {step.plan[3]: None}

    def add(self, step: _Step, span: FinishedSpan, figures: dict[str, float]) -> None:
        for key, value in figures.items():
            self.figures[key] = self.figures[key] + value if key in _SUMMED else max(self.figures[key], value)
        offset_ms = (span.start_ns - self.span.start_ns) / 1e6
        self.figures[names.ENGINE_OFFSETS_MS] = self.figures.get(names.ENGINE_OFFSETS_MS, 0) + offset_ms
        self.links[step.plan[3]] = None
        gpu, later = self.span.gpu, span.gpu
        memory = gpu.memory and later.memory and later.memory._replace(start=gpu.memory.start)
        if memory and gpu.memory:
            peak = memory.peak and gpu.memory.peak and max(memory.peak, gpu.memory.peak)
            memory = memory._replace(peak=peak, retries=memory.retries + gpu.memory.retries)
        times = gpu.elapsed_ms, later.elapsed_ms
        elapsed = None if None in times else sum(filter(None, times))
        unmeasured = gpu.unmeasured or later.unmeasured
        gpu = gpu._replace(elapsed_ms=elapsed, unmeasured=unmeasured, memory=memory, idle_ms=None)
        self.span = self.span._replace(end_ns=span.end_ns, gpu=gpu)

    def export(self) -> None:
        """The ranks of a pipeline's stage put the same step in one trace."""
        step, span, (number, seed, _, _) = self.first, self.span, self.first.plan
        digest = hashlib.sha256(b"%b %d %d" % (seed, number, step.stage)).digest()
        own_ids = int.from_bytes(digest[:16], "big"), _IDS.generate_span_id()
        linked = dict.fromkeys(pair for each in self.links for pair in _LINK.iter_unpack(each))
        past.export(
            span._replace(tracer=span.tracer and tracers.with_ids(span.tracer, *own_ids)),
            attributes={key: round(value, 4) for key, value in self.figures.items()},
            failure=step.failure,
            always=bool(step.failure or span.unfinished),
            links=[_link(*pair) for pair in islice(linked, MAX_LINKS)],
        )


@functools.lru_cache(maxsize=1024)
def _link(*pair: bytes) -> trace.Link:
    trace_id, span_id = (int.from_bytes(each, "big") for each in pair)
    return trace.Link(trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(trace.TraceFlags.SAMPLED)))


class Steps:
    """Those of this rank. One is open at a time, but the GPU may be behind by several."""

    def __init__(self) -> None:
        self.current: _Step | None = None
        self._unresolved: dict[_Step, int] = {}  # with their threads
        self._stalled: tuple[_Step | None, float] = None, 0  # and the seconds after which to say so again
        # The resolver's
        self._fold: _Fold | None = None
        self._usual_ns, self._last_end = math.inf, 0

    def begin(self, plan: Plan | None, stage: int) -> None:
        self.end()
        if plan is not None and active.is_wanted(_SPEC):
            step = self.current = _Step(self, plan, stage)
            if step.open(make_current=False):
                self._unresolved[step] = threads.get_ident()

    def end(self, error: BaseException | None = None) -> None:
        if (step := self.current) is not None:
            step.returned = error is None
            step.leave(error)
            self.current = None
            if step.gpu.shed:
                self._unresolved.pop(step, None)

    def add(self, step: _Step, span: FinishedSpan) -> None:
        step.returned &= span.gpu.unmeasured != "timeout"
        self._unresolved.pop(step, None)
        own_ms = (span.end_ns - span.start_ns - step.waited_ns) / 1e6
        figures = dict(zip(_PLANNED, step.plan[2], strict=True))
        figures |= {names.ENGINE_HOST_MS: own_ms, names.ENGINE_STEPS: 1}
        alone = bool(figures[names.ENGINE_PREFILL_TOKENS] or figures[names.ENGINE_PREEMPTIONS])
        if not alone:
            # From the last step's end, since a rank that starts late is the reason why the others' step is slow.
            taken = max(span.end_ns - (self._last_end or span.start_ns), (span.gpu.elapsed_ms or 0) * 1e6)
            limit = max(_SLOW * self._usual_ns, self._usual_ns + _SLOW_NS)
            self._usual_ns = taken if limit == math.inf else 0.8 * self._usual_ns + 0.2 * min(taken, limit)
            alone = taken > limit
        alone = alone or step.failed or span.unfinished or state.threshold >= state.LEVELS["debug"]
        self._last_end = span.end_ns
        if alone:
            self.flush()
        if self._fold is None:
            self._fold = _Fold(step, span, figures)
        else:
            self._fold.add(step, span, figures)
        if alone or step.plan[0] % MAX_FOLDED == 0:  # by number, so that all ranks' folds are the same
            self.flush()

    def flush(self) -> None:
        fold, self._fold = self._fold, None
        if fold is not None:
            fold.export()

    def check(self) -> float | None:
        """On the watchdog's thread. An idle engine has no step under way, and so no stall."""
        now = monotonic_ns()
        if self._fold is not None and not self._unresolved and now - self._last_end > 2e8:
            resolver.run(self.flush)
            resolver.run(lambda: lifecycle.deliver(0))
        # The thread that reports a stall also takes it back, so that the two can't pass each other.
        if (slow := self._stalled[0]) is not None and slow not in self._unresolved:
            self._stalled = None, 0
            if slow.returned:
                watchdog.export(names.STOPPED_SPAN, slow.end_ns, None, "", {names.STOPPED_BY: "exit"})
        for step, thread in list(self._unresolved.items())[:1]:
            if step.end_ns and step.gpu.device is None:  # it waits only for the resolver
                break
            waited = (now - step.start_ns) / 1e9
            if waited >= (self._stalled[1] if self._stalled[0] is step else STALL_S):
                self._stalled = step, 2 * waited
                self._report(step, waited, watchdog.stack_of(thread))
        return 0.25 if self._fold or self._unresolved or self._stalled[0] else None

    def _report(self, step: _Step, waited: float, stack: str) -> None:
        resolver.run(self.flush)
        found: dict[str, Any] = {names.LAST_STEP: step.plan[0] - 1}
        segment = step.gpu.segment
        if step.waits_in:
            found[names.OPERATION] = step.waits_in
        elif step.end_ns or (segment and call_within(1.0, "standing", segment.stream_is_behind)):
            # The collectives are inside a graph. A GPU that stands while there are other ranks is most likely in one.
            has_peers = step.rank is not None and (step.rank.world_size or 1) > 1
            found[names.STALL_GPU] = names.GPU_WAITING if has_peers else names.GPU_WORKING
        rank = "" if step.rank is None else f"on rank {step.rank.rank}, "
        text = "otel_gpu: %san engine's step has not ended after %.0f s.\n%s"
        logger.warning(text, rank, waited, stack.rstrip())
        inside = None if found.get(names.STALL_GPU) == names.GPU_WAITING else step
        watchdog.export(names.STALL_SPAN, step.start_ns, inside, stack, found)
        lifecycle.deliver(1.0)


class Engine(Instrumentation):
    """Wraps an engine's seams. Where one is missing or works otherwise, it takes all of them back, and says so."""

    entries = (RUN,)
    title: str
    #: Counts the tokens that the engine's object for a request has so far.
    made: Callable[[Any], int]

    def __init__(self, give_way: Callable[[], None]) -> None:
        self._give_way = give_way

    def seams(self) -> Iterable[tuple[str, str, Around]]:
        """A module, a function or method in it, and what to call in its place."""
        raise NotImplementedError

    def install(self, patches: Patches) -> None:
        self.after_fork()
        self.guard = _Guard(self.title, patches)
        patches.append(watchdog.checks, lambda: self.steps.check())
        for module, path, around in self.seams():
            when_imported(patches, module, functools.partial(self.wrap, path, around))

    def wrap(self, path: str, around: Around, owner: ModuleType | type) -> None:
        with self.guard:
            *above, name = path.split(".")
            getattr(owner := functools.reduce(getattr, above, owner), name)
            intercept(self.guard.patches, owner, name, around, compiles=True)

    def before(self, action: Function) -> Around:
        """`action` takes the call's positional arguments, with their defaults."""

        def around(original: Function, args: Args, kwargs: Kwargs) -> Any:
            with self.guard:
                action(*args)
            return original(*args, **kwargs)

        return around

    def after(self, action: Function) -> Around:
        """`action` takes the result first."""

        def around(original: Function, args: Args, kwargs: Kwargs) -> Any:
            result = original(*args, **kwargs)
            with self.guard:
                action(result, *args)
            return result

        return around

    def run(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """A part of a step. If it fails, that ends the step."""
        try:
            with modules.quiet():
                return original(*args, **kwargs)
        except BaseException as error:
            self.steps.end(error)
            raise

    def run_last(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        result = self.run(original, args, kwargs)
        self.steps.end()
        return result

    def vital(self, action: Function = lambda *_: None) -> Around:
        """As `before`, for a call that the process does not outlive if it fails. The engine hides that error."""
        call = self.before(action)

        def around(original: Function, args: Args, kwargs: Kwargs) -> Any:
            try:
                return call(original, args, kwargs)
            except Exception as error:
                with self.guard:
                    components.tell_each(lambda each: each.ending())  # the last record takes this error
                    self.requests.finish_all(type(error).__name__)
                    lifecycle.deliver(_DELIVERY_S)
                raise

        return around

    def take_process(self, *_: object) -> None:
        """The engine has this process to itself."""
        self._give_way()
        for name in _BLOCKING:
            intercept(self.guard.patches, sys.modules["torch"].distributed, name, self._wait)
        components.start()  # a forked process has no threads yet
        watchdog.start()

    def _wait(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """A collective, in which a host may wait for other ranks."""
        if (step := self.steps.current) is None:
            return original(*args, **kwargs)
        step.waits_in, began = original.__name__, monotonic_ns()
        result = original(*args, **kwargs)
        step.waits_in, step.waited_ns = "", step.waited_ns + monotonic_ns() - began
        return result

    def let_deliver(self, pid: int | None, *_: object) -> None:
        """The engine is about to kill that process's tree, as it does at every stop. That is no fault of theirs."""
        psutil = sys.modules["psutil"]
        with contextlib.suppress(psutil.Error):
            tree = [root := psutil.Process(pid), *root.children(recursive=True)]
            alive = [each.pid for each in tree if each.status() != psutil.STATUS_ZOMBIE]
            if state.threshold and set(alive) - {os.getpid()}:
                found: dict[str, Any] = {names.STOPPED_PIDS: ",".join(map(str, alive))}
                watchdog.export(names.STOPPED_SPAN, monotonic_ns(), None, "", found)
                lifecycle.deliver(0)
                threads.Event().wait(min(_DELIVERY_S, state.settings.exit_timeout))

    def after_fork(self) -> None:
        self.requests, self.steps = Requests(self.name, type(self).made), Steps()

    def wrap_up(self) -> None:
        with self.guard:
            self.requests.finish_all(unfinished=True)
            resolver.run(self.steps.flush)


class _Guard(contextlib.AbstractContextManager[None]):
    """Around our code that reads an engine's objects, never around the engine's own."""

    def __init__(self, title: str, patches: Patches) -> None:
        self._title, self.patches = title, patches

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        reraise_interrupt()
        self.patches.undo()
        text = (
            "%s is not traced in this process, since this release of it works otherwise than expected (%r)."
        )
        warn_once(self._title, text, self._title, error)
        return True
