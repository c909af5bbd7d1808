"""The HTTP server of the commands that serve a page."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import re
import secrets
import socket
import socketserver
from typing import Any
from urllib.parse import quote
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from otel_gpu._cli import CommandError, common
from otel_gpu._config.settings import PROFILE_TOKEN
from otel_gpu._util.access import Access
from otel_gpu._util.text import plain
from otel_gpu._util.web import Request, Response, Routes, answer_wsgi


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)


class _Handler(WSGIRequestHandler):
    def log_message(self, *args: Any) -> None: ...


def choose_token() -> str:
    return PROFILE_TOKEN.read() or secrets.token_urlsafe(18)


def serve(routes: Routes, what: str, port: int, host: str = "127.0.0.1", token: str | None = None) -> None:
    """Answers each request on a thread of its own, until Ctrl-C.

    Give `token` if the routes ask for it themselves. Otherwise a request needs a `Host` of this machine on
    loopback, and a token on any other address.
    """
    shown = f"[{host}]" if ":" in host else host
    try:
        server = _Server(host, port)
    except (OSError, OverflowError, TypeError) as error:  # the last for a name that can't be encoded
        raise CommandError(
            plain(f"can't listen on {shown}:{port} ({error}): choose another --port")
        ) from None
    if token is None and ipaddress.ip_address(server.socket.getsockname()[0]).is_loopback:
        routes = functools.partial(_for_this_machine, routes, shown.lower())
    elif token is None:
        routes = functools.partial(_with_token, routes, Access(token := choose_token()))
    server.set_app(functools.partial(answer_wsgi, routes))
    with server, contextlib.suppress(KeyboardInterrupt):
        lines = [plain(f"Serving {what} at http://{shown}:{server.server_port}/")]
        if token is not None:
            lines.append(
                f"The token is in {PROFILE_TOKEN.name}." if PROFILE_TOKEN.text() else f"Token: {token}"
            )
        common.print_lines(lines)
        print(end="", flush=True)
        server.serve_forever()


def _for_this_machine(routes: Routes, host: str, request: Request) -> Response:
    """Another site can point its own name at loopback. Any port passes, since a tunnel has its own."""
    asked = re.sub(r":\d+$", "", request.headers.get("host", "").lower())
    if asked in (host, "localhost", "127.0.0.1", "[::1]"):
        return routes(request)
    return Response(403, b"This page answers only to localhost.\n")


def _with_token(routes: Routes, access: Access, request: Request) -> Response:
    if access.is_token(request.parameters.get("token", "")):
        location = "/" + quote(request.path.lstrip("/"))
        return Response(303, headers={"Location": location, "Set-Cookie": access.cookie(False, "/")})
    if access.has_bearer(request.headers) or access.has_cookie(request.headers):
        return routes(request)
    advice = b"This page needs its token. Add ?token=TOKEN to the address.\n"
    return Response(401, advice, {"WWW-Authenticate": "Bearer"})
