"""Ids for processes that, unlike a pid, are never used again. They come from Linux's /proc."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

_MAX_ANCESTORS = 8


@functools.cache
def _pid_space() -> str:
    """The same for all processes that mean the same by a pid: one boot of one host, and one container."""
    try:
        text = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _read(pid: int) -> tuple[str, int, bool]:
    """Its id, its parent's pid, and whether it is a zombie."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return f"{_pid_space()}:{pid}:{int(fields[19])}", int(fields[1]), fields[0] == b"Z"


def lineage() -> list[str]:
    """The ids of this process and its ancestors, nearest first. Without /proc, two that only compare equal."""
    found, pid = list[str](), os.getpid()
    try:
        while _pid_space() and pid and len(found) <= _MAX_ANCESTORS:
            name, pid, _ = _read(pid)
            found.append(name)
    except OSError:
        pass
    return found or [str(os.getpid()), str(os.getppid())]


def is_alive(name: str) -> bool | None:
    """None if that cannot be seen from here."""
    space, pid, *_ = *name.split(":"), ""
    # With `hidepid`, /proc leaves out other users' processes, such as the first.
    if space != _pid_space() or not pid.isdecimal() or not os.path.exists("/proc/1"):
        return None
    try:
        found, _, zombie = _read(int(pid[:10]))
    except OSError:
        return False
    return found == name and not zombie
