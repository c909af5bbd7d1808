"""Where an iteration's wall time goes, and the causes that cost all ranks alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.findings import own_code, pace, slow_steps
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE, Curves, Finding, Result, Section, Shares, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.training.culprits import KINDS, MIN_DELAY_MS
from otel_gpu._analysis.training.curves import StepValues
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job
from otel_gpu._analysis.training.losses import MIN_CORE_SHARE, Losses
from otel_gpu._analysis.training.places import CATEGORIES, LOADER_START
from otel_gpu._analysis.training.wall import MIN_ITERATIONS, Account
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_KINDS = {"data": "input_bound", "untraced": "untraced_time", "model": "model_loading", **KINDS}
#: What to call a cost and what to do about it, by the role of the span that has most of it.
_TEXTS = {
    names.DATA_ROLE: (
        "Waiting for data",
        "Give the DataLoader more num_workers, with pin_memory=True and persistent_workers=True, or prepare "
        "the samples ahead of the run.",
    ),
    LOADER_START: (
        "Waiting for the loader at each epoch's start",
        "Give the DataLoader persistent_workers=True, so that its workers start only once. If it has that, make "
        "the epochs longer.",
    ),
    names.LOAD_ROLE: (
        "Loading files in the training loop",
        "Load them in a Dataset, under a DataLoader with num_workers, or keep them in memory.",
    ),
    names.MODEL_ROLE: (
        "Loading and moving a model's weights",
        "Load the model once, and leave it on its device. If it does not fit there, move it less often.",
    ),
    names.SAVE_ROLE: ("Checkpointing", ADVICE["checkpoint"]),
    names.COMPILE_ROLE: ("Compiling after the warm-up", ADVICE["recompile"]),
    names.GC_ROLE: ("Python's garbage collector", ADVICE["gc_pause"]),
    "": ("Code between steps that is in no span", ADVICE["function"]),
}
#: A busy host can pause a process anywhere, once. These are never chance.
_DELIBERATE = (names.SAVE_ROLE, names.COMPILE_ROLE, names.MODEL_ROLE, LOADER_START)
_NO_STEPS = (
    "There are backward passes but no steps, so a training's time is not judged. Where no torch.optim optimizer "
    "makes the update, put `with otel_gpu.step():` around each iteration."
)
_RATES = ("tokens", "samples", "flops")


@dataclass(frozen=True)
class Budget:
    step_name: str
    iterations: int
    iteration_ms: float
    mean_iteration_ms: float
    steps_per_second: float
    warm_up_ms: float
    shares: dict[str, float]
    rates: dict[str, float] | None  # per second, over all ranks


class WallTime(Analysis):
    def __init__(self) -> None:
        self._values = StepValues()
        self._recompiles: Counter[tuple[str, str]] = Counter()

    def wants(self, attributes: Collection[str]) -> bool:
        return names.STEP in attributes or names.COMPILE_REASON in attributes

    def add(self, span: Span) -> None:
        if names.STEP in span.attributes:
            self._values.add(span)
        elif span.role == names.COMPILE_ROLE and len(self._recompiles) < 1000:
            function, reason = (
                span.attributes.get(key) for key in (names.COMPILE_FUNCTION, names.COMPILE_REASON)
            )
            if reason:
                self._recompiles[str(function or "a function"), str(reason)] += 1

    def finish(self, run: Run) -> Result:
        accounts = {job: Account(job, run.losses[job]) for job in run.jobs}
        findings = [
            replace(finding, summary=run.which(job) + finding.summary)
            for job, account in accounts.items()
            for finding in self._findings(job, run.losses[job], account)
        ]
        if (job := run.main_job) is None:
            trains = any(label.span_role == names.BACKWARD_ROLE for label in run.store.labels)
            return Result(unknowns=[_NO_STEPS] * trains)
        account = accounts[job]
        unknowns = []
        if unmeasured := max(track.unmeasured for track in job.tracks.values()):
            unknowns.append(
                f"The GPU's time is unknown in {counted(unmeasured, 'step')} of {len(job):,}, which the wall time "
                "leaves out. Where spans say `backlog`, make fewer in a step, or wait for the GPU after each."
            )
        elif len(account.counted) < MIN_ITERATIONS:
            unknowns.append(f"What slows the steps cannot be told from fewer than {MIN_STEPS} finished ones.")
        if job.sampled:
            unknowns.append(
                "Some steps are missing, so time between steps is not judged. Trace a run with no sampling for that."
            )
        if overlapped := len(run.losses[job].survey.overlapped):
            unknowns.append(
                f"In {counted(overlapped, 'step')} another thread's span was open on the GPU, so the times may "
                "include its work. They are not judged for stragglers, uneven work or a slowdown."
            )
        if not account.wall_ms:
            return Result(findings, unknowns=unknowns)
        budget = self._budget(job, account)
        curves = self._values.curves(job, budget.step_name, *account.loops[budget.step_name])
        lines = [run.which(job) + _describe(budget, account), *account.notes]
        if all(one.kind != "slowdown" for one in findings) and not account.notes:
            positions = account.positions[account.main_loop]
            for one in slow_steps.find(job, run.losses[job], positions, account.explained):
                if isinstance(one, Finding):
                    findings.append(replace(one, summary=run.which(job) + one.summary))
                else:
                    lines.append(one)
        own = (
            []
            if any(one.span == budget.step_name for one in findings)
            else own_code.findings(job, run.losses[job], account)
        )
        findings += (replace(one, summary=run.which(job) + one.summary) for one in own)
        lines[1:1] = own_code.notes(job, account, is_named=bool(own))
        if named := min(budget.shares["compute"], sum(one.share or 0 for one in own)):
            budget.shares["compute"] -= named
            budget.shares["untraced"] += named
        blocks = Text(lines), Shares(budget.shares), Curves(curves)
        return Result(findings, Section("budget", "Wall time", blocks), unknowns, {"budget": budget})

    def _budget(self, job: Job, account: Account) -> Budget:
        name = account.main_loop
        numbers, times = account.loops[name]
        totals = dict.fromkeys(CATEGORIES, 0.0)
        for place, ms in account.times.items():
            totals[job.places[place].category] = totals.get(job.places[place].category, 0) + ms
        if job.blind:
            totals["compute"] += totals.pop("communication")
        totals["compute"] += account.on_gpu * totals["untraced"]
        totals["untraced"] *= 1 - account.on_gpu
        total = sum(totals.values())
        per_second = 1000 / fmean(times)
        per_step = {rate: self._values.per_step(job, name, rate) for rate in _RATES}
        return Budget(
            step_name=name,
            iterations=len(numbers),
            iteration_ms=round(median(times), 6),
            mean_iteration_ms=round(fmean(times), 6),
            steps_per_second=per_second,
            warm_up_ms=round(account.warm_up_ms, 6),
            shares={category: ms / total for category, ms in totals.items()},
            rates={rate: count * per_second for rate, count in per_step.items() if count} or None,
        )

    def _findings(self, job: Job, losses: Losses, account: Account) -> Iterator[Finding]:
        if len(account.counted) < MIN_ITERATIONS or not account.wall_ms:
            return
        for category in _KINDS:
            # A host that is not timed against its GPU sits out the others in whatever line comes next.
            # So does a graph's replay.
            unseen = category == "untraced" and (job.sampled or job.blind in ("untimed", "captured"))
            if (
                category in losses.saved
                and not unseen
                and (found := self._cost(job, losses, account, category))
            ):
                account.explained.append(category)
                yield found
        explained = ["uneven", "links", *account.explained]
        for one in pace.findings(job, losses, account.positions[account.main_loop], explained):
            if isinstance(one, Finding):
                yield one
            else:
                account.notes.append(one)

    def _cost(self, job: Job, losses: Losses, account: Account, category: str) -> Finding | None:
        saved, steps = losses.saved[category], len(account.counted)
        if category == "untraced":
            saved = [ms * (1 - account.on_gpu) for ms in saved]
        places = [
            (ms, job.places[at]) for at, ms in account.times.items() if job.places[at].category == category
        ]
        example = job.step(max(account.counted, key=saved.__getitem__))
        if not (places and example):
            return None
        place, total = max(places)[1], sum(saved[position] for position in account.counted)
        sure_ms, sure_wall_ms, share = total, account.wall_ms, total / account.wall_ms
        if place.role not in _DELIBERATE:
            sure_ms, sure_wall_ms = total - saved[example.position], account.wall_ms - example.ms
        if share < MIN_SHARE or sure_ms < max(MIN_SHARE * sure_wall_ms, MIN_DELAY_MS * steps):
            return None
        large = [position for position in account.counted if saved[position] >= total / steps / 2]
        when = "a step" if len(large) >= 0.9 * steps else f"in {len(large):,} of {counted(steps, 'step')}"
        (subject, advice), why = _TEXTS[place.role], self._reason() if category == "compile" else ""
        if category == "untraced":
            if share < MIN_CORE_SHARE and account.core_wait_ms > total:  # the code may only have had no core
                return None
            if account.function:
                why = f", mostly in {account.function}"
            else:
                advice = f"Look at what the loop does there, such as logging. {advice}"
        if ranks := _only_rank(job, place.phase.name, large):
            why += f", each time{phrases.on_ranks(ranks)}"
            advice = ADVICE["shard"] if place.role == names.DATA_ROLE else advice
        length = duration(median(saved[at] for at in large))
        summary = f"{subject} takes {phrases.percent(share)} of the time, {length} {when}{why}."
        span, record = None if category == "untraced" else place.phase.name, example.record
        return Finding(
            _KINDS[category], summary, advice, record.trace_id, ranks, span, record.number, min(1, share)
        )

    def _reason(self) -> str:
        for (function, reason), _ in self._recompiles.most_common(1):
            return (
                f": {function} was compiled again because {reason.strip().splitlines()[0][:200].rstrip('.')}"
            )
        return ""


def _only_rank(job: Job, name: str, positions: Sequence[int]) -> list[int] | None:
    """The one rank whose host spends long in this span, in steps that are too few to call it a straggler."""
    if not 1 < len(positions) < MIN_STEPS or len(job.detailed) < 2 or job.stages[1:]:
        return None
    found: set[int] = set()
    for step in filter(None, map(job.step, positions)):
        times = {rank: one.paused.get(name, 0) for rank, one in step.iterations.items()}
        found |= {rank for rank, ms in times.items() if ms >= max(times.values()) / 4}
    return list(found) if len(found) == 1 else None


def _describe(budget: Budget, account: Account) -> str:
    rates = [f"{phrases.number(budget.steps_per_second)} steps"]
    rates += [f"{phrases.number(rate)} {name}" for name, rate in (budget.rates or {}).items()]
    warm_up = f", after {duration(budget.warm_up_ms)} of warm-up" if budget.warm_up_ms else ""
    subject = "An iteration" if account.sees_gaps else "A step, without the time before it,"
    return (
        f"{subject} takes {duration(budget.iteration_ms)} (the median of {budget.iterations:,}{warm_up}): "
        f"{phrases.listed(rates)} a second."
    )
