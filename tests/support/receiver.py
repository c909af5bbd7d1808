"""An OTLP endpoint on loopback that a test can inspect, and make misbehave."""

import gzip
import http.server
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from tests.support.needs import program


class Receiver:
    def __init__(self):
        self.answer = 200  # or another HTTP status, or "hang"
        self.requests = []  # path and headers
        self.times = []  # of the requests, by `time.monotonic`
        self.spans = []
        self.rejects = lambda span: False
        self.message = ""  # of a partial success
        self.pauses = []  # the next requests are told to wait: seconds, or over HTTP any Retry-After
        self.max_bytes = 4 << 20  # of a request
        self.released = threading.Event()
        self._stops = []

    @property
    def names(self):
        return [span.name for span in self.spans]

    def _take(self, request):
        spans = [
            s for resource in request.resource_spans for scope in resource.scope_spans for s in scope.spans
        ]
        spans = [
            span for span in spans if span.name != "gc" and not span.name.startswith("otel_gpu.process.")
        ]
        taken = [span for span in spans if not self.rejects(span)]
        self.spans += [span for span in taken if span.name != "gc"]  # which comes by chance
        partial = {"rejected_spans": len(spans) - len(taken), "error_message": self.message}
        return ExportTraceServiceResponse(partial_success=partial if any(partial.values()) else None)

    def http(self, tls=None, port=0):
        receiver = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.requests.append((self.path, {k.lower(): v for k, v in self.headers.items()}))
                if (answer := receiver.answer) == "hang":
                    receiver.released.wait(120)
                    return
                answer = 413 if len(body) > receiver.max_bytes else answer
                receiver.times.append(time.monotonic())
                pause, reply = receiver.pauses.pop(0) if receiver.pauses else None, b""
                if answer == 200 and pause is None and "metrics" not in self.path:
                    body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                    reply = receiver._take(ExportTraceServiceRequest.FromString(body)).SerializeToString()
                self.send_response(answer if pause is None else 429)
                if pause is not None:
                    self.send_header("Retry-After", str(pause))
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *args):
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            context.load_verify_locations(tls[0])
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._stops += [server.shutdown, server.server_close]
        return f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"

    def grpc(self, tls=None, options=(), compression=None):
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

        receiver = self

        class Servicer(service.TraceServiceServicer):
            def Export(self, request, context):
                receiver.requests.append(("grpc", dict(context.invocation_metadata())))
                if receiver.answer == "hang":
                    receiver.released.wait(120)
                if receiver.answer != 200:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "not now")
                receiver.times.append(time.monotonic())
                if receiver.pauses:  # as the Collector says it
                    status = Status(code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], message="slow down")
                    status.details.add().Pack(RetryInfo(retry_delay={"seconds": receiver.pauses.pop(0)}))
                    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
                    context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, status.message)
                return receiver._take(request)

        options = [*options, ("grpc.max_receive_message_length", self.max_bytes)]
        server = grpc.server(ThreadPoolExecutor(8), options=options, compression=compression)
        service.add_TraceServiceServicer_to_server(Servicer(), server)
        if tls:
            certificate, key = (path.read_bytes() for path in tls)
            port = server.add_secure_port(
                "127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)], certificate, True)
            )
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stops.append(lambda: server.stop(0).wait())
        return f"http{'s' if tls else ''}://127.0.0.1:{port}"

    def settings(self, protocol, tls=None):
        """Starts serving, and gives the environment of a program that exports here."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.grpc(tls) if protocol == "grpc" else self.http(tls),
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_GPU_TRACE_DIR": None,
        }

    def close(self):
        self.released.set()
        for stop in self._stops:
            stop()


@pytest.fixture
def receiver():
    made = Receiver()
    yield made
    made.close()


@pytest.fixture(params=["http/protobuf", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A certificate for 127.0.0.1 and its key. It serves as authority, server and client."""
    paths = [tmp_path_factory.mktemp("tls") / name for name in ("certificate.pem", "key.pem")]
    options = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    options += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [program("openssl"), *options, "-out", paths[0], "-keyout", paths[1]], check=True, capture_output=True
    )
    return paths
