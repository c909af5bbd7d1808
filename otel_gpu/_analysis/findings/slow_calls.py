"""For a span name with a heavy tail, what sets its slowest calls apart from the usual ones."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.results import MIN_SHARE, Finding, Result
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.store import Record, Records, Role
from otel_gpu._model import names
from otel_gpu._util.text import duration

_MIN_CALLS = 15
_MIN_SLOW_CALLS = 3
_SLOW = 2.5  # times the median
_MIN_EXTRA_MS = 2.0
#: A busy host pauses any process for tens of milliseconds, so with no cause in sight it takes more.
_MIN_EXTRA_MS_IN_CHILD = 25.0
_MIN_EXTRA_MS_UNEXPLAINED = 75.0
_SAMPLE = 500  # of the slow calls, and of the usual ones
_MAX_TRAITS = 100_000
_MAX_TEXTS = 200  # for one attribute; one with more is an id
#: What we measured says how slow a call was, and not why.
_RESULTS = (
    "gpu.",
    "otel_gpu.",
    "distributed.",
    "training.",
    "code.",
    "generation.",
    "exception.",
    "thread.",
    "client.",
    "net",
)
# The parts of a call that are causes in themselves. Any other goes by its span's name.
_QUEUE, _COMPILE, _GC = "(queue)", "(compile)", "(gc)"
_CAUSES = {names.COMPILE_ROLE: _COMPILE, names.GC_ROLE: _GC}

_Traits = tuple[tuple[str, str | float], ...]


@dataclass
class _Call:
    ms: float
    record: Record
    #: The time of each span name under it, with that name's depth.
    parts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    traits: dict[str, str | float] = field(default_factory=dict)
    ancestors: set[int] = field(default_factory=set)
    others_open: float = 0.0


class SlowCalls(Analysis):
    def __init__(self) -> None:
        self._traits: dict[_Traits, int] = {}
        self._texts: dict[str, set[str]] = defaultdict(set)
        # By process: a span's id and the position of its traits, alternating.
        self._spans: dict[tuple[int | None, Process], array[int]] = defaultdict(lambda: array("q"))

    def wants(self, attributes: Collection[str]) -> bool:
        return not all(key.startswith(_RESULTS) for key in attributes)

    def add(self, span: Span) -> None:
        traits: list[tuple[str, str | float]] = []
        for key, value in span.attributes.items():
            if key.startswith(_RESULTS):
                continue
            if type(value) in (int, float) and abs(value) < 1e300:
                traits.append((key, value))
            elif len(texts := self._texts[key]) <= _MAX_TEXTS:
                texts.add(text := str(value)[:200])
                traits.append((key, text))
        if traits and (len(self._traits) < _MAX_TRAITS or tuple(traits) in self._traits):
            position = self._traits.setdefault(tuple(traits), len(self._traits))
            self._spans[span.rank, span.process].extend((hash(span.id), position))

    def finish(self, run: Run) -> Result:
        # In a training job the budget and the stragglers say where the time goes.
        processes = [records for records in run.store.processes.values() if not records.has_steps]
        times: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        for records in processes:
            for key, _, ms in _calls(records):
                times[key].append(ms)
        total_ms = max(map(sum, times.values()), default=0)
        classes = Counter(name for name, _ in times)
        findings: list[Finding] = []
        explained: set[int] = set()
        for key in sorted(times, key=lambda key: -sum(times[key]))[:20]:
            usual_ms = median(times[key])
            limit = max(_SLOW * usual_ms, usual_ms + _MIN_EXTRA_MS)
            extra = [ms - usual_ms for ms in times[key] if ms >= limit]
            if (
                len(times[key]) < _MIN_CALLS
                or len(extra) < _MIN_SLOW_CALLS
                or sum(extra) < MIN_SHARE * sum(times[key])
            ):
                continue
            if sum(extra) < 0.01 * total_ms:
                continue
            slow, usual, depths = self._sample(processes, key, limit, len(extra), len(times[key]))
            if sum(not explained.isdisjoint(call.ancestors) for call in slow) > len(slow) / 2:
                continue
            name = f"{key[0]} ({key[1]})" if key[1] and classes[key[0]] > 1 else key[0]
            if verdict := self._explain(slow, usual, depths):
                explained.update(call.record.id for call in slow)
                typical = sorted(slow, key=lambda call: call.ms)[len(slow) // 2]
                summary = (
                    f"{len(extra):,} of {len(times[key]):,} calls of {name} take about {duration(typical.ms)}, "
                    f"against the usual {duration(usual_ms)}: {verdict[0]}."
                )
                share = sum(extra) / total_ms
                findings.append(
                    Finding(
                        "slow_calls", summary, verdict[1], typical.record.trace_id, None, name, None, share
                    )
                )
        return Result(findings)

    def _sample(
        self, processes: Sequence[Records], key: tuple[str, str], limit: float, slow_count: int, count: int
    ) -> tuple[list[_Call], list[_Call], dict[str, int]]:
        """Some slow calls and some usual ones, with what is known about each."""
        samples: dict[bool, list[_Call]] = {True: [], False: []}
        counts = {True: slow_count, False: count - slow_count}
        seen: Counter[bool] = Counter()
        depths: dict[str, int] = {}
        traits = list(self._traits)
        for records in processes:
            calls: dict[int, _Call] = {}
            for found, record, ms in _calls(records):
                if found == key:
                    seen[slow := ms >= limit] += 1
                    if seen[slow] * _SAMPLE // counts[slow] > (seen[slow] - 1) * _SAMPLE // counts[slow]:
                        samples[slow].append(calls.setdefault(record.id, _Call(ms, record)))
            if not calls:
                continue
            inside = _look_inside(records, calls, depths)
            pairs = self._spans[records.rank, records.process]
            for span_id, position in zip(pairs[::2], pairs[1::2], strict=True):
                if span_id in calls:
                    calls[span_id].traits.update(traits[position])
                elif span_id in inside:
                    call = inside[span_id]
                    call.traits = dict(traits[position]) | call.traits
        return samples[True], samples[False], depths

    def _explain(
        self, slow: list[_Call], usual: list[_Call], depths: dict[str, int]
    ) -> tuple[str, str] | None:
        """What sets the slow calls apart, and what to try."""
        extra_ms = median(call.ms for call in slow) - median(call.ms for call in usual)
        part, part_ms = _part(slow, usual, depths)
        if part == _COMPILE:
            return f"they spend {duration(part_ms)} in compile", ADVICE["recompile"]
        if part == _GC:
            return f"they spend {duration(part_ms)} in gc, Python's garbage collector", ADVICE[
                "gc_pause"
            ].split(" With")[0]
        if part == _QUEUE:
            return (
                f"they wait {duration(part_ms)} longer for the GPU to finish earlier work",
                "Batch the calls that come together, or let fewer of them use one GPU at a time.",
            )
        where = f"{duration(part_ms)} more goes to {part}" if part else ""
        keys = {key for call in slow for key in call.traits if len(self._texts.get(key, ())) <= _MAX_TEXTS}
        tests = [test for key in sorted(keys) if (test := _separating(key, slow, usual))]
        if tests:
            trait = max(tests, key=lambda test: test[0])[1]
            return (
                f"they have {trait}{f', and {where}' * bool(where)}",
                "Limit or split such inputs, or serve them apart from the others.",
            )
        crowd, quiet = (median(call.others_open for call in calls) for calls in (slow, usual))
        if crowd >= 1.5 * quiet + 0.75:
            return (
                f"they overlap with {crowd:.1f} other requests on average, and the usual ones with {quiet:.1f}",
                "Batch the calls that come together, or add a worker.",
            )
        if part and extra_ms >= _MIN_EXTRA_MS_IN_CHILD:
            return where, f"Put spans inside {part}, or give it attributes such as the size of its input."
        if extra_ms >= _MIN_EXTRA_MS_UNEXPLAINED:
            return (
                "nothing that was recorded sets them apart",
                "Put spans around its parts, and give it attributes such as the size of its input.",
            )
        return None


def _latency(record: Record) -> float:
    """Until the host and the GPU were both done with it."""
    if math.isnan(record.gpu_ms):
        return record.host_ms
    return max(record.host_ms, record.gpu_ms + (0 if math.isnan(record.queue_ms) else record.queue_ms))


def _calls(records: Records) -> Iterator[tuple[tuple[str, str], Record, float]]:
    """The calls that ended well, without each name's first, which warms up."""
    keys = [(label.name, label.module_class) for label in records.labels]
    # These are causes of other calls' time. And a rank that waits long for another is not the slow one.
    judged = [label.role == Role.WORK and label.span_role not in _CAUSES for label in records.labels]
    first: dict[tuple[str, str], int] = {}
    for record in records:
        if record.start < first.get(keys[record.label], math.inf):
            first[keys[record.label]] = record.start
    for record in records:
        key = keys[record.label]
        if not record.state and record.start > first[key] and judged[record.label]:
            yield key, record, _latency(record)


def _look_inside(records: Records, calls: dict[int, _Call], depths: dict[str, int]) -> dict[int, _Call]:
    """Fills in the calls' parts, ancestors and overlap. Returns the call that each of their descendants is in."""
    traces = {call.record.trace for call in calls.values()}
    related = {record.id: record for record in records if record.trace in traces}
    inside: dict[int, _Call] = {}
    queued: dict[int, float] = {}
    for record in related.values():
        path: list[str] = []
        above = record
        while above.id not in calls and above.parent in related and len(path) < 100:
            label = records.labels[above.label]
            path.append(_CAUSES.get(label.span_role, label.name))
            above = related[above.parent]
        if (call := calls.get(above.id)) is None:
            continue
        if path:
            inside[record.id] = call
            if path[0] not in path[1:]:
                call.parts[path[0]] += record.ms
                depths[path[0]] = len(path)
        # The first span to reach the GPU waits for other calls' work. Later ones wait for this call's own.
        if not math.isnan(record.queue_ms) and record.start <= queued.get(above.id, record.start):
            queued[above.id], call.parts[_QUEUE] = record.start, record.queue_ms
    for call in calls.values():
        above = call.record
        while above.parent in related and len(call.ancestors) < 100 and above.parent not in call.ancestors:
            call.ancestors.add((above := related[above.parent]).id)
    _count_overlap(records, calls)
    return inside


def _count_overlap(records: Records, calls: dict[int, _Call]) -> None:
    """How many other calls of the same name were open on average. A collection on any thread stops them all."""
    name = records.labels[next(iter(calls.values())).record.label].name
    ordered = sorted(calls.values(), key=lambda call: call.record.start)
    starts = [call.record.start for call in ordered]
    longest = max(call.record.end - call.record.start for call in ordered)
    for other in records:
        label = records.labels[other.label]
        if (other_name := _CAUSES.get(label.span_role, label.name)) not in (name, _GC):
            continue
        for call in ordered[bisect_left(starts, other.start - longest) : bisect_right(starts, other.end)]:
            own = call.record
            if (
                other.trace != own.trace
                and (shared := min(own.end, other.end) - max(own.start, other.start)) > 0
            ):
                if other_name == name:
                    call.others_open += shared / (own.end - own.start)
                else:
                    call.parts[_GC] += shared / 1e6


def _part(slow: list[_Call], usual: list[_Call], depths: dict[str, int]) -> tuple[str, float]:
    """The innermost part that takes most of the extra time in most slow calls."""
    usual_ms = median(call.ms for call in usual)
    found = []
    for name in {name for call in slow for name in call.parts}:
        normal = median(call.parts.get(name, 0) for call in usual)
        extra = [call.parts.get(name, 0) - normal for call in slow]
        explained = [ms for ms, call in zip(extra, slow, strict=True) if ms >= (call.ms - usual_ms) / 2]
        if len(explained) > len(slow) / 2:
            cause = name in (_COMPILE, _GC, _QUEUE)
            found.append((cause, depths.get(name, 0), median(explained), name))
    *_, ms, name = max(found, default=(False, 0, 0.0, ""))
    return name, ms


def _separating(key: str, slow: list[_Call], usual: list[_Call]) -> tuple[float, str] | None:
    """A test on one attribute that most slow calls pass and few usual ones do, with how well it does."""
    values, others = ([call.traits.get(key) for call in calls] for calls in (slow, usual))
    common = Counter(value for value in values if value is not None).most_common(1)[0][0]
    tests = [(values.count(common), others.count(common), f"{key}={_text(common)}")]
    numbers, other_numbers = (
        sorted(v for v in each if isinstance(v, int | float)) for each in (values, others)
    )
    for bound in {numbers[0], numbers[len(numbers) // 10]} if numbers else ():
        hits, misses = (len(each) - bisect_left(each, bound) for each in (numbers, other_numbers))
        tests.append((hits, misses, f"{key} of {_text(bound)} or more"))
    if not numbers and key == names.INPUTS:  # several large shapes can each be slow
        rare = [
            value
            for value in dict.fromkeys(values)
            if value and values.count(value) > 1 and value not in others
        ]
        tests.append((sum(map(values.count, rare)), 0, f"{key}={' or '.join(map(str, rare[:3]))}"))
    hits, misses, text = max(tests, key=lambda test: test[0] / len(slow) - test[1] / len(usual))
    among_slow, among_usual = hits / len(slow), misses / len(usual)
    by_luck = ((hits + misses) / (len(slow) + len(usual))) ** (hits - 1)
    if among_slow >= 0.75 and among_usual <= 0.25 and by_luck < 0.01:
        return among_slow - among_usual, text
    return None


def _text(value: str | float) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
