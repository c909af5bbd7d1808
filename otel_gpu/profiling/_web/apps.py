"""The page as an ASGI app and as a WSGI app."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

from otel_gpu._util.web import MAX_BODY, Request, answer_wsgi, asgi_headers
from otel_gpu.profiling._capture import OWNER
from otel_gpu.profiling._middleware import Scope
from otel_gpu.profiling._request import REQUEST
from otel_gpu.profiling._web.page import Page


def _leave_out() -> None:
    """Only here is it known that a request is for this page, wherever the page was mounted."""
    if (request := REQUEST.get()) is not None:
        request.is_own_page = True
        if (capture := OWNER.get()) is not None and capture.request is request:
            capture.finish()


class ASGIPage(Page):
    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http":
            _leave_out()
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Any, send: Any) -> None:
        body, more = b"", scope["method"] == "POST"
        while more and len(body) <= MAX_BODY:
            message = await receive()
            if message["type"] != "http.request":
                return
            body, more = body + message.get("body", b""), message.get("more_body", False)
        prefix, path = scope.get("root_path", "").rstrip("/"), scope["path"]
        if f"{path}/".startswith(f"{prefix}/"):  # some routers have taken it off already
            path = path[len(prefix) :]
        query = scope.get("query_string", b"").decode("latin-1")
        secure = scope.get("scheme") == "https"
        request = Request(scope["method"], prefix, path, query, asgi_headers(scope), body, secure)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # Trio
            response = self.respond(request)
        else:
            response = await loop.run_in_executor(None, self.respond, request)
        headers, body = response.sent_for(request)
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": response.status, "headers": encoded})
        await send({"type": "http.response.body", "body": body})


class WSGIPage(Page):
    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        _leave_out()
        return answer_wsgi(self.respond, environ, start_response)
