"""How often `otel-gpu report` names a planted fault rightly, and how often it troubles a healthy job.

    python -m benchmarks.diagnosis [--jobs N] [--seed N] [--max-ranks N]

The traces are synthetic: `benchmarks/synthetic.py` draws them. It exits with status 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from benchmarks.synthetic import Fault, Job, Shape
from otel_gpu._analysis.report import analyse

MIN_COST = 0.15
MIN_RIGHT = 0.95
MAX_FALSE_ALARMS = 0.01

SIZES = {
    1: 8,
    2: 14,
    3: 8,
    4: 20,
    8: 22,
    16: 14,
    32: 7,
    64: 4,
    128: 1.5,
    256: 0.8,
    1024: 0.7,
}  # with their odds
ON_SOME_RANKS = {
    **dict.fromkeys(
        ("loader", "forward", "backward", "optimizer", "slow_gpu", "log", "between"), "straggler"
    ),
    "throttle": "throttled",
    "checkpoint": "checkpoint",
    "gc": "gc_pause",
    "compile": "recompile",
}
ON_ALL_RANKS = {"loader": "input_bound", "between": "untraced_time", "checkpoint": "checkpoint"}
ON_ALL_RANKS |= {"gc": "gc_pause", "compile": "recompile"}
STOPS = {"stuck": "hang", "skip": "hang", "kill": "silent_rank"}
Verdicts = set[tuple[str, int | None]]  # kinds, each with one culprit or none


class Case(NamedTuple):
    title: str
    shape: Shape
    faults: tuple[Fault, ...] = ()
    expected: Verdicts = frozenset()


def draw_shape(rng: random.Random, max_ranks: int) -> Shape:
    sizes = [size for size in SIZES if size <= max_ranks]
    (size,) = rng.choices(sizes, [SIZES[size] for size in sizes])
    tp = rng.choice([n for n in (1, 1, 2, 3, 4, 8) if size % n == 0])
    pp = rng.choice([n for n in (1, 1, 1, 2, 3, 4) if size // tp % n == 0])
    return Shape(
        dp=size // tp // pp,
        tp=tp,
        pp=pp,
        fsdp=rng.random() < 0.3,
        nccl=rng.random() < 0.6,
        reads_loss=rng.random() < 0.7,
        folded=rng.random() < 0.2,
        layers=rng.randint(1, 4 if size <= 64 else 2),
        microbatches=rng.randint(2, 4 if size <= 64 else 2) if pp > 1 else 1,
        steps=rng.randint(16, 60 if size <= 16 else 20),
        compute_ms=10 ** rng.uniform(1.5, 3.3),
        noise=rng.choice([0.005, 0.02, 0.05, 0.1]),
        spread=rng.choice([0, 0.01, 0.03]),
        pauses=rng.choice([0, 0.005, 0.03]),
        seed=rng.getrandbits(32),
    )


def draw_delay(rng: random.Random, shape: Shape, kind: str, ranks: frozenset[int] | None) -> Fault:
    """All the time, for a while, or now and then."""
    start, period = rng.randrange(2, shape.steps // 2), rng.randint(2, 4)
    patterns = [
        None,
        range(start, start + shape.steps // 3),
        range(rng.randrange(period) + 2, shape.steps, period),
    ]
    steps = patterns[2] if kind in ("checkpoint", "gc", "compile") else rng.choice([None, *patterns])
    ms = shape.compute_ms * 10 ** rng.uniform(-0.7, 0.4) * (shape.steps / len(steps) if steps else 1)
    return Fault(kind, ranks, ms, steps and frozenset(steps))


def draw_faulty(rng: random.Random, shape: Shape) -> Case:
    def one_rank(kind: str, taken: frozenset[int] = frozenset()) -> frozenset[int]:
        ranks = shape.dp * shape.tp if kind == "loader" else shape.size  # only a pipeline's first stage loads
        return frozenset(
            [rng.choice([rank for rank in range(ranks) if rank not in taken] or [shape.size - 1])]
        )

    titles = (
        ["All ranks alike"] * 2
        + ["One rank"] * 5 * (shape.size > 1)
        + ["Hang or crash"] * 2 * (shape.size > 2)
    )
    titles += ["Two ranks"] * 2 * (shape.size > 2) + ["One host"] * (shape.size >= 32)
    title = rng.choice(titles + ["Collections on any rank"] * (shape.size > 1))
    if title == "Hang or crash":
        kind = rng.choice(list(STOPS))
        fault = Fault(kind, one_rank(kind), steps=frozenset([rng.randrange(3, shape.steps - 1)]))
        return Case(title, shape, (fault,), {(STOPS[kind], *fault.ranks)})
    if title == "All ranks alike":
        kind = rng.choice([kind for kind in ON_ALL_RANKS if kind != "loader" or shape.pp == 1])
        return Case(title, shape, (draw_delay(rng, shape, kind, None),), {(ON_ALL_RANKS[kind], None)})
    if title == "Collections on any rank":
        return Case(
            title,
            shape,
            (Fault("gc", frozenset(), shape.compute_ms * rng.uniform(0.3, 2)),),
            {("gc_pause", None)},
        )
    faults = []
    for _ in range(2 if title == "Two ranks" else 1):
        kind = rng.choice(["slow_gpu", "throttle", "between"] if title == "One host" else list(ON_SOME_RANKS))
        ranks = one_rank(kind, faults[0].ranks if faults else frozenset())
        if title == "One host":
            ranks = frozenset(range(first := min(ranks) // 8 * 8, first + 8))
        faults.append(draw_delay(rng, shape, kind, ranks))
    return Case(
        title, shape, tuple(faults), {(ON_SOME_RANKS[f.kind], rank) for f in faults for rank in f.ranks}
    )


def costly(case: Case) -> bool:
    """Whether each fault by itself takes MIN_COST of the wall time, by running the job without it."""
    if case.title == "Hang or crash":
        return True
    healthy, faulty = (Job(case.shape, faults, traced=False).ms for faults in ((), case.faults))
    alone = (
        (Job(case.shape, (fault,), traced=False).ms for fault in case.faults) if case.faults[1:] else [faulty]
    )
    return all(ms - healthy >= MIN_COST * faulty for ms in alone)


def cases(count: int, seed: int, max_ranks: int) -> Iterator[Case]:
    """As many healthy jobs as faulty ones. In some of the healthy ones, a delay moves from rank to rank."""
    for number in range(count):
        rng = random.Random(seed * 1_000_003 + number)
        shape = draw_shape(rng, max_ranks)
        if number % 2:
            while not costly(case := draw_faulty(rng, shape)):
                shape = replace(shape, seed=rng.getrandbits(32))
            yield case
        elif shape.size > 1 and rng.random() < 0.2:
            yield Case(
                "Healthy", shape, (Fault("forward", frozenset(), shape.compute_ms * rng.uniform(0.1, 1)),)
            )
        else:
            yield Case("Healthy", shape)


def verdicts(shape: Shape, faults: tuple[Fault, ...] = ()) -> Verdicts:
    spans = Job(shape, faults, recorded=True).spans
    random.Random(0).shuffle(spans)
    return {(one.kind, rank) for one in analyse(spans)[0].findings for rank in one.ranks or [None]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--max-ranks", type=int, default=1024)
    args = parser.parse_args()
    jobs: Counter[str] = Counter()
    right: Counter[str] = Counter()
    for number, case in enumerate(cases(args.jobs, args.seed, args.max_ranks)):
        found = verdicts(case.shape, case.faults)
        healthy = case.title == "Healthy"
        large = "Of all these, on 128 to 1,024 ranks" if case.shape.size >= 128 else None
        for title in filter(None, (case.title, None if healthy else "All faults", large)):
            jobs[title] += 1
            right[title] += found == case.expected
        if found != case.expected:
            faults = [
                (f.kind, f.ranks and sorted(f.ranks), round(f.ms), f.steps and len(f.steps))
                for f in case.faults
            ]
            print(
                f"job {number}: {case.shape} with {faults} gave {sorted(found, key=str)[:8]}", file=sys.stderr
            )
    print("| Synthetic jobs | Count | Exactly the right findings |\n|---|---|---|")
    for title in sorted(
        jobs, key=lambda title: (title.startswith("Of"), title == "Healthy", title == "All faults", title)
    ):
        print(f"| {title} | {jobs[title]} | {right[title] / jobs[title]:.1%} |")
    missed = right["All faults"] < MIN_RIGHT * jobs["All faults"]
    return int(missed or jobs["Healthy"] - right["Healthy"] > MAX_FALSE_ALARMS * jobs["Healthy"])


if __name__ == "__main__":
    sys.exit(main())
