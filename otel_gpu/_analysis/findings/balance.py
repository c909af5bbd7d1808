"""The losses between ranks that no one rank causes: heavy stages, uneven work and transfers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.results import MIN_SHARE, Finding
from otel_gpu._analysis.training import clues
from otel_gpu._analysis.training.jobs import Job, Step
from otel_gpu._analysis.training.links import Link
from otel_gpu._analysis.training.losses import MIN_CORE_SHARE, MIN_TRANSFER_SHARE, Losses
from otel_gpu._analysis.training.places import BETWEEN_STEPS
from otel_gpu._analysis.training.replay import TRANSFER
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration, size


def findings(job: Job, losses: Losses) -> Iterator[Finding]:
    for key, make in ("stages", _stages), ("uneven", _uneven), ("links", _slow_group), (TRANSFER, _transfers):
        least = MIN_TRANSFER_SHARE if key == TRANSFER else MIN_SHARE
        if key == "stages":  # it is steady, so it counts if it would once the rest is mended
            least *= max(0.25, 1 - losses.share("uneven") - losses.share("culprits"))
        if min(losses.share(key), losses.share(key, 2)) >= least:
            saved = losses.saved[key]
            positions = sorted((at for at, ms in enumerate(losses.survey.ms) if ms), key=saved.__getitem__)
            if step := job.step(positions[len(positions) * 3 // 4], job.compared):
                known = Finding(
                    "", "", "", step.record.trace_id, step=step.record.number, share=losses.share(key)
                )
                yield from make(job, losses, step, known)


def _stages(job: Job, losses: Losses, step: Step, known: Finding) -> Iterator[Finding]:
    times = [ms / losses.survey.steps for ms in losses.stage_ms]
    mean, most = fmean(times), max(times)
    heavy = [stage for stage, ms in enumerate(times) if ms > (mean + most) / 2]
    ranks = sorted(rank for stage in heavy for rank in job.stages[stage])
    others = fmean(ms for stage, ms in enumerate(times) if stage not in heavy)
    yield replace(
        known,
        kind="stage_imbalance",
        ranks=ranks,
        summary=f"Stage{'s' * bool(heavy[1:])} {phrases.listed([str(stage + 1) for stage in heavy])} of "
        f"{len(times)} ({phrases.ranks(ranks)}) work{'s' * (not heavy[1:])} {duration(most)} a step, and the "
        f"others {duration(others)}. Balanced stages would save {phrases.percent(known.share or 0)} of the time.",
        advice=f"Move {phrases.percent(1 - mean / most)} of that work ({duration(most - mean)} a step) to the "
        "other stages, by giving them more of the layers. The embeddings and the loss count too."
        + " With one rank in a stage, a slow GPU would look the same."
        * (len(ranks) == 1),
    )


def _uneven(job: Job, losses: Losses, step: Step, known: Finding) -> Iterator[Finding]:
    survey, share = losses.survey, known.share or 0
    span = max(survey.uneven, key=survey.uneven.__getitem__).name
    on_cores = max(0, survey.core_wait_ms) / survey.wall_ms
    why, advice = "", f"If the inputs differ in length, record `tokens` to confirm it. {ADVICE['size']}"
    if survey.follows:
        sizes = [getattr(one, survey.follows) for one in step.iterations.values()]
        subject = "the tokens" if survey.follows == "tokens" else "the input's shape"
        noun = clues.SIZES[survey.follows]
        why = f" It follows {subject}: in step {known.step} ranks have {min(sizes):,.0f} to {max(sizes):,.0f} {noun}."
        advice = ADVICE["size"]
    elif share - on_cores < MIN_SHARE and share < MIN_CORE_SHARE:
        return
    elif on_cores > share / 2:
        why, advice = " The late rank waits for a CPU core.", ADVICE["core"]
    elif span in (BETWEEN_STEPS, step.name) and (
        function := clues.function(span, job.iterations(job.compared[:4], range(len(job))))
    ):
        why, advice = f" Most of that span's own time is in {function}.", ADVICE["function"]
    elif all(one.tokens for one in step.iterations.values()):
        why = " It does not follow the count of tokens."
        advice = "Attention costs the square of each sequence's length, so balance that sum over the ranks."
    yield replace(
        known,
        kind="uneven_work",
        span=span,
        summary=f"The ranks' work differs from step to step, most in {span}, and each step waits for whichever "
        f"is last. Even work would save {phrases.percent(share)} of the time.{why}",
        advice=advice,
    )


def _slow_group(job: Job, losses: Losses, step: Step, known: Finding) -> Iterator[Finding]:
    links, slow = losses.survey.links.by_phase, losses.slow_links
    excess = {phase: sum(links[phase].ms.values()) * (1 - 1 / ratio) for phase, ratio in slow.items()}
    worst = max(excess, key=excess.__getitem__)
    ranks = sorted({r for phase, ms in excess.items() if ms > excess[worst] / 2 for r in links[phase].ranks})
    span, measured = _measured(links[worst], losses)
    yield replace(
        known,
        kind="communication_bound",
        ranks=ranks,
        span=span,
        summary=f"Transfers among {phrases.ranks(ranks)} take {phrases.number(slow[worst])} times as long as in "
        f"groups that do the same, which costs {phrases.percent(known.share or 0)} of the time: {measured}.",
        advice="Test the links between these ranks with nccl-tests, and see in NCCL_DEBUG=INFO whether they use "
        "another transport or network card than the others.",
    )


def _transfers(job: Job, losses: Losses, step: Step, known: Finding) -> Iterator[Finding]:
    link = max(losses.survey.links.by_phase.values(), key=lambda one: sum(one.ms.values()) / len(one.ranks))
    span, measured = _measured(link, losses)
    advice = (
        "Send less, as in bfloat16 or with larger batches for each rank; overlap the transfers with computation; "
        "or keep this group within one host."
    )
    if link.waits[names.GRADIENT_WAIT_SPAN] >= 1.5 * len(link.ranks) * losses.survey.steps:
        advice = "Run all micro-batches but the last under model.no_sync(), so that gradients are sent once a step."
    summary = (
        f"Transfers take {phrases.percent(known.share or 0)} of the time, beyond any wait for a late rank. "
        f"Among {phrases.ranks(link.ranks)} that is {measured}."
    )
    yield replace(known, kind="communication_bound", span=span, summary=summary, advice=advice)


def _measured(link: Link, losses: Losses) -> tuple[str, str]:
    """The costliest wait, and the figures of one rank in one step. A transfer may have begun before its wait."""
    span, each = max(link.ms, key=link.ms.__getitem__), len(link.ranks) * losses.survey.steps
    ms, waits = sum(link.ms.values()) / each, max(1, round(link.waits[span] / each))
    text = f"{duration(ms)} a step, with {counted(waits, 'wait')} in {span}"
    if link.bytes and ms:
        text += f", for {size(link.bytes / each)} at up to {size(link.bytes / each / ms * 1000)}/s"
    return span, text
