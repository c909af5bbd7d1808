"""Counts the spans that were not delivered, and says so without flooding the log."""

from __future__ import annotations

from collections import Counter

from otel_gpu._util import threads
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import logger
from otel_gpu._util.text import plain

_GATHER = 30.0  # seconds from a loss to its warning, so that an outage gets one line
_QUIET = 600.0  # seconds between warnings

_REASONS = {
    "backlog": "spans ended faster than they could be processed",
    "queue_full": "the export queue was full",
    "export_failed": "export failed",
    "rejected": "the endpoint rejected them",
    "exit_timeout": "time ran out at exit",
}


class _Losses:
    def __init__(self) -> None:
        self.lock = threads.RLock()
        self.totals: Counter[str] = Counter()
        self.unreported: Counter[str] = Counter()
        self.causes: dict[str, str] = {}  # the latest for each reason
        self.due = 0.0
        self.quiet_until = 0.0


_losses = _Losses()


def count(spans: int, reason: str, cause: str = "") -> None:
    if spans <= 0:
        return
    with _losses.lock:
        if not _losses.unreported:
            _losses.due = max(monotonic() + _GATHER, _losses.quiet_until)
        _losses.totals[reason] += spans
        _losses.unreported[reason] += spans
        if cause:
            _losses.causes[reason] = cause


def totals() -> dict[str, int]:
    return {reason: _losses.totals[reason] for reason in _REASONS}


def unreported() -> bool:
    return bool(_losses.unreported)


def report_if_due() -> None:
    if _losses.unreported and monotonic() >= _losses.due:
        report()


def report() -> None:
    with _losses.lock:
        lost, _losses.unreported = _losses.unreported, Counter()
        causes, _losses.causes = _losses.causes, {}
        if not lost:
            return
        _losses.quiet_until = monotonic() + _QUIET
    reasons = "; ".join(_REASONS[r] + (f" ({n})" if len(lost) > 1 else "") for r, n in lost.items())
    advice = "".join(f" {plain(cause).rstrip('.')}." for cause in dict.fromkeys(causes.values()))
    advice += " Run `otel-gpu doctor` to check the endpoint." if causes else ""
    total = lost.total()
    logger.warning("otel_gpu: %d %s lost: %s.%s", total, "span" if total == 1 else "spans", reasons, advice)


def after_fork() -> None:
    global _losses
    _losses = _Losses()
