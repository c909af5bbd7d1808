"""Our own gRPC client against the `grpc` package's server. Tests with the `protocol` fixture cover it too."""

import contextlib
import os
import socket
import socketserver
import threading
import time

import grpc
import h2.config
import h2.connection
import h2.events
import pytest

from tests.support.backends import poll

WORK = """
    otel_gpu.configure()
    otel_gpu.span("work")(os.getpid)()
    otel_gpu.flush(60)
"""


def test_children_that_are_forked_while_an_export_hangs_all_live_and_deliver(programs, receiver):
    receiver.answer = "hang"
    process = programs.start(
        """
        import multiprocessing
        otel_gpu.configure()
        otel_gpu.span("parent")(os.getpid)()
        input()
        statuses = set()
        for _ in range(200):
            child = multiprocessing.get_context("fork").Process(target=otel_gpu.span("child")(os.getpid))
            child.start()
            child.join()
            statuses.add(child.exitcode)
        print(statuses, "grpc" in sys.modules, flush=True)
        input()
        """,
        **receiver.settings("grpc"),
        OTEL_EXPORTER_OTLP_TIMEOUT=100,
        OTEL_BSP_EXPORT_TIMEOUT=100_000,
    )
    assert poll(lambda: receiver.requests, bool, 60)
    receiver.answer = 200
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "{0} False\n"
    assert receiver.names.count("child") == 200
    receiver.released.set()
    print(file=process.stdin, flush=True)
    assert programs.finish(process).err == ""


def test_a_server_that_retires_its_connections_gets_each_span_once(programs, receiver):
    receiver.rejects = lambda span: time.sleep(0.02)  # so that it retires them in the middle of requests
    endpoint = receiver.grpc(
        options=[("grpc.max_connection_age_ms", 100), ("grpc.max_connection_age_grace_ms", 60_000)]
    )
    result = programs.run(
        """
        otel_gpu.configure()
        for number in range(40):
            otel_gpu.span(str(number))(os.getpid)()
            assert otel_gpu.flush(60)
            time.sleep(0.2 if number % 10 == 0 else 0)
        """,
        **receiver.settings("grpc") | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint},
    )
    assert (receiver.names, result.err) == ([str(number) for number in range(40)], "")


@pytest.mark.parametrize("compression", ["none", "gzip", "deflate"])
def test_a_request_larger_than_the_servers_window_arrives(programs, receiver, compression):
    result = programs.run(
        """
        otel_gpu.configure()
        for _ in range(300):
            with otel_gpu.span("work") as span:
                span.set_attribute("noise", os.urandom(2000).hex())
        """,
        **receiver.settings("grpc"),
        OTEL_EXPORTER_OTLP_COMPRESSION=compression,
    )
    assert (receiver.names, result.err) == (["work"] * 300, "")


def test_a_request_that_the_server_finds_too_large_is_lost_with_its_reason_and_the_next_arrives(
    programs, receiver
):
    receiver.max_bytes = 100_000
    result = programs.run(
        """
        otel_gpu.configure()
        for _ in range(100):
            with otel_gpu.span("large") as span:
                span.set_attributes({str(key): os.urandom(1000).hex() for key in range(60)})
        otel_gpu.flush(60)
        otel_gpu.span("small")(os.getpid)()
        """,
        **receiver.settings("grpc"),
    )
    assert receiver.names == ["small"]
    assert "RESOURCE_EXHAUSTED" in result.err


def test_a_program_that_logs_at_debug_sees_none_of_our_headers(programs, receiver):
    result = programs.run(
        """
        import logging
        logging.basicConfig(level=logging.DEBUG)
        otel_gpu.configure()
        otel_gpu.span("work")(os.getpid)()
        otel_gpu.flush(60)
        import hpack
        hpack.Decoder().decode(b"")
        """,
        **receiver.settings("grpc"),
        OTEL_EXPORTER_OTLP_HEADERS="api-key=hush",
    )
    assert receiver.names == ["work"]
    assert [line for line in result.err.splitlines() if "hpack" in line] == ["DEBUG:hpack.hpack:Decoding b''"]


def test_it_tunnels_through_a_proxy(programs, receiver):
    asked = []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline().split()[:2])
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=relay, args=(far, self.request), daemon=True).start()
                relay(self.request, far)

    def relay(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    settings = receiver.settings("grpc")
    address = settings["OTEL_EXPORTER_OTLP_ENDPOINT"].removeprefix("http://")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        programs.run(WORK, **settings, grpc_proxy=url, no_proxy="", NO_PROXY="")
        proxy.shutdown()
    assert (receiver.names, asked) == (["work"], [[b"CONNECT", address.encode()]])


def test_a_plug_ins_credentials_are_used(programs, receiver, certificate, tmp_path):
    (info := tmp_path / "keys-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: keys\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opentelemetry_otlp_credential_provider]\nkeys = keys:make\n")
    pem, key = (path.read_bytes() for path in certificate)
    (tmp_path / "keys.py").write_text(
        f"import grpc\nmake = lambda: grpc.ssl_channel_credentials({pem}, {key}, {pem})"
    )
    receiver.pauses = [1]
    result = programs.run(
        WORK,
        **receiver.settings("grpc", certificate),
        OTEL_PYTHON_EXPORTER_OTLP_GRPC_CREDENTIAL_PROVIDER="keys",
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.getcwd()]),
    )
    assert receiver.names == ["work"], result.err
    assert receiver.times[1] - receiver.times[0] >= 1


def test_an_answer_counts_though_the_server_closes_right_after_it(programs):
    requests = []

    class AnswersOnce(socketserver.BaseRequestHandler):
        def handle(self):
            connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
            connection.initiate_connection()
            events = []
            while not any(isinstance(event, h2.events.StreamEnded) for event in events):
                events += connection.receive_data(self.request.recv(65536))
            requests.append(
                b"".join(event.data for event in events if isinstance(event, h2.events.DataReceived))
            )
            connection.ping(b"are you?")
            connection.send_headers(1, [(":status", "200"), ("content-type", "application/grpc")])
            connection.send_data(1, bytes(5))
            connection.send_headers(1, [("grpc-status", "0")], end_stream=True)
            self.request.sendall(connection.data_to_send())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), AnswersOnce) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        result = programs.run(
            """
            otel_gpu.configure()
            for number in range(10):
                otel_gpu.span(f"<work {number}>")(os.getpid)()
                assert otel_gpu.flush(60)
            """,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{server.server_address[1]}",
            OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
            OTEL_GPU_TRACE_DIR=None,
        )
        server.shutdown()
    assert [b"".join(requests).count(b"<work %d>" % number) for number in range(10)] == [1] * 10
    assert result.err == ""


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_answer_tells_of_rejected_spans(programs, receiver, compression):
    receiver.rejects, receiver.message = bool, "over quota " * 50
    settings = receiver.settings("grpc") | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc(compression=compression)
    }
    assert "1 span lost: the endpoint rejected them" in programs.run(WORK, **settings).err
