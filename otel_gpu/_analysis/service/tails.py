"""What sets a name's slowest calls apart from the usual ones."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.results import MIN_SHARE, Finding
from otel_gpu._analysis.service import queues
from otel_gpu._analysis.service.calls import CAUGHT, SAMPLE, Call, episodes, typical, where
from otel_gpu._analysis.service.notes import ELEMENTS
from otel_gpu._analysis.service.sizes import Fit, exact
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_SLOW = 1.8  # times what is expected
_MIN_SLOW_CALLS = 3
#: A busy host pauses any process for tens of milliseconds, so with no cause in sight it takes more.
_MIN_EXTRA_MS, _MIN_EXTRA_MS_IN_CHILD, _MIN_EXTRA_MS_UNEXPLAINED = 2.0, 25.0, 75.0
#: One call is enough if it takes so many times the usual, and so much more.
_HUGE, _HUGE_MS = 10, 400
_CAUSES = {
    names.COMPILE_ROLE: ("they spend {} in compile", ADVICE["recompile"]),
    names.MODEL_ROLE: (
        "they reload the model, and spend {} loading or moving it",
        "Load the model once, when the process starts, and keep it on its device.",
    ),
    names.GC_ROLE: (
        "they spend {} in gc, Python's garbage collector",
        "Call gc.freeze() once the model is loaded, and remove calls of gc.collect().",
    ),
}


class Tails:
    def __init__(self, calls: Sequence[Call], fit: Fit, warm: Sequence[Call]) -> None:
        """`warm` are the calls that did not warm their process up."""
        self._count, self._fit, self._calls = len(calls), fit, warm
        self._cold = set(calls).difference(warm)
        self._total = sum(call.ms for call in warm)
        self._wait = median([call.ms - call.work for call in warm] or [0])

    def _matters(self, slow: Sequence[Call], extra: Iterable[float]) -> bool:
        lost = dict(zip(slow, extra, strict=True))
        huge = [ms for call, ms in lost.items() if ms >= max(_HUGE_MS, (_HUGE - 1) * (call.ms - ms))]
        costly = sum(lost.values()) >= MIN_SHARE * self._total
        is_enough = bool(huge) or len(slow) >= _MIN_SLOW_CALLS
        return (costly and is_enough) or any(ms >= 5 * _HUGE_MS for ms in huge)

    def _finding(
        self, slow: Sequence[Call], extra: Sequence[float], why: str, advice: str, shown: Call | None = None
    ) -> Finding:
        call = typical(slow)
        usual = max(1e-3, call.ms - extra[slow.index(call)])
        against = f"against the usual {duration(usual)}"
        if self._fit.rates and call.work > _SLOW * call.expected:
            against = f"{call.ms / usual:.1f} times the {duration(usual)} that their size explains"
        summary = (
            f"{len(slow):,} of {self._count:,}{' successive' * (self._count == SAMPLE)} calls of {call.name} "
        )
        summary += f"take{'s' * (len(slow) == 1)} about {duration(call.ms)}, {against}: {why}."
        if (worst := max(slow, key=lambda one: one.ms)).ms >= _HUGE * call.ms:
            summary += f" The slowest took {duration(worst.ms)}."
            call = worst
        share = min(1, sum(extra) / self._total)
        return Finding("slow_calls", summary, advice, (shown or call).trace_id, None, call.name, None, share)

    def findings(self, everyone: Sequence[Call], overloaded: bool) -> Iterator[Finding]:
        if not self._calls:
            return
        explained = {call for call in self._calls if call.causes.get(names.BLOCKED_ROLE, 0) >= call.ms / 4}
        for role, (why, advice) in _CAUSES.items():
            slow = [
                call for call in self._calls if call.causes.get(role, 0) >= max(_MIN_EXTRA_MS, call.ms / 4)
            ]
            extra = [call.causes[role] for call in slow]
            explained.update(slow)
            if sum(extra) >= 2 * _MIN_EXTRA_MS_IN_CHILD and self._matters(slow, extra):
                yield self._finding(slow, extra, why.format(duration(median(extra))), advice)
        slow = [call for call in self._calls if call.ms >= _SLOW * (call.expected + self._wait)]
        # Those that queued up behind a known cause are explained with it.
        left = [one for one in episodes(slow) if explained.isdisjoint(one)]
        victims = [[call for call in one if call.ms - call.work > call.work - call.expected] for one in left]
        if not overloaded:
            yield from self._held_up([one for one in victims if one], everyone, explained)
        # Work that varies widely has a long tail by nature. A slow call stands apart from it.
        factors = sorted(math.log(call.work / call.expected) for call in self._calls)
        spread = factors[len(factors) // 2] - factors[len(factors) // 6]
        limit = max(_SLOW, math.exp(spread * (1 + math.sqrt(2 * math.log(len(factors))))))
        calls = [call for one in left for call in one if call not in explained]
        apart = [call for call in calls if call.work >= limit * call.expected]
        starved = [call for call in apart if call.core_wait >= 0.75 * (call.work - call.expected)]
        # Any busy host makes calls wait for a core now and then.
        if sum(extra := [call.work - call.expected for call in starved]) > self._total / 3:
            why = f"they wait {duration(median(call.core_wait for call in starved))} for a CPU core"
            yield self._finding(starved, extra, why, "Give the service more cores, or its host less to do.")
        yield from self._slow_work(sorted(set(apart).difference(starved), key=lambda call: call.start))
        yield from self._huge(explained.union(apart))

    def _huge(self, explained: set[Call]) -> Iterator[Finding]:
        """A few inputs that are far larger than all others."""
        works = sorted(call.work for call in self._calls)
        limit = max(_HUGE_MS, _HUGE * works[(len(works) - 1) * 95 // 100])
        huge = [
            call for call in self._calls if min(call.work, call.expected) >= limit and call not in explained
        ]
        if self._matters(huge, extra := [call.work - median(works) for call in huge]):
            why = f"their input is huge, with {self._fit.sizes(typical(huge))}, and the time follows its size"
            yield self._finding(huge, extra, why, "Limit or split such inputs, or serve them apart.")

    def _held_up(
        self, waits: list[list[Call]], everyone: Sequence[Call], explained: set[Call]
    ) -> Iterator[Finding]:
        slow = [call for one in waits for call in one]
        extra = [call.ms - call.work - self._wait for call in slow]
        if not self._matters(slow, extra) or median(extra) < _MIN_EXTRA_MS_IN_CHILD:
            return
        call, ms = typical(slow), duration(median(extra))
        place = f" in {call.queue}" * bool(call.queue)
        if holders := queues.holders(waits, self._calls, everyone):
            explained.update(holders)
            if self._cold.issuperset(holders):
                return
            usual = [one for one in self._calls if one not in explained]
            worst, (part, _) = max(holders, key=lambda one: one.work), where(holders, [])
            # The calls of one batch hold the others up as one.
            holders = list({one.batch[1] or one: one for one in holders}.values())
            name = worst.batch[0] or worst.name
            trait = _trait(holders, usual) if worst.name == call.name else ""
            why = f"they wait {ms}{place} behind {counted(len(holders), 'call')} of {name}"
            why += f" with {trait}" * bool(trait)
            why += f", whose work takes {duration(median(one.work for one in holders))}"
            why += f", mostly in {part}" * bool(part)
            advice = "Limit or split such calls, or give them a queue of their own. The trace is one of them."
            advice = "Open the trace, and see what makes its batch slow." if worst.batch[0] else advice
            yield self._finding(slow, extra, why, advice, worst)
        elif not queues.is_chance(slow, self._calls):
            why = f"they come in bursts, and wait {ms}{place} for each other"
            advice = "Batch the calls that come together, or add a worker."
            if call.gpu_wait > call.wait:
                why = f"they wait {ms} longer for the GPU to finish earlier work"
            elif not queues.is_burst(waits, self._calls):
                why = f"they wait {ms}{place}, although they come in no burst and follow no long call"
                advice = (
                    "Look for a worker that was lost, or a lock or a slot that is held or never given back."
                )
            yield self._finding(slow, extra, why, advice)

    def _slow_work(self, slow: list[Call]) -> Iterator[Finding]:
        extra = [call.work - call.expected for call in slow]
        if not self._matters(slow, extra):
            return
        usual = list(set(self._calls).difference(slow))
        part, part_ms = where(slow, usual)
        trait = _trait(slow, usual, {key.removeprefix(ELEMENTS) for size in self._fit.rates for key in size})
        goes = f"{duration(part_ms)} more goes to {part}" if part else ""
        hint = "" if self._fit.rates else ", or give it attributes such as the size of its input"
        if trait.startswith(names.MODEL):  # each model takes its own time
            return
        if trait and median(extra) >= _MIN_EXTRA_MS:
            why = f"they have {trait}{f', and {goes}' * bool(goes)}"
            yield self._finding(slow, extra, why, "Find what such calls do differently, or serve them apart.")
        elif part and median(extra) >= _MIN_EXTRA_MS_IN_CHILD:
            yield self._finding(slow, extra, goes, f"Open the trace, and profile {part}{hint}.")
        elif median(extra) >= _MIN_EXTRA_MS_UNEXPLAINED:
            why = "nothing that was recorded sets them apart"
            yield self._finding(slow, extra, why, f"Open the trace, and profile {slow[0].name}{hint}.")


def _trait(slow: Sequence[Call], usual: Sequence[Call], without: Iterable[str] = ()) -> str:
    """An attribute's value or bound that most slow calls have, and few usual ones."""
    keys = {key for call in slow for key in call.traits if not key.startswith((ELEMENTS, "generation."))}
    tests = [(0.0, "")]
    for key in sorted(keys.difference(without)) if usual else ():
        values, others = ([call.traits.get(key) for call in calls] for calls in (slow, usual))
        common = Counter(value for value in values if value is not None).most_common(1)[0][0]
        said = f"an error in {common} that they get over" if key == CAUGHT else f"{key}={_text(common)}"
        counts = [(values.count(common), others.count(common), said)]
        numbers, other_numbers = (
            sorted(v for v in each if isinstance(v, float)) for each in (values, others)
        )
        for bound in {numbers[0], numbers[len(numbers) // 10]} if numbers else ():
            hits, misses = (len(each) - bisect_left(each, bound) for each in (numbers, other_numbers))
            counts.append((hits, misses, f"{key} of {_text(bound)} or more"))
        is_far = bool(numbers and other_numbers and numbers[0] > 3 * other_numbers[-1])
        for hits, misses, text in counts:
            by_luck = ((hits + misses) / (len(slow) + len(usual))) ** (hits - 1)
            if hits >= 0.75 * len(slow) and misses <= 0.25 * len(usual) and (by_luck < 0.01 or is_far):
                tests.append((hits / len(slow) - misses / len(usual), text))
    return max(tests, key=lambda test: test[0])[1]


def _text(value: str | float) -> str:
    return exact(value) if isinstance(value, float) else value
