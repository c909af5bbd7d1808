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


def _begin(request: Request, headers: Mapping[str, str]) -> ActiveSpan | None:
    try:
        name = request.span_name
        if (run := _follow.run) is None or not run.wants(name, ranks.current()):
            return None
        traced = trace.get_current_span().get_span_context().is_valid  # by the framework's instrumentation
        spec = Spec(
            name,
            {names.HTTP_METHOD: request.method, names.URL_PATH: request.path},
            device="cpu",  # or the GPU spans of concurrent requests would count as overlapped
            kind=trace.SpanKind.INTERNAL if traced else trace.SpanKind.SERVER,
            context=None if traced else propagate.extract(headers, context.get_current()),
        )
        return active.begin(ActiveSpan(spec, spec.name or name))
    except Exception:
        own_failure()
        return None


def _end(call: ActiveSpan | None, request: Request, error: BaseException | None) -> None:
    if call is not None:
        call.muted |= request.is_own_page
        call.name = "request"  # for the metrics, whose few places for names paths would use up
        call.leave(error)
    elif (run := _follow.run) is not None and not request.is_own_page:
        try:
            run.note_unmatched(request.span_name, ranks.current())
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
        outer = REQUEST.get()
        REQUEST.set(request)
        call = _begin(request, asgi_headers(scope))

        async def note_status(message: Any) -> None:
            if message.get("type") == "http.response.start" and isinstance(message.get("status"), int):
                request.status = message["status"]
            await send(message)

        try:
            await self.app(scope, receive, send if call is None else note_status)
        except BaseException as error:
            _end(call, request, error)
            raise
        else:
            return _end(call, request, None)
        finally:
            REQUEST.set(outer)


class WSGIMiddleware:
    """Lets a session profile each request of a WSGI app, with its streamed body, as the span `METHOD /path`."""

    def __init__(self, app: WSGIApp) -> None:
        self.app = app

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if not _in_session():
            return self.app(environ, start_response)
        path = wsgi_text(environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", ""))
        request = Request(environ.get("REQUEST_METHOD", ""), path, environ.get("QUERY_STRING", ""))
        token = REQUEST.set(request)
        call = _begin(request, wsgi_headers(environ))

        def note_status(status: str, *more: Any, **named: Any) -> Any:
            write = start_response(status, *more, **named)
            request.status = int(status[:3]) if status[:3].isdecimal() else 0
            return write

        try:
            body = self.app(environ, start_response if call is None else note_status)
        except BaseException as error:
            _end(call, request, error)
            raise
        finally:
            REQUEST.reset(token)
        # The server treats these in its own ways, and they run none of the app's code.
        files = environ.get("wsgi.file_wrapper")
        if type(body) in (list, tuple) or (isinstance(files, type) and isinstance(body, files)):
            _end(call, request, None)
            return body
        return _Body(body, call, request)


class _Body:
    def __init__(self, body: Iterable[bytes], call: ActiveSpan | None, request: Request) -> None:
        self._body, self._call, self._request = body, call, request
        self._chunks: Iterator[bytes] | None = None
        self._turns = None if call is None else Turns(call)
        if self._turns is not None:
            self._turns.pause()

    def __iter__(self) -> _Body:
        return self

    def __next__(self) -> bytes:
        token = REQUEST.set(self._request)
        if self._turns is not None:
            self._turns.resume()
        try:
            if self._chunks is None:
                self._chunks = iter(self._body)
            chunk = next(self._chunks)
        except BaseException as error:
            call, self._call = self._call, None
            _end(call, self._request, error)
            raise
        finally:
            REQUEST.reset(token)
        if self._turns is not None:
            self._turns.pause()
        return chunk

    def close(self) -> None:
        call, self._call = self._call, None
        if self._turns is not None:
            self._turns.resume()
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            _end(call, self._request, None)
