"""Sends a test span, and works out why it did not arrive."""

from __future__ import annotations

import os
import re
import socket
import ssl
import urllib.request
from urllib.parse import SplitResult, urlsplit

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from otel_gpu._config import standard
from otel_gpu._export import otlp, resource
from otel_gpu._export.senders import Batch, Reply
from otel_gpu._export.transports import OtlpSender

_TIMEOUT = 3.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def test_span() -> ReadableSpan:
    resource.describe("otel-gpu-doctor")
    provider = TracerProvider(ALWAYS_ON, resource.of_this_process(), shutdown_on_exit=False)
    (span := provider.get_tracer("otel_gpu").start_span("otel_gpu.doctor")).end()
    assert isinstance(span, ReadableSpan)
    return span


def trouble_sending(span: ReadableSpan, to: otlp.Destination) -> str | None:
    """What is wrong and how to fix it, or None if the span was accepted."""
    try:
        sender = OtlpSender(to)
        try:
            reply = sender.send(Batch([(span, span.resource)]), _TIMEOUT)
        finally:
            sender.shutdown()
    except Exception as error:
        reply = Reply(1, str(error))
    if not reply.lost:
        return None
    if reply.rejected:
        return f"The endpoint rejected the span: {reply.message}"
    if reply.pause is not None:
        return f"The endpoint is busy ({reply.message}), and asks senders to wait {max(reply.pause, 0):g} s."
    url = urlsplit(to.url)
    if proxy := _proxy_variable(url, to.proxy_schemes):
        return f"{proxy} sends the request through a proxy. Add {url.hostname} to no_proxy, or unset {proxy}."
    return _mismatch(url, to.port, to.is_grpc) or _refusal(reply.message)


def _proxy_variable(url: SplitResult, schemes: tuple[str, ...]) -> str | None:
    names = [f"{scheme}_proxy" for scheme in schemes]
    names += [name.upper() for name in names]
    if urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    return next((name for name in names if os.environ.get(name)), None)


def _mismatch(url: SplitResult, port: int, is_grpc: bool) -> str | None:
    """Looks at what listens on the endpoint's own port. It sends no header."""
    address = url.hostname or "", port
    where = f"{address[0]}:{address[1]}"
    endpoint = standard.otlp("traces", "ENDPOINT").name
    protocol = standard.otlp("traces", "PROTOCOL").name
    try:
        speaks = _greet(address)
    except socket.gaierror:
        return f"The host name {address[0]} does not resolve. Correct {endpoint}."
    except ConnectionRefusedError:
        return (
            f"Nothing is listening on {where}. Start the Collector, or point {endpoint} at one, "
            "or set OTEL_GPU_TRACE_DIR to write files instead."
        )
    except OSError as error:
        return f"{where} can't be reached ({error}). Check the address and any firewall."
    if speaks is not None and (speaks == "tls") != (url.scheme == "https"):
        wants = (
            "expects TLS. Begin {} with https://."
            if speaks == "tls"
            else "has no TLS. Begin {} with http://."
        )
        return f"{where} {wants.format(endpoint)}"
    if speaks == "http" and is_grpc:
        return f"{where} speaks HTTP, not gRPC. Set {protocol}=http/protobuf, or use the gRPC port (4317)."
    if speaks == "grpc" and not is_grpc:
        return f"{where} speaks gRPC, not HTTP. Set {protocol}=grpc, or use the HTTP port (4318)."
    return None


def _greet(address: tuple[str, int]) -> str | None:
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(address, _TIMEOUT) as connection:
        connection.settimeout(1)
        try:
            unchecked.wrap_socket(connection, server_hostname=address[0]).close()
            return "tls"
        except OSError as error:
            if "ALERT" in str(error):
                return "tls"
    with socket.create_connection(address, _TIMEOUT) as connection:
        try:
            connection.sendall(_HTTP2_GREETING)
            answer = connection.recv(16)
        except OSError:
            return None
    return "grpc" if answer[3:4] == b"\4" else "http" if answer.startswith((b"HTTP/", b"<")) else None


def _refusal(complaint: str) -> str:
    for pattern, fix in (
        (
            r"\b40[13]\b|UNAUTHENTICATED|PERMISSION_DENIED",
            "Put valid credentials in OTEL_EXPORTER_OTLP_HEADERS.",
        ),
        (
            r"\b40[45]\b|UNIMPLEMENTED",
            "That is no OTLP trace endpoint. Check the port and the path (/v1/traces).",
        ),
        (
            r"(?i)(hostname|address) mismatch",
            "Give the endpoint a name that the receiver's certificate holds.",
        ),
        (
            r"(?i)certificate|ssl|tls",
            "Check OTEL_EXPORTER_OTLP_CERTIFICATE, and the client's certificate and key.",
        ),
    ):
        if re.search(pattern, complaint):
            return f"The span was refused ({complaint}). {fix}"
    return f"The span was not accepted ({complaint}). See the receiver's log."
