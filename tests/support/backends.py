"""The real Collector, Jaeger and Prometheus, run with the files in collector/ on free loopback ports.

As a pytest plugin it gives the session-wide fixture `stack`. Tests share it, so each sends under a
service name of its own. A test that stops a program starts its own with `running_stack`.
"""

import contextlib
import functools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.support.needs import missing, program

RECORDS = "otel_gpu.process."
CONFIG = Path(__file__).resolve().parents[2] / "collector"

_ports_given = set()
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_address():
    """An unused `127.0.0.1:PORT`.

    It lies below the ports that the kernel gives to outgoing connections, so none of those takes it
    while its program starts or restarts.
    """
    for _ in range(1000):
        port = random.SystemRandom().randrange(20_000, 32_000)
        if port not in _ports_given and not listening(f"127.0.0.1:{port}"):
            _ports_given.add(port)
            return f"127.0.0.1:{port}"
    raise RuntimeError("no free port on loopback")


def listening(address):
    """Whether this `127.0.0.1:PORT` is taken. Asks by binding, so that no stranger is contacted."""
    host, port = address.split(":")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, int(port)))
        except OSError:
            return True
    return False


def fetch(url, **query):
    """The body of a GET."""
    with _direct.open(f"{url}?{urllib.parse.urlencode(query)}" if query else url, timeout=120) as reply:
        return reply.read()


def poll(read, done, timeout):
    """Calls `read` until `done` likes the result or the time is up, and returns the last result."""
    deadline = time.monotonic() + timeout
    while not done(result := read()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def clean_environment():
    """This process's environment, less what would reconfigure or reroute the programs."""
    ours = ("OTEL_", "COLLECTOR_", "GATEWAY_", "JAEGER_", "PROFILE_PAGE_")
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(ours) and not name.upper().endswith("_PROXY")
    }


@functools.cache
def binaries():
    """The paths of `collector` and `jaeger`. The first call on a machine may build them, for minutes."""
    found = subprocess.run(
        [program("bash"), CONFIG / "start.sh", "--build-only"], capture_output=True, text=True
    )
    if found.returncode == 127:
        missing(found.stderr.strip())
    if found.returncode:
        raise RuntimeError(f"start.sh --build-only failed:\n{found.stderr[-4000:]}")
    return dict(line.split("=", 1) for line in found.stdout.splitlines())


class Server:
    """A program that can be stopped and started again on the same ports. As a context, it runs.

    `log` holds its output since the last start.
    """

    def __init__(self, command, settings, log, ready_url):
        self.command, self.settings, self.log, self.ready_url = command, settings, log, ready_url
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop(signal.SIGKILL)

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                self.command,
                env=clean_environment() | self.settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            poll(lambda: self.process.poll() is not None or self.ready(), bool, timeout=60)
            if self.process.poll() is not None or not self.ready():
                raise RuntimeError(f"{self.command[0]} did not start:\n{self.log.read_text()[-4000:]}")
        except BaseException:
            self.stop(signal.SIGKILL)
            raise

    def ready(self):
        try:
            fetch(self.ready_url)
        except OSError:
            return False
        return True

    def stop(self, signum=signal.SIGTERM):
        self.process.send_signal(signum)
        return self.process.wait(timeout=60)

    def cpu_seconds(self):
        """User and system time so far. Linux only."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_bytes(self):
        """The highest resident memory so far, mapped files included. Linux only."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])


class Collector(Server):
    """collector.yaml, sending to `export_to`. `overlays` are further `--config` values."""

    def __init__(self, folder, export_to, *overlays, **settings):
        ports = {f"COLLECTOR_{p}_ADDRESS": free_address() for p in ("GRPC", "HTTP", "METRICS", "HEALTH")}
        settings |= ports | {"COLLECTOR_EXPORT_TO": export_to, "COLLECTOR_QUEUE_DIR": str(folder / "queue")}
        super().__init__(
            [binaries()["collector"], *(f"--config={c}" for c in (CONFIG / "collector.yaml", *overlays))],
            settings,
            folder / "collector.log",
            f"http://{ports['COLLECTOR_HEALTH_ADDRESS']}/",
        )
        self.otlp_address = ports["COLLECTOR_GRPC_ADDRESS"]
        self.grpc_endpoint = f"http://{self.otlp_address}"
        self.http_endpoint = f"http://{ports['COLLECTOR_HTTP_ADDRESS']}"
        self.metrics_url = f"http://{ports['COLLECTOR_METRICS_ADDRESS']}/metrics"


class JaegerApi:
    """Reads traces from the Jaeger at `url`.

    Jaeger tidies what it returns: it adds warnings, and hides a span that it got twice. `raw=True` gives
    what was stored, so a test of "exactly once" needs it, from its first read on.
    """

    def __init__(self, url):
        self.url = url

    def spans(self, service, count, timeout=30, *, raw=False):
        """All spans of the service, by start time, once there are at least `count`."""
        search = {
            "query.service_name": service,
            "query.start_time_min": "2000-01-01T00:00:00Z",
            "query.start_time_max": "2100-01-01T00:00:00Z",
            "query.num_traces": 100_000,
            "query.raw_traces": str(raw).lower(),
        }

        def read():
            spans = self._read("traces", **search)
            return [span for span in spans if span["resource"].get("service.name") == service]

        spans = poll(read, lambda found: len(found) >= count, timeout)
        assert len(spans) >= count, (
            f"Jaeger has {len(spans)} of {count} spans of {service} after {timeout} s: "
            f"{sorted({span['name'] for span in spans})[:20]}"
        )
        return spans

    def trace(self, trace_id, *, raw=False):
        """The spans that one trace has now, by start time."""
        return self._read(f"traces/{trace_id}", records=True, raw_traces=str(raw).lower())

    def ui_trace(self, trace_id):
        """The trace as the UI gets it: `spans`, `processes` and `warnings`. Raises where the UI would."""
        (trace,) = json.loads(fetch(f"{self.url}/api/traces/{trace_id}"))["data"]
        return trace

    def _read(self, route, records=False, **query):
        try:
            answer = json.loads(fetch(f"{self.url}/api/v3/{route}", **query))
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 404:
                    return []
                raise
        return sorted(_plain_spans(answer["result"], records), key=lambda span: span["start"])


class Jaeger(Server, JaegerApi):
    """jaeger.yaml. `overlays` are further `--config` values."""

    def __init__(self, folder, *overlays, **settings):
        ports = {f"JAEGER_{p}_ADDRESS": free_address() for p in ("OTLP", "UI", "QUERY")}
        self.otlp_address = ports["JAEGER_OTLP_ADDRESS"]
        JaegerApi.__init__(self, f"http://{ports['JAEGER_UI_ADDRESS']}")
        Server.__init__(
            self,
            [binaries()["jaeger"], *(f"--config={c}" for c in (CONFIG / "jaeger.yaml", *overlays))],
            {"JAEGER_UI_CONFIG": str(CONFIG / "jaeger-ui.json")} | settings | ports,
            folder / "jaeger.log",
            f"{self.url}/api/v3/services",
        )

    def ready(self):
        # The API answers a moment before the receiver is up.
        return super().ready() and "Everything is ready" in self.log.read_text()


class Stack:
    """A Collector that sends to a Jaeger."""

    def __init__(self, collector, jaeger):
        self.collector, self.jaeger = collector, jaeger
        self.grpc_endpoint = collector.grpc_endpoint
        self.http_endpoint = collector.http_endpoint
        self.metrics_url = collector.metrics_url
        self.jaeger_url = jaeger.url
        self.spans = jaeger.spans
        self.ui_trace = jaeger.ui_trace


@contextlib.contextmanager
def running_stack(*jaeger_overlays):
    with (
        tempfile.TemporaryDirectory() as folder,
        Jaeger(Path(folder), *jaeger_overlays) as jaeger,
        Collector(Path(folder), jaeger.otlp_address) as collector,
    ):
        yield Stack(collector, jaeger)


@pytest.fixture(scope="session")
def stack():
    with running_stack() as running:
        yield running


class Prometheus(Server):
    """prometheus.yaml, scraping `targets` (URLs or `host:port`) and applying its rules twice a second."""

    def __init__(self, folder, targets):
        config = yaml.safe_load((CONFIG / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        for rules in config["rule_files"]:
            shutil.copy(CONFIG / rules, folder)
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        addresses = [urllib.parse.urlsplit(t).netloc if "//" in t else t for t in targets]
        (folder / "prometheus-targets.yaml").write_text(yaml.safe_dump([{"targets": addresses}]))
        address = free_address()
        self.url = f"http://{address}"
        command = [
            program("prometheus"),
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
            "--enable-feature=exemplar-storage",
        ]
        super().__init__(command, {}, folder / "prometheus.log", f"{self.url}/-/ready")

    def query(self, promql, timeout=30):
        """`(labels, value)` of each series. Waits for one to exist, and gives `[]` if none does in time."""
        rows = poll(lambda: self._api("query", promql)["result"], bool, timeout)
        return [(row["metric"], float(row["value"][1])) for row in rows]

    def exemplars(self, promql, timeout=30):
        """The labels (`trace_id`, `span_id`) of these series' exemplars. Waits as `query` does."""
        rows = poll(lambda: self._api("query_exemplars", promql), bool, timeout)
        return [exemplar["labels"] for row in rows for exemplar in row["exemplars"]]

    def rules(self):
        """Each rule, with its `health` and, if it is an alerting one, its `alerts`."""
        groups = json.loads(fetch(f"{self.url}/api/v1/rules"))["data"]["groups"]
        return [rule for group in groups for rule in group["rules"]]

    def _api(self, route, promql):
        return json.loads(fetch(f"{self.url}/api/v1/{route}", query=promql))["data"]


@contextlib.contextmanager
def prometheus(*targets):
    """A running `Prometheus`. Its first scrape comes about five seconds after its start."""
    with tempfile.TemporaryDirectory() as folder, Prometheus(Path(folder), targets) as server:
        yield server


def _plain_spans(traces, records=False):
    """Without a process's records of its life, unless they are asked for."""
    for group in traces.get("resourceSpans", []):
        resource = _attributes(group.get("resource", {}))
        for scope in group.get("scopeSpans", []):
            for span in scope.get("spans", []):
                if not records and span.get("name", "").startswith(RECORDS):
                    continue
                status = span.get("status", {})
                yield {
                    "name": span.get("name", ""),
                    "trace_id": span["traceId"],
                    "span_id": span["spanId"],
                    "parent_id": span.get("parentSpanId") or None,
                    "start": int(span["startTimeUnixNano"]),
                    "end": int(span["endTimeUnixNano"]),
                    "attributes": _attributes(span),
                    "resource": resource,
                    "links": [
                        {"trace_id": to["traceId"], "span_id": to["spanId"], "attributes": _attributes(to)}
                        for to in span.get("links", [])
                    ],
                    "events": [
                        {"name": e["name"], "time": int(e["timeUnixNano"]), "attributes": _attributes(e)}
                        for e in span.get("events", [])
                    ],
                    "status": ("UNSET", "OK", "ERROR")[status.get("code", 0)],
                    "status_message": status.get("message", ""),
                }


def _attributes(owner, field="attributes"):
    return {pair["key"]: _value(pair["value"]) for pair in owner.get(field, [])}


def _value(value):
    match value:
        case {"intValue": number}:
            return int(number)
        case {"doubleValue": number}:
            return float(number)
        case {"arrayValue": array}:
            return [_value(item) for item in array.get("values", [])]
        case {"kvlistValue": pairs}:
            return _attributes(pairs, "values")
    return next(iter(value.values()), None)
