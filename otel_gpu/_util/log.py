"""What the library says, and the one guard for its own failures."""

from __future__ import annotations

import logging
import sys
import traceback
from collections.abc import Hashable

from otel_gpu._util.interrupts import is_interrupt

logger = logging.getLogger("otel_gpu")

_MAX_REMEMBERED = 1000
_said: set[Hashable] = set()

#: The project's tests put a list here, to fail on what the guard would hide.
failures: list[str] | None = None


def warn_once(key: Hashable, message: str, *args: object) -> None:
    if key not in _said and len(_said) < _MAX_REMEMBERED:
        _said.add(key)
        logger.warning("otel_gpu: " + message, *args)


def own_failure() -> None:
    """Reports the exception being handled as ours. Call it only around the library's code, never the user's.

    An exception from one of the program's signal handlers is raised again.
    """
    error = sys.exc_info()[1]
    if error is not None and not isinstance(error, RecursionError) and is_interrupt(error):
        raise
    try:
        # As text: a log record that held the traceback would keep the caller's tensors alive.
        text = traceback.format_exc()
        if failures is not None:
            failures.append(text)
        warn_once("failure", "internal error; the program goes on, but spans may be incomplete.\n%s", text)
    except Exception:  # no stack or memory left to say it with
        pass


def announce(channel: logging.Logger, line: str, *, asked_for: bool = False) -> None:
    """Logs at INFO, and to standard error where logging was never set up.

    A line that a setting has `asked_for` is held back only by a level on its own channel.
    """
    handled = channel.hasHandlers()
    level = channel.level if asked_for else channel.getEffectiveLevel()
    untouched = not (handled or channel.level or logger.level) and level == logging.WARNING
    if logging.root.manager.disable >= logging.INFO or (level > logging.INFO and not untouched):
        return
    record = channel.makeRecord(channel.name, logging.INFO, __file__, 0, "%s", (line,), None)
    if handled:
        channel.handle(record)
    elif logging.lastResort is not None:
        logging.lastResort.handle(record)
