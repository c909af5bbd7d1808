import json
import random

import numpy as np
import pytest

from tests.analysis.samples import MIB, cli, report, request, rows, span, write
from tests.analysis.training import job


@pytest.fixture
def saved(tmp_path):
    return lambda *spans, name="run": write(tmp_path / f"{name}.jsonl", request(spans))


def test_the_json_has_what_is_known_and_nothing_else(saved):
    path = saved(
        span(
            "load",
            0,
            8,
            status={"code": "STATUS_CODE_ERROR"},
            more={"gpu.unmeasured": "no_device"},
            trace="a" * 32,
        ),
        span("infer", 0, 1, gpu=10.0, peak=MIB, rank=0),
        span("infer", 5, 3, gpu=30.0, peak=2 * MIB, rank=0, trace="b" * 32),
    )
    infer = {
        "count": 2,
        "host_ms": {"count": 2, "p50": 2, "p95": 2.9, "p99": 2.98, "max": 3, "total": 4},
        "gpu_ms": {"count": 2, "p50": 20, "p95": 29, "p99": 29.8, "max": 30, "total": 40},
        "peak_bytes": 2 * MIB,
    }
    load = {"count": 1, "host_ms": {"count": 1, "p50": 8, "p95": 8, "p99": 8, "max": 8, "total": 8}}
    result = report(path)
    run_id = result["runs"][0]["id"]
    times = {
        "started": "2023-11-14T22:13:20.000+00:00",
        "ended": "2023-11-14T22:13:20.008+00:00",
        "length_ms": 8,
    }
    assert result == {
        "runs": [{"id": run_id, "state": "unknown", "service": "app", "steps": 0, "attempts": 1, **times}],
        "findings": [],
        "failures": [{"span": "load", "count": 1, "error": "no message", "trace_id": "a" * 32}],
        "spans": [
            {"name": "infer", "errors": 0, "unfinished": 0, **infer, "ranks": [{"rank": 0, **infer}]}
            | {"slowest_trace_id": "b" * 32},
            {"name": "load", "errors": 1, "unfinished": 0, **load, "ranks": [], "slowest_trace_id": "a" * 32},
        ],
        "stragglers": [],
        "ranks_compared": 0,
        "stalls": [],
    }
    assert cli("report", path).out == (
        f"Run {run_id} is in an unknown state: started 2023-11-14 22:13:20 UTC, 8.00 ms long.\n"
        "3 calls of 2 span names on 1 rank\n\n"
        "The spans show no fault, but they do not tell whether the run has ended, or how.\n\n"
        f"Failures\n1 call of load failed: no message (trace {'a' * 32})\n\n"
        "Spans\n"
        "span   count  errors  host p50      p95      p99      max  GPU p50      p95      p99      max  peak memory\n"
        "infer      2       -   2.00 ms  2.90 ms  2.98 ms  3.00 ms  20.0 ms  29.0 ms  29.8 ms  30.0 ms     2.00 MiB\n"
        "load       1       1   8.00 ms  8.00 ms  8.00 ms  8.00 ms        -        -        -        -            -\n"
    )


@pytest.mark.parametrize("count", [1, 2, 20, 21, 333])
def test_percentiles_are_numpys(saved, count):
    rng = random.Random(count)
    times = [rng.lognormvariate(1, 1) for _ in range(count)]
    found = rows(saved(*(span("a", gpu=ms, rank=i % 3) for i, ms in enumerate(times))))["a"]["gpu_ms"]
    expected = np.percentile(times, [50, 95, 99, 100])
    assert [found["p50"], found["p95"], found["p99"], found["max"]] == pytest.approx(expected, abs=1e-6)


def test_only_finished_calls_with_a_real_time_are_timed(saved):
    call = span("a", 0, 2, gpu=4.0)
    path = saved(
        call,
        span("a [cuda:0]", 1, 4, parent=call, more={"otel_gpu.timeline": True}),
        span("otel_gpu.stall", rank=2, more={"otel_gpu.stall.span": "a"}),
        span("a", 0, 9000, more={"otel_gpu.unfinished": True}),
        span("a", 0, -5),
        *(span("a", 0, 2, gpu=nonsense) for nonsense in ("NaN", "Infinity", float("nan"), -1.0, True)),
    )
    result = report(path)
    (row,) = result["spans"]
    assert (row["count"], row["unfinished"]) == (7, 1)
    assert row["host_ms"] == {"count": 6, "p50": 2, "p95": 2, "p99": 2, "max": 2, "total": 12}
    assert row["gpu_ms"] == {"count": 1, "p50": 4, "p95": 4, "p99": 4, "max": 4, "total": 4}
    assert result["stalls"] == [{"span": "a", "rank": 2, "count": 1}]
    _, out, err = cli("report", path)
    for note in ("a GPU time: a (1 of 7)", "counted but not timed: a (1)", "1 stall report in a on rank 2"):
        assert note in out
    assert "1 span with an end before the start" in err


def calls_ending_at(levels, **more):
    return [span("a", i, 0.5, more={"gpu.memory.end_bytes": n * MIB, **more}) for i, n in enumerate(levels)]


@pytest.mark.parametrize(
    ("levels", "growth"),
    [
        pytest.param(range(100, 140, 2), 2, id="leak"),
        pytest.param([10, 11, 12], 1, id="leak in three calls"),
        pytest.param([900, *range(101, 105)], 1, id="leak after a warm-up"),
        pytest.param([i // 10 for i in range(100)], 0.1, id="leak in every tenth call"),
        pytest.param([i // 12 * 12 + i % 12 * 50 for i in range(240)], 1, id="leak under a sawtooth"),
        pytest.param([100] * 20, 0, id="steady"),
        pytest.param([10, 500, 500], 0, id="warm-up"),
        pytest.param([100] * 10 + [900] * 10, 0, id="one jump"),
        pytest.param([i % 12 * 50 for i in range(36)], 0, id="layers of three steps"),
        pytest.param([i % 12 * 50 for i in range(24)], 0, id="layers of two steps"),
        pytest.param(range(40, 0, -1), 0, id="falling"),
        pytest.param([1, 2], None, id="too few calls"),
    ],
)
def test_growth_is_the_steady_rise_per_call(saved, levels, growth):
    calls = calls_ending_at(levels)
    random.Random(0).shuffle(calls)
    found = rows(saved(*calls))["a"].get("growth_bytes_per_call")
    assert found == (growth and pytest.approx(growth * MIB))


def test_growth_is_followed_in_each_process_and_on_each_device(tmp_path):
    steady = [request(calls_ending_at([5] * 9, **{"gpu.device": f"cuda:{n}"}), pid=n + 1) for n in (0, 1)]
    leaking = request(calls_ending_at(range(100, 127, 3), **{"gpu.device": "cuda:1"}), pid=1)
    path = write(tmp_path / "a.jsonl", *steady, leaking)
    assert rows(path)["a"]["growth_bytes_per_call"] == 3 * MIB
    assert "+3.00 MiB" in cli("report", path).out


@pytest.mark.parametrize(
    ("before", "after", "regressed"),
    [
        ({"gpu": 10.0, "peak": 100}, {"gpu": 11.0, "peak": 110}, []),
        ({"gpu": 0.3}, {"gpu": 0.33}, []),
        ({"gpu": 10.0, "peak": 100}, {"gpu": 11.1, "peak": 50}, ["gpu_ms.p50"]),
        ({"gpu": 10.0, "peak": 100}, {"gpu": 5.0, "peak": 111}, ["peak_bytes"]),
        ({"gpu": 10.0, "ms": 1}, {"gpu": 10.0, "ms": 5}, []),
        ({"gpu": 10.0, "ms": 10}, {"gpu": 10.0, "ms": 30}, ["host_ms.p50"]),
        ({"ms": 10}, {"ms": 12}, ["host_ms.p50"]),
        ({"ms": 0.01}, {"ms": 0.03}, []),
        ({"peak": 0}, {"peak": 0}, []),
        ({"peak": 0}, {"peak": MIB}, ["peak_bytes"]),
        ({"gpu": 10.0, "peak": 100}, {}, ["gpu_ms.p50", "peak_bytes"]),
    ],
)
def test_a_regression_past_the_limit_fails(saved, before, after, regressed):
    words = ["report", saved(span("a", **after)), "--baseline", saved(span("a", **before), name="old")]
    status, out, _ = cli(*words, "--max-regression", "10%", "--json")
    assert [c["metric"] for c in json.loads(out)["comparison"]["changes"] if c["regression"]] == regressed
    assert status == cli(*words, "--max-regression", "10").status == bool(regressed)
    assert cli(*words).status == 0


def test_a_comparison_lists_changes_and_the_names_that_came_and_went(saved):
    old = saved(span("a", gpu=10.0), span("gone"), name="old")
    words = [saved(span("a", gpu=15.0), span("new")), "--baseline", old]
    assert report(*words)["comparison"] == {
        "changes": [
            {
                "span": "a",
                "metric": "gpu_ms.p50",
                "baseline": 10,
                "current": 15,
                "percent": 50,
                "mark": "worse",
            },
            {"span": "a", "metric": "host_ms.p50", "baseline": 1, "current": 1, "percent": 0},
        ],
        "added": ["new"],
        "removed": ["gone"],
    }
    assert cli("report", *words, "--max-regression", "5").out.endswith(
        "span  figure    baseline  current  change\n"
        "a     GPU p50    10.0 ms  15.0 ms  +50.0%  regression\n"
        "a     host p50   1.00 ms  1.00 ms   +0.0%\n"
        "Not in the baseline: new.\nOnly in the baseline: gone.\n1 regression past 5%.\n"
    )


def test_a_guard_that_could_not_guard_is_an_error(saved):
    run, unrelated = saved(span("a")), saved(span("b"), name="old")
    for words, cause in [
        (["--max-regression", "5"], "needs --baseline"),
        (["--baseline", run, "--max-regression", "nan"], "not a percentage"),
        (["--baseline", unrelated, "--max-regression", "5"], "nothing to compare"),
        (["--last", "0"], "not a number of steps"),
        (["--last", "5"], "this run has none"),
        (["--since", "yesterday"], "not an age"),
    ]:
        status, _, err = cli("report", run, *words)
        assert status == 2
        assert cause in err


def test_cancelled_calls_are_counted_and_not_timed(saved):
    cancelled = [span("a", 5, 50, more={"otel_gpu.cancelled": True}) for _ in range(3)]
    path = saved(span("a", 0, 2), *cancelled)
    row = rows(path)["a"]
    assert (row["count"], row["cancelled"], row["errors"], row["host_ms"]["max"]) == (4, 3, 0, 2)
    assert "cancelled" in cli("report", path).out
    assert "a [cancelled]" in cli("show", path).out


def test_overlap_is_left_out_of_a_row_or_else_marked_in_every_output(saved, tmp_path):
    more = {"gpu.overlapped": True, "gpu.queue_ms": 0.0}
    shared = [span("a", 5, 1, gpu=80.0, peak=4 * MIB, more=more) for _ in range(2)]
    path = saved(*shared, *(span("a", 0, 1, gpu=20.0, peak=MIB) for _ in range(3)))
    row = rows(path)["a"]
    assert (row["overlapped"], row["gpu_ms"]["max"], row["peak_bytes"]) == (2, 20, MIB)
    assert "shared the device with another span: a (2)" in cli("report", path).out
    path = saved(*shared)
    assert rows(path)["a"]["includes_overlap"] is True
    table = cli("report", path, "--html", tmp_path / "a.html").out
    waterfall = cli("show", path, "--perfetto", tmp_path / "a.json").out
    for text in (table, waterfall, (tmp_path / "a.html").read_text()):
        assert min(text.count("~80.0 ms"), text.count("~4.00 MiB")) >= 1
    assert "a [overlapped]" in (tmp_path / "a.json").read_text()


def test_the_last_steps_are_judged_without_the_earlier_ones(tmp_path):
    def late_at_first(step, rank, name):
        return 200 * (rank == 2 and step < 20 and name == "dataloader") + 40 * (name == "backward")

    path = write(tmp_path / "a.jsonl", *job(late_at_first, steps=30))
    assert [one["ranks"] for one in report(path)["findings"]] == [[2]]
    last = report(path, "--last", 10)
    assert (last["findings"], last["runs"][0]["steps"]) == ([], 30)
    assert {row["count"] for row in last["spans"] if row["name"] in ("step", "dataloader")} == {4 * 10}
    assert "on 4 ranks, in the last 10 steps" in cli("report", path, "--last", 10).out
    assert report(path, "--last", 1000) == report(path)


@pytest.mark.parametrize(("age_ms", "said"), [(0, False), (70_000, True)])
def test_it_says_when_the_start_of_a_run_is_gone(tmp_path, age_ms, said):
    record = {"otel_gpu.role": "process", "otel_gpu.process.age_ms": age_ms}
    spans = [span("otel_gpu.process.heartbeat", more=record), span("work", 5)]
    text = cli("report", write(tmp_path / "spans.jsonl", request(spans))).out
    assert ("the run's first 70.0 s are not in the source" in text) == said
