"""The `OTEL_GPU_*` settings, each declared once."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, TypeVar

from otel_gpu._config.variables import (
    BOOLEAN,
    COUNT,
    NAMES,
    PATH,
    SECONDS,
    SECONDS_OR_ZERO,
    TEXT,
    Type,
    Variable,
    checked,
    choice,
)
from otel_gpu._model.rank import Rank

T = TypeVar("T")

VARIABLES: list[Variable[Any]] = []


def parse_ranks(text: str) -> tuple[range, ...] | None:
    """`0,8-15` as ranges, or None for `all`."""
    if text.lower() == "all":
        return None
    ranges = []
    for part in text.rstrip(", ").split(","):
        first, dash, last = part.partition("-")
        ranges.append(range(int(first), int(last if dash else first) + 1))
    if not all(ranges):
        raise ValueError(text)
    return tuple(ranges)


_RANKS = Type("all, or ranks and ranges such as 0,8-15", parse_ranks)
_BYTES = checked("a whole number of bytes above 0", int, lambda count: count > 0)
_BOUNDS = checked(
    "up to 200 rising numbers of seconds, with commas",
    lambda text: tuple(float(part) for part in text.rstrip(", ").split(",")),
    lambda bounds: (
        len(bounds) <= 200
        and all(low < high for low, high in zip((0, *bounds), (*bounds, math.inf), strict=True))
    ),
)
# Two bounds per doubling, from 50 µs to 7 minutes.
_DEFAULT_BOUNDS = tuple(float(f"{50e-6 * 2 ** (n / 2):.3g}") for n in range(47))


def _declare(name: str, kind: Type[T], default: T) -> Variable[T]:
    variable = Variable("OTEL_GPU_" + name, kind, default)
    VARIABLES.append(variable)
    return variable


LEVEL = _declare("LEVEL", choice("info", "debug", "off"), "info")
DISABLE = _declare("DISABLE", NAMES, None)
MEMORY = _declare("MEMORY", choice("peak", "passive", "off"), "peak")
TIMELINE = _declare("TIMELINE", choice("auto", "always", "off"), "auto")
TRACE_DIR = _declare("TRACE_DIR", PATH, None)
TRACE_DIR_MAX_BYTES = _declare("TRACE_DIR_MAX_BYTES", _BYTES, None)
HARDWARE = _declare("HARDWARE", BOOLEAN, True)
NATIVE = _declare("NATIVE", BOOLEAN, True)
IDLE = _declare("IDLE", BOOLEAN, False)
LOG_SPANS = _declare("LOG_SPANS", BOOLEAN, False)
RANKS = _declare("RANKS", _RANKS, None)
RUN_ID = _declare("RUN_ID", TEXT, None)
TRAINING_LOG_EVERY = _declare("TRAINING_LOG_EVERY", COUNT, 100)
TRAINING_LOG_FILE = _declare("TRAINING_LOG_FILE", PATH, None)
TENSORBOARD_DIR = _declare("TENSORBOARD_DIR", PATH, None)
DURATION_BUCKETS = _declare("DURATION_BUCKETS", _BOUNDS, _DEFAULT_BOUNDS)
DEVICE_TIMEOUT = _declare("DEVICE_TIMEOUT", SECONDS, 600.0)
WARN_AFTER = _declare("WARN_AFTER", SECONDS, None)
EXIT_TIMEOUT = _declare("EXIT_TIMEOUT", SECONDS_OR_ZERO, 5.0)
SIGTERM = _declare("SIGTERM", BOOLEAN, True)
PROFILE_DIR = _declare("PROFILE_DIR", PATH, None)
PROFILE_TOKEN = _declare("PROFILE_TOKEN", TEXT, None)

SDK_DISABLED = Variable("OTEL_SDK_DISABLED", BOOLEAN, False)


def paths() -> dict[str, str]:
    """Those that are set, made absolute: another process may have another working directory."""
    return {each.name: each.read() for each in VARIABLES if each.type is PATH and each.text()}


def default_trace_dir() -> Path:
    """Where spans are kept while no exporter, endpoint or folder is set, and no Collector listens."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "otel-gpu" / "traces"


class Settings:
    """What spans need on every call, read from the environment at one moment."""

    def __init__(self) -> None:
        self.disabled = SDK_DISABLED.read()
        self.level = LEVEL.read()
        self.memory = MEMORY.read()
        self.idle = IDLE.read()
        self.timeline = TIMELINE.read()
        self.log_spans = LOG_SPANS.read()
        self.ranks = RANKS.read()
        self.device_timeout = DEVICE_TIMEOUT.read()
        self.warn_after = WARN_AFTER.read()
        self.exit_timeout = EXIT_TIMEOUT.read()
        for variable in VARIABLES:  # a mistake in the others is said now too, not hours later
            variable.read()

    def exports(self, rank: Rank | None) -> bool:
        """Whether that rank exports its ordinary spans."""
        return self.ranks is None or rank is None or any(rank.rank in listed for listed in self.ranks)
