"""A process of `otel-gpu verify`. It adds a line of JSON to a file as each check ends, since it may crash."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from otel_gpu._cli._checks import cards, memory, straggler, timing
from otel_gpu._cli._checks.results import Outcome, in_rounds, skipped
from otel_gpu._cli._checks.work import Products
from otel_gpu._cuda import native
from otel_gpu._instrumentation.hardware import nvml

_Checks = Iterator[tuple[str, Callable[[], Outcome]]]


def _driver() -> str | None:
    try:
        return str(nvml.library().nvmlSystemGetDriverVersion())
    except nvml.UnavailableError:
        return None


def _machine() -> dict[str, object]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return {
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if with_nccl else None,  # type: ignore[no-untyped-call]
        "devices": [torch.cuda.get_device_name(index) for index in range(count)],
        "driver": _driver(),
    }


def _on_the_first_card() -> _Checks:
    untraced = memory.run_untraced()
    in_use, why = native.status()

    def with_helper(check: Callable[[], Outcome]) -> Callable[[], Outcome]:
        return check if in_use else partial(skipped, why)

    for check in (memory.nested_peaks, memory.own_counters):
        yield f"{check.__name__}_native", with_helper(partial(check, untraced))
    work = Products()
    for timed in (timing.gpu_time, timing.no_waiting, timing.timeline):
        yield timed.__name__, partial(in_rounds, partial(timed, work))
    for idle in (timing.idle_busy, timing.idle_starved):
        yield idle.__name__, with_helper(partial(in_rounds, partial(idle, work)))
    yield "span_cost", partial(in_rounds, timing.span_cost)
    # Last: CUPTI can stay attached, and slow what follows.
    yield "kernel_time", partial(in_rounds, partial(timing.kernel_time, work))


def _on_the_last_card() -> _Checks:
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    untraced = memory.run_untraced()
    yield "no_other_context", cards.no_other_context
    for check in (memory.nested_peaks, memory.own_counters):
        yield f"{check.__name__}_python", partial(check, untraced)
    yield "nvml_card", partial(in_rounds, cards.nvml_card)
    # Last: a capture that fails can leave CUDA unusable.
    yield "graph_capture", partial(cards.graph_capture, Products())


def main(part: str, folder: Path) -> None:
    if part not in ("first", "last"):
        backend, job = part.split("-")
        straggler.train(backend, job, folder)
        return
    with (folder / f"{part}.jsonl").open("w") as file:
        print(json.dumps(["machine", machine := _machine()]), file=file, flush=True)
        if not machine["devices"]:
            return
        for name, check in _on_the_first_card() if part == "first" else _on_the_last_card():
            try:
                outcome = check()
            except Exception as error:
                outcome = Outcome("fail", reason=f"{type(error).__name__}: {error}".partition("\n")[0])
            print(json.dumps([name, outcome]), file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
