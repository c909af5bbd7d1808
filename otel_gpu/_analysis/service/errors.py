"""Requests that fail: with what, where, how often and since when."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from otel_gpu._analysis import odds, phrases
from otel_gpu._analysis.model import Process
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.service.calls import Account
from otel_gpu._analysis.store import Record
from otel_gpu._util.text import duration

_KINDS = 5
#: Of the calls, beyond two. A request that succeeds has dealt with a failure inside it, so that takes more.
_RATE, _CAUGHT_RATE = 0.01, 0.1
_MESSAGE_CHARACTERS = 300


def findings(account: Account) -> Iterator[Finding]:
    notes, requests = account.notes, {route.name.partition(" (")[0] for route in account.routes}
    kinds: dict[tuple[str, str, tuple[str, str] | None], list[Record]] = defaultdict(list)
    processes: dict[Record, Process] = {}
    for outer, inner, processes[outer] in account.failures():
        key = notes.errors.get(inner.id)  # none if it was cancelled
        if not (key and key[1].endswith("OutOfMemoryError")):  # that is a finding of its own
            kinds[account.name(outer), account.stuck_in(inner), key].append(outer)
    for (name, place, key), failed in sorted(kinds.items(), key=lambda item: -len(item[1]))[:_KINDS]:
        starts = sorted(one.start for one in account.like(failed[0]))
        caught = len(failed) * (name.partition(" (")[0] not in requests)
        if caught:  # its rate counts those too that ended their request
            ids, own_key = {one.id for one in failed}, notes.errors.get(failed[0].id)
            fatal = (one for one in account.like(failed[0]) if one.id not in ids)
            failed += (one for one in fatal if own_key and notes.errors.get(one.id) == own_key)
        failed.sort()
        first, last = _stretch([one.start for one in failed], starts)
        count = bisect_right(starts, last) - bisect_left(starts, 0 if first is None else failed[first].start)
        during = len(failed) - (first or 0)
        if during < 3 or during - 2 < (_CAUGHT_RATE if caught else _RATE) * count:
            continue
        since, advice = (
            phrases.moment(failed[first or 0].start / 1e6),
            f"Open the trace, and look at {place}.",
        )
        error = f"they were cancelled after about {duration(median(one.host_ms for one in failed))}, as by a timeout"
        if key:
            error = " ".join(notes.examples[key].error.split())
            if notes.examples[key].events:
                advice = "Open the trace, and read the exception's traceback with --attributes."
        summary = (
            f"{len(failed):,} of {len(starts):,} calls of {name} failed ({len(failed) / len(starts):.1%})"
        )
        summary += f", in {place}" * (place != name)
        if caught:
            summary += (
                f", though {'their' if caught == len(failed) else f'after {caught:,} the'} requests went on"
            )
        summary += f": {phrases.cut(error, _MESSAGE_CHARACTERS).rstrip('.: ')}."
        if first is None:
            summary += f" The first was at {since}."
        else:
            failing = (
                "have failed since" if last >= starts[-1] else f"failed until {phrases.moment(last / 1e6)}"
            )
            summary += f" That began at {since}, and {phrases.percent(during / count)} {failing}."
        for field, title in (("host", "on host"), ("version", "with service.version")):
            own, all_ = (
                {getattr(one, field) for one in each}
                for each in (filter(None, map(processes.get, failed)), account.serving)
            )
            if len(own) == 1 < len(all_) and (len(failed) - 1) * math.log(len(all_)) > 1.5 * odds.SURE:
                summary += f" All were {title} {own.pop()}."
        yield Finding("errors", summary, advice, failed[first or 0].trace_id, None, place)


def _stretch(failures: list[int], starts: list[int]) -> tuple[int | None, int]:
    """The failure from which they are more frequent than before or after, if any, and when that ends."""
    after = len(starts) - bisect_right(starts, failures[-1])
    ended = odds.more_often(len(failures), len(starts) - after, 0, after) > 2 * odds.SURE
    end = len(starts) - after * ended

    def evidence(at: int) -> float:
        count = max(len(failures) - at, end - bisect_left(starts, failures[at]))
        return odds.more_often(len(failures) - at, count, at, max(at, len(starts) - count))

    first = max(range(len(failures)), key=evidence)
    return (first, starts[end - 1]) if evidence(first) > 2 * odds.SURE else (None, starts[-1])
