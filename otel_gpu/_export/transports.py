"""One OTLP request at a time, over HTTP or gRPC, and what the endpoint answers.

The SDK's exporters drop the count of rejected spans, time their retries by the wall clock and draw from the
program's `random`. urllib3 reads the clock that a program's tests replace, and breaks gevent's later patch.
"""

from __future__ import annotations

import base64
import contextlib
import email.utils
import encodings.idna  # noqa: F401  (see `connect`)
import functools
import gzip
import http.client
import importlib
import inspect
import ipaddress
import os
import socket
import ssl
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import certifi
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_gpu._config import standard
from otel_gpu._export import forks, protobuf
from otel_gpu._export.otlp import NO_LIMIT, Destination
from otel_gpu._export.senders import Batch, Reply
from otel_gpu._util.clock import time_ns
from otel_gpu._version import __version__

# As the OTLP specification lists them. RESOURCE_EXHAUSTED is retried only if it comes with a delay.
_RETRYABLE_HTTP = (429, 502, 503, 504)
_RETRYABLE_GRPC = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_MAX_MESSAGE = 300
_USER_AGENT = f"otel-gpu/{__version__}"
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": functools.partial(gzip.compress, compresslevel=6, mtime=0),
    "deflate": zlib.compress,
}
_CHANNEL_OPTIONS = (
    ("grpc.primary_user_agent", _USER_AGENT),
    ("grpc.max_reconnect_backoff_ms", 2000),  # by default it waits up to two minutes after an outage
    ("grpc.use_local_subchannel_pool", 1),  # or a forked child may be given its parent's connection
)


def _as_it_is_now(kind: Any) -> Any:
    """A subclass that a mock of the class's methods does not reach, so the program's tests see no request of ours."""
    methods = vars(http.client.HTTPConnection) | vars(kind)
    return type(
        kind.__name__, (kind,), {name: each for name, each in methods.items() if inspect.isfunction(each)}
    )


_Plain, _Secure = _as_it_is_now(http.client.HTTPConnection), _as_it_is_now(http.client.HTTPSConnection)
_create_connection = socket.create_connection


def connect(to: Destination) -> Http | Grpc:
    """It reads the settings now, and connects at the first request.

    A request imports nothing: a child that is forked meanwhile would wait for that module's lock for ever.
    """
    return Grpc(to) if to.is_grpc else Http(to)


def listens(to: Destination) -> bool:
    """Whether anything on this host has the endpoint's port. A proxy is not asked."""
    url = urlsplit(to.url)
    try:
        _create_connection((url.hostname, url.port or 80), timeout=1).close()
    except OSError:
        return False
    return True


class OtlpSender:
    def __init__(self, to: Destination) -> None:
        self._connection = connect(to)

    def send(self, batch: Batch, timeout: float) -> Reply:
        return self._connection.post(protobuf.encode(batch), len(batch.spans), timeout)

    def shutdown(self) -> None:
        self._connection.close()


class Http:
    def __init__(self, to: Destination) -> None:
        self._url = url = urlsplit(to.url)
        self._compress = _COMPRESSORS.get(compression := to.setting("COMPRESSION"))
        self._headers = {"content-type": "application/x-protobuf", "user-agent": _USER_AGENT}
        self._headers |= _basic("authorization", url) | to.headers()
        if self._compress is not None:
            self._headers["content-encoding"] = compression
        self._files = [to.setting(name) for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")]
        self._session = _from_credential_provider("HTTP", to)
        self._roots = (
            (os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where()) if url.scheme == "https" else None
        )
        self._target = url._replace(scheme="", netloc="").geturl() or "/"
        self._proxy = _proxy_for(url)
        if self._proxy is not None and url.scheme == "http":
            self._target = f"http://{url.netloc.rpartition('@')[2]}{self._target}"
            self._headers |= _basic("proxy-authorization", self._proxy)
        self._connection: http.client.HTTPConnection | None = None
        self._socket_file: os.stat_result | None = None

    def post(self, body: bytes, count: int, timeout: float) -> Reply:
        """`count` is how many spans the body holds."""
        try:
            body = body if self._compress is None else self._compress(body)
            status, reason, headers, content = self._exchange(body, min(timeout, NO_LIMIT))
        except (OSError, http.client.HTTPException) as error:
            self.close()
            return Reply(count, _gist(str(error) or type(error).__name__), retryable=True)
        if 200 <= status < 300:
            return _taken(content, count)
        detail, retryable = _parsed(Status, content).message, status in _RETRYABLE_HTTP
        message = f"HTTP {status} {reason}{detail and ': '}{detail}"[:_MAX_MESSAGE]
        return Reply(count, message, retryable=retryable, pause=_retry_after(headers) if retryable else None)

    def _exchange(self, body: bytes, timeout: float) -> tuple[int, str, Any, bytes]:
        if self._session is not None:
            answer = self._session.post(self._url.geturl(), body, headers=self._headers, timeout=timeout)
            return answer.status_code, answer.reason, answer.headers, answer.content
        if not (reused := self._is_connected()):
            self.close()
        connection = self._connection = self._connection or self._connect(timeout)
        try:
            connection.sock.settimeout(timeout)
            connection.request("POST", self._target, body, self._headers)
            response = connection.getresponse()
            return response.status, response.reason, response.headers, response.read()
        except (ConnectionError, ssl.SSLError):
            if not reused:
                raise
        self.close()  # the server has closed an idle connection
        return self._exchange(body, timeout)

    def _connect(self, timeout: float) -> Any:
        url, peer = self._url, self._proxy or self._url
        if url.scheme == "http":
            connection = _Plain(peer.hostname or "", peer.port or 80, timeout)
        else:
            authority, certificate, key = self._files
            context = ssl.create_default_context(cafile=authority)
            if authority is None:
                context.load_verify_locations(self._roots)
            if certificate is not None:
                context.load_cert_chain(certificate, key)
            port = peer.port or (443 if peer.scheme == "https" else 80)
            connection = _Secure(peer.hostname or "", port, timeout=timeout, context=context)
            if peer is not url:
                connection.set_tunnel(
                    url.hostname or "", url.port or 443, _basic("proxy-authorization", peer)
                )
        connection._create_connection = _create_connection
        connection.connect()
        self._socket_file = os.fstat(connection.sock.fileno())
        return connection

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


class Grpc:
    def __init__(self, to: Destination) -> None:
        grpc = self._grpc = importlib.import_module("grpc")
        for module in ("grpc._channel", "grpc.experimental"):
            importlib.import_module(module)
        self._to, self._metadata = to, tuple(to.headers().items())
        compression = {"gzip": "Gzip", "deflate": "Deflate"}.get(to.setting("COMPRESSION"), "NoCompression")
        self._options = {"options": _CHANNEL_OPTIONS, "compression": grpc.Compression[compression]}
        if to.url.startswith("https:"):
            files = [to.setting(name) for name in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")]
            files[1:] = files[1:] if all(files[1:]) else [None, None]  # half a pair aborts gRPC
            self._options["credentials"] = _from_credential_provider(
                "GRPC", to
            ) or grpc.ssl_channel_credentials(*(file and Path(file).read_bytes() for file in files))
        self._channel: Any = None
        forks.watch()

    @forks.held_off()
    def post(self, body: bytes, count: int, timeout: float) -> Reply:
        if self._channel is None:  # on our thread, so that gRPC's threads block signals as it does
            make = (
                self._grpc.secure_channel if "credentials" in self._options else self._grpc.insecure_channel
            )
            self._channel = make(urlsplit(self._to.url).netloc.rpartition("@")[2], **self._options)
        service = "trace.v1.TraceService" if self._to.signal == "traces" else "metrics.v1.MetricsService"
        call = self._channel.unary_unary(f"/opentelemetry.proto.collector.{service}/Export")
        try:
            return _taken(call(body, timeout=min(timeout, NO_LIMIT), metadata=self._metadata), count)
        except self._grpc.RpcError as error:
            code, pause = error.code().name, _retry_delay(dict(error.trailing_metadata() or ()))
            retryable = code in _RETRYABLE_GRPC or (code == "RESOURCE_EXHAUSTED" and pause is not None)
            message = _gist(f"{code}: {error.details()}")
            return Reply(count, message, retryable=retryable, pause=pause if retryable else None)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()


def _from_credential_provider(protocol: str, to: Destination) -> Any:
    """A session of `requests`, or gRPC's credentials, if the SDK's variable names a plug-in that makes them."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{protocol}"
    variables = (f"{prefix}_CREDENTIAL_PROVIDER", f"{prefix}_{to.signal.upper()}_CREDENTIAL_PROVIDER")
    if (name := next(filter(None, map(os.environ.get, variables)), None)) is None:
        return None
    if (provider := standard.plug_in("opentelemetry_otlp_credential_provider", name.lower())) is None:
        raise LookupError(f"the credential provider {name!r} is not installed")
    return provider.load()()


def _proxy_for(url: SplitResult) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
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


def _gist(complaint: str) -> str:
    if "connection refused" in complaint.lower():
        return "connection refused"
    if "timed out" in complaint or "DEADLINE_EXCEEDED" in complaint:
        return "no answer in time"
    return complaint[:_MAX_MESSAGE]


def _taken(answer: bytes, count: int) -> Reply:
    """The answer to metrics has the same form as that to spans."""
    partial = _parsed(ExportTraceServiceResponse, answer).partial_success
    lost = min(max(partial.rejected_spans, 0), count)
    message = partial.error_message[:_MAX_MESSAGE] or ("no reason given" if lost else "")
    return Reply(lost, message, rejected=lost > 0)


def _parsed(kind: Any, body: bytes) -> Any:
    """An empty message if the body is something else, such as a proxy's page."""
    try:
        return kind.FromString(body)
    except DecodeError:
        return kind()


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds or a date. A date is compared with the server's own clock, if it gives that."""
    value = headers.get("Retry-After", "").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    then, now = (email.utils.parsedate_tz(text) for text in (value, headers.get("Date", "")))
    with contextlib.suppress(ValueError, OverflowError):
        if then is not None:
            return email.utils.mktime_tz(then) - (email.utils.mktime_tz(now) if now else time_ns() / 1e9)
    return None


def _retry_delay(trailers: dict[str, bytes]) -> float | None:
    """The Collector puts it in the status's details. Some servers give it a trailer of its own."""
    details = _parsed(Status, trailers.get("grpc-status-details-bin", b"")).details
    packed = [detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)]
    info = _parsed(RetryInfo, packed[0] if packed else trailers.get("google.rpc.retryinfo-bin", b""))
    return info.retry_delay.seconds + info.retry_delay.nanos / 1e9 if info.HasField("retry_delay") else None
