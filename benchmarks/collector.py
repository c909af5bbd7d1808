"""How many spans a second one Collector passes on to Jaeger. Linux only.

    python -m benchmarks.collector [--spans N] [--repeats N]

Requests are encoded beforehand and sent on four connections. The clock runs from the first request
until Jaeger has stored the last span.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.backends.job import Job
from tests.backends.sender import send
from tests.support.backends import CONFIG, Collector, Jaeger, fetch, free_address, poll

CONNECTIONS = 4
RANKS = 64
SPANS_PER_STEP = 6


@dataclass(frozen=True)
class Case:
    name: str
    steps_per_request: int = 85  # 510 spans, about the SDK's full batch
    protocol: str = "grpc"
    gateway: bool = False
    disk: bool = False
    share_of_spans: float = 1.0


CASES = [
    Case("gRPC, 510 spans a request"),
    Case("HTTP, 510 spans a request", protocol="http"),
    Case("gRPC, 30 spans a request", steps_per_request=5),
    Case("gateway keeping everything", gateway=True),
    Case("Jaeger on disk", disk=True, share_of_spans=0.2),
]


def encode(spans, steps_per_request):
    """Requests that hold at least `spans` spans, and the exact number."""
    job, bodies, count = Job("benchmark", RANKS), [], 0
    while count < spans:
        steps = [job.step() for _ in range(steps_per_request)]
        bodies += [job.request(rank, [one for step in steps for one in step[rank]]) for rank in range(RANKS)]
        count += RANKS * steps_per_request * SPANS_PER_STEP
    return bodies, count


def own_metrics_at(address):
    """The `--config` value that makes Jaeger serve its own counters."""
    host, port = address.split(":")
    reader = f"{{pull: {{exporter: {{prometheus: {{host: {host}, port: {port}}}}}}}}}"
    return f"yaml:service::telemetry::metrics: {{level: basic, readers: [{reader}]}}"


def stored_spans(address):
    counters = fetch(f"http://{address}/metrics").decode()
    return sum(float(n) for n in re.findall(r"^otelcol_exporter_sent_spans\w*\{.*\} (\S+)$", counters, re.M))


def run(case, bodies, count, folder):
    counters = free_address()
    jaeger_overlays = [own_metrics_at(counters)] + ([CONFIG / "jaeger-disk.yaml"] if case.disk else [])
    overlays = [CONFIG / "gateway.yaml"] if case.gateway else []
    sampling = {"GATEWAY_KEEP_PERCENT": "100", "GATEWAY_DECISION_WAIT": "1s"}
    with (
        Jaeger(folder, *jaeger_overlays, JAEGER_DATA_DIR=str(folder / "data")) as jaeger,
        Collector(folder, jaeger.otlp_address, *overlays, **sampling) as collector,
        ThreadPoolExecutor(CONNECTIONS) as pool,
    ):
        start = time.perf_counter()
        shares = (bodies[first::CONNECTIONS] for first in range(CONNECTIONS))
        list(pool.map(lambda share: send(collector, *share, protocol=case.protocol), shares))
        accepted = time.perf_counter()
        stored = poll(lambda: stored_spans(counters), lambda stored: stored >= count, timeout=300)
        delivered = time.perf_counter()
        if stored != count:
            raise SystemExit(f"{case.name}: Jaeger stored {stored:,.0f} of {count:,} spans")
        return {
            "accepted/s": count / (accepted - start),
            "stored/s": count / (delivered - start),
            "per Collector CPU-s": count / collector.cpu_seconds(),
            "Collector peak MB": collector.peak_bytes() / 1e6,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, default=500_000, help="spans in each run (500,000)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case; the median is shown (3)")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.2f}")
    for case in CASES:
        bodies, count = encode(options.spans * case.share_of_spans, case.steps_per_request)
        runs = []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(run(case, bodies, count, Path(folder)))
        print(f"{case.name}: {count:,} spans of {sum(map(len, bodies)) / count:.0f} bytes")
        for figure in runs[0]:
            values = [one[figure] for one in runs]
            print(
                f"  {figure:20}{statistics.median(values):9,.0f}  ({min(values):,.0f} to {max(values):,.0f})"
            )


if __name__ == "__main__":
    main()
