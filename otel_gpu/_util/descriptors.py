"""Keeps the descriptors that we hold away from the low numbers.

A daemon closes its standard streams, or all descriptors, and counts on its next files to get the lowest numbers.
"""

from __future__ import annotations

import os
import socket
import sys
from typing import Any

from otel_gpu._util import unmocked

if sys.platform != "win32":
    import fcntl

_LOWEST = 200


def moved_up(number: int) -> int:
    """Closes it, unless the limit on open files leaves no room."""
    if sys.platform == "win32":
        return number
    try:
        moved = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, _LOWEST)
    except OSError:
        return number
    os.close(number)
    return moved


def create_connection(*args: Any) -> socket.socket:
    low = unmocked.create_connection(*args)
    kind, timeout = (low.family, low.type, low.proto), low.gettimeout()
    high: socket.socket = type(low)(*kind, moved_up(low.detach()))
    high.settimeout(timeout)
    return high
