"""A request and its response, whatever the server."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

MAX_BODY = 16 * 1024


@dataclass
class Request:
    method: str
    prefix: str
    path: str  # below the prefix
    query: str
    headers: Mapping[str, str]  # by name in lower case
    body: bytes  # cut soon after `MAX_BODY`
    secure: bool

    @property
    def parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))

    @property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode(errors="replace")))


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)

    def sent_for(self, request: Request) -> tuple[dict[str, str], bytes]:
        """All its headers, and its body."""
        always = {
            "Content-Type": "text/plain; charset=utf-8",
            "Content-Length": str(len(self.body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
        }
        return always | self.headers, b"" if request.method == "HEAD" else self.body


Routes = Callable[[Request], Response]


def wsgi_text(value: str) -> str:
    """WSGI gives UTF-8 as Latin-1."""
    return value.encode("latin-1", "replace").decode(errors="replace")


def wsgi_headers(environ: Mapping[str, Any]) -> dict[str, str]:
    return {key[5:].lower().replace("_", "-"): value for key, value in environ.items() if key[:5] == "HTTP_"}


def asgi_headers(scope: Mapping[str, Any]) -> dict[str, str]:
    headers: dict[str, list[str]] = {}
    for name, value in scope.get("headers", ()):
        headers.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
    return {name: ("; " if name == "cookie" else ",").join(values) for name, values in headers.items()}


async def answer_asgi(routes: Routes, scope: Mapping[str, Any], receive: Any, send: Any) -> None:
    body, more = b"", scope["method"] == "POST"
    while more and len(body) <= MAX_BODY:
        if (message := await receive())["type"] != "http.request":
            return
        body, more = body + message.get("body", b""), message.get("more_body", False)
    prefix, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    if f"{path}/".startswith(f"{prefix}/"):  # some routers have taken it off already
        path = path[len(prefix) :]
    query, secure = scope.get("query_string", b"").decode("latin-1"), scope.get("scheme") == "https"
    request = Request(scope["method"], prefix, path, query, asgi_headers(scope), body, secure)
    loop = "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop()  # none under Trio
    response = await loop.run_in_executor(None, routes, request) if loop else routes(request)
    headers, body = response.sent_for(request)
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})


def answer_wsgi(routes: Routes, environ: Mapping[str, Any], start_response: Any) -> list[bytes]:
    length = environ.get("CONTENT_LENGTH", "")[:12]
    prefix, path = (wsgi_text(environ.get(key, "")) for key in ("SCRIPT_NAME", "PATH_INFO"))
    request = Request(
        environ["REQUEST_METHOD"],
        prefix,
        path if prefix.rstrip("/") == prefix != "" else "/" + path.removeprefix("/"),
        environ.get("QUERY_STRING", ""),
        wsgi_headers(environ),
        environ["wsgi.input"].read(min(int(length), MAX_BODY + 1)) if length.isdecimal() else b"",
        environ.get("wsgi.url_scheme") == "https",
    )
    response = routes(request)
    headers, body = response.sent_for(request)
    start_response(f"{response.status} {HTTPStatus(response.status).phrase}", list(headers.items()))
    return [body]
