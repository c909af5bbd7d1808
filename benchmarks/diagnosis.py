"""How often `otel-gpu report` names a planted fault rightly, and how often it troubles a healthy job.

    python -m benchmarks.diagnosis [--seed N] [--runs N] [--keep FOLDER]
    python -m benchmarks.diagnosis --rescore FOLDER

Each run is `benchmarks/planted.py` in real processes, on gloo or the simulated NCCL. It exits with status 1 if a
target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from otel_gpu._analysis import report
from otel_gpu._analysis.readers import sources
from tests import cudasim

ROOT = Path(__file__).parents[1]
MIN_COST = 0.10
MIN_RIGHT = 0.95
MAX_FALSE_ALARMS = 0.02
HEALTHY = 0.4  # of the runs
#: With their sizes. A grid needs the simulator's links.
LAYOUTS = {
    "single": [1],
    "ddp": [2, 3, 4],
    "fsdp2": [2, 4],
    "tp": [2, 4],
    "pipeline": [4, 6],
    "delayed": [2, 3],
}
LAYOUTS["grid"] = [4]
SEVERAL = [name for name in LAYOUTS if name != "single"]
#: For each fault: its row, its finding, whether one rank has it, and where it can be planted.
FAULTS = [
    ("slow_gpu", "One rank is slow", "straggler", True, SEVERAL),
    ("slow_gpu", "One rank is slow", "straggler", True, SEVERAL),
    ("loader", "One rank is slow", "straggler", True, ["ddp", "fsdp2", "tp", "grid"]),
    ("user_code", "One rank is slow", "straggler", True, ["ddp", "fsdp2", "delayed", "grid"]),
    ("evaluation", "One rank is slow", "straggler", True, ["ddp", "grid"]),
    ("checkpoint", "One rank is slow", "checkpoint", True, ["ddp", "fsdp2", "tp"]),
    ("late", "One rank turns slow", "straggler", True, SEVERAL),
    ("heavy_stage", "A heavy stage", "stage_imbalance", False, ["pipeline"]),
    ("lengths", "Uneven work", "uneven_work", False, ["ddp", "fsdp2"]),
    ("moving", "Uneven work", "uneven_work", False, ["ddp", "fsdp2", "tp", "grid"]),
    ("slowdown", "All ranks turn slow", "slowdown", False, list(LAYOUTS)),
    ("gradual", "All ranks turn slow", "slowdown", False, list(LAYOUTS)),
    ("transfers", "Transfers", "communication_bound", False, ["grid"]),
    ("loader", "All ranks alike", "input_bound", False, ["single", "ddp", "fsdp2", "tp"]),
    ("between", "All ranks alike", "untraced_time", False, ["single", "ddp", "fsdp2", "tp"]),
    ("checkpoint", "All ranks alike", "checkpoint", False, ["single", "ddp", "pipeline"]),
]
ON_THE_HOST = ("loader", "user_code", "evaluation", "checkpoint", "between")


def draw(seed: int) -> dict:
    rng = random.Random(seed)
    fault, title, kind, one_rank, layouts = (None, "Healthy", None, False, list(LAYOUTS))
    if rng.random() >= HEALTHY:
        fault, title, kind, one_rank, layouts = rng.choice(FAULTS)
    layout = rng.choice(layouts)
    size, step_ms = rng.choice(LAYOUTS[layout]), rng.uniform(150, 300)
    backend = "nccl" if layout == "grid" or rng.random() < 0.5 else "gloo"
    cost = rng.uniform(0.4, 0.7) if fault == "transfers" else 0.12 * 5 ** rng.random()
    stages, chunks = (size // 2, rng.randint(3, 4)) if layout == "pipeline" else (1, 1)
    ranks = [rng.randrange(size)] * one_rank
    if fault == "heavy_stage":  # balancing it saves less than removing the work would
        ranks, cost = [2 * (stage := rng.randrange(stages)), 2 * stage + 1], rng.uniform(0.35, 0.6)
    # The forward pass that is queued hides a part of the host's delay.
    hidden_ms = step_ms / 3 * (backend == "nccl" and fault == "user_code")
    return {
        "seed": seed,
        "title": title,
        "kind": kind,
        "fault": fault,
        "ranks": ranks,
        "backend": backend,
        "layout": layout,
        "size": size,
        "stages": stages,
        "chunks": chunks,
        "steps": rng.randint(20, 30),
        "step_ms": step_ms,
        "extra_ms": step_ms * (chunks + stages - 1) / chunks * cost / (1 - cost) + hidden_ms,
        "noise": rng.choice([0.005, 0.02, 0.05]),
        "reads_loss": fault in ON_THE_HOST or rng.random() < 0.5,
    }


def record(folder: Path, seed: int, runs: int) -> None:
    folder.mkdir(parents=True)
    jobs = []
    for number in range(runs):
        case = draw(seed * 1_000_003 + number)
        (folder / f"{number}.json").write_text(json.dumps(case))
        jobs.append(f"{case['size']} {ROOT / 'benchmarks/planted.py'} {number}.json")
    settings = {
        "CUDASIM_DEVICES": "6",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    command = [sys.executable, ROOT / "tests/analysis/scripts/launcher.py", folder, *jobs]
    subprocess.run(command, cwd=folder, env=environment | cudasim.environment() | settings, check=True)


def score(folder: Path) -> bool:
    runs, right, errors = Counter[str](), Counter[str](), []
    for path in sorted(folder.glob("*.json"), key=lambda path: int(path.stem)):
        case, traces = json.loads(path.read_text()), folder / path.stem / "traces"
        if (folder / path.stem / "failed").exists():
            sys.exit(f"run {path.stem} failed: see {folder / path.stem / 'output'}")
        cost = float(path.with_suffix(".cost").read_text()) if case["fault"] else 0
        findings = report.build(sources.Query([str(traces)]), print).findings
        found = [(one.kind, one.ranks or []) for one in findings]
        expected = [(case["kind"], case["ranks"])] * bool(case["fault"])
        titles = [case["title"], "All faults"][: 1 + len(expected)]
        if expected and cost < MIN_COST:
            titles, expected = ["Cost under 10%, so no finding is right too"], found and expected
        runs.update(titles)
        right.update(titles * (found == expected))
        if found != expected:
            print(f"run {path.stem}, cost {cost:.0%}: {case}", *(one.summary for one in findings), sep="\n  ")
        elif found and cost >= MIN_COST:
            errors.append(abs((findings[0].share or 0) - cost))
    print("| Runs | Count | Exactly the right findings |\n|---|---|---|")
    for title in sorted(
        runs, key=lambda title: (title[:4] in ("Heal", "Cost"), title == "All faults", title)
    ):
        print(f"| {title} | {runs[title]} | {right[title]} ({right[title] / runs[title]:.0%}) |")
    if errors:
        print(
            f"Shares are off by {100 * median(errors):.1f} points at the median, and {100 * max(errors):.1f} at most."
        )
    alarms = runs["Healthy"] - right["Healthy"]
    return (
        right["All faults"] >= MIN_RIGHT * runs["All faults"] and alarms <= MAX_FALSE_ALARMS * runs["Healthy"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    parser.add_argument("--rescore", type=Path, help="a folder that --keep left")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.rescore or args.keep or Path(scratch, "runs")).resolve()
        if not args.rescore:
            record(folder, args.seed, args.runs)
        return int(not score(folder))


if __name__ == "__main__":
    sys.exit(main())
