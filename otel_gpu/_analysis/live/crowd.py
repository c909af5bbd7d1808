"""Finds the ranks that export only steps and do as the others do, since judging thousands takes too long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter

from otel_gpu._analysis.live.window import Recent
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE
from otel_gpu._model import names

SAMPLE = 64
#: A pipeline's stages wait differently, and are known only from all their ranks.
_NOTABLE = frozenset({names.NONFINITE, names.MEMORY_RETRIES, names.UNFINISHED, names.PEERS})
#: A rank stands out if what it is late by, beyond the first share of each step, adds up to the second.
_NOISE, _LATE = MIN_SHARE / 4, 2 * MIN_SHARE


def ordinary(processes: Iterable[Recent]) -> tuple[set[Recent], set[Recent]]:
    """A sample of them, which is judged for all, and the rest."""
    runs: dict[object, list[Recent]] = defaultdict(list)
    for one in processes:
        if one.calls and all(map(_is_plain, one.calls.values())):
            runs[str(one.latest.attributes.get(names.RUN_ID))].append(one)
    sample, rest = set[Recent](), set[Recent]()
    for ranks in (ranks for ranks in runs.values() if len(ranks) > 2 * SAMPLE):
        late = _late(ranks)
        usual = sorted((one for one in ranks if one not in late), key=lambda one: one.latest.rank or 0)
        # The late ones must stay the minority, since a rank is judged against the others.
        sample.update(usual[:: max(1, len(usual) // max(SAMPLE, len(late)))])
        rest.update(usual)
    return sample, rest - sample


def _is_plain(span: Span) -> bool:
    attributes = span.attributes
    is_timed = type(attributes.get(names.WAITED_MS)) in (int, float)
    return is_timed and not span.failed and attributes.keys().isdisjoint(_NOTABLE)


def _late(ranks: list[Recent]) -> set[Recent]:
    """A late rank waits less. The last two of each step count too: they decide what mending a rank would save."""
    steps: dict[str, list[tuple[float, float, Recent]]] = defaultdict(list)
    for one in ranks:
        for span in one.calls.values():
            steps[span.trace_id].append((span.attributes[names.WAITED_MS], span.longest_ms, one))
    shares: dict[Recent, float] = defaultdict(float)
    for waits in steps.values():
        waits.sort(key=itemgetter(0))
        usual_ms, step_ms, _ = waits[len(waits) * 3 // 4]
        for place, (ms, _, one) in enumerate(waits):
            if (share := (usual_ms - ms) / (step_ms or 1) - _NOISE) <= 0 and place >= 2:
                break
            shares[one] += share if place >= 2 else _LATE
    return {one for one, share in shares.items() if share >= _LATE}
