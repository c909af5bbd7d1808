"""One OTLP request at a time over gRPC, as HTTP/2 on a plain socket.

The `grpc` package runs threads and a poller in C. A child that is forked while they work can abort, as a DataLoader's
worker would, and they go on using descriptors that the program has closed.
"""

from __future__ import annotations

import base64
import contextlib
import http.client
import importlib
import logging
import socket
import ssl
import struct
import zlib
from typing import Any
from urllib.parse import unquote

from google.rpc.code_pb2 import Code  # type: ignore[import-untyped]
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from otel_gpu._export.otlp import NO_LIMIT, Destination
from otel_gpu._export.over_http import Answer, Http, gist, parsed, taken
from otel_gpu._export.senders import Reply
from otel_gpu._util import threads
from otel_gpu._util.clock import monotonic

# As the OTLP specification lists them. RESOURCE_EXHAUSTED is retried only if it comes with a delay.
_RETRYABLE = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_CODES = {str(number): name for name, number in Code.items()}
_DELAYS = ("grpc-status-details-bin", "google.rpc.retryinfo-bin")
#: Before each message: whether it is compressed, and its length.
_PREFIX = struct.Struct(">?I")
_FRAME_HEAD = 9
_GOAWAY = 7
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
_MAX_ANSWER_BYTES = 4 << 20
_OWN_POOL = [("grpc.use_local_subchannel_pool", 1)]  # or a forked child may get its parent's connection

# They log each header at DEBUG, credentials included. What they log for the program stays.
for _logger in ("hpack.hpack", "hpack.table"):
    logging.getLogger(_logger).addFilter(lambda _: not threads.is_ours())


class Grpc(Http):
    PROTOCOL = "GRPC"
    ALPN = "h2"
    ROOTS_VARIABLE = "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
    ALWAYS_TUNNELS = True

    def __init__(self, to: Destination) -> None:
        super().__init__(to)
        service = "trace.v1.TraceService" if to.signal == "traces" else "metrics.v1.MetricsService"
        self._target = f"/opentelemetry.proto.collector.{service}/Export"
        self._authority = self._headers.pop("host", "") or self._url.netloc.rpartition("@")[2]
        self._channel: Any = None
        if self._url.scheme == "http":
            self._credentials = None
        if self._credentials is not None:  # only the `grpc` package can use them
            self._grpc, self._compress = importlib.import_module("grpc"), None
            importlib.import_module("grpc._channel")

    def _connect(self, timeout: float) -> Any:
        connection = super()._connect(timeout)
        self._streams = _Streams(connection.sock)
        return connection

    def _request(self, connection: http.client.HTTPConnection, body: bytes) -> Answer:
        compressed = self._compress is not None
        headers = {
            ":method": "POST",
            ":scheme": self._url.scheme,
            ":authority": self._authority,
            ":path": self._target,
        }
        headers |= self._headers | {"content-type": "application/grpc", "te": "trailers"}
        if compressed:
            headers["grpc-encoding"] = self._compression
        try:
            got, content = self._streams.call(headers, _PREFIX.pack(compressed, len(body)) + body)
        except H2Error as error:
            raise http.client.HTTPException(f"HTTP/2: {error!r}") from error
        if self._streams.is_spent:
            self.close()
        message = content[_PREFIX.size :]
        if content[:1] == b"\1":
            with contextlib.suppress(zlib.error):
                message = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(message, _MAX_ANSWER_BYTES)
        return Answer(int(got[":status"]), "", got, message)

    def _request_with_credentials(self, body: bytes, timeout: float) -> Answer:
        if self._channel is None:  # on our thread, so that its threads block signals too
            self._channel = self._grpc.secure_channel(self._authority, self._credentials, _OWN_POOL)
        call = self._channel.unary_unary(self._target)
        try:
            content = call(body, timeout=timeout, metadata=tuple(self._headers.items()))
        except self._grpc.RpcError as error:
            sent = dict(error.trailing_metadata() or ())
            trailers = {name: base64.b64encode(sent.get(name, b"")).decode() for name in _DELAYS}
            trailers |= {"grpc-status": str(error.code().value[0]), "grpc-message": error.details() or ""}
            return Answer(200, "", trailers, b"")
        return Answer(200, "", {"grpc-status": "0"}, content)

    def _reply(self, answer: Answer, count: int) -> Reply:
        if "grpc-status" not in answer.headers and answer.status >= 300:  # a proxy's own answer
            return super()._reply(answer, count)
        if "grpc-status" not in answer.headers:
            return Reply(count, "the answer is not gRPC")
        if (code := _CODES.get(answer.headers["grpc-status"], "UNKNOWN")) == "OK":
            return taken(answer.content, count)
        pause = _retry_delay(answer.headers)
        retryable = code in _RETRYABLE or (code == "RESOURCE_EXHAUSTED" and pause is not None)
        message = gist(f"{code}: {unquote(answer.headers.get('grpc-message', 'no reason given'))}")
        if retryable:
            return Reply(count, message, retryable=True, pause=pause)
        return Reply(count, message, too_large=code == "RESOURCE_EXHAUSTED" and "larger than" in message)

    def close(self) -> None:
        super().close()
        if self._channel is not None:
            self._channel.close()
            self._channel = None


class _Streams:
    """An HTTP/2 connection that has one stream at a time."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._h2 = H2Connection(H2Configuration(header_encoding="latin-1"))
        self._h2.initiate_connection()
        self._deadline = 0.0
        #: It takes no further stream.
        self.is_spent = False

    def call(self, headers: dict[str, str], body: bytes) -> tuple[dict[str, str], bytes]:
        """Gives the answer's headers and trailers, and its body. All of it must come within the socket's timeout."""
        self._deadline = monotonic() + (self._sock.gettimeout() or NO_LIMIT)
        h2, rest = self._h2, memoryview(body)
        h2.send_headers(stream := h2.get_next_available_stream_id(), list(headers.items()))
        got: dict[Any, Any] = {}
        content = b""
        while True:
            while size := min(
                len(rest), max(h2.local_flow_control_window(stream), 0), h2.max_outbound_frame_size
            ):
                h2.send_data(stream, bytes(rest[:size]), end_stream=size == len(rest))
                rest = rest[size:]
            self._send()
            for event in self._next_events(stream):
                if getattr(event, "stream_id", None) != stream:
                    continue
                if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    got.update(event.headers)
                elif isinstance(event, events.DataReceived):
                    content = (content + event.data)[:_MAX_ANSWER_BYTES]
                    h2.acknowledge_received_data(event.flow_controlled_length, stream)
                elif isinstance(event, events.StreamReset):
                    code = getattr(event.error_code, "name", event.error_code)
                    raise ConnectionResetError(f"the endpoint reset the request ({code})")
                elif isinstance(event, events.StreamEnded):
                    self.is_spent |= bool(rest)  # it answered early, and the stream stays open
                    self._send()
                    return got, content

    def _send(self) -> None:
        """A server that has closed the connection may have answered first. Reading tells."""
        try:
            self._sock.sendall(self._h2.data_to_send())
        except (ConnectionError, ssl.SSLError):
            self.is_spent = True

    def _next_events(self, stream: int) -> list[events.Event]:
        head = self._read(_FRAME_HEAD)
        if (length := int.from_bytes(head[:3], "big")) > self._h2.max_inbound_frame_size:
            raise http.client.HTTPException("the answer is not HTTP/2")
        payload = self._read(length)
        if head[3] != _GOAWAY:
            return self._h2.receive_data(head + payload)
        # A server that restarts still answers the streams up to the one it names, but `h2` would read no further.
        self.is_spent = True
        if int.from_bytes(payload[:4], "big") < stream:
            why = payload[8:].decode(errors="replace")
            raise ConnectionResetError(f"the endpoint is closing the connection{why and ': '}{why}")
        return []

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if (left := self._deadline - monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._sock.settimeout(left)
            if not (more := self._sock.recv(size - len(data))):
                raise ConnectionResetError("the endpoint closed the connection")
            data += more
        return data


def _retry_delay(trailers: dict[str, str]) -> float | None:
    """The Collector puts it in the status's details. Some servers give it a trailer of its own."""
    try:
        status, own = (base64.b64decode(trailers.get(name, "") + "==") for name in _DELAYS)  # sent unpadded
    except ValueError:
        return None
    packed = [each.value for each in parsed(Status, status).details if each.Is(RetryInfo.DESCRIPTOR)]
    info = parsed(RetryInfo, packed[0] if packed else own)
    return info.retry_delay.seconds + info.retry_delay.nanos / 1e9 if info.HasField("retry_delay") else None
