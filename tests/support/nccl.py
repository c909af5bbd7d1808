"""Runs ranks on NCCL, one for each device: on GPUs, or on the simulated runtime.

`run_job` and `torchrun` start a whole job, which may fail or hang. `Ranks` keeps a healthy group for many short checks.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, wait

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from tests import cudasim
from tests.support import gpu
from tests.support.backends import free_address
from tests.support.programs import ROOT

JOB = ROOT / "tests" / "nccl" / "job.py"
#: After a timeout the watchdog otherwise waits before it ends the process: 60 s up to torch 2.14, and 15 s since.
PROMPT_ABORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 500}


def most_ranks():
    return torch.cuda.device_count() if cudasim.has_real_gpu() else 8


def need(ranks):
    if most_ranks() < ranks:
        pytest.skip(f"it needs {ranks} GPUs")


def dump_folder(programs):
    """Where the watchdog leaves Flight Recorder dumps, as `rank_N`."""
    return programs.home / "dumps"


def _settings(programs, ranks):
    dump_folder(programs).mkdir(exist_ok=True)
    return {
        "CUDASIM_DEVICES": ranks,
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCH_FR_DUMP_TEMP_FILE": dump_folder(programs) / "rank_",
    }


@contextlib.contextmanager
def started(programs, ranks, *words, **settings):
    """The process of `torchrun WORDS`. Its ranks end with the block."""
    need(ranks)
    port = free_address().rsplit(":", 1)[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = _settings(programs, ranks) | settings
    launcher = programs.launch("-m", "torch.distributed.run", *options, *words, **settings)
    try:
        yield launcher
    finally:
        if launcher.poll() is None:
            launcher.terminate()  # each rank has a process group of its own, so only torchrun can end them
            launcher.communicate()


def torchrun(programs, ranks, *words, status=0, **settings):
    """Runs `torchrun WORDS` to its end. Its status is 1 if a rank failed."""
    with started(programs, ranks, *words, **settings) as launcher:
        return programs.finish(launcher, status)


def run_job(programs, arguments, *, ranks=3, traced=True, status=0, **settings):
    """Runs `tests/nccl/job.py` with arguments such as "fsdp2 clip slow_gpu@1", by default under `otel-gpu run`."""
    runner = ["-m", "otel_gpu", "run"] if traced else []
    return torchrun(programs, ranks, *runner, JOB, *arguments.split(), status=status, **settings)


class Ranks:
    """Processes with a default group on NCCL. They start at the first `run`, and again after one that failed."""

    def __init__(self, programs, size, **settings):
        need(size)
        self.size = size
        self._programs, self._settings = programs, _settings(programs, size) | settings
        self._log = programs.home / "ranks.log"
        self._processes, self._pipes = [], []

    def run(self, function, *arguments, timeout=180):
        """What `function(rank, *arguments)` returns on each rank. It may be a nested function."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps((function, arguments)))
            return self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for pipe in self._pipes:
            pipe.close()
        self._processes, self._pipes = [], []

    def _start(self):
        store = self._programs.home / f"store-{time.monotonic_ns()}"
        for rank in range(self.size):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.size}
            ours, theirs = socket.socketpair()
            with theirs, self._log.open("a") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(theirs.fileno()), store.as_uri()],
                    env=self._programs.environment(**self._settings | place),
                    cwd=self._programs.home,
                    pass_fds=[theirs.fileno()],
                    stdout=log,
                    stderr=log,
                )
            self._processes.append(process)
            self._pipes.append(Connection(ours.detach()))

    def _collect(self, deadline):
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, (
                f"no answer from ranks {list(map(self._pipes.index, waiting))}\n{self._log.read_text()}"
            )
            for pipe in ready:
                try:
                    results[pipe], error = pipe.recv()
                except (EOFError, ConnectionError):
                    error = f"it died\n{self._log.read_text()}"
                assert error is None, f"rank {self._pipes.index(pipe)}: {error}"
        return [results[pipe] for pipe in self._pipes]


def host_barrier():
    """On a rank of `Ranks`: waits for the other ranks' hosts, and leaves the GPU alone."""
    store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    goal = -(-store.add("host_barrier", 1) // size) * size
    while store.add("host_barrier", 0) < goal:
        time.sleep(0.01)


def _serve(pipe, store):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(device := torch.device("cuda", rank))
    gpu.start(device)
    dist.init_process_group(
        "nccl", store, timeout=timedelta(seconds=120), world_size=size, rank=rank, device_id=device
    )
    dist.all_reduce(torch.zeros(1, device=device))  # on GPUs the first one blocks the host while it connects
    while True:
        torch.cuda.synchronize()
        function, arguments = cloudpickle.loads(pipe.recv_bytes())
        try:
            pipe.send((function(rank, *arguments), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
