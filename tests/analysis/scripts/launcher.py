"""Runs many small jobs for the price of one import of torch, by forking their ranks.

    launcher.py FOLDER 'RANKS SCRIPT ARGS' ...

Job N writes its traces, its output and, if a rank fails, that one's status to FOLDER/N. As under torchrun,
the ranks get SIGTERM when one of them fails, or when their parent gets it.
"""

import contextlib
import importlib
import os
import runpy
import signal
import sys
from pathlib import Path

from tests.support.backends import free_address

AT_ONCE = 3


def become_rank(rank, size, port, words):
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    from otel_gpu._entry import automatic

    automatic.start(None)  # as `otel-gpu run` does, in the Python that it starts
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")
    sys.exit()


def become_parent(folder, size, port, words):
    folder.mkdir(parents=True)
    os.environ["OTEL_GPU_TRACE_DIR"] = str(folder / "traces")
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    ranks = set()
    for rank in range(size):
        ranks.add(os.fork() or become_rank(rank, size, port, words))

    signalled = set()

    def terminate(*_):
        for pid in ranks - signalled:  # once each, as torchrun does
            signalled.add(pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminate)
    while ranks:
        pid, status = os.wait()
        ranks.remove(pid)
        if status and not (folder / "failed").exists():
            (folder / "failed").write_text(str(os.waitstatus_to_exitcode(status)))
            terminate()
    os._exit(0)


for module in ("_dynamo", "distributed.fsdp", "distributed.pipelining", "distributed.tensor.parallel"):
    importlib.import_module(f"torch.{module}")
importlib.import_module("opentelemetry.sdk.trace")
root, *jobs = sys.argv[1:]
for number, job in enumerate(jobs):
    if number >= AT_ONCE:
        os.wait()
    port = free_address().rsplit(":", 1)[1]
    if not os.fork():
        size, *words = job.split()
        become_parent(Path(root, str(number)), int(size), port, words)
for _ in jobs[:AT_ONCE]:
    os.wait()
