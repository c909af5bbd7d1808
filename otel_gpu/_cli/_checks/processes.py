"""Runs the checks in new processes: some need a library that has not started, and any can crash or hang."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from otel_gpu._analysis import report
from otel_gpu._analysis.readers.sources import Query
from otel_gpu._cli._checks.results import Outcome, compared
from otel_gpu._config import settings

#: Seconds after which a process counts as hung. A healthy one takes ten or twenty.
TIMEOUT = 180.0
_GRACE = 10.0
# The user's settings could switch a figure off, or send the checks' spans to their backend.
_DROPPED = (
    "OTEL_",
    "TRACEPARENT",
    "TORCHELASTIC_",
    "SLURM_",
    "OMPI_",
    "PMI_",
    "RANK",
    "LOCAL_",
    "WORLD_SIZE",
)


def _run(part: str, folder: Path, each: Sequence[Mapping[str, str]]) -> str | None:
    """Runs a process for each set of variables, all at once. Says what went wrong, if anything did."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
    command = [sys.executable, "-m", __package__, part, str(folder)]
    deadline, processes = time.monotonic() + TIMEOUT, []
    with (log := folder / f"{part}.log").open("w") as output:
        try:
            for variables in each:
                processes.append(
                    subprocess.Popen(command, env={**environment, **variables}, stdout=output, stderr=output)
                )
            while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
                if time.monotonic() > deadline:
                    return f"its process had not ended after {TIMEOUT:.0f} s"
                time.sleep(0.05)
        finally:
            for process in processes:
                process.terminate()  # as torchrun does, so that a rank says where it stands
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE)
                process.kill()
                process.wait()
    if status := next(filter(None, statuses), None):
        lines = log.read_text(errors="replace").strip().splitlines()
        errors = [line for line in lines if "Error" in line] or lines or ["it said nothing"]
        return f"its process ended with status {status}: {errors[-1].strip()}"
    return None


def on_one_card(part: str, folder: Path, variables: Mapping[str, str]) -> tuple[dict[str, Any], str | None]:
    """What the process found, by name, and why that is not all."""
    trouble, file = _run(part, folder, [variables]), folder / f"{part}.jsonl"
    return dict(map(json.loads, file.read_text().splitlines() if file.exists() else ())), trouble


def straggler(ranks: int, backend: str, folder: Path, job: str = "ddp") -> Outcome:
    """With the job `hang`, the last rank never comes, and NCCL's watchdog ends the others."""
    (folder := folder / job).mkdir(exist_ok=True)
    shared = {
        settings.TRACE_DIR.name: str(traces := folder / "traces"),
        "OTEL_TRACES_EXPORTER": "none",
        "OTEL_METRICS_EXPORTER": "none",
        "WORLD_SIZE": str(ranks),
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "dump_"),
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
    }
    each = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    trouble = _run(f"{backend}-{job}", folder, each)
    if trouble and not (job == "hang" and any(traces.glob("*.jsonl"))):
        return Outcome("fail", reason=trouble)
    kind, fault = ("hang", "stuck") if job == "hang" else ("straggler", "slowed")
    findings = report.build(Query([str(traces)]), lambda warning: None).findings
    named = sorted({rank for found in findings if found.kind == kind for rank in found.ranks or ()})
    return compared(
        named == [ranks - 1],
        f"rank {', '.join(map(str, named))} named" if named else "no rank named",
        f"rank {ranks - 1} of {ranks} {fault}, over {backend.upper()}",
        "the report must name that rank alone",
    )
