"""Replays a simulated job's steps through real agents, a real gateway and a real Jaeger. Linux only.

    python -m benchmarks.fleet [--ranks N] [--steps N] [--detailed N] [--keep-percent P] [--disk]
    python -m benchmarks.fleet --watch folder|jaeger [--ranks N] [--steps N] [--detailed N]

Exits non-zero unless every kept step is in Jaeger with each of its spans once, and `otel-gpu report`
names the planted straggler and nobody else. With `--watch` it measures how `otel-gpu watch` keeps up instead.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import live
from tests.backends.job import RANKS_PER_HOST, Job
from tests.backends.sender import request, send, span
from tests.support.backends import CONFIG, Collector, Jaeger, clean_environment, poll

SERVICE = "fleet"
STEPS_PER_EXPORT = 5  # steps of a second, under OTEL_BSP_SCHEDULE_DELAY=5000


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1024, help="(1024)")
    parser.add_argument("--steps", type=int, default=30, help="(30)")
    parser.add_argument("--agents", type=int, default=8, help="Collectors that the hosts share (8)")
    parser.add_argument("--detailed", type=int, help="ranks that export spans below the step (all)")
    parser.add_argument("--keep-percent", type=float, default=100, help="the gateway's share (100)")
    parser.add_argument("--decision-wait", type=int, default=30, help="the gateway's, in seconds (30)")
    parser.add_argument("--disk", action="store_true", help="Jaeger keeps its traces on disk")
    parser.add_argument("--seed", type=int, default=0, help="chooses the straggler and the noise (0)")
    parser.add_argument(
        "--watch", choices=("folder", "jaeger"), help="measure `otel-gpu watch` on this source"
    )
    return parser.parse_args()


def encode(job, steps, agents):
    """Each agent's requests, and the ids of each step's spans by trace id."""
    requests, expected = defaultdict(list), {}
    for first in range(0, steps, STEPS_PER_EXPORT):
        window = [job.step() for _ in range(min(STEPS_PER_EXPORT, steps - first))]
        for step in window:
            expected[step[0][0].trace_id.hex()] = sorted(one.span_id.hex() for rank in step for one in rank)
        for rank in range(job.ranks):
            body = job.request(rank, [one for step in window for one in step[rank]])
            requests[rank // RANKS_PER_HOST % agents].append(body)
    return requests, expected


def replay(requests, agents, jaeger, timeout):
    """Sends everything as fast as it is taken, and returns once the gateway has judged all of it."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(agents)) as pool:
        list(pool.map(lambda number: send(agents[number], *requests[number]), requests))
    print(f"the agents accepted everything in {time.perf_counter() - start:.1f} s")
    for agent in agents:
        # The error makes the gateway keep the root, which appears only once it is judged.
        root = span("marker")
        send(agent, request("marker", [root, span("marker", parent=root, error=True)]))
    jaeger.spans("marker", 2 * len(agents), timeout)


def count_whole_steps(jaeger, expected, keep_all):
    def ids(trace_id):
        return sorted(one["span_id"] for one in jaeger.trace(trace_id, raw=True))

    whole = 0
    for trace_id, sent in expected.items():
        found = poll(
            lambda trace_id=trace_id: ids(trace_id),
            lambda found, sent=sent: len(found) >= len(sent) or not (found or keep_all),
            timeout=120,
        )
        if found != sent and (found or keep_all):
            lost, doubled = len(set(sent) - set(found)), len(found) - len(set(found))
            raise SystemExit(
                f"trace {trace_id}: of {len(sent):,} spans, {lost:,} lost and {doubled:,} doubled"
            )
        whole += found == sent
    return whole


def find_stragglers(jaeger):
    start = time.perf_counter()
    command = [sys.executable, "-m", "otel_gpu", "report", jaeger.url, "--service", SERVICE, "--json"]
    report = json.loads(subprocess.check_output(command, env=clean_environment()))
    print(f"otel-gpu report took {time.perf_counter() - start:.1f} s")
    return [(one["rank"], one["span"]) for one in report["stragglers"]]


def main():
    options = parse_options()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.2f}")
    if options.watch:
        live.measure(
            options.ranks, options.detailed or options.ranks, options.steps, options.watch == "jaeger"
        )
        return
    detailed = random.Random(options.seed).sample(range(options.ranks), options.detailed or options.ranks)
    straggler = random.Random(options.seed + 1).randrange(options.ranks)
    job = Job(SERVICE, options.ranks, straggler=straggler, detailed=set(detailed), seed=options.seed)
    requests, expected = encode(job, options.steps, options.agents)
    per_step = sum(map(len, expected.values())) // options.steps
    size = sum(len(body) for bodies in requests.values() for body in bodies) / options.steps
    print(
        f"{options.ranks:,} ranks, {options.steps} steps; a step is {per_step:,} spans, {size / 1e6:.2f} MB"
    )

    sampling = {
        "GATEWAY_KEEP_PERCENT": str(options.keep_percent),
        "GATEWAY_DECISION_WAIT": f"{options.decision_wait}s",
    }
    with contextlib.ExitStack() as running:
        start = running.enter_context
        folder = Path(start(tempfile.TemporaryDirectory()))
        storage = [CONFIG / "jaeger-disk.yaml"] if options.disk else []
        jaeger = start(Jaeger(folder, *storage, JAEGER_DATA_DIR=str(folder / "data")))
        gateway = start(Collector(folder, jaeger.otlp_address, CONFIG / "gateway.yaml", **sampling))
        agents = [
            start(Collector(folder / f"agent-{n}", gateway.otlp_address)) for n in range(options.agents)
        ]

        replay(requests, agents, jaeger, timeout=options.decision_wait + 300)
        kept = count_whole_steps(jaeger, expected, keep_all=options.keep_percent >= 100)
        print(
            f"Jaeger has {kept} of {options.steps} steps, each whole: {kept * per_step:,} spans, none twice"
        )
        for name, server in {"an agent": agents[0], "the gateway": gateway, "Jaeger": jaeger}.items():
            print(f"{name}: {server.cpu_seconds():.1f} CPU-s, peak {server.peak_bytes() / 1e6:,.0f} MB")

        found = find_stragglers(jaeger)
        print(f"planted: rank {job.straggler} in forward; found: {found}")
        if options.disk:
            jaeger.stop()
            used = sum(file.stat().st_blocks * 512 for file in (folder / "data").rglob("*"))
            print(f"on disk: {used / 1e6:,.0f} MB")
    if found != [(job.straggler, "forward")]:
        raise SystemExit("the report did not name exactly the planted straggler")


if __name__ == "__main__":
    main()
