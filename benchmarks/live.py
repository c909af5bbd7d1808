"""The part of `benchmarks.fleet` that measures `otel-gpu watch` on a job that takes a step a second.

The clock moves on by the CPU time of each look and by the pause after it, so other load does not count. The job writes
what it would have written meanwhile. A watch that does not keep up gets more to read with each look.
"""

import contextlib
import functools
import json
import random
import resource
import tempfile
import time
import urllib.request
from pathlib import Path
from unittest import mock

from otel_gpu._analysis.live import screen
from otel_gpu._analysis.live.watcher import Watcher
from otel_gpu._analysis.readers.sources import Query
from otel_gpu._cli.watch import pause_s
from tests.analysis.samples import EPOCH_NS, attributes, request, span
from tests.support.backends import poll, running_stack

SERVICE, PROMISE_S, MOST_BYTES = "fleet", 15, 10**9
#: A straggler takes this many slow steps to tell.
EVIDENCE_STEPS, SLOWER_S = 5, 0.25
STACK = '  File "/work/train.py", line 88, in main\n    loss.backward()\n'


class Job:
    """From step `onset` on, the last rank holds the others up. All but the first `detailed` export only steps."""

    def __init__(self, ranks, detailed, onset, began):
        self.ranks, self.detailed, self.onset = ranks, detailed, onset
        self._began_ms, self._random = began * 1000 - EPOCH_NS / 1e6, random.Random(0)
        self.number, self.elapsed_s = 0, 0.0

    @property
    def next_end_s(self):
        return self.elapsed_s + 1 + SLOWER_S * (self.number >= self.onset)

    def step(self):
        """Each rank's line, as it exports about once a second."""
        number, age_ms, slow = (
            self.number,
            1000 * self.elapsed_s,
            1000 * SLOWER_S * (self.number >= self.onset),
        )
        self.number, self.elapsed_s = number + 1, self.next_end_s
        start, trace = self._began_ms + age_ms, f"{number + 1:032x}"
        reduced, length = 950 + slow, 999 + slow
        figures = {"gpu.device": "cuda:0", "gpu.queue_ms": 0.01, "distributed.world_size": self.ranks}
        figures |= {f"gpu.memory.{name}_bytes": 20 * 2**30 for name in ("start", "end", "reserved")}
        own = {
            "training.step": number,
            "training.run_id": "run",
            "otel_gpu.role": "step",
            "host.cpu_ms": 700.0,
        }
        own |= {"training.scalar.loss": 1.0, "training.scalar.lr": 0.01, "host.memory.resident_bytes": 2**33}
        shared = attributes(figures | own)
        for rank in range(self.ranks):
            spans = [step := span("step", start, length, trace=trace, gpu=length, peak=2**35, rank=rank)]
            step["attributes"] += shared
            work = self._random.gauss(900, 5) + slow * (rank == self.ranks - 1)
            if self.detailed < self.ranks:
                parts = {"dataloader": 10.0, "forward": work - 510, "backward": 500.0, "optimizer.step": 49.0}
                outline = {"training.work.spans": list(parts), "training.work.ms": list(parts.values())}
                step["attributes"] += attributes(outline | {"training.waited_ms": reduced - work})
            if rank < self.detailed:
                ends = {"dataloader": 10, "forward": work - 500, "backward": work, "gradient_wait": reduced}
                at = 0
                for name, end in (ends | {"optimizer.step": length}).items():
                    spans.append(
                        span(
                            name,
                            start + at,
                            end - at,
                            parent=step,
                            gpu=float(end - at),
                            rank=rank,
                            more=figures,
                        )
                    )
                    at = end
            if number == 0 or (number + rank) % 10 == 0:
                record = {"otel_gpu.role": "process", "otel_gpu.process.lineage": f"elsewhere:{rank}:1"}
                record |= {"otel_gpu.process.age_ms": age_ms, "otel_gpu.process.steps": number}
                record |= {"code.stacktrace": STACK, "distributed.world_size": self.ranks}
                beat = "otel_gpu.process.heartbeat"
                spans.append(
                    span(
                        beat, start + rank / 100, 0, trace=f"{rank + 1:016x}{0:016x}", rank=rank, more=record
                    )
                )
            yield request(spans, service=SERVICE, host=f"node{rank // 8}", pid=rank % 8)


def _to_folder(folder, requests):
    for rank, one in enumerate(requests):
        with Path(folder, f"{rank}.jsonl").open("a") as file:
            file.write(json.dumps(one, separators=(",", ":")) + "\n")


def to_jaeger(stack, requests):
    """Returns once Jaeger has the step."""
    entries = [one["resourceSpans"][0] for one in requests]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for first in range(0, len(entries), 200):
        body = json.dumps({"resourceSpans": entries[first : first + 200]}).encode()
        post = urllib.request.Request(
            f"{stack.http_endpoint}/v1/traces", body, {"Content-Type": "application/json"}
        )
        direct.open(post, timeout=60).close()
    spans = [one for entry in entries for one in entry["scopeSpans"][0]["spans"]]
    trace_id = spans[0]["traceId"]
    count = sum(one["traceId"] == trace_id for one in spans)
    poll(lambda: len(stack.jaeger.trace(trace_id, raw=True)), lambda found: found >= count, timeout=120)


def measure(ranks, detailed, steps, through_jaeger):
    """Exits non-zero unless the straggler alone is named in time, and within the memory."""
    now = began = time.time()
    job, looks, named = Job(ranks, detailed, steps, began), [], None
    with contextlib.ExitStack() as running:
        if through_jaeger:
            stack = running.enter_context(running_stack())
            source, write = stack.jaeger_url, functools.partial(to_jaeger, stack)
        else:
            source = running.enter_context(tempfile.TemporaryDirectory())
            write = functools.partial(_to_folder, source)
        watcher = Watcher(Query([source], SERVICE), print)
        evidence = began + steps + EVIDENCE_STEPS * (1 + SLOWER_S)
        now += 1
        while named is None and now < evidence + 2 * PROMISE_S:
            while began + job.next_end_s <= now:
                write(job.step())
            cpu = time.process_time()
            with mock.patch.multiple(time, time=lambda now=now: now, time_ns=lambda now=now: int(now * 1e9)):
                watcher.look()
                lines = screen.frame(watcher, "", 79, 23)
            looks.append(busy := time.process_time() - cpu)
            named = now + busy if watcher.findings else None
            now += busy + pause_s(busy)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(*lines, "", sep="\n")
    print(
        f"{ranks:,} ranks, {detailed} in detail; CPU-s of the last looks:", *(f"{s:.1f}" for s in looks[-5:])
    )
    print(f"{sum(looks) / (now - began):.0%} of a core, peak {peak / 1e6:,.0f} MB")
    if [(one.kind, one.ranks) for one in watcher.findings.values()] != [("straggler", [ranks - 1])]:
        raise SystemExit("watch did not name exactly the planted straggler")
    # At worst the evidence comes just after a look has begun.
    worst = looks[-2] + pause_s(looks[-2]) + looks[-1]
    print(f"named {named - evidence:.1f} s after its {EVIDENCE_STEPS}th slow step; at worst {worst:.1f} s")
    if max(worst, named - evidence) > PROMISE_S or peak > MOST_BYTES:
        raise SystemExit(f"that is more than {PROMISE_S} s or {MOST_BYTES / 1e9:.0f} GB")
