"""Calls that are slow on one replica, with one version, or from some moment on."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from otel_gpu._analysis import odds, onset, phrases
from otel_gpu._analysis.model import Process
from otel_gpu._analysis.results import MIN_SHARE, Finding
from otel_gpu._analysis.service.calls import MIN_CALLS, Call, by_process, typical, where
from otel_gpu._util.text import duration

SLOWER, _MIN_EXTRA_MS = 1.2, 2.0
_MOST_REPLICAS = 500
_ALIKE = 1.5  # the ratio within which inputs count as of one size


class Changes:
    """What a finding explains is added to its calls' expected time, so that no later one explains it again."""

    def __init__(self, calls: Sequence[Call], everyone: Sequence[Call], overloaded: bool) -> None:
        self._everyone, self._overloaded = everyone, overloaded
        # The calls of one batch take the same time, and count as one.
        gap, self._calls = median(call.work for call in calls) / 4, list[Call]()
        for own in by_process(calls):
            last = -math.inf
            for call in sorted(own, key=_served):
                if _served(call) >= last + gap:
                    self._calls.append(call)
                    last = _served(call)
        self._calls.sort(key=lambda call: call.start)

    def _factor(self, call: Call) -> float:
        """A wait that was only inferred may be slower work, unless the service is overloaded."""
        return (call.work if call.queue or self._overloaded else call.ms - call.gpu_wait) / call.expected

    def _slower(self, slow: Sequence[Call], usual: Sequence[Call]) -> float:
        """By what factor, or 0. A queue lifts the median, so the fastest calls must be slower too."""
        if min(len(slow), len(usual)) < MIN_CALLS:
            return 0
        high, low = (sorted(map(self._factor, calls)) for calls in (slow, usual))
        factor, floor = (high[len(high) // part] / max(1e-9, low[len(low) // part]) for part in (2, 10))
        extra_ms = (median(high) - median(low)) * median(call.expected for call in slow)
        evidence = odds.more_above((median(high) + median(low)) / 2, high, low)
        # The further apart their sizes are, the less the fit can be trusted to bridge them.
        small, large = sorted(median(call.expected for call in calls) for calls in (slow, usual))
        is_real = (
            factor >= SLOWER * max(1, math.sqrt(large / small / _ALIKE))
            and floor >= 1.1
            and extra_ms >= _MIN_EXTRA_MS
        )
        return factor if is_real and evidence > 3 * odds.SURE else 0

    def _finding(
        self, kind: str, summary: str, advice: str, usual: Sequence[Call], has: Callable[[Call], bool]
    ) -> Finding:
        """`has` tells the slow calls, and the summary ends where their time and the usual one are to follow."""
        slow = list(filter(has, self._calls))
        high, low = (median(map(self._factor, calls)) for calls in (slow, usual))
        for call in self._everyone:
            call.expected *= low
        whole = (
            [call if call.queue or self._overloaded else replace(call, wait=0) for call in calls]
            for calls in (slow, usual)
        )
        expected, (part, ms) = median(call.expected for call in slow), where(*whole)
        waits = any(call.queue for call in slow)  # which are left out
        summary += f" {'work for' if waits else 'take'} {duration(expected * high / low)} against {duration(expected)}"
        summary += f", {high / low:.1f} times as long{f': {duration(ms)} more goes to {part}' * bool(part)}."
        lost = 0.0
        for call in filter(has, self._everyone):
            lost += call.expected * (high / low - 1)
            call.expected *= high / low
        share = min(1, lost / sum(call.ms for call in self._everyone))
        return Finding(kind, summary, advice, typical(slow).trace_id, None, slow[0].name, None, share)

    def versions(self) -> Iterator[Finding]:
        newest = list(dict.fromkeys(call.process.version for call in self._calls))[-1]
        slow = [call for call in self._calls if call.process.version == newest]
        usual = [call for call in self._calls if call.process.version != newest]
        if newest and self._slower(slow, usual):
            since = min(call.start for call in self._everyone if call.process.version == newest)
            summary = (
                f"Since {phrases.moment(since)}, when service.version became {newest} (from "
                f"{usual[-1].process.version or 'none'}), calls of {slow[0].name}"
            )
            advice = "Compare the two versions' code, settings and libraries, or go back to the earlier one."
            yield self._finding(
                "slowdown", summary, advice, usual, lambda call: call.process.version == newest
            )

    def replicas(self) -> Iterator[Finding]:
        for place in (_host, _process):
            groups: dict[str, list[Call]] = defaultdict(list)
            for call in self._calls:
                groups[place(call.process)].append(call)
            if not 1 < len(groups) <= _MOST_REPLICAS:
                continue
            ranked = sorted(groups, key=lambda name: median(map(self._factor, groups[name])))
            size = {name: median(call.expected for call in own) for name, own in groups.items()}
            slow, usual = list[str](), list[Call]()
            for name in ranked:
                peers = [one for one in ranked if 1 / _ALIKE < size[one] / size[name] < _ALIKE]
                peers = peers if peers[1:] else ranked
                if name in (faster := peers[: len(peers) // 2]):
                    continue
                # A replica that was there only while all were slow is not to blame.
                own, theirs = groups[name], [call for one in faster for call in groups[one]]
                meanwhile = [call for call in theirs if own[0].start <= call.start <= own[-1].end]
                if self._slower(own, meanwhile if meanwhile[MIN_CALLS:] or place is _process else theirs):
                    slow, usual = [*slow, name], theirs
            if slow:
                summary = f"On {phrases.listed(slow)}, of {len(groups):,} replicas, calls of {usual[0].name}"
                advice = "Take it out of service, and look at its card, its neighbours on the host and its settings."
                calls = {call for call in self._everyone if place(call.process) in slow}
                yield self._finding("slow_replica", summary, advice, usual, calls.__contains__)

    def rises(self) -> Iterator[Finding]:
        calls = self._calls
        if not (rise := onset.find(list(map(self._factor, calls)))):
            return
        # A rise from the very start is set against its first calls.
        usual, slow = calls[: max(rise.start, 2 * MIN_CALLS * rise.gradual)], calls[rise.start : rise.end]
        factor, lasts = self._slower(slow[len(slow) // 2 * rise.gradual :], usual), rise.end == len(calls)
        # A queue that drains is over in a few times its longest wait.
        waits = 10 if lasts or slow[0].queue or not any(call.wait for call in slow) else 30
        is_long = slow[-1].end - slow[0].start >= waits * median(call.ms for call in slow)
        is_costly = lasts or (factor - 1) * len(slow) >= MIN_SHARE * len(calls)
        if factor and is_costly and (is_long or (lasts and slow[0].queue)):
            since, until = slow[0].start, math.inf if lasts else calls[rise.end].start
            when = f"Since {phrases.moment(since)}"
            when = when if lasts else f"From {phrases.moment(since)}, for {duration(until - since)}"
            summary = f"{when}{', and more and more' * rise.gradual}, calls of {slow[0].name}"
            advice = "Look at what changed then: the traffic, a neighbour on the card or the host, or a dependency."
            yield self._finding("slowdown", summary, advice, usual, lambda call: since <= call.start < until)


def _served(call: Call) -> float:
    return call.start + call.wait


def _host(process: Process) -> str:
    return f"host {process.host}"


def _process(process: Process) -> str:
    return f"host {process.host}, process {process.pid}"
