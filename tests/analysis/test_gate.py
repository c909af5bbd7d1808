"""The comparison with a baseline: what it can tell, and what it says first."""

import json
import random

import pytest

from tests.analysis.samples import MIB, cli, request, span, write
from tests.analysis.training import job, slow

FAILED = {"status": {"code": 2}}


@pytest.fixture
def gate(tmp_path):
    """The report on `new` against `old`, and the figures that failed."""

    def compare(old, new):
        paths = (
            write(tmp_path / name, *(run if "resourceSpans" in run[0] else [request(run)]))
            for name, run in (("new.jsonl", new), ("old.jsonl", old))
        )
        status, out, _ = cli(
            "report", next(paths), "--baseline", next(paths), "--max-regression", 10, "--json"
        )
        result = json.loads(out)
        failed = [
            (one["span"], one["metric"]) for one in result["comparison"]["changes"] if one["regression"]
        ]
        assert status == bool(failed) == ("regression" in [one["kind"] for one in result["findings"]])
        return result, failed

    return compare


def calls(ms, count=100, **options):
    return [span("request", 1000 * n, ms(n), **options) for n in range(count)]


@pytest.mark.parametrize(
    ("count", "ms", "fails"), [(1, 15, False), (3, 20, False), (1, 900, True), (40, 15, True)]
)
def test_a_rare_span_fails_only_if_it_costs_a_real_part_of_the_run(gate, count, ms, fails):
    old, new = ([*calls(lambda n: 20), *(span("gc", n, one) for n in range(count))] for one in (12, ms))
    assert gate(old, new)[1][:1] == [("gc", "host_ms.p50")] * fails


def test_the_tail_is_compared_where_there_are_enough_calls(gate):
    def run(count, tail_ms):
        return calls(lambda n: tail_ms if n % 10 == 5 else 20, count)

    assert gate(run(100, 20), run(100, 200))[1] == [("request", "host_ms.p95")]
    assert gate(run(20, 20), run(20, 200))[1] == []


def test_two_draws_of_one_wide_distribution_pass(gate):
    rng = random.Random(0)
    for count in (15, 50, 200, 500) * 3:
        assert gate(*(calls(lambda n: rng.lognormvariate(3, 0.8), count) for _ in range(2)))[1] == []
    assert gate(*(calls(lambda n, mu=mu: rng.lognormvariate(mu, 0.8), 300) for mu in (3, 3.5)))[1]


@pytest.mark.parametrize(
    ("before", "after", "fails"), [(0, 50, True), (2, 20, True), (0, 1, False), (5, 7, False)]
)
def test_the_rate_of_errors_is_compared(gate, before, after, fails):
    old, new = (
        calls(lambda n: 20, 100 - count) + calls(lambda n: 19.9, count, **FAILED) for count in (before, after)
    )
    result, failed = gate(old, new)
    assert failed == [("request", "error_rate")] * fails
    opened = {one["trace_id"] for one in result["findings"] if one["kind"] == "regression"}
    assert opened <= {one["traceId"] for one in new[100 - after :]}


def test_overlapped_and_cancelled_calls_are_kept_out(gate):
    alone = calls(lambda n: 80, gpu=20.0, peak=MIB)
    shared = {"gpu": 80.0, "peak": 4 * MIB, "more": {"gpu.overlapped": True}}
    result, failed = gate(alone, calls(lambda n: 80, **shared))
    assert (failed, result["comparison"]["overlapped"]) == ([], ["request"])
    assert gate(alone, alone + calls(lambda n: 80, 60, **shared))[1] == []
    assert gate(alone, alone + calls(lambda n: 900, 200, more={"otel_gpu.cancelled": True}))[1] == []


@pytest.mark.parametrize(("place", "nccl"), [("dataloader", False), ("forward head", True)])
def test_the_time_lost_and_the_rank_that_caused_it_come_before_the_waits(gate, place, nccl):
    result, failed = gate(job(nccl=nccl, steps=20), job(slow(2, place), nccl=nccl, steps=20, seed=1))
    finding = result["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["span"]) == ("regression", [2], place)
    assert "iteration" in finding["summary"] and f"{place} on rank 2: 20" in finding["summary"]
    assert finding["share"] == pytest.approx(200 / 245, abs=0.05)
    assert [name for name, _ in failed[:3]] == ["step", "step", place]
    assert failed[-1][0] == "gradient_wait"
