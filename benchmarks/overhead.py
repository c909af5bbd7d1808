"""What tracing costs, side by side with the alternatives. Linux only.

    python -m benchmarks.overhead [--only PART ...] [--rounds N]

Each contender has a process of its own, which exports over OTLP/HTTP to a receiver in this one. They take
turns, in a new order each round, so that a slow moment of the machine hits all alike. Figures are medians.
"""

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from benchmarks import contenders as who
from benchmarks.contenders import CONTENDERS, NONE, OURS, PEERS, PLAIN, UNCHANGED, VARIANTS
from benchmarks.uncertainty import interval
from tests import cudasim
from tests.support import nccl
from tests.support.receiver import Receiver

SPANS = 10_000  # enough for a round to hold its share of collections, and of the background threads' work
RANKS = 2
PEERS_HOME = Path(sys.prefix, "peers")


class Counting(Receiver):
    count = 0

    def _take(self, request):
        scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
        # A collection, a heartbeat or a bar of the GPU timeline must not make up for a span that was lost.
        names = (span.name for scope in scopes for span in scope.spans)
        self.count += sum(not (name.endswith(("gc", "]")) or name.startswith("otel_gpu.")) for name in names)
        return ExportTraceServiceResponse()


class Contender:
    def __init__(self, name, **variables):
        self.receiver = Counting()
        env = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
        env |= cudasim.environment() | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.receiver.http(),
            "no_proxy": "127.0.0.1",
        }
        env |= variables
        if name in PEERS:
            env["PYTHONPATH"] = str(PEERS_HOME / PEERS[name])
        run = ["-m", "otel_gpu", "run"] * (name == UNCHANGED)
        command = [sys.executable, *run, "-m", "benchmarks.workloads", name]
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, *request):
        self.send(*request)
        return self.answer()

    def send(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def delivered(self, *request):
        """The answer, and how many spans arrived meanwhile."""
        before = self.receiver.count
        return self.ask(*request), self.receiver.count - before

    def close(self):
        self.process.communicate()
        self.receiver.close()


class Job:
    """A contender with a process for each rank. The slowest one answers."""

    def __init__(self, name, layout, folder):
        shared = {"WORLD_SIZE": str(RANKS), "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self.ranks = [Contender(name, RANK=str(n), LOCAL_RANK=str(n), **shared) for n in range(RANKS)]
        self._each("join_group", layout, Path(folder, f"store-{layout}-{name == NONE}").as_uri())

    def _each(self, *request):
        for rank in self.ranks:
            rank.send(*request)
        return [rank.answer() for rank in self.ranks]

    def ask(self, *request):
        return max(self._each(*request))

    def close(self):
        for rank in self.ranks:  # a group ends only when all its ranks leave
            rank.process.stdin.close()
            rank.process.stdin = None
        for rank in self.ranks:
            rank.close()


class Benchmark:
    def __init__(self, rounds):
        self.rounds = rounds
        absent = [name for name, folder in PEERS.items() if not (PEERS_HOME / folder).exists()]
        for name in absent:
            print(f"{name} is left out: `make bench` installs it.")
        self.all = {name: Contender(name) for name in CONTENDERS | VARIANTS if name not in absent}
        self.side_by_side = [name for name in self.all if name in CONTENDERS]
        self.ours = self.all[OURS]
        self.targets = []
        self.shuffled = random.Random(0).sample

    def in_turns(self, names, measure, rounds):
        """Each contender's answers, after a round to warm up."""
        orders = [self.shuffled([*names], len(names)) for _ in range(rounds + 1)]
        turns = [{name: measure(self.all[name]) for name in order} for order in orders][1:]
        return {name: [turn[name] for turn in turns] for name in names}

    def target(self, what, value, limit, unit):
        self.targets.append(
            [what, f"{value:.4g}{unit}", f"{limit:g}{unit}", "met" if value <= limit else "MISSED"]
        )

    def cost(self):
        answers = self.in_turns(self.all, lambda each: each.delivered("spans", SPANS), self.rounds * 2)
        caller, whole = {}, {}
        for name, rounds in answers.items():
            extra = [
                [a - b for a, b in zip(got, bare, strict=True)]
                for (got, _), (bare, _) in zip(rounds, answers[NONE], strict=True)
            ]
            if name != NONE:
                caller[name] = median(each[0] for each in extra) / SPANS * 1e6
                whole[name] = (
                    median(
                        each[1] / (SPANS if "TraceML" in name else count)  # which sends nothing
                        for each, (_, count) in zip(extra, rounds, strict=True)
                    )
                    * 1e6
                )
        rows = [[name, f"{caller[name]:.1f} µs", f"{whole[name]:.1f} µs"] for name in caller]
        table(["CPU time", "Caller, a span", "Whole process, a delivered span"], rows)
        for what, name, limit in (
            ("Caller, as a decorator", OURS, 1),
            ("Caller, as a block", who.BLOCK, 1),
            ("Caller, on an application's own provider", who.THEIR_PROVIDER, 1.8),
            ("Caller, without the helper", who.PYTHON_PATH, 2.2),
            ("Caller, without the helper, time only", who.TIME_ONLY, 1),
        ):
            self.target(f"{what}, against a plain span", caller[name] / caller[PLAIN], limit, "×")
        self.target("Whole process, against a plain span", whole[OURS] / whole[PLAIN], 1.1, "×")

    def _slowdown(self, title, limit, pairs, judged=OURS, above=None):
        """`pairs` has, for each contender, the traced and the untraced seconds of each round.

        With `above`, the limit is a margin over that contender's figure.
        """
        ratios = {name: [traced / bare for traced, bare in rounds] for name, rounds in pairs.items()}
        rows = [
            [
                name,
                f"{median(bare for _, bare in pairs[name]) * 1e3:.3f} ms",
                f"{median(ratios[name]):.3f}×",
                interval(ratios[name]),
            ]
            for name in pairs
        ]
        table([title, "Untraced", "Against that", "95% interval"], rows)
        if above is not None:
            limit = round(limit + median(ratios[above]), 4)
        self.target(title, median(ratios[judged]), limit, "×")

    def pipelined(self):
        request = "pipelined", self.ours.ask("rounds_per_ms"), 500
        pairs = self.in_turns(self.side_by_side, lambda each: each.ask(*request), self.rounds * 2)
        for name, more in self.in_turns(
            [PLAIN, OURS], lambda each: each.ask(*request), self.rounds * 8
        ).items():
            pairs[name] += more  # these two are close to each other, and to the target
        self._slowdown("Regions of 1 ms host and 1 ms GPU", 1.10, pairs)

    def _steps(self, names, rounds):
        answers = self.in_turns(names, lambda each: each.ask("training", 8), rounds)
        return {name: list(zip(answers[name], answers[NONE], strict=True)) for name in names if name != NONE}

    def training(self):
        pairs = self._steps(self.side_by_side, self.rounds * 2)
        self._slowdown("Transformer step with 20 spans", 0.005, pairs, above=PLAIN)

    def unchanged(self):
        self.all[UNCHANGED] = Contender(UNCHANGED)
        pairs = self._steps([NONE, UNCHANGED], self.rounds * 4)
        self._slowdown("Transformer step under `otel-gpu run`", 1.02, pairs, UNCHANGED)
        self.all.pop(UNCHANGED).close()  # left idle, it would report a stall

    def nccl(self):
        if nccl.most_ranks() < RANKS:
            print(f"The steps on NCCL are left out: they need {RANKS} GPUs.\n")
            return
        alone = self.all
        for layout in ("DDP", "FSDP2"):
            with tempfile.TemporaryDirectory() as folder:
                self.all = {name: Job(name, layout, folder) for name in (NONE, UNCHANGED)}
                try:
                    pairs = self._steps([NONE, UNCHANGED], self.rounds * 4)
                finally:
                    jobs, self.all = self.all, alone
                    for job in jobs.values():
                        job.close()
            self._slowdown(f"{layout} step on NCCL under `otel-gpu run`", 1.02, pairs, UNCHANGED)

    def pauses(self):
        answers = {name: self.all[name].ask("pauses", 10) for name in (NONE, PLAIN, OURS)}
        rows = [[name, *(f"{gap * 1e3:.2f} ms" for gap in gaps)] for name, gaps in answers.items()]
        table(["Longest pause between two spans", "p99", "Maximum"], rows)

    def off(self):
        off, debug, block = (seconds * 1e6 for seconds in self.ours.ask("switched_off"))
        self.target("Level off, over the bare call", off, 0.3, " µs")
        self.target("A debug span at info, over the bare call", debug, 0.3, " µs")
        self.target("A `with` block at level off", block, 1, " µs")

    def idle(self):
        self.target("Idle process, of a core", self.ours.ask("idle", 10) * 100, 0.1, "%")
        for what, *how in (
            ("in a span of 10 s", 10, 1, False),
            ("in spans of 100 ms", 0.1, 100, False),
            ("in spans of 100 ms on a flickering stream", 0.1, 100, True),
        ):
            time.sleep(2)  # it has all of its credit to spend
            share = self.all[who.IDLE].ask("sampling", *how)
            self.target(f"The idle sampler {what}, of a core", share * 100, 2, "%")

    def open(self):
        for nested, how in ((True, "nested"), (False, "side by side")):
            pairs = [
                [self.ours.ask("while_open", n, nested, 2000) for n in (1000, 10)] for _ in range(self.rounds)
            ]
            self.target(
                f"1,000 spans open against 10, {how}", median(many / few for many, few in pairs), 2, "×"
            )

    def million(self):
        fresh = Contender(OURS)
        tenths, count = fresh.delivered("marathon", 1_000_000, 8, 5000)
        fresh.close()
        costs, sizes = zip(*tenths, strict=True)
        print(
            "A million spans, the callers' µs a span in each tenth:",
            *(f"{cost * 1e6:.0f}" for cost in costs),
            "\n",
        )
        self.target("A million spans from 8 threads at 5,000 a second: lost", 1_000_000 - count, 0, "")
        self.target("The same: growth after the first 100,000", (max(sizes) - sizes[0]) / 1e6, 10, " MB")
        self.target(
            "The same: cost in the second half against the first",
            median(costs[5:]) / median(costs[:5]),
            1.2,
            "×",
        )


def table(header, rows):
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)


def main():
    parts = ["cost", "pipelined", "training", "unchanged", "nccl", "pauses", "off", "idle", "open", "million"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=parts, metavar="PART", help=", ".join(parts)
    )
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    subprocess.run(
        [sys.executable, "-m", "otel_gpu", "native", "status"], env=os.environ | cudasim.environment()
    )
    benchmark = Benchmark(args.rounds)
    try:
        devices = {each.ask("device") for each in benchmark.all.values()}
        where = (
            f"a GPU: {devices.pop()}" if cudasim.has_real_gpu() else "the simulated CUDA runtime, not a GPU"
        )
        print(f"On {where}. Python {platform.python_version()}, {os.cpu_count()} cores.\n")
        for part in args.only:
            getattr(benchmark, part)()
    finally:
        for each in benchmark.all.values():
            each.close()
    table(["Target", "Measured", "At most", ""], benchmark.targets)
    return any(row[-1] != "met" for row in benchmark.targets)


if __name__ == "__main__":
    sys.exit(main())
