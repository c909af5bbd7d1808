"""`otel-gpu verify`: checks the library's figures against independent readings, on this machine's GPUs."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

from otel_gpu._cli import CommandError
from otel_gpu._cli._checks import processes
from otel_gpu._cli._checks.results import SIMULATED, Outcome, skipped
from otel_gpu._config import settings
from otel_gpu._util.text import plain
from otel_gpu._version import __version__

#: In the order in which they are shown, each with the process or the job that runs it.
CHECKS = {
    "gpu_time": "first",
    "kernel_time": "first",
    "no_waiting": "first",
    "timeline": "first",
    "idle_busy": "first",
    "idle_starved": "first",
    "nested_peaks_python": "last",
    "nested_peaks_native": "first",
    "own_counters_python": "last",
    "own_counters_native": "first",
    "graph_capture": "last",
    "no_other_context": "last",
    "nvml_card": "last",
    "straggler": "ddp",
    "straggler_fsdp2": "fsdp2",
    "hang": "hang",
    "span_cost": "first",
}
_MAX_RANKS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a record to attach to a bug report")


def run(args: argparse.Namespace) -> int:
    if os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("LOCAL_RANK", "0") != "0":
        return 0  # under torchrun, a host's first process checks all of its cards
    if sys.stderr.isatty():
        print("Checking, which takes about two minutes...", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="otel-gpu-verify-") as folder:
        machine, outcomes = _check(Path(folder))
    record = _record(machine, outcomes)
    print(json.dumps(record, indent=2) if args.json else "\n".join(_lines(record, outcomes)))
    return int(any(outcome.result == "fail" for outcome in outcomes.values()))


def _check(folder: Path) -> tuple[dict[str, Any], dict[str, Outcome]]:
    troubles = {}
    found, troubles["first"] = processes.on_one_card("first", folder, {})
    if (machine := found.get("machine")) is None:
        raise CommandError(plain(f"torch does not work here: {troubles['first']}"))
    if not (devices := machine["devices"]):
        return machine, dict.fromkeys(CHECKS, skipped("there is no GPU, so there is nothing to check"))
    more, troubles["last"] = processes.on_one_card("last", folder, {settings.NATIVE.name: "false"})
    found |= more
    for name in CHECKS:
        if CHECKS[name] in troubles:
            continue
        if len(devices) < 2:
            found[name] = skipped("it needs two GPUs")
        elif machine["nccl"] is None:
            found[name] = skipped("NCCL does not run here")
        else:
            found[name] = processes.straggler(min(len(devices), _MAX_RANKS), "nccl", folder, CHECKS[name])
    return machine, {
        name: Outcome(*found[name]) if name in found else Outcome("fail", reason=troubles[part])
        for name, part in CHECKS.items()
    }


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _record(machine: dict[str, Any], outcomes: dict[str, Outcome]) -> dict[str, Any]:
    versions = {
        "otel_gpu": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "opentelemetry": version("opentelemetry-sdk"),
    }
    return {
        "versions": _known(versions | {name: machine[name] for name in ("torch", "cuda", "nccl", "driver")}),
        "devices": machine["devices"],
        "simulated": SIMULATED in machine["devices"],
        "checks": [_known({"name": name} | outcome._asdict()) for name, outcome in outcomes.items()],
    }


def _lines(record: dict[str, Any], outcomes: dict[str, Outcome]) -> list[str]:
    labels = {"otel_gpu": "otel_gpu", "torch": "torch", "cuda": "CUDA", "driver": "driver"}
    versions = record["versions"]
    lines = [", ".join(f"{label} {versions[name]}" for name, label in labels.items() if name in versions)]
    if not record["devices"]:
        return [*lines, "torch sees no GPU here, so there is nothing to check."]
    lines.append(plain(", ".join(f"{count} × {name}" for name, count in Counter(record["devices"]).items())))
    if record["simulated"]:
        lines.append("This is the simulated CUDA runtime: the figures say nothing about a real GPU.")
    rows: list[tuple[str, str, str | None, str | None, str | None]]
    rows = [("Check", "Result", "otel_gpu", "Independent reading", None)]
    rows += [(name, *outcome) for name, outcome in outcomes.items()]
    name_width, ours_width = max(map(len, outcomes)), max(len(row[2] or "") for row in rows)
    lines.append("")
    for name, result, ours, reference, reason in rows:
        details = filter(None, (ours and f"{ours:{ours_width}}  {reference}", reason))
        lines.append(f"{name:{name_width}}  {result:7}  {plain(': '.join(details))}")
    counts = Counter(outcome.result for outcome in outcomes.values())
    return [*lines, "", f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped."]
