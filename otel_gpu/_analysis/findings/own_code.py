"""Time that is in a step or between two, and in no other span."""

from __future__ import annotations

import math
from collections.abc import Iterator

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.findings import pace
from otel_gpu._analysis.results import MIN_SHARE, Finding
from otel_gpu._analysis.training import clues
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._analysis.training.losses import Losses
from otel_gpu._analysis.training.places import Places
from otel_gpu._analysis.training.wall import MIN_ITERATIONS, Account
from otel_gpu._model import names
from otel_gpu._util.text import duration


def findings(job: Job, losses: Losses, account: Account) -> list[Finding]:
    """The program's functions that run between a step's passes. If those have no spans, they may be the model."""
    name, steps = account.main_loop, len(account.counted)
    share = account.times[job.places.step(name)] / account.wall_ms
    labels = next(iter(job.tracks.values())).records.labels  # all processes share them
    roles = {label.span_role for label in labels}
    is_between_ranks = any(one.span == name for one in losses.culprits) or losses.share("uneven") >= MIN_SHARE
    if (
        job.blind
        or is_between_ranks
        or steps < MIN_ITERATIONS
        or not roles >= {names.FORWARD_ROLE, names.BACKWARD_ROLE}
    ):
        return []
    # With no GPU, such code can't be told from a loss that is computed by hand, so it gets only a note.
    if not (example := job.step(account.counted[steps // 2])) or math.isnan(example.record.gpu_ms):
        return []
    least = max(MIN_SHARE, (pace.MIN_RISE_MS * steps + account.core_wait_ms) / account.wall_ms)
    found = clues.own_functions(name, account.some_iterations(job), least / share) if share >= least else ()
    return [
        Finding(
            "untraced_time",
            f"Code inside the step that is in no other span takes {phrases.percent(share * part)} of the time, "
            f"{duration(share * part * account.wall_ms / steps)} a step, in {function}.",
            ADVICE["function"],
            example.record.trace_id,
            span=name,
            step=example.record.number,
            share=share * part,
        )
        for function, part in found
    ]


def notes(job: Job, account: Account, is_named: bool) -> Iterator[str]:
    share = account.times[job.places.step(name := account.main_loop)] / account.wall_ms
    if (
        share >= MIN_SHARE
        and not is_named
        and (function := clues.function(name, account.some_iterations(job)))
    ):
        yield f"{phrases.percent(share)} of it is in the step but in no other span, mostly in {function}."
    if (share := account.on_gpu * account.times[Places.BETWEEN] / account.wall_ms) >= MIN_SHARE:
        waits = f", for which the host waits at {account.synchronize}" * bool(account.synchronize)
        yield f"{phrases.percent(share)} of it is GPU work between steps or on another stream{waits}."
