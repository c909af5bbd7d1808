"""`otel-gpu doctor`: the settings in force, what torch sees, and whether a span arrives."""

from __future__ import annotations

import argparse
import difflib
import logging
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from otel_gpu._config import secrets, settings, standard
from otel_gpu._config.variables import Variable
from otel_gpu._core import ranks
from otel_gpu._cuda import native
from otel_gpu._instrumentation import table
from otel_gpu._instrumentation.base import CAPTURE
from otel_gpu._instrumentation.hardware import watch
from otel_gpu._instrumentation.runtime import sigterm
from otel_gpu._util.log import logger
from otel_gpu._util.text import plain
from otel_gpu._util.text import table as columns
from otel_gpu._version import __version__

_UNSET_MEANS = {"OTEL_GPU_RANKS": "all", "OTEL_GPU_DURATION_BUCKETS": "50 µs to 7 min"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none: run it in the environment of the program."""


def run(args: argparse.Namespace) -> int:
    logger.addHandler(warnings := BufferingHandler(sys.maxsize))  # whatever `configure()` would warn of
    warnings.setLevel(logging.WARNING)
    variables = [each for each in standard.VARIABLES.values() if each.text() or each is standard.SAMPLER]
    _section("Settings", map(_row, variables + settings.VARIABLES))
    problems = list(_misspelled())
    _section("Environment", _environment(problems))
    _section("Instrumentations, and what turns each on", _instrumentations())
    with standard.tidied():
        _section("Export", _export(problems))
    problems[:0] = (record.getMessage().removeprefix("otel_gpu: ") for record in warnings.buffer)
    print(
        "Problems" if problems else "No problems found.",
        *(f"  - {plain(each)}" for each in problems),
        sep="\n",
    )
    return int(bool(problems))


def _section(title: str, rows: Iterable[tuple[str, ...]]) -> None:
    print(title, *(f"  {line}" for line in columns(list(rows), left=range(3))), "", sep="\n", flush=True)


def _row(variable: Variable[Any]) -> tuple[str, ...]:
    name, text, value = variable.name, variable.text(), variable.read()
    if variable.problem() or not text:
        default = _UNSET_MEANS.get(name) or ("unset" if value is None else str(value).lower())
        return name, default, "default (the environment's is invalid)" if text else "default"
    if (shown := secrets.public(name, text)) is None:
        shown = re.sub(r"=[^,]*", "=***", text) if name.endswith("HEADERS") else "***"
    elif shown != text:
        shown += " (secrets hidden)"
    return name, shown, "environment"


def _misspelled() -> Iterator[str]:
    known = [variable.name.removeprefix("OTEL_GPU_") for variable in settings.VARIABLES]
    for name in os.environ:
        if name.startswith("OTEL_GPU_") and (ending := name.removeprefix("OTEL_GPU_")) not in known:
            for meant in difflib.get_close_matches(ending, known, n=1, cutoff=0.8):
                yield f"{name} is no setting, and is ignored. Did you mean OTEL_GPU_{meant}?"


def _instrumentations() -> Iterator[tuple[str, ...]]:
    off = table.disabled()
    for each in table.TABLE:
        if each.name in off:
            yield each.name, f"off, by {off[each.name]}", ""
        elif each.name == "sigterm" and (obstacle := sigterm.obstacle()):
            yield each.name, f"off: {obstacle}", ""
        else:
            entries = [
                entry.removesuffix("()").removeprefix("otel-gpu ")
                for entry in each.entries
                if entry != CAPTURE
            ]
            yield each.name, ", ".join(entries), each.summary


def _environment(problems: list[str]) -> Iterator[tuple[str, ...]]:
    sdk = version("opentelemetry-sdk")
    yield "otel_gpu", f"{__version__}, on Python {platform.python_version()} with OpenTelemetry SDK {sdk}"
    if (rank := ranks.current()) is not None:
        yield "rank", f"{rank.rank} of {rank.world_size or 'an unknown number'}"
    try:
        import torch

        cuda = torch.version.cuda
        yield "torch", f"{torch.__version__}, " + (f"built for CUDA {cuda}" if cuda else "built without CUDA")
        if cuda is None or not torch.cuda.is_available():
            yield "CUDA", "no device, so spans will have no GPU time or memory"
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            device = torch.cuda.get_device_properties(index)
            yield f"cuda:{index}", f"{device.name}, {device.total_memory / 2**30:.0f} GiB"
        yield "native", native.status()[1]
    except Exception as error:
        problems.append(f"torch does not work here: {error}")
    yield "NVML", watch.status()


def _export(problems: list[str]) -> Iterator[tuple[str, ...]]:
    from otel_gpu._export import diagnosis, meters, otlp, pipeline, transports

    if settings.SDK_DISABLED.read():
        problems.append("OTEL_SDK_DISABLED switches all tracing off. Unset it to get spans.")
        yield "traces", "off"
        return
    if "traceidratio" in standard.SAMPLER.read():
        standard.SAMPLER_RATIO.read()
    pipeline.trace_folder()  # warns of a limit with no folder
    names, folder = pipeline.exporter_names(), settings.TRACE_DIR.read()
    for name in names:
        if name in ("otlp", pipeline.DEFAULT):
            to = otlp.destination("traces")
            if name == pipeline.DEFAULT and not transports.listens(to):
                folder = str(settings.default_trace_dir())
                yield "traces", f"{to}: nothing listens, so they are kept in a folder"
                continue
            trouble = diagnosis.trouble_sending(diagnosis.test_span(), to)
            problems += [trouble] if trouble else []
            yield "traces", f"{to}: a test span {'did not arrive' if trouble else 'was accepted'}"
        else:
            yield "traces", f"{name}: not tested"
    if folder is not None:
        try:
            existing = next(path for path in (Path(folder), *Path(folder).parents) if path.exists())
            tempfile.TemporaryFile(dir=existing).close()
            yield "traces", f"{folder}: writable"
        except OSError as error:
            fix = "Correct" if settings.TRACE_DIR.text() else "Set"
            problems.append(f"{folder} can't be written ({error.strerror}). {fix} {settings.TRACE_DIR.name}.")
            yield "traces", f"{folder}: not writable"
    elif not names:
        yield "traces", "off"
    metrics = [
        str(otlp.destination("metrics")) if name == "otlp" else name for name in meters.exporter_names()
    ]
    yield "metrics", f"{', '.join(metrics)}: not tested" if metrics else "off"
