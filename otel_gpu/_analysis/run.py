"""The interface of an analysis, and what several of them need to know about a run."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

from otel_gpu._analysis.model import Span
from otel_gpu._analysis.results import Finding, Result
from otel_gpu._analysis.runs import attempts
from otel_gpu._analysis.runs.attempts import Attempt
from otel_gpu._analysis.runs.lives import Lives
from otel_gpu._analysis.store import Role, Store
from otel_gpu._analysis.summary import Row, Summary
from otel_gpu._analysis.training import jobs
from otel_gpu._analysis.training.jobs import Job
from otel_gpu._analysis.training.losses import Losses


class Run:
    """Ask for its properties only once all spans are in."""

    def __init__(self) -> None:
        self.store = Store()
        self.lives = Lives()
        self._summary = Summary()
        #: Those of the analyses that have finished, so that a later one need not explain the same time again.
        self.findings: list[Finding] = []

    def add(self, span: Span) -> None:
        self.store.add(span)
        self._summary.add(span)

    @cached_property
    def rows(self) -> list[Row]:
        return self._summary.rows()

    @cached_property
    def jobs(self) -> list[Job]:
        return jobs.find(self.store.processes.values())

    @cached_property
    def attempts(self) -> list[Attempt]:
        return attempts.find(self.lives.all(self.store), self.jobs, self.lives.now)

    @property
    def main_job(self) -> Job | None:
        """The longest of the last attempt that has any, which the sections describe."""
        last = next((attempt.jobs for attempt in reversed(self.attempts) if attempt.jobs), self.jobs)
        return max(last, key=lambda job: job.ms, default=None)

    @cached_property
    def losses(self) -> dict[Job, Losses]:
        return {job: Losses(job) for job in self.jobs}

    def unless_all(self, ranks: Collection[int | None]) -> list[int] | None:
        """These ranks as a finding's culprits, which there are none of if all ranks are alike."""
        some = {rank for rank in ranks if rank is not None}
        everyone = {rank for rank, _ in self.store.processes if rank is not None}
        size = max((records.world_size for records in self.store.processes.values()), default=0)
        return sorted(some) if some and (everyone - some or len(some) < size) else None

    def step_of(self, span: Span) -> int | None:
        """The number of the step in whose trace it is."""
        trace = span.trace_id.encode()
        for record in self.store.processes.get((span.rank, span.process), ()):
            if record.trace == trace and self.store.labels[record.label].role == Role.STEP:
                return record.number
        return None

    def which(self, part: Job | Attempt) -> str:
        """The start of a sentence about one job or attempt, which names it if there are others."""
        for number, attempt in enumerate(self.attempts, 1) if self.attempts[1:] else ():
            if part is attempt or part in attempt.jobs:
                return f"In attempt {number} of {len(self.attempts)}: "
        return f"In run {part.run_id}: " if isinstance(part, Job) and part.run_id and self.jobs[1:] else ""


class Analysis:
    """Is fed every call's span, in no order, and then gives its result. `report.ANALYSES` lists them."""

    def wants(self, attributes: Collection[str]) -> bool:
        """Whether `add` is to be given the spans that have attributes of these names."""
        return True

    def add(self, span: Span) -> None:
        """Runs a million times for a large run, so keep little."""

    def add_status(self, span: Span) -> None:
        """Takes the spans that are no calls: a process's records, stalls, stops and hardware errors."""

    def finish(self, run: Run) -> Result:
        raise NotImplementedError
