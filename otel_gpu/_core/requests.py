"""Tells when a task has outlived the request that started it, and serves others now.

A task keeps the context that it was started in. Work that a request leaves behind belongs in its trace, but a loop
that takes jobs does not. The loop shows by repeating a span after the request has ended.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from opentelemetry.trace import Span

from otel_gpu._compat import event_loops
from otel_gpu._util.clock import monotonic

_MAX_SEEN = 1000
#: Tasks that a request has started side by side may each run the same span, for so long after its end.
_SIDE_BY_SIDE_SECONDS = 1.0
#: The end of a request that was not sampled can't be seen, so it is taken to have come after this long.
_UNSAMPLED_SECONDS = 60.0


@dataclass
class _Seen:
    #: By a span's name, the last task or thread that ran it.
    runners: dict[str, int] = field(default_factory=dict)
    since: float = field(default_factory=monotonic)
    over_since: float | None = None


_seen: weakref.WeakKeyDictionary[Span, _Seen] = weakref.WeakKeyDictionary()


def _runner() -> int:
    loop = event_loops.running()
    return id(event_loops.task_of(loop)) if loop else threading.get_ident()


def is_left(request: Span, name: str) -> bool:
    """For a span of that name that is about to open under `request`. It also notes who runs it."""
    ids = request.get_span_context()
    if ids.is_remote or not ids.is_valid or not isinstance(request, Hashable):
        return False
    if (seen := _seen.get(request)) is None:
        seen = _seen[request] = _Seen()
    now, runner, before = monotonic(), _runner(), seen.runners.get(name)
    if len(seen.runners) < _MAX_SEEN:
        seen.runners[name] = runner
    if request.is_recording() or (not ids.trace_flags.sampled and now - seen.since < _UNSAMPLED_SECONDS):
        return False
    seen.over_since = seen.over_since or now
    return before == runner or (before is not None and now - seen.over_since > _SIDE_BY_SIDE_SECONDS)
