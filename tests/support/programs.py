"""Runs programs in real processes, and reads the spans that they wrote."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import cudasim
from tests.support.backends import _plain_spans, free_address

ROOT = Path(__file__).parents[2]
PRELUDE = "import json, os, sys, time\nimport otel_gpu\n"
GPU_PRELUDE = "import torch\nfrom tests import cudasim\nfrom tests.support import gpu\n"


def spans_in(folder, records=False):
    """The spans of a trace folder as plain dictionaries, in start order, less those that come by chance."""
    lines = [line for file in Path(folder).glob("*.jsonl") for line in file.read_text().splitlines()]
    by_chance = ("gc",) if records else ("gc", "otel_gpu.blocked_loop")
    spans = (span for line in lines for span in _plain_spans(json.loads(line), records))
    spans = (span for span in spans if span["name"] not in by_chance)
    return sorted(spans, key=lambda span: span["start"])


def named(spans, name):
    return [span for span in spans if span["name"] == name]


def one(spans, name):
    (span,) = named(spans, name)
    return span


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: Path

    @property
    def spans(self):
        return spans_in(self.folder)

    @property
    def value(self):
        """The JSON on the last line of its output."""
        return json.loads(self.out.splitlines()[-1])

    @property
    def warnings(self):
        return [line for line in self.err.splitlines() if line.startswith("otel_gpu:")]


class Programs:
    """Spans go to a trace folder, unless `OTEL_GPU_TRACE_DIR=None` is given."""

    def __init__(self, home, with_gpu):
        self.home, self.with_gpu = home, with_gpu
        self.folder = home / "traces"
        self.started = []

    def environment(self, **settings):
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= cudasim.environment() if self.with_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        env |= {"PYTHONPATH": str(ROOT), "OTEL_GPU_TRACE_DIR": self.folder, "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | settings
        return {name: str(value) for name, value in env.items() if value is not None}

    def write(self, code, name="program.py", prelude=True):
        start = PRELUDE + GPU_PRELUDE * self.with_gpu if prelude else ""
        (self.home / name).write_text(start + textwrap.dedent(code))
        return self.home / name

    def launch(self, *words, **settings):
        """Starts `python WORDS`."""
        return self.spawn([sys.executable, *words], **settings)

    def spawn(self, command, **settings):
        process = subprocess.Popen(
            list(map(str, command)),
            env=self.environment(**settings),
            cwd=self.home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def start(self, code, **settings):
        return self.launch(self.write(code, f"program{len(self.started) or ''}.py"), **settings)

    def finish(self, process, status=0, timeout=240, failures=0):
        out, err = process.communicate(timeout=timeout)
        assert status is None or process.returncode == status, out + err
        assert err.count("otel_gpu: internal error") == failures, err
        return Result(process.returncode, out, err, self.folder)

    def run(self, code, status=0, **settings):
        return self.finish(self.start(code, **settings), status)

    def command(self, *words, status=0, **settings):
        """Runs `otel-gpu WORDS`."""
        return self.finish(self.launch("-m", "otel_gpu", *words, **settings), status)

    def torchrun(self, ranks, *words, **settings):
        port = free_address().rsplit(":", 1)[1]
        options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return self.finish(self.launch("-m", "torch.distributed.run", *options, *words, **settings))


@pytest.fixture
def no_records(monkeypatch):
    """For a test that counts every span, which a process's records of its life would add to."""
    monkeypatch.setenv("OTEL_GPU_DISABLE", "process")


@pytest.fixture
def programs(request, tmp_path):
    """In a test marked `gpu` or `simulator`, the programs have CUDA."""
    runner = Programs(tmp_path, any(map(request.node.get_closest_marker, ("gpu", "simulator"))))
    yield runner
    for process in runner.started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
