"""Leaks on the host and within epochs, fragmentation, bad gradients and skipped updates."""

import math
import random

import pytest

from tests.analysis.samples import MIB, report, request, span, write

GPU, HOST, FILES = "gpu.memory.end_bytes", "host.memory.resident_bytes", "host.memory.file_bytes"


@pytest.fixture
def found(tmp_path):
    def findings(*ranks):
        requests = (request(spans, pid=pid) for pid, spans in enumerate(ranks))
        return report(write(tmp_path / "run.jsonl", *requests))["findings"]

    return findings


def steps(count, more, rank=None):
    return [
        span("step", 100 * n, 100, trace=f"{n + 1:032x}", rank=rank, more={"training.step": n, **more(n)})
        for n in range(count)
    ]


def noise(n, mib):
    return random.Random(n).uniform(0, mib)


@pytest.mark.parametrize(
    ("key", "count", "level", "said"),
    [
        (HOST, 40, lambda n: 700 + 16 * n, "host memory grows by 16.0 MiB with each traced step"),
        (HOST, 400, lambda n: 700 + 64 * (n // 20) + noise(n, 10), "host memory grows by 3."),
        (HOST, 120, lambda n: 700 + 4 * (n % 30), "freed every 30 steps"),
        (HOST, 200, lambda n: 700 + n / 20, None),
        (HOST, 100, lambda n: 700 + 16 * min(n, 85), None),
        (HOST, 100, lambda n: 2000 - 1300 * math.exp(-n / 25), None),
        (HOST, 300, lambda n: 700 + noise(n, 400), None),
        (GPU, 240, lambda n: 16 + 8 * (n % 40), "8.00 MiB with each traced step, up to 328 MiB"),
        (GPU, 90, lambda n: 16 + 150 * (n // 15), "jumps of 150 MiB about every 15 steps"),
        (GPU, 80, lambda n: 16 + 8 * (n % 40) + noise(n, 3), "freed every 40 steps"),
        (GPU, 70, lambda n: 900 + 30 * ((n + 5) % 13), "freed every 13 steps"),
        (GPU, 240, lambda n: 16 + 8 * min(n % 40, 10), None),
        (GPU, 240, lambda n: 900 + 100 * (n % 4), None),
        (GPU, 240, lambda n: 900 + (n % 40) / 10, None),
    ],
)
def test_a_leak_is_told_from_a_cache_and_from_noise(found, key, count, level, said):
    findings = found(steps(count, lambda n: {key: int(level(n) * MIB)}))
    assert [(one["kind"], said in one["summary"]) for one in findings] == [("memory_leak", True)] * bool(said)


def test_a_mapped_data_set_is_no_leak(found):
    assert found(steps(40, lambda n: {HOST: (700 + 16 * n) * MIB, FILES: (300 + 16 * n) * MIB})) == []


def test_a_services_leak_is_per_call_although_only_some_have_a_reading(found):
    calls = [span("predict", 2 * n, more={} if n % 50 else {HOST: (700 + n) * MIB}) for n in range(1000)]
    assert "1.00 MiB with each traced call of predict" in found(calls)[0]["summary"]


@pytest.mark.parametrize(
    ("requested", "unused", "free", "fragmented"),
    [(600, 570, 374, True), (20, 300, 4, True), (600, 20, 374, False), (900, 570, 10, False)],
)
@pytest.mark.parametrize("in_message", [True, False])
def test_out_of_memory_with_much_unused_is_fragmentation(
    found, requested, unused, free, fragmented, in_message
):
    more, message = {"error.type": "torch.OutOfMemoryError"}, ""
    if in_message:
        message = (
            f"Tried to allocate {requested}.00 MiB. GPU 0 has a total capacity of 1.00 GiB of which {free}.00 MiB "
            f"is free. Of the allocated memory 1 MiB is allocated by PyTorch, and {unused}.00 MiB is reserved by "
            "PyTorch but unallocated."
        )
    else:
        sizes = {"requested": requested, "total": 1024, "reserved": 1024 - free, "peak": 1024 - free - unused}
        more |= {f"gpu.memory.{name}_bytes": mib * MIB for name, mib in sizes.items()}
    (finding,) = found([span("decode", more=more, status={"code": 2, "message": message})])
    assert ("fragmented" in finding["summary"], "expandable_segments" in finding["advice"]) == (
        fragmented,
    ) * 2


@pytest.mark.parametrize(
    ("firsts", "step", "ranks"), [((11, 11), 10, None), ((12, 11), 11, [1]), ((11,), 11, None)]
)
def test_a_loss_that_all_ranks_lose_at_once_points_to_the_step_before(found, firsts, step, ranks):
    bad = {"training.nonfinite": True, "training.scalar.backward_loss": "NaN"}
    (finding,) = found(
        *(
            steps(20, lambda n, first=first: bad if n >= first else {}, rank)
            for rank, first in enumerate(firsts)
        )
    )
    assert (finding["step"], finding.get("ranks"), finding["trace_id"]) == (step, ranks, f"{step + 1:032x}")
    assert ("gradient of step 10" in finding["summary"]) == (ranks is None)


@pytest.mark.parametrize(
    ("skipped", "said"),
    [
        (range(10, 60), "50 of 60 updates were skipped"),
        (range(60), "60 of 60 updates were skipped"),
        (range(20, 28), "8 in a row from step 20"),
        (range(1, 60, 4), "15 of 60 updates were skipped"),
        ([*range(9), 10, 13, 40], None),
        ([59], None),
    ],
)
def test_skipped_updates_are_a_finding_unless_the_scaler_is_finding_its_scale(found, skipped, said):
    def more(n):
        scale = {"training.scalar.loss_scale": 2.0 ** (16 - sum(at <= n for at in skipped))}
        overflow = {
            "training.skipped": True,
            "training.nonfinite": True,
            "training.scalar.grad_norm": "Infinity",
        }
        return scale | overflow if n in skipped else {}

    findings = found(steps(60, more))
    assert [(one["kind"], said in one["summary"]) for one in findings] == [("nonfinite", True)] * bool(said)


def test_memory_that_has_both_grown_and_fragmented_gets_both_remedies(found):
    sizes = {"requested": 370, "total": 1024, "reserved": 700, "peak": 330}
    last = {"error.type": "torch.OutOfMemoryError"} | {
        f"gpu.memory.{k}_bytes": v * MIB for k, v in sizes.items()
    }
    grown = steps(20, lambda n: {GPU: 16 * n * MIB})
    findings = found([*grown, span("decode", 10_000, more=last, status={"code": 2})])
    (advice,) = (one["advice"] for one in findings if one["kind"] == "out_of_memory")
    assert "tensors that are kept" in advice and "expandable_segments" in advice
