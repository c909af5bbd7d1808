"""Why a serving engine's requests were slow, and which of its ranks is slow or has failed."""

from __future__ import annotations

import zlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import NamedTuple

from otel_gpu._analysis import onset, phrases, stacks
from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.results import MIN_SHARE, Finding, Result
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.service.changes import SLOWER
from otel_gpu._model import names
from otel_gpu._model.engines import STALL_S
from otel_gpu._util.text import counted, duration

_KEPT, _JUDGED = 50_000, 2000  # requests; and of those, and of the steps, the ones looked at closely
#: A cause holds a request up if it takes this share of its time, and so long.
_HELD_UP, _HELD_UP_MS = 0.3, 25.0
_LONG = 4  # a prompt is long beside one that is so many times shorter
_MIN_STEPS, _SLOW_RANK = 20, 0.15
_STAGES = (names.QUEUE_SPAN, names.PREFILL_SPAN, names.DECODE_SPAN)
_FULL = 0.8
_ENDS = ("crash", "hang", "silent_rank")  # all follow from a step that failed


@dataclass(eq=False, slots=True)
class _Request:
    """Its moments are milliseconds, and 0 if they never came."""

    span: Span
    prompt: int  # tokens
    queued: float
    scheduled: float
    first_token: float

    def count(self, key: str) -> int:
        return int(self.span.amount(key) or 0)


class _Loss(NamedTuple):
    ms: float
    request: _Request
    cause: _Request  # whose trace shows it
    halt: Span | None = None

    @property
    def trace_id(self) -> str:
        return (self.halt or self.cause.span).trace_id


class Engines(Analysis):
    def __init__(self) -> None:
        self._requests: list[Span] = []
        self._stages: dict[tuple[int, str], float] = {}  # their starts, by parent and name
        self._steps: dict[str, list[Span]] = defaultdict(list)  # by trace: one of each rank
        self._failed: list[Span] = []
        self._halts: list[Span] = []  # steps that stood still or failed
        self._stride, self._offline = 1, False

    def add(self, span: Span) -> None:
        if span.role == names.ENGINE_ROLE:
            has_halted = span.failed or span.longest_ms / _count(span) >= 1000 * STALL_S
            if has_halted and len(self._halts) < _JUDGED:
                self._halts.append(span._replace(links=()))
            if span.failed and not stacks.PEER_ERROR.search(span.error) and len(self._failed) < _JUDGED:
                self._failed.append(span)
            elif not span.failed and self._is_chosen(span.trace_id):
                self._steps[span.trace_id].append(span._replace(links=()))
                if len(self._steps) > 2 * _JUDGED:
                    self._stride *= 2
                    for trace in [one for one in self._steps if not self._is_chosen(one)]:
                        del self._steps[trace]
        elif span.role in (names.QUEUE_ROLE, names.INFERENCE_ROLE):
            if names.ENGINE_PREEMPTIONS in span.attributes and len(self._requests) < _KEPT:
                self._requests.append(span)
            elif len(self._stages) < 4 * _KEPT:
                self._stages[span.parent, span.name] = span.start / 1e6
                self._offline |= (span.name, span.role) == (names.QUEUE_SPAN, names.INFERENCE_ROLE)

    def _is_chosen(self, trace: str) -> bool:
        return zlib.crc32(trace.encode()) % self._stride == 0

    def finish(self, run: Run) -> Result:
        """What is found here takes the place of what any service is told about the same requests."""
        found = [*self._slow_requests(), *_slow_ranks(self._steps.values())]
        vague = [("errors", names.ENGINE_STEP_SPAN)]
        if found or self._failed or self._offline:
            vague += product(("slow_calls", "overload"), (names.GENERATE_SPAN, names.QUEUE_SPAN))
        if _only_load_changed([same[0] for same in self._steps.values()]):
            vague.append(("slowdown", names.GENERATE_SPAN))
        run.findings[:] = [one for one in run.findings if (one.kind, one.span) not in vague]
        if self._failed and not any(one.kind == "out_of_memory" for one in run.findings):
            run.findings[:] = [one for one in run.findings if one.kind not in _ENDS]
            found.append(_crash(run, self._failed))
        return Result(found)

    def _slow_requests(self) -> Iterator[Finding]:
        steps = [one[0] for one in self._steps.values()]
        decoding = [one for one in steps if not one.amount(names.ENGINE_PREFILL_TOKENS)]
        step_ms = median([one.longest_ms / _count(one) for one in decoding] or [0])
        engines: dict[Process, list[_Request]] = defaultdict(list)
        for span in self._requests:
            starts = (self._stages.get((span.id, name), 0) for name in _STAGES)
            engines[span.process].append(_Request(span, int(span.amount(names.INPUT_TOKENS) or 0), *starts))
        losses: dict[str, list[_Loss]] = defaultdict(list)
        stride, count, total = 1 + len(self._requests) // _JUDGED, 0, 1e-9
        for process, requests in engines.items():
            halts = [one for one in self._halts if one.process.host == process.host]
            prefills = sorted((one for one in requests if one.scheduled), key=lambda one: one.scheduled)
            longest = max((_prefill_end(one) - one.scheduled for one in prefills), default=0)
            for request in requests[::stride]:
                count, total = count + 1, total + request.span.host_ms
                for name, loss in _losses(request, prefills, longest, step_ms, halts).items():
                    if loss.ms >= max(_HELD_UP_MS, _HELD_UP * request.span.host_ms):
                        losses[name].append(loss)
        for name, own in losses.items():
            if name == "queue" and self._offline:
                continue
            if (share := sum(loss.ms for loss in own) / total) >= MIN_SHARE:
                usual = sorted(own, key=lambda loss: loss.ms)[len(own) // 2]
                kind, stage, why, advice = _explain(name, usual, own, steps)
                summary = (
                    f"{len(own):,} of {counted(count, 'request')}{' looked at' * (stride > 1)} lost about "
                    f"{duration(usual.ms)} of {duration(usual.request.span.host_ms)} {why}."
                )
                yield Finding(kind, summary, advice, usual.trace_id, None, stage, None, share)


def _count(step: Span) -> float:
    return step.amount(names.ENGINE_STEPS) or 1


def _only_load_changed(steps: list[Span]) -> bool:
    """A request takes longer in a fuller batch. That is no slowdown while steps with one batch size keep their time."""
    by_size: dict[float, list[float]] = defaultdict(list)
    for one in sorted(steps, key=lambda one: one.start):
        if not one.amount(names.ENGINE_PREFILL_TOKENS):
            by_size[one.amount(names.ENGINE_REQUESTS) or 0].append(one.longest_ms / _count(one))
    rises = [onset.find(times) for times in by_size.values()]
    return len(by_size) > 1 and not any(rise and rise.after >= SLOWER * rise.before for rise in rises)


def _prefill_end(request: _Request) -> float:
    return request.first_token or request.span.end / 1e6


def _overlap(start: float, end: float, others: list[_Request]) -> float:
    """How much of that time their prefills cover."""
    total = 0.0
    for one in others:
        total += max(0, min(end, _prefill_end(one)) - max(start, one.scheduled))
        start = max(start, _prefill_end(one))
    return total


def _losses(
    request: _Request, prefills: list[_Request], longest: float, step_ms: float, halts: list[Span]
) -> dict[str, _Loss]:
    """By cause. `prefills` are those of its engine, in order. The first of them warms the engine up."""
    end, queued = request.span.end / 1e6, request.queued or request.span.end / 1e6
    bounds = (bisect_left(prefills, at, key=lambda one: one.scheduled) for at in (queued - longest, end))
    others = [one for one in prefills[slice(*bounds)] if one is not request and _prefill_end(one) > queued]
    long = [one for one in others if one.prompt >= _LONG * request.prompt]
    warm, served = max(queued, _prefill_end(prefills[0]) if prefills else 0), request.scheduled or end
    before = _overlap(queued, _prefill_end(request), long)
    # A long prompt is the cause only of a wait that it mostly fills. Else the batch or the cache was full.
    before *= before >= 0.7 * (_prefill_end(request) - queued)
    preempted, during = request.span.amount(names.ENGINE_PREEMPTED_MS) or 0, 0.0
    if request.first_token and step_ms:
        extra = end - request.first_token - preempted - step_ms * (request.count(names.OUTPUT_TOKENS) - 1)
        during = max(0, min(extra, _overlap(request.first_token, end, others)))
    cause = max(others, key=lambda one: (_overlap(queued, end, [one]), one.prompt), default=request)
    # Whatever a request was waiting for, it could not have it while the engine stood still.
    outlived = (one for one in halts if warm < one.start / 1e6 + one.longest_ms <= end + _HELD_UP_MS)
    halt = max(outlived, key=lambda one: one.longest_ms, default=None)
    halted = min(halt.longest_ms, halt.start / 1e6 + halt.longest_ms - warm) if halt else 0
    waited = served - warm - (halted if halt and halt.start / 1e6 < served else 0)
    return {
        "queue": _Loss(0 if before else waited, request, request),
        "preemption": _Loss(preempted - halted, request, request),
        "prefill": _Loss(before + during - halted, request, cause),
        "halt": _Loss(0 if halt is None or halt.failed else halted, request, request, halt),
    }


def _explain(name: str, usual: _Loss, losses: list[_Loss], steps: list[Span]) -> tuple[str, str, str, str]:
    """The finding's kind, span, reason and advice."""
    more_cache = "Give the KV cache more memory, run fewer requests at once, or limit their length."
    if halt := usual.halt:
        why = f"to one step that took {duration(halt.longest_ms)}"
        if tokens := int(halt.amount(names.ENGINE_PREFILL_TOKENS) or 0):
            why += f", with {counted(tokens, 'token')} to prefill"
        advice = (
            f"Read the stack in the engine's output. It was logged once the step had taken {STALL_S:.0f} s."
        )
        return "slow_calls", names.ENGINE_STEP_SPAN, why, advice
    if name == "preemption":
        times = counted(sum(loss.request.count(names.ENGINE_PREEMPTIONS) for loss in losses), "preemption")
        why = f"to {times}: the KV cache was full, so they had to wait, and were computed again"
        return "slow_calls", names.DECODE_SPAN, why, more_cache
    if name == "prefill":
        tokens, ms = usual.cause.prompt, _prefill_end(usual.cause) - usual.cause.scheduled
        why = f"to the prefill of other requests, such as one of {counted(tokens, 'token')} that took {duration(ms)}"
        advice = "Prefill in smaller chunks, or serve long prompts apart. The trace is that other request's."
        return "slow_calls", names.PREFILL_SPAN, why, advice
    why = "in the queue"
    advice = "Add replicas, allow a larger batch or KV cache, or refuse requests when the queue is long."
    if crowded := [one for one in steps if one.amount(names.ENGINE_WAITING)]:
        waiting = max(one.amount(names.ENGINE_WAITING) or 0 for one in crowded)
        batch = max(one.amount(names.ENGINE_REQUESTS) or 0 for one in crowded)
        usage = median(one.amount(names.ENGINE_CACHE_USAGE) or 0 for one in crowded)
        why += f": up to {waiting:,.0f} waited beside a batch of {batch:,.0f}, with the KV cache {usage:.0%} full"
        advice = more_cache if usage >= _FULL else advice
    return "overload", names.QUEUE_SPAN, why, advice


def _slow_ranks(steps: Iterable[list[Span]]) -> Iterator[Finding]:
    """Ranks wait for each other, so their steps take equally long. The slow one starts later, or waits less."""
    lead: Counter[int] = Counter()  # microseconds, as is `time`
    time: Counter[int] = Counter()
    count: Counter[int] = Counter()
    worst: dict[int, tuple[float, str]] = {}
    alike = [same for same in steps if same[1:] and len(set(map(_count, same))) == 1]
    for same in sorted(alike, key=lambda same: same[0].start)[1:]:  # the first warms up
        ready = _ready(same)
        # A host that runs ahead of its GPU holds nothing up, however late it is.
        gpu_ms = min(one.gpu_ms or 0 for one in same)
        for rank, ms in ready.items():
            behind = ms - median([other for key, other in ready.items() if key != rank] or [ms])
            behind *= max(ready.values()) >= 0.8 * gpu_ms
            lead[rank] += round(behind * 1000)
            time[rank] += round(max(ms, *(one.longest_ms for one in same)) * 1000)
            count[rank] += int(_count(same[0]))
            worst[rank] = max(worst.get(rank, (0, "")), (behind, same[0].trace_id))
    for rank in sorted(lead):
        if count[rank] >= _MIN_STEPS and (share := lead[rank] / max(1, time[rank])) >= _SLOW_RANK:
            late, whole = (duration(each[rank] / 1000 / count[rank]) for each in (lead, time))
            summary = f"Rank {rank} holds up the engine: it is {late} behind the others in a step of {whole}."
            advice = "Look at what else runs on that rank's cores, and take its stack with `py-spy dump --pid PID`."
            trace, name = worst[rank][1], names.ENGINE_STEP_SPAN
            yield Finding("straggler", summary, advice, trace, [rank], name, None, share)


def _ready(same: list[Span]) -> dict[int, float]:
    """By rank, over the steps of a fold: how late it started, and its own time. Hosts' clocks differ."""
    starts: dict[str, dict[int, float]] = defaultdict(dict)
    for one in same:
        offsets = one.amount(names.ENGINE_OFFSETS_MS) or 0
        starts[one.process.host][one.rank or 0] = (one.start - same[0].start) / 1e6 * _count(one) + offsets
    own = {one.rank or 0: one.amount(names.ENGINE_HOST_MS) or 0 for one in same}
    return {
        rank: at - min(host.values()) + own[rank] for host in starts.values() for rank, at in host.items()
    }


def _crash(run: Run, failed: list[Span]) -> Finding:
    """An engine catches a worker's error, and the worker then ends as if nothing had happened."""
    first = min(failed, key=lambda one: one.end)
    ranks = {one.rank for one in failed if one.error == first.error and one.rank is not None}
    error, line = phrases.cut(first.error.partition("\n")[0], 300), stacks.line(stacks.thrown(first))
    place = phrases.on_ranks(ranks) + f", at {line}" * bool(line)
    summary = f"An engine's step failed{place}: {error.rstrip('.')}."
    advice = "Mend that error. The trace has its whole stack."
    return Finding("crash", summary, advice, first.trace_id, run.unless_all(ranks), first.name)
