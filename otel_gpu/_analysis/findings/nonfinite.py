"""The first step with a NaN or an infinite scalar, and updates that a gradient scaler keeps skipping."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby

from otel_gpu._analysis import phrases
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE, Finding, Result
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.runs.lives import Key
from otel_gpu._analysis.training.curves import scalar_value
from otel_gpu._analysis.training.iterations import Track
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._model import names

#: Once a scaler has found its scale, it skips fewer updates than these: in a row, and in a short run.
_SKIPS_IN_A_ROW, _SKIPS = 6, 9
_RESUME = "Resume from a checkpoint before step {} with torch.autograd.detect_anomaly()"


class Nonfinite(Analysis):
    def __init__(self) -> None:
        # Both by process and run id, since a process may train several models.
        self._first: dict[tuple[Key, str], Span] = {}
        self._counts = Counter[tuple[Key, str]]()
        #: The loss scale, by the skipped step's id.
        self._skipped: dict[Key, dict[int, float | None]] = defaultdict(dict)

    def wants(self, attributes: Collection[str]) -> bool:
        return names.STEP in attributes and (names.NONFINITE in attributes or names.SKIPPED in attributes)

    def add(self, span: Span) -> None:
        get = span.attributes.get
        if skipped := get(names.SKIPPED) is True:
            self._skipped[span.rank, span.process][hash(span.id)] = span.amount(
                names.SCALAR_PREFIX + "loss_scale"
            )
        # A scaler expects some gradients to overflow, and their norm with them.
        if get(names.NONFINITE) is True and not (skipped and not _has_bad_loss(span)):
            self._counts[key := ((span.rank, span.process), str(get(names.RUN_ID, "")))] += 1
            if key not in self._first or span.start < self._first[key].start:
                self._first[key] = span

    def finish(self, run: Run) -> Result:
        findings = []
        for job in run.jobs if self._first or self._skipped else ():
            skips = next(filter(None, map(self._skips, job.tracks.values())), None)
            if found := [one for one in (self._first_bad(job), skips) if one]:
                findings.append(
                    replace(found[0], summary=run.which(job) + " ".join(one.summary for one in found))
                )
        return Result(findings)

    def _first_bad(self, job: Job) -> Finding | None:
        keys = [((track.rank, track.records.process), track.run_id) for track in job.tracks.values()]
        if not (firsts := {key: self._first[key] for key in keys if key in self._first}):
            return None
        key, first = min(firsts.items(), key=lambda item: _number(item[1]))
        number, bad, later = _number(first), _bad_scalars(first), self._counts[key] - 1
        ranks = [one.rank or 0 for one in firsts.values() if _number(one) == number]
        culprits = ranks if len(ranks) < len(keys) else None
        what = (
            phrases.listed([f"{name} is {value}" for name, value in bad.items()]) or "a scalar is not finite"
        )
        after = {0: "no later one is", 1: "so is one later step"}.get(later, f"so are {later:,} later steps")
        summary = f"Step {number}{phrases.on_ranks(culprits)} is the first that is not finite ({what}), and {after}."
        advice = (
            _RESUME.format(number) + ", and look at that step's batch, the learning rate and the loss scale."
        )
        found = Finding("nonfinite", summary, advice, first.trace_id, culprits, first.name, number)
        # Weights that an update has spoiled give every rank a bad loss, from the next step on.
        before = [step for step in job.tracks[first.rank or 0].steps() if step.start < first.start][-1:]
        if culprits or not (before and later and _has_bad_loss(first)) or before[0].number != number - 1:
            return found
        advice = _RESUME.format(number - 1) + ", and look for a root, a logarithm or a division at 0."
        if ranks[1:] and "backward_loss" in bad:  # each rank's own, where a logged one may be their mean
            summary += (
                f" That struck all ranks at once, so the likely cause is the gradient of step {number - 1}."
            )
            return replace(
                found, summary=summary, advice=advice, trace_id=before[0].trace_id, step=number - 1
            )
        summary += f" The cause is its batch, or the gradient of step {number - 1}."
        return replace(found, summary=summary, advice=f"{advice} Check the batch and the learning rate too.")

    def _skips(self, track: Track) -> Finding | None:
        if not (scales := self._skipped.get((track.rank, track.records.process))):
            return None
        steps = list(track.steps())
        streaks = [list(same) for skipped, same in groupby(steps, lambda step: step.id in scales) if skipped]
        if not streaks:
            return None
        # At the start it lowers its scale until an update succeeds.
        later = [streak for streak in streaks if streak[0] is not steps[0]]
        longest, scale = max(later or streaks, key=len), scales[streaks[-1][-1].id]
        has_collapsed = streaks[-1][-1] is steps[-1] and scale is not None and scale < 1
        is_often = sum(map(len, later)) >= max(_SKIPS, MIN_SHARE * len(steps))
        if not (has_collapsed or is_often or (later and len(longest) >= _SKIPS_IN_A_ROW)):
            return None
        first = longest[0]
        summary = (
            f"{sum(map(len, streaks)):,} of {len(steps):,} updates were skipped for NaN or infinite gradients"
        )
        summary += f", {len(longest):,} in a row from step {first.number}" * (len(longest) > 1)
        summary += "." if scale is None else f", and the loss scale was last {phrases.number(scale)}."
        advice = (
            _RESUME.format(first.number)
            + " to find the operator. If it only overflows float16, use bfloat16."
        )
        return Finding("nonfinite", summary, advice, first.trace_id, None, track.name(first), first.number)


def _number(step: Span) -> int:
    return int(step.amount(names.STEP) or 0)


def _bad_scalars(step: Span) -> dict[str, float]:
    return {
        key.removeprefix(names.SCALAR_PREFIX): value
        for key, raw in step.attributes.items()
        if key.startswith(names.SCALAR_PREFIX) and not math.isfinite(value := scalar_value(raw) or 0)
    }


def _has_bad_loss(step: Span) -> bool:
    return any("loss" in name for name in _bad_scalars(step))
