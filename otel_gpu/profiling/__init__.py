"""Profiling sessions in a running program, and in every other that shares `OTEL_GPU_PROFILE_DIR`.

A folder that is not set or can't be used raises RuntimeError.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from otel_gpu.profiling import _follow
from otel_gpu.profiling._middleware import ASGIApp, ASGIMiddleware, WSGIApp, WSGIMiddleware
from otel_gpu.profiling._store import model
from otel_gpu.profiling._store.folder import configured
from otel_gpu.profiling._store.model import Report, Session

__all__ = [
    "ASGIMiddleware",
    "WSGIMiddleware",
    "asgi_app",
    "clear",
    "report",
    "sessions",
    "start",
    "stop",
    "wsgi_app",
]


def start(
    name: str | None = None,
    *,
    profiler: Literal["pyinstrument", "cprofile", "torch"] | None = None,
    span: str | Iterable[str] | None = None,
    ranks: int | str | Iterable[int] | None = None,
    max_reports: int = model.MAX_REPORTS,
    duration: float = model.DURATION,
) -> Session:
    """Starts a session: in this process at once, and in the others within a second.

    Args:
        name: For people to know it by.
        profiler: By default pyinstrument if it is installed, else cProfile.
        span: Profile spans with this name, or these, instead of the outermost. `*` and `?` are wildcards.
        ranks: Profile only these ranks, such as `0`, `[0, 8]` or `"0,8-15"`.
        max_reports: It ends after this many reports, from all processes together.
        duration: It ends after this many seconds.

    Raises:
        RuntimeError: If a session is running.
    """
    plan = model.new_plan(name, profiler, span, ranks, max_reports, duration)
    session = configured().start(plan)
    _follow.look()
    return session


def stop() -> Session | None:
    """Stops the session and returns it, or None if none runs. A call that is being profiled still gets its report."""
    folder = configured()
    plan = folder.stop()
    _follow.look()
    _follow.drain()
    return folder.session(plan.id) if plan else None


def sessions() -> list[Session]:
    """All sessions with their reports, newest first. It waits for the reports that this process is writing."""
    _follow.drain()
    return configured().sessions()


def report(id: str) -> Report:
    """The report that a span names in `otel_gpu.profile.id`. Raises LookupError if there is none."""
    _follow.drain()
    return configured().report(id)


def clear() -> int:
    """Ends the session, removes all sessions and reports, and returns the number of reports. Other files stay."""
    _follow.drain()
    removed = configured().clear()
    _follow.look()
    return removed


def asgi_app(*, token: str | None = None, jaeger_url: str = model.JAEGER_URL) -> ASGIApp:
    """The profiling page, to mount under any prefix. The token defaults to `OTEL_GPU_PROFILE_TOKEN`."""
    from otel_gpu.profiling._web.page import ASGIPage

    return ASGIPage(token, jaeger_url)


def wsgi_app(*, token: str | None = None, jaeger_url: str = model.JAEGER_URL) -> WSGIApp:
    """The same page as `asgi_app`, for WSGI."""
    from otel_gpu.profiling._web.page import WSGIPage

    return WSGIPage(token, jaeger_url)
