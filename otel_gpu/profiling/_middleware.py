"""Makes each request a span while a session runs, so that it can be profiled. Otherwise it does nothing."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from opentelemetry import context, propagate, trace

from otel_gpu._config.settings import PROFILE_DIR
from otel_gpu._core import active, components, ranks
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.generators import Turns
from otel_gpu._core.spec import Spec
from otel_gpu._model import names
from otel_gpu._util.log import own_failure
from otel_gpu._util.web import asgi_headers, wsgi_headers, wsgi_text
from otel_gpu.profiling import _follow
from otel_gpu.profiling._request import REQUEST, Request

Scope = MutableMapping[str, Any]
ASGIApp = Callable[[Scope, Any, Any], Awaitable[None]]
WSGIApp = Callable[[dict[str, Any], Any], Iterable[bytes]]


def _in_session() -> bool:
    if not components.prepared and PROFILE_DIR.text():
        try:
            components.prepare()
        except Exception:
            own_failure()
    return _follow.run is not None


class _Serving:
    """A request, and its span if the session wants one. The app's code runs in `with`, where an error ends both."""

    def __init__(self, request: Request, headers: Mapping[str, str]) -> None:
        self.request, self._headers = request, headers
        self.call: ActiveSpan | None = None
        self._turns: Turns | None = None
        self._has_begun = self.is_last_turn = False

    def __enter__(self) -> _Serving:
        self._outer = REQUEST.get()
        REQUEST.set(self.request)
        if not self._has_begun:
            self._has_begun, self.call = True, self._begin()
            self._turns = None if self.call is None else Turns(self.call)
        elif self._turns is not None:
            self._turns.resume()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None or self.is_last_turn:
            self._end(error)
        elif self._turns is not None:
            self._turns.pause()
        REQUEST.set(self._outer)

    def _begin(self) -> ActiveSpan | None:
        try:
            request, name = self.request, self.request.span_name
            if (run := _follow.run) is None or not run.wants(name, ranks.current()):
                return None
            traced = (
                trace.get_current_span().get_span_context().is_valid
            )  # by the framework's instrumentation
            spec = Spec(
                name,
                {names.HTTP_METHOD: request.method, names.URL_PATH: request.path},
                device="cpu",  # or the GPU spans of concurrent requests would count as overlapped
                kind=trace.SpanKind.INTERNAL if traced else trace.SpanKind.SERVER,
                context=None if traced else propagate.extract(self._headers, context.get_current()),
            )
            return active.begin(ActiveSpan(spec, spec.name or name))
        except Exception:
            own_failure()
            return None

    def _end(self, error: BaseException | None) -> None:
        if self.call is not None:
            self.call.muted |= self.request.is_own_page
            self.call.name = "request"  # for the metrics, whose few places for names paths would use up
            self.call.leave(error)
        elif (run := _follow.run) is not None and not self.request.is_own_page:
            try:
                run.note_unmatched(self.request.span_name, ranks.current())
            except Exception:
                own_failure()


class ASGIMiddleware:
    """Lets a session profile each HTTP request of an ASGI app, as the span `METHOD /path`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if not _in_session() or scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope["method"], scope["path"], scope.get("query_string", b"").decode("latin-1"))

        async def note_status(message: Any) -> None:
            if message.get("type") == "http.response.start" and isinstance(message.get("status"), int):
                request.status = message["status"]
            await send(message)

        with _Serving(request, asgi_headers(scope)) as serving:
            serving.is_last_turn = True
            return await self.app(scope, receive, send if serving.call is None else note_status)


class WSGIMiddleware:
    """Lets a session profile each request of a WSGI app, with its streamed body, as the span `METHOD /path`."""

    def __init__(self, app: WSGIApp) -> None:
        self.app = app

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if not _in_session():
            return self.app(environ, start_response)
        path = wsgi_text(environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", ""))
        request = Request(environ.get("REQUEST_METHOD", ""), path, environ.get("QUERY_STRING", ""))

        def note_status(status: str, *more: Any, **named: Any) -> Any:
            write = start_response(status, *more, **named)
            request.status = int(status[:3]) if status[:3].isdecimal() else 0
            return write

        with _Serving(request, wsgi_headers(environ)) as serving:
            body = self.app(environ, start_response if serving.call is None else note_status)
            # The server treats these in its own ways, and they run none of the app's code.
            files = environ.get("wsgi.file_wrapper")
            serving.is_last_turn = type(body) in (list, tuple) or (
                isinstance(files, type) and isinstance(body, files)
            )
        return body if serving.is_last_turn else _Body(body, serving)


class _Body:
    def __init__(self, body: Iterable[bytes], serving: _Serving) -> None:
        self._body, self._serving = body, serving
        self._chunks: Iterator[bytes] | None = None

    def __iter__(self) -> _Body:
        return self

    def __next__(self) -> bytes:
        with self._serving:
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks)

    def close(self) -> None:
        with self._serving as serving:
            serving.is_last_turn = True
            if hasattr(self._body, "close"):
                self._body.close()
