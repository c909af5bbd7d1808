"""What tracing adds to a serving engine.

    python -m benchmarks.engines [--rounds N]

The host's time is that of the library's wrappers for vLLM, at a batch of 256, around a scheduler and a worker that do
nothing. A real step's time varies by far more than is to be measured. It is taken on a GPU, or the simulated one.

The throughput is that of the real vLLM on the CPU (see tests/engines). A traced engine and an untraced one take turns.
"""

import argparse
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from benchmarks.uncertainty import interval
from tests import cudasim
from tests.engines import servers

BATCH, STEPS, STEP_S = 256, 1000, 0.004
TARGET_US, TARGET_RATIO = 200, 1.01
LOADS = {"decoding": 0, "a request ends and another begins in each step": 1}


class Request:
    num_prompt_tokens = num_computed_tokens = num_tokens = 100
    num_output_tokens, trace_headers = 0, None

    def __init__(self, number):
        self.request_id, self.arrival_time = f"cmpl-{number:032x}", time.time()

    def get_finished_reason(self):
        return "stop"


def host_time(turnover):
    """Microseconds of CPU time in a step: on the engine's thread, and on all."""
    import torch

    import otel_gpu
    from otel_gpu._entry import automatic
    from otel_gpu._instrumentation.table import TABLE

    automatic.start(None)
    torch.zeros(1, device="cuda")
    seams = {path: around for _, path, around in next(one for one in TABLE if one.name == "vllm").seams()}
    model = SimpleNamespace(served_model_name="model", runner_type="generate")
    worker = SimpleNamespace(
        rank=0, model_config=model, parallel_config=SimpleNamespace(tensor_parallel_size=1)
    )
    scheduler = SimpleNamespace(
        vllm_config=SimpleNamespace(model_config=model),
        kv_cache_manager=SimpleNamespace(usage=0.5),
        get_request_counts=lambda: (BATCH, 0),
    )

    def run(call):
        tokens, own, whole = {}, 0, time.process_time()
        for step in range(STEPS):
            new = [Request(BATCH * step + n) for n in range(turnover if step else BATCH)]
            tokens |= {request.request_id: 1 for request in new}
            scheduler.finished_req_ids = set(list(tokens)[: turnover if step < STEPS - 1 else None])
            for request in new:  # in the front end's process, but counted in all
                call("OutputProcessor.add_request", None, None, request)
            batch = SimpleNamespace(
                num_scheduled_tokens=tokens, total_num_scheduled_tokens=len(tokens), preempted_req_ids=None
            )
            began = time.thread_time()
            for request in new:
                call("Scheduler.add_request", None, scheduler, request)
            call("Scheduler.schedule", batch, scheduler)
            call("Worker.execute_model", None, worker, pickle.loads(pickle.dumps(batch)))
            call("Worker.sample_tokens", None, worker)
            for request in new:
                request.num_output_tokens = 100
            call("Scheduler.update_from_output", None, scheduler)
            own += time.thread_time() - began
            for key in scheduler.finished_req_ids:
                del tokens[key]
            time.sleep(STEP_S)
        otel_gpu.flush(60)
        return own, time.process_time() - whole

    bare = run(lambda path, result, *args: result)
    traced = run(lambda path, result, *args: seams[path](lambda *_: result, args, {}))
    return [(after - before) / STEPS * 1e6 for before, after in zip(bare, traced, strict=True)]


def throughput(home, rounds):
    """For each round, the traced engine's time over the untraced one's; and the milliseconds of a step."""
    model, tokens = servers.write_model(home / "model", layers=4, width=384), 64
    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(servers.Server("vllm", home / str(traced), model, traced=traced))
            for traced in (False, True)
        ]
        times = {server: [] for server in both}
        for number in range(rounds + 1):
            for server in both[:: 1 if number % 2 else -1]:
                began = time.perf_counter()
                server.complete([servers.prompt(12, first) for first in range(8)], tokens)
                times[server].append(time.perf_counter() - began)
                time.sleep(1.5)  # an idle engine spins for a second
    bare, traced = (own[1:] for own in times.values())
    return [b / a for a, b in zip(bare, traced, strict=True)], median(bare) / tokens * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40, help="of the throughput; 0 leaves that out")
    parser.add_argument("--turnover", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.turnover is not None:
        return print(json.dumps(host_time(args.turnover)))
    print("| Case | Measured | Target |\n|---|---|---|")
    met = True
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | cudasim.environment() | {"OTEL_GPU_TRACE_DIR": home}
        for load, turnover in LOADS.items():
            command = [sys.executable, "-m", "benchmarks.engines", f"--turnover={turnover}"]
            own, whole = json.loads(subprocess.check_output(command, env=environment))
            met &= own <= TARGET_US
            print(
                f"| A step of {BATCH} requests: {load} | {own:.0f} µs on the engine's thread, {whole:.0f} µs on all "
                f"| {TARGET_US} µs |",
                flush=True,
            )
        if args.rounds:
            ratios, step_ms = throughput(Path(home), args.rounds)
            met &= median(ratios) <= TARGET_RATIO
            low, high = map(float, interval(ratios).split(" to "))
            noisy = ", so the noise is larger than the target" * (high - low > 2 * (TARGET_RATIO - 1))
            print(
                f"| vLLM on the CPU, with steps of {step_ms:.0f} ms | {median(ratios):.3f} times as long "
                f"({interval(ratios)}{noisy}) | {TARGET_RATIO} |"
            )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
