"""Sums the wall time of a job by place, without its warm-up."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator

from otel_gpu._analysis.training import clues
from otel_gpu._analysis.training.jobs import MIN_STEPS, Job
from otel_gpu._analysis.training.losses import Losses
from otel_gpu._analysis.training.sweep import Iteration

MIN_ITERATIONS = MIN_STEPS - 2


class Account:
    """The wall time of one job."""

    def __init__(self, job: Job, losses: Losses) -> None:
        self.wall_ms = self.warm_up_ms = self.core_wait_ms = 0.0
        #: The categories that have got a finding.
        self.explained: list[str] = []
        #: A change of pace that is no loss.
        self.notes: list[str] = []
        #: By place, as the mean over the ranks.
        self.times: dict[int, float] = defaultdict(float)
        #: By the steps' name: their numbers and iteration times.
        self.loops: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
        self.positions: dict[str, array[int]] = defaultdict(lambda: array("q"))
        whole = sum(step.whole for step, _ in zip(job.steps(), range(1000), strict=False))
        #: Sampling can leave too few steps that follow each other. The time between steps is unknown then.
        self.sees_gaps = whole >= MIN_STEPS or (whole and not job.sampled)
        for step in job.steps():
            ranks = [rank for rank in step.iterations if rank in job.detailed]
            if step.warm_up or (step.position == 0 and self.sees_gaps):
                self.warm_up_ms += step.ms
            elif ranks and (step.whole or not self.sees_gaps):
                self.wall_ms += (step_ms := step.ms)
                self.loops[step.name][0].append(step.record.number)
                self.loops[step.name][1].append(step_ms)
                self.positions[step.name].append(step.position)
                for rank in ranks:
                    self.core_wait_ms += step.iterations[rank].core_wait_ms / len(ranks)
                    for place, ms in step.iterations[rank].times.items():
                        self.times[place] += ms / len(ranks)
        self.counted = [position for each in self.positions.values() for position in each]
        self.main_loop = max(self.loops, key=lambda name: sum(self.loops[name][1]), default="")
        blamed = {one.function for one in losses.culprits if one.costly}
        #: A part of the time between steps can be the GPU's, on work that is in no span of the step's stream.
        self.function, self.synchronize, self.on_gpu = clues.between_steps(self.some_iterations(job), blamed)

    def some_iterations(self, job: Job) -> Iterator[Iteration]:
        return job.iterations(clues.spread(sorted(job.detailed), 4), clues.spread(self.counted, 2000))
