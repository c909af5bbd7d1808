"""Where an iteration's wall time goes, and the causes that cost all ranks alike."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from statistics import fmean, median

from otel_gpu._analysis import phrases
from otel_gpu._analysis.advice import ADVICE
from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import MIN_SHARE, Curves, Finding, Result, Section, Shares, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.training.culprits import KINDS, MIN_DELAY_MS
from otel_gpu._analysis.training.curves import StepValues
from otel_gpu._analysis.training.delays import usual
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job, Step
from otel_gpu._analysis.training.places import BETWEEN_STEPS, CATEGORIES
from otel_gpu._model import names
from otel_gpu._util.text import counted, duration

_KINDS = {"data": "input_bound", "untraced": "untraced_time", **KINDS}
_SUBJECTS = {
    "data": "Waiting for data",
    "untraced": "Code between steps that is in no span",
    "checkpoint": "Checkpointing",
    "compile": "Compiling after the warm-up",
    "gc": "Python's garbage collector",
}
_ADVICE = ADVICE | {
    "input_bound": (
        "Give the DataLoader more num_workers, with pin_memory=True and persistent_workers=True, or prepare "
        "the samples ahead of the run."
    ),
    "untraced_time": (
        "Put otel_gpu.span() around what the loop does between steps, such as logging, metrics or making a "
        "batch, to see which it is."
    ),
}
_RATES = ("tokens", "samples", "flops")
_MIN_ITERATIONS = MIN_STEPS - 2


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


@dataclass
class _Cost:
    """Of one cause, for each step."""

    ms: array[float] = field(default_factory=lambda: array("d"))
    longest: tuple[float, Step] | None = None


class _Account:
    """The wall time of one job."""

    def __init__(self, run: Run, job: Job) -> None:
        self.wall_ms = self.warm_up_ms = 0.0
        self.totals = dict.fromkeys(CATEGORIES, 0.0)
        self.costs: dict[str, _Cost] = defaultdict(_Cost)
        #: By the steps' name: their numbers and iteration times.
        self.loops: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
        self._job, self._worst = job, run.delays[job].worst
        self._named = {(one.rank, p) for one in run.culprits[job] if one.costly for p in one.phases}
        self._categories = [place.category for place in job.places]
        whole = sum(_is_whole(step) for step, _ in zip(job.steps(), range(1000), strict=False))
        #: Sampling can leave too few steps that follow each other. The time between steps is unknown then.
        self.sees_gaps = whole >= MIN_STEPS or (whole and not job.sampled)
        for step in job.steps():
            if step.warm_up or (step.position == 0 and self.sees_gaps):
                self.warm_up_ms += step.ms
            elif _is_whole(step) or not self.sees_gaps:
                self._add(step)

    def _add(self, step: Step) -> None:
        ranks = [rank for rank in step.iterations if rank in self._job.detailed]
        if not ranks:
            return
        ms = step.ms
        self.wall_ms += ms
        self.loops[step.name][0].append(step.record.number)
        self.loops[step.name][1].append(ms)
        times: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(ranks))
        for at, rank in enumerate(ranks):
            for place, place_ms in step.iterations[rank].times.items():
                times[self._categories[place]][at] += place_ms
        late_rank, late_in = self._worst.get(step.position, (0, {}))
        for category, by_rank in times.items():
            self.totals[category] += sum(by_rank) / len(ranks)
            # A host that is not timed against its GPU sits out the others in whatever line comes next.
            # So does a graph's replay.
            if category in _KINDS and not (
                category == "untraced" and self._job.blind in ("untimed", "captured")
            ):
                # What all ranks lose, and what the last one adds unless it has a finding of its own.
                cost_ms = usual(by_rank)
                for phase, late_ms in late_in.items():
                    cost_ms += late_ms * (
                        phase.category == category and (late_rank, phase) not in self._named
                    )
                cost = self.costs[category]
                cost.ms.append(cost_ms)
                if cost.longest is None or cost_ms > cost.longest[0]:
                    cost.longest = cost_ms, step

    @property
    def iterations(self) -> int:
        return sum(len(numbers) for numbers, _ in self.loops.values())


def _is_whole(step: Step) -> bool:
    return all(iteration.whole for iteration in step.iterations.values())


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
        accounts = {job: _Account(run, job) for job in run.jobs}
        findings = [one for job, account in accounts.items() for one in self._findings(run, job, account)]
        if (job := run.main_job) is None:
            return Result()
        account = accounts[job]
        unknowns = []
        if account.iterations < _MIN_ITERATIONS:
            unknowns.append(f"What slows the steps cannot be told from fewer than {MIN_STEPS} finished ones.")
        if job.sampled:
            unknowns.append(
                "Some steps are missing, so time between steps is not judged. Trace a run with no sampling for that."
            )
        if not account.wall_ms:
            return Result(findings, unknowns=unknowns)
        budget = self._budget(job, account)
        curves = self._values.curves(job, budget.step_name, *account.loops[budget.step_name])
        blocks = Text([run.which(job) + _describe(budget, account)]), Shares(budget.shares), Curves(curves)
        return Result(findings, Section("budget", "Wall time", blocks), unknowns, {"budget": budget})

    def _budget(self, job: Job, account: _Account) -> Budget:
        name = max(account.loops, key=lambda name: sum(account.loops[name][1]))
        numbers, times = account.loops[name]
        totals = dict(account.totals)
        if job.blind:
            totals["compute"] += totals.pop("communication")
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

    def _findings(self, run: Run, job: Job, account: _Account) -> Iterator[Finding]:
        if account.iterations < _MIN_ITERATIONS:
            return
        for category, cost in account.costs.items():
            if cost.longest is None or (category == "untraced" and job.sampled):
                continue
            total, (longest_ms, example) = sum(cost.ms), cost.longest
            # A busy host can pause a process anywhere, once. A checkpoint or a compile is never chance.
            share, sure_ms = total / account.wall_ms, total
            sure_share = share
            if category not in ("checkpoint", "compile"):
                sure_ms = total - longest_ms
                sure_share = sure_ms / max(account.wall_ms - example.ms, 1e-9)
            if min(share, sure_share) < MIN_SHARE or sure_ms < MIN_DELAY_MS * account.iterations:
                continue
            large = [ms for ms in cost.ms if ms >= total / account.iterations / 2]
            when = f"in {len(large):,} of {counted(account.iterations, 'step')}"
            if len(large) >= 0.9 * account.iterations:
                when = "a step"
            summary = (
                f"{run.which(job)}{_SUBJECTS[category]} takes {phrases.percent(share)} of the time, "
                f"{duration(median(large))} {when}{self._reason() if category == 'compile' else ''}."
            )
            kind, record = _KINDS[category], example.record
            span = _span(job, example, category)
            yield Finding(
                kind, summary, _ADVICE[kind], record.trace_id, None, span, record.number, min(1, share)
            )

    def _reason(self) -> str:
        for (function, reason), _ in self._recompiles.most_common(1):
            return (
                f": {function} was compiled again because {reason.strip().splitlines()[0][:200].rstrip('.')}"
            )
        return ""


def _span(job: Job, step: Step, category: str) -> str | None:
    times = ((ms, job.places[at]) for one in step.iterations.values() for at, ms in one.times.items())
    name = max((ms, place.phase.name) for ms, place in times if place.category == category)[1]
    return None if name == BETWEEN_STEPS else name


def _describe(budget: Budget, account: _Account) -> str:
    rates = [f"{phrases.number(budget.steps_per_second)} steps"]
    rates += [f"{phrases.number(rate)} {name}" for name, rate in (budget.rates or {}).items()]
    warm_up = f", after {duration(budget.warm_up_ms)} of warm-up" if budget.warm_up_ms else ""
    subject = "An iteration" if account.sees_gaps else "A step, without the time before it,"
    return (
        f"{subject} takes {duration(budget.iteration_ms)} (the median of {budget.iterations:,}{warm_up}): "
        f"{phrases.listed(rates)} a second."
    )
