"""Time and memory of `otel-gpu report` and `otel-gpu show` on a million spans, and on a tenth of that.

    python -m benchmarks.reading [--spans N]

It needs 1 GB of temporary disk space, and exits with status 1 if a target is missed or a result is wrong.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

MAX_SECONDS = 20
MAX_MEGABYTES = 400
MAX_SCALING = 15  # how many times the CPU time ten times the spans may take

RANKS = 8
SLOW_RANK = 5
BATCH = 512
# Name, position of the parent, start and duration in milliseconds.
STEP = [
    ("step", None, 0, 100),
    ("dataloader", 0, 0, 4),
    ("forward", 0, 34, 20),
    *((f"forward layers.{i}", 2, 34 + 5 * i, 5) for i in range(4)),
    ("backward", 0, 54, 44),
    ("gradient_wait", 7, 66, 32),
    ("optimizer.step", 0, 98, 2),
]
SLOW_STEP = {"dataloader": 30, "backward": -30, "gradient_wait": -30}


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float
    output: str


def attributes(values: dict[str, Any]) -> str:
    forms = {int: '"intValue":"{}"', float: '"doubleValue":{}', str: '"stringValue":"{}"'}
    pairs = (f'{{"key":"{key}","value":{{{forms[type(v)].format(v)}}}}}' for key, v in values.items())
    return f'"attributes":[{",".join(pairs)}]'


def span(name: str, trace: int, own: int, parent: int, start_ms: int, ms: float, more: dict[str, Any]) -> str:
    start = 1_700_000_000 * 10**9 + start_ms * 10**6
    measured = {"gpu.elapsed_ms": ms, "gpu.queue_ms": 0.01, "gpu.device": "cuda:0"}
    measured |= {f"gpu.memory.{kind}_bytes": 2**30 for kind in ("peak", "start", "end", "reserved")}
    return (
        f'{{"traceId":"{trace * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}","spanId":"{own:016x}",'
        f'"parentSpanId":"{f"{parent:016x}" if parent else ""}","name":"{name}","kind":1,'
        f'"startTimeUnixNano":"{start}","endTimeUnixNano":"{start + int(ms * 1e6)}",'
        f'{attributes(measured | more)},"status":{{}}}}'
    )


def rank_spans(rank: int, count: int) -> Iterator[str]:
    rng = random.Random(rank)
    identity = {"distributed.rank": rank, "distributed.local_rank": rank, "distributed.world_size": RANKS}
    for step in range(count // len(STEP)):
        root = 1 + step * RANKS * len(STEP)
        first = root + rank * len(STEP)
        for position, (name, above, start, ms) in enumerate(STEP):
            ms += SLOW_STEP.get(name, 0) * (rank == SLOW_RANK)
            parent, more = (root if rank else 0), {"training.step": step, "training.run_id": "benchmark"}
            if above is not None:
                parent, more = first + above, {}
            when = step * 102 + start
            yield span(name, step + 1, first + position, parent, when, ms + rng.random(), identity | more)


def resource(pid: int) -> str:
    """The start of a `resourceSpans` entry, up to its spans."""
    values = attributes({"service.name": "benchmark", "host.name": "node", "process.pid": pid})
    return f'{{"resource":{{{values}}},"scopeSpans":[{{"scope":{{"name":"otel_gpu"}},"spans":['


def write_lines(path: Path, pid: int, spans: Iterator[str]) -> None:
    with path.open("w") as file:
        while batch := list(islice(spans, BATCH)):
            file.write(f'{{"resourceSpans":[{resource(pid)}{",".join(batch)}]}}]}}]}}\n')


def training_folder(folder: Path, count: int) -> None:
    for rank in range(RANKS):
        write_lines(folder / f"{rank}.jsonl", rank, rank_spans(rank, count // RANKS))


def training_document(folder: Path, count: int) -> None:
    """One line, shaped like an answer of Jaeger's v3 API."""
    with (folder / "answer.json").open("w") as file:
        file.write('{"result":{"resourceSpans":[')
        for rank in range(RANKS):
            file.write("," * bool(rank) + resource(rank))
            file.writelines("," * bool(i) + one for i, one in enumerate(rank_spans(rank, count // RANKS)))
            file.write("]}]}")
        file.write("]}}")


def serving_folder(folder: Path, count: int) -> None:
    """One process and one name, with a trace for every span."""
    rng = random.Random(0)
    requests = (span("generate", i, i, 0, 10 * i, 5 + rng.random(), {}) for i in range(1, count + 1))
    write_lines(folder / "0.jsonl", 0, requests)


def run(*words: str | Path) -> Usage:
    started = time.perf_counter()
    command = [sys.executable, "-m", "otel_gpu", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"otel-gpu {words[0]} exited with status {process.returncode}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6, output)


def measure(write: Callable[[Path, int], None], count: int) -> tuple[float, dict[str, Usage]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "traces")
        folder.mkdir()
        write(folder, count)
        megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
        report = run("report", folder, "--json", "--html", Path(scratch, "report.html"))
        show = run("show", folder, "--slowest")
    result = json.loads(report.output)
    found = (
        sum(row["count"] for row in result["spans"]),
        [(s["rank"], s["span"]) for s in result["stragglers"]],
    )
    expected = count, [] if write is serving_folder else [(SLOW_RANK, "dataloader")]
    if found != expected:
        raise SystemExit(f"{write.__name__}: the report has {found}, not {expected}")
    return megabytes, {"report": report, "show": show}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, default=1_000_000, help="a multiple of 800, from 8,000 up")
    count = parser.parse_args().spans
    if count < 8000 or count % 800:
        parser.error("--spans must be a multiple of 800, from 8,000 up")
    print(f"| Input ({count:,} spans) | Command | Wall | CPU | Peak memory | CPU for a tenth |")
    print("|---|---|---|---|---|---|")
    missed = False
    for write in (training_folder, training_document, serving_folder):
        _, tenth = measure(write, count // 10)
        megabytes, whole = measure(write, count)
        for command, usage in whole.items():
            miss = (
                usage.wall_s > MAX_SECONDS
                or usage.megabytes > MAX_MEGABYTES
                or usage.cpu_s > MAX_SCALING * tenth[command].cpu_s
            )
            missed |= miss
            layout = write.__name__.replace("_", " ")
            print(
                f"| {layout}, {megabytes:,.0f} MB | `{command}` | {usage.wall_s:.1f} s "
                f"| {usage.cpu_s:.1f} s | {usage.megabytes:.0f} MB | {tenth[command].cpu_s:.1f} s |"
                + " missed a target"
                * miss,
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
