"""Sends to an OTLP endpoint, by its protocol."""

from __future__ import annotations

from urllib.parse import urlsplit

from otel_gpu._export import protobuf
from otel_gpu._export.otlp import Destination
from otel_gpu._export.over_http import Http
from otel_gpu._export.senders import Batch, Reply, Sender
from otel_gpu._util.unmocked import create_connection


def connect(to: Destination) -> Http:
    """It reads the settings now, and connects at the first request.

    A request imports nothing: a child that is forked meanwhile would wait for that module's lock for ever.
    """
    if not to.is_grpc:
        return Http(to)
    from otel_gpu._export.over_grpc import Grpc

    return Grpc(to)


def listens(to: Destination) -> bool:
    """Whether anything on this host has the endpoint's port. A proxy is not asked."""
    try:
        create_connection((urlsplit(to.url).hostname, to.port), timeout=1).close()
    except OSError:
        return False
    return True


class OtlpSender(Sender):
    def __init__(self, to: Destination) -> None:
        self._connection = connect(to)

    def send(self, batch: Batch, timeout: float) -> Reply:
        return self._connection.post(protobuf.encode(batch), len(batch.spans), timeout)

    def rest(self) -> None:
        """An idle connection can die unseen, and a gRPC server that stops waits for it to answer a ping."""
        self._connection.close()

    def shutdown(self) -> None:
        self._connection.close()
