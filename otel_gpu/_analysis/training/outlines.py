"""A job as its steps' own spans sum it up, which is all that is known of ranks outside OTEL_GPU_RANKS."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import replace

from otel_gpu._analysis.readers.roles import inferred_role
from otel_gpu._analysis.training import culprits
from otel_gpu._analysis.training.iterations import Track
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job
from otel_gpu._analysis.training.places import BETWEEN_STEPS, BY_ROLE
from otel_gpu._analysis.training.sweep import Iteration


class _Outlined(Track):
    """Each iteration is one stretch of work, and then one wait for all ranks."""

    def __init__(self, track: Track) -> None:
        self.__dict__.update(track.__dict__, waits=copy.copy(track.waits), detailed=True)
        outlines = track.records.outlines.values()
        self.waits.any, self.waits.neighbours = (
            bool(outlines),
            {peer for one in outlines for peer in one.peers},
        )

    def measure(self) -> None:
        """The track that it is made from has been."""

    def __getitem__(self, index: int) -> Iteration | None:
        step, whole = self.step(index), super().__getitem__(index)
        if whole is None or (outline := self.records.outlines.get(step.id)) is None:
            return None
        name, wait_ms = self.name(step), min(whole.ms, outline.waited_ms)
        work_ms, parts_ms = whole.ms - wait_ms, sum(outline.work_ms)
        # The host's spans may have been hidden behind the GPU's work, so the parts only say where the work was.
        scale = min(1, work_ms / parts_ms) if parts_ms else 0
        parts = zip((BETWEEN_STEPS, *outline.spans), (0, *outline.work_ms), strict=False)
        work = {self.places.part(name, part): ms * scale for part, ms in parts}
        work[self.places.part(name, BETWEEN_STEPS)] = max(0, work_ms - parts_ms)
        place = self.places.under(self.places.step(name), "", "", True)
        legs = [(work, outline.label, step.number, place, wait_ms), ({}, -1, -1, -1, 0)]
        return whole._replace(
            times=work | {place: wait_ms}, legs=legs, work_ms=work_ms, paused={}, elements=0
        )


def outlined(job: Job) -> Job | None:
    """None unless it lets more ranks be compared."""
    known = sum(len(track.records.outlines) >= MIN_STEPS for track in job.tracks.values())
    is_wider = known > max(1, len(job.compared)) and not job.blind
    return Job(list(map(_Outlined, job.tracks.values()))) if is_wider else None


def others(job: Job, found: Collection[culprits.Culprit], named: Collection[int]) -> list[culprits.Culprit]:
    """Those that are not named already, each with the cause that its span stands for."""
    labels = next(iter(job.tracks.values())).records.labels
    roles = {label.name: label.span_role for label in labels}  # a listed rank may never make such a span
    return [
        replace(one, category=cause, kind=culprits.KINDS.get(cause, one.kind))
        for one in found
        if any(rank not in named for rank in one.ranks)
        for cause in [BY_ROLE.get(roles.get(one.span, inferred_role(one.span, {})), one.category)]
    ]
