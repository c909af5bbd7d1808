"""cProfile: every call, counted and timed."""

from __future__ import annotations

import cProfile
import marshal
import os
import pstats
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from otel_gpu._core.active import ActiveSpan
from otel_gpu._util.pacing import Pace
from otel_gpu.profiling._recorders.base import MAX_ROWS, Recorder, SkipError, Track
from otel_gpu.profiling._store.model import Row

_HERE = os.path.dirname(os.path.dirname(__file__))
_PER_THREAD = sys.version_info < (3, 12)

if not _PER_THREAD and not hasattr(cProfile.Profile, "_pystart_callback"):
    raise ImportError("this Python's cProfile can't be kept to one thread")


class _Enabled(Track):
    def __init__(self, profile: cProfile.Profile) -> None:
        self._profile = profile

    def begin(self) -> None:
        if sys.getprofile() is not None:
            raise SkipError("own_profiler")
        self._profile.enable()

    def end(self, awaiting: list[str] | None) -> None:
        if sys.getprofile() is not self._profile:  # type: ignore[comparison-overlap]
            raise SkipError("own_profiler")  # `disable` would switch that one off
        self._profile.disable()


class _Fed(Track):
    """From Python 3.12 on, an enabled cProfile mixes all threads, and makes the program's own fail to start.

    So ours is never enabled, and gets one thread's events from us.
    """

    def __init__(self, profile: Any) -> None:
        opened: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        start, finish = profile._pystart_callback, profile._pyreturn_callback
        c_start, c_finish = profile._ccall_callback, profile._creturn_callback

        def feed(frame: FrameType, event: str, arg: Any) -> None:
            if event == "call":
                opened.append((finish, (frame.f_code, 0, None)))
                start(frame.f_code, 0)
            elif event == "c_call":
                opened.append((c_finish, (frame.f_code, 0, arg, None)))
                c_start(frame.f_code, 0, arg, None)
            elif opened:
                leave, args = opened.pop()
                leave(*args)

        self.on_event, self._opened = feed, opened

    def end(self, awaiting: list[str] | None) -> None:
        while self._opened:
            leave, args = self._opened.pop()
            leave(*args)


class Calls(Recorder):
    slot = "trace" if _PER_THREAD else "profile"

    def __init__(self, call: ActiveSpan) -> None:
        self._profiles: dict[int, cProfile.Profile] = {}

    def track(self, frame: FrameType, in_task: bool) -> Track:
        if (profile := self._profiles.get(thread := threading.get_ident())) is None:
            profile = self._profiles[thread] = cProfile.Profile()
        return _Enabled(profile) if _PER_THREAD else _Fed(profile)

    def discard(self) -> None:
        # One that was displaced would, when freed, switch off the profiler of whichever thread frees it.
        for profile in self._profiles.values() if _PER_THREAD else ():
            profile.disable()

    def render(self) -> tuple[list[Row], bytes]:
        pace = Pace()
        stats: dict[tuple[str, int, str], Any] = {}
        for profile in self._profiles.values():
            profile.snapshot_stats()
            for key, entry in profile.stats.items():
                pace.pause_if_due()
                stats[key] = pstats.add_func_stats(stats[key], entry) if key in stats else entry  # type: ignore[attr-defined]
        ours = {key for key in stats if key[0].startswith(_HERE)}
        ours |= {
            key for key, entry in stats.items() if key[0] == "~" and entry[4] and entry[4].keys() <= ours
        }
        stats = {
            key: (*entry[:4], {caller: n for caller, n in entry[4].items() if caller not in ours})
            for key, entry in stats.items()
            if key not in ours and "_lsprof" not in key[2]
        }
        rows = [
            Row(
                name=name,
                where=f"{file}:{line}" if line else "",
                calls=calls,
                self_ms=max(own, 0) * 1000,
                total_ms=max(total, 0) * 1000,
            )
            for (file, line, name), (_, calls, own, total, _) in stats.items()
        ]
        return sorted(rows, key=lambda row: row.total_ms or 0, reverse=True)[:MAX_ROWS], marshal.dumps(stats)
