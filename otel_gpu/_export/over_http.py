"""One OTLP request at a time over HTTP, and what the endpoint answers.

The SDK's exporters drop the count of rejected spans, time their retries by the wall clock and draw from the
program's `random`. urllib3 reads the clock that a program's tests replace, and breaks gevent's later patch.
"""

from __future__ import annotations

import base64
import contextlib
import email.utils
import encodings.idna  # noqa: F401  (see `transports.connect`)
import functools
import gzip
import http.client
import ipaddress
import os
import ssl
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import certifi
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_gpu._config import standard
from otel_gpu._export.otlp import NO_LIMIT, Destination
from otel_gpu._export.senders import Reply
from otel_gpu._util import unmocked
from otel_gpu._util.clock import time_ns
from otel_gpu._util.descriptors import create_connection
from otel_gpu._version import __version__

_RETRYABLE = (429, 502, 503, 504)  # as the OTLP specification lists them
_TOO_LARGE = 413
_MAX_MESSAGE = 300
_SHORTEST_SECRET = 6
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": functools.partial(gzip.compress, compresslevel=6, mtime=0),
    "deflate": zlib.compress,
}
_Plain, _Secure = map(unmocked.subclass, (http.client.HTTPConnection, http.client.HTTPSConnection))


@dataclass(frozen=True)
class Answer:
    status: int
    reason: str
    headers: Any
    content: bytes


class Http:
    """A connection that is kept between requests. gRPC extends it."""

    PROTOCOL = "HTTP"
    ALPN = "http/1.1"
    ROOTS_VARIABLE = "REQUESTS_CA_BUNDLE"
    ALWAYS_TUNNELS = False

    def __init__(self, to: Destination) -> None:
        self._url = url = urlsplit(to.url)
        self._port = to.port
        self._compression = to.setting("COMPRESSION")
        self._compress = _COMPRESSORS.get(self._compression)
        given = _basic("authorization", url) | to.headers()
        self._headers = {"user-agent": f"otel-gpu/{__version__}"} | given
        words = [word for value in given.values() for word in value.split() if len(word) >= _SHORTEST_SECRET]
        self._secrets = sorted(words, key=len, reverse=True)
        self._files = [to.setting(name) for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")]
        self._credentials = _from_credential_provider(self.PROTOCOL, to)
        self._roots = (
            (os.environ.get(self.ROOTS_VARIABLE) or certifi.where()) if url.scheme == "https" else None
        )
        self._target = url._replace(scheme="", netloc="").geturl() or "/"
        self._proxy = _proxy_for(url, to.proxy_schemes)
        self._tunnels = self._proxy is not None and (self.ALWAYS_TUNNELS or url.scheme == "https")
        if self._proxy is not None and not self._tunnels:
            self._target = f"http://{url.netloc.rpartition('@')[2]}{self._target}"
            self._headers |= _basic("proxy-authorization", self._proxy)
        self._connection: http.client.HTTPConnection | None = None
        self._socket_file: os.stat_result | None = None
        self._tls: ssl.SSLContext | None = None

    def post(self, body: bytes, count: int, timeout: float) -> Reply:
        """`count` is how many spans the body holds."""
        try:
            body = body if self._compress is None else self._compress(body)
            reply = self._reply(self._exchange(body, min(timeout, NO_LIMIT)), count)
        except (OSError, http.client.HTTPException) as error:
            self.close()
            self._tls = None  # its files may have been renewed
            reply = Reply(count, gist(str(error) or type(error).__name__), retryable=True)
        message = reply.message
        for secret in self._secrets:  # a server may quote the token that it refuses
            message = message.replace(secret, "***")
        return replace(reply, message=message[:_MAX_MESSAGE])

    def _reply(self, answer: Answer, count: int) -> Reply:
        if 200 <= answer.status < 300:
            return taken(answer.content, count)
        detail, retryable = parsed(Status, answer.content).message, answer.status in _RETRYABLE
        message = f"HTTP {answer.status} {answer.reason}".rstrip() + (detail and f": {detail}")
        pause = _retry_after(answer.headers) if retryable else None
        return Reply(count, message, retryable=retryable, pause=pause, too_large=answer.status == _TOO_LARGE)

    def _exchange(self, body: bytes, timeout: float) -> Answer:
        if self._credentials is not None:
            return self._request_with_credentials(body, timeout)
        if not (reused := self._is_connected()):
            self.close()
        connection = self._connection = self._connection or self._connect(timeout)
        try:
            connection.sock.settimeout(timeout)
            return self._request(connection, body)
        except (ConnectionError, ssl.SSLError):
            if not reused:
                raise
        self.close()  # the server has closed an idle connection
        return self._exchange(body, timeout)

    def _all_headers(self) -> dict[str, str]:
        encoding = {} if self._compress is None else {"content-encoding": self._compression}
        return {"content-type": "application/x-protobuf"} | self._headers | encoding

    def _request(self, connection: http.client.HTTPConnection, body: bytes) -> Answer:
        connection.request("POST", self._target, body, self._all_headers())
        response = connection.getresponse()
        return Answer(response.status, response.reason, response.headers, response.read())

    def _request_with_credentials(self, body: bytes, timeout: float) -> Answer:
        response = self._credentials.post(
            self._url.geturl(), body, headers=self._all_headers(), timeout=timeout
        )
        return Answer(response.status_code, response.reason, response.headers, response.content)

    def _connect(self, timeout: float) -> Any:
        url, proxy = self._url, self._proxy
        address = url.hostname or "", self._port
        peer = (
            address
            if proxy is None
            else (proxy.hostname or "", proxy.port or (443 if proxy.scheme == "https" else 80))
        )
        if url.scheme == "http":
            connection = _Plain(*peer, timeout)
        else:
            if type(self._tls) is not ssl.SSLContext:  # also once gevent has replaced that class
                self._tls = self._read_certificates()
            connection = _Secure(*peer, timeout=timeout, context=self._tls)
        if proxy is not None and self._tunnels:
            connection.set_tunnel(*address, _basic("proxy-authorization", proxy))
        connection._create_connection = create_connection
        connection.connect()
        self._socket_file = os.fstat(connection.sock.fileno())
        return connection

    def _read_certificates(self) -> ssl.SSLContext:
        def refuse_to_prompt() -> str:
            raise ValueError("the client's TLS key is encrypted, and no pass phrase can be given")

        authority, certificate, key = self._files
        context = ssl.create_default_context(cafile=authority)
        context.set_alpn_protocols([self.ALPN])
        if authority is None:
            context.load_verify_locations(self._roots)
        if certificate is not None:
            context.load_cert_chain(certificate, key, refuse_to_prompt)
        return context

    def _is_connected(self) -> bool:
        """False also if the program has closed all descriptors: the number may be one of its files by now."""
        if self._connection is None or (sock := self._connection.sock) is None or self._socket_file is None:
            return False
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(sock.fileno()), self._socket_file):
                return True
        sock.detach()
        return False

    def close(self) -> None:
        if self._is_connected() and self._connection is not None:
            self._connection.close()
        self._connection = None


def _from_credential_provider(protocol: str, to: Destination) -> Any:
    """A session of `requests`, or gRPC's credentials, if the SDK's variable names a plug-in that makes them."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{protocol}"
    variables = (f"{prefix}_CREDENTIAL_PROVIDER", f"{prefix}_{to.signal.upper()}_CREDENTIAL_PROVIDER")
    if (name := next(filter(None, map(os.environ.get, variables)), None)) is None:
        return None
    if (provider := standard.plug_in("opentelemetry_otlp_credential_provider", name.lower())) is None:
        raise LookupError(f"the credential provider {name!r} is not installed")
    return provider.load()()


def _proxy_for(url: SplitResult, schemes: tuple[str, ...]) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    proxy = next(filter(None, map(proxies.get, schemes)), None)
    if not proxy or urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    for network in proxies.get("no", "").split(","):  # clusters list whole networks there
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(
                network.strip(), strict=False
            ):
                return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _basic(header: str, url: SplitResult) -> dict[str, str]:
    secret = unquote(f"{url.username}:{url.password or ''}").encode()
    return {header: f"Basic {base64.b64encode(secret).decode()}"} if url.username else {}


def gist(complaint: str) -> str:
    if "connection refused" in complaint.lower():
        return "connection refused"
    if "timed out" in complaint or "DEADLINE_EXCEEDED" in complaint:
        return "no answer in time"
    return complaint


def taken(answer: bytes, count: int) -> Reply:
    """The answer to metrics has the same form as that to spans."""
    partial = parsed(ExportTraceServiceResponse, answer).partial_success
    lost = min(max(partial.rejected_spans, 0), count)
    message = partial.error_message or ("no reason given" if lost else "")
    return Reply(lost, message, rejected=lost > 0)


def parsed(kind: Any, body: bytes) -> Any:
    """An empty message if the body is something else, such as a proxy's page."""
    try:
        return kind.FromString(body)
    except DecodeError:
        return kind()


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds or a date. A date is compared with the server's own clock, if it gives that."""
    headers = {name.lower(): value for name, value in headers.items()}
    value = headers.get("retry-after", "").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    then, now = (email.utils.parsedate_tz(text) for text in (value, headers.get("date", "")))
    with contextlib.suppress(ValueError, OverflowError):
        if then is not None:
            return email.utils.mktime_tz(then) - (email.utils.mktime_tz(now) if now else time_ns() / 1e9)
    return None
