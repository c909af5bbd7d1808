"""`otel-gpu demo`: trains a small model for a moment, traced, and prints the trace."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import warnings

from otel_gpu._cli import CommandError, main
from otel_gpu._config import settings
from otel_gpu._core import ranks
from otel_gpu._core.lifecycle import flush, shutdown
from otel_gpu._core.span import span
from otel_gpu._entry.configure import configure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none: the `OTEL_*` variables apply as to any program."""


def _train() -> None:
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's, and the demo needs none
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, so the spans have no GPU time"
    print(f"Training a small model on {where}.\n", flush=True)
    width, batch = (2048, 8192) if device == "cuda" else (256, 256)

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports for seconds, which would dwarf the rest

    with span("demo"):
        with span("load_model"):
            up = torch.nn.Linear(width, 4 * width, device=device)
            down = torch.nn.Linear(4 * width, width, device=device)
            model = torch.nn.Sequential(up, torch.nn.GELU(), down)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            inputs = torch.randn(batch, width, device=device)
        for number in range(3):
            with span("train_step", attributes={"number": number, "batch": batch}):
                with span("forward"):
                    loss = torch.nn.functional.mse_loss(model(inputs), inputs)
                with span("backward"):
                    loss.backward()  # type: ignore[no-untyped-call]
                with span("optimizer"):
                    optimizer.step()
                    optimizer.zero_grad()
        with span("read_loss"):
            loss.item()


def run(args: argparse.Namespace) -> int:
    chosen = settings.Settings()
    if chosen.disabled or chosen.level == "off":
        raise CommandError("tracing is off: unset OTEL_SDK_DISABLED and OTEL_GPU_LEVEL")
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.environ[settings.TRACE_DIR.name] = settings.TRACE_DIR.read() or scratch
        os.environ["OTEL_TRACES_SAMPLER"] = "always_on"
        if ranks.current() is None:
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # as torchrun starts one process
        configure(service_name="otel-gpu-demo")
        _train()
        delivered = flush(15)
        shutdown(1)
        status = main(["show", folder])
    if not delivered:
        print("\nThe trace could not be exported. Run `otel-gpu doctor`.", file=sys.stderr)
    return status or int(not delivered)
