"""The verdicts on a service, from seeded traces."""

import re

import pytest

from tests.analysis import serving
from tests.analysis.samples import attributes, cli, report, request, rows, span, write
from tests.analysis.serving import batched, by_shape, by_tokens, generation, in_any_order, served

SEEDS = range(2)


@pytest.fixture
def saved(tmp_path):
    """Takes one process's spans, or several processes' requests."""
    return lambda given: write(tmp_path / "a.jsonl", *([request(given)] if "name" in given[0] else given))


def slow_for_its_size(n, rng):
    return (90, {"tokens": 50 + n // 20}) if n % 20 == 10 else by_tokens(n, rng)


def long_now_and_then(n, rng):
    return (900, {"tokens": 8000}) if n % 100 == 20 else (20, {"tokens": 100})


def blocks(seed):
    more = {"otel_gpu.role": "blocked", "code.function.name": "export"}
    stops = [span("otel_gpu.blocked_loop", 1000 + 3000 * n, 400, more=more) for n in range(5)]
    return served(lambda n, rng: 20 + 400 * (n % 60 == 20), shape="even", queue=None, seed=seed) + stops


def another_route(seed):
    spans = served(long_now_and_then, seed=seed)
    long = [one for one in spans if one["attributes"][:1] == attributes({"tokens": 8000})]
    for one in long:
        one["name"] = "export"
    return spans


def huge_inputs(n, rng):
    return (6003, {"tokens": 60_000}) if n in (70, 200) else by_tokens(n, rng)


def replicas(times, seed, **options):
    return [
        request(
            served(lambda n, rng, ms=ms: ms, count=60, gap_ms=300, seed=seed + at, **options),
            host=host,
            pid=at,
        )
        for at, (host, ms) in enumerate(times.items())
    ]


def deploy(seed):
    old, new = (
        served(lambda n, rng, ms=ms: ms, count=60, gap_ms=200, seed=seed, start=ms * 3000) for ms in (20, 40)
    )
    return [request(old, version="1.4"), request(new, pid=2, version="1.5")]


def served_elsewhere(seed):
    """Twenty requests at once, whose work one thread does in traces of its own."""
    requests = [span("POST /chat", n / 10, 50.2 * (n + 1), kind=2) for n in range(20)]
    work = [span("generate", 50.2 * n, 50) for n in range(20)]
    return [request(requests, scope="a.framework"), request(work)]


def timeouts(ms, error=None):
    """Every fifth request is cancelled in its lookup, or fails for that."""
    spans, cancelled = [], {"more": {"otel_gpu.cancelled": True}}
    outer = {"status": {"code": 2}, "more": {"error.type": error}} if error else cancelled
    for n in range(100):
        length, own, inner = (ms, outer, cancelled) if n % 5 == 2 else (40, {}, {})
        spans.append(call := span("request", 50 * n, length, **own))
        spans.append(span("lookup", 50 * n, length, parent=call, **inner))
    return spans


def side_by_side(work, seed):
    return served(work, gap_ms=30, workers=99, queue=None, seed=seed)


def pools(slow, seed):
    """Host c takes the long inputs."""

    def spans(n, host, low, high):
        def work(_, rng):
            tokens = rng.randint(low, high)
            return (20 + tokens / 10) * (1.6 if host == slow else 1), {"tokens": tokens}

        return request(
            served(work, count=180, gap_ms=66, workers=99, queue=None, seed=6 * seed + 2 * n), host=host
        )

    return [spans(0, "a", 50, 400), spans(1, "b", 50, 400), spans(2, "c", 900, 1500)]


def with_deadline(seed):
    """Most of it goes to the queue, and it strikes in the work."""
    spans, cancelled = served(count=100, gap_ms=100, seed=2 * seed), {"otel_gpu.cancelled": True}
    for n in range(20):
        failure = {"status": {"code": 2, "message": "TimeoutError: "}, "more": {"error.type": "TimeoutError"}}
        spans.append(call := span("request", 500 * n, 500, **failure))
        spans += [
            span("queue", 500 * n, 490, parent=call),
            span("infer", 500 * n + 490, 10, parent=call, more=cancelled),
        ]
    return spans


CUBLAS = ("RuntimeError", "CUBLAS_STATUS_EXECUTION_FAILED")
#: What is planted, the only finding's kind, and a pattern for its summary.
FAULTS = {
    "errors from some moment on": (
        lambda seed: served(shape="even", fails=lambda n, rng: n >= 200 and CUBLAS, seed=seed),
        "errors",
        r"100 of 300 calls of request failed \(33.3%\), in infer: RuntimeError: CUBLAS_STATUS_EXECUTION_FAILED\. "
        r"That began at 2023-11-14 22:13:30 UTC, and 100% have failed since",
    ),
    "errors all along": (
        lambda seed: served(fails=lambda n, rng: n % 20 == 3 and CUBLAS, seed=seed),
        "errors",
        r"\(5.0%\), in infer.* The first was at",
    ),
    "requests that time out": (
        lambda seed: timeouts(500),
        "errors",
        "20 of 100 calls .* in lookup: they were cancelled after about 500 ms",
    ),
    "a timeout inside the request": (
        lambda seed: timeouts(500, "TimeoutError"),
        "errors",
        "in lookup: TimeoutError",
    ),
    "slow calls among equal ones that run side by side": (
        lambda seed: side_by_side(lambda n, rng: 40 + 200 * (n % 20 == 9), seed),
        "slow_calls",
        "15 of 300 calls",
    ),
    "a host that is short of cores": (
        lambda seed: side_by_side(
            lambda n, rng: (440, {"host.core_wait_ms": 400.0}) if n % 10 == 9 else 40, seed
        ),
        "slow_calls",
        "they wait 400 ms for a CPU core",
    ),
    "slower and slower from the start": (
        lambda seed: side_by_side(lambda n, rng: 40 + n / 4, seed),
        "slowdown",
        "more and more",
    ),
    "overload": (
        lambda seed: served(gap_ms=13, shape="even", seed=seed),
        "overload",
        r"faster than they are served, 7\d\.\d a second against 4[\d.]+: .* 9\d% of all their time is in queue",
    ),
    "overload of three workers": (
        lambda seed: served(gap_ms=4, workers=3, seed=seed),
        "overload",
        "in queue",
    ),
    "overload in a queue of any name": (
        lambda seed: served(by_tokens, gap_ms=5, workers=3, queue="get_model", seed=seed),
        "overload",
        "in get_model",
    ),
    "overload with no span for the queue": (
        lambda seed: served(gap_ms=13, queue=None, seed=seed),
        "overload",
        "behind earlier calls",
    ),
    "overload in any order": (lambda seed: in_any_order(12, "get_model", seed), "overload", "in get_model"),
    "overload in any order, with no span inside": (
        lambda seed: in_any_order(12, None, seed),
        "overload",
        "faster",
    ),
    "overload seen in a framework's spans": (
        served_elsewhere,
        "overload",
        "work in generate.* the queue for generate",
    ),
    "head of line": (
        lambda seed: served(long_now_and_then, seed=seed),
        "slow_calls",
        "in queue behind 3 calls of request with tokens=8000, .*mostly in infer",
    ),
    "head of line with no span for the queue": (
        lambda seed: served(long_now_and_then, queue=None, seed=seed),
        "slow_calls",
        "behind 3 calls of request with tokens=8000",
    ),
    "behind a rare call of another name": (another_route, "slow_calls", "in queue behind 3 calls of export"),
    "two huge inputs": (
        lambda seed: served(huge_inputs, workers=99, seed=seed),
        "slow_calls",
        "2 of 300 calls .* huge, with tokens=60000",
    ),
    "errors on one host": (
        lambda seed: [
            request(
                served(fails=lambda n, rng, host=host: host == "b" and n % 2 and CUBLAS, count=60), host=host
            )
            for host in "ab"
        ],
        "errors",
        r"30 of 120 calls .* All were on host b\.",
    ),
    "a blocked loop": (blocks, "blocked_loop", r"stood still 5 times for about 400 ms, in export\(\)"),
    "a slow host": (
        lambda seed: replicas({"a": 20, "b": 80, "c": 20}, 2 * seed),
        "slow_replica",
        r"On host b, of 3 replicas.* [34]\.\d times as long: .* more goes to infer",
    ),
    "a slow host beside one that takes the long inputs": (
        lambda seed: pools("b", seed),
        "slow_replica",
        r"On host b, of 3 replicas.* 1\.[5-7] times as long",
    ),
    "a deadline that the queue uses up": (with_deadline, "errors", r"in queue: TimeoutError\. "),
    "a deploy": (
        deploy,
        "slowdown",
        r"Since 2023-11-14 22:15:20 UTC, when service.version became 1.5 \(from 1.4\)",
    ),
    "slower from some moment on": (
        lambda seed: served(lambda n, rng: 20 + 20 * (n >= 200), gap_ms=100, shape="even", seed=seed),
        "slowdown",
        "Since 2023-11-14 22:13:40 UTC",
    ),
    "slow for their size": (
        lambda seed: served(slow_for_its_size, workers=99, seed=seed),
        "slow_calls",
        r"15 of 300 .* (9|10|11)\.\d times the .* that their size explains: .* goes to infer",
    ),
    "one huge call among slow ones": (
        lambda seed: served(
            lambda n, rng: 20 + 200 * (n % 30 == 9) + 9000 * (n == 150), workers=99, seed=seed
        ),
        "slow_calls",
        r"11 of 300 calls .* The slowest took \d\.\d+ s",
    ),
    "one huge call": (
        lambda seed: served(lambda n, rng: 20 + 5000 * (n == 150), workers=99, seed=seed),
        "slow_calls",
        "1 of 300 calls",
    ),
    **{
        f"a batch that is linked from {end}": (
            lambda seed, end=end: batched(
                lambda n: 500 * (n in (20, 50)), linked_from=end, gap_ms=20, seed=seed
            ),
            "slow_calls",
            "(behind 2 calls of batch, .*|goes to )reload in the linked batch",
        )
        for end in ("request", "batch")
    },
}


@pytest.mark.parametrize("name", serving.HEALTHY)
def test_a_healthy_service_has_no_finding(saved, name):
    assert [report(saved(serving.HEALTHY[name](seed)))["findings"] for seed in SEEDS] == [[], []]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_the_only_finding(saved, name):
    plant, kind, pattern = FAULTS[name]
    for seed in SEEDS:
        (finding,) = report(saved(plant(seed)))["findings"]
        assert finding["kind"] == kind
        assert re.search(pattern, finding["summary"]), finding["summary"]


def test_requests_that_were_held_up_lead_to_the_trace_of_one_that_held_them(saved):
    path = saved(served(long_now_and_then))
    (finding,) = report(path)["findings"]
    assert "tokens = 8000" in cli("show", path, "--trace", finding["trace_id"], "--attributes").out


@pytest.mark.parametrize(
    ("work", "rate"),
    [
        (by_tokens, r"3\.\d+ ms \+ 0\.(1|09)\d* ms \* tokens"),
        (by_shape, r"e-05 ms \* elements of torch.inputs"),
    ],
)
def test_a_tail_that_follows_the_size_is_said_with_its_rate(saved, work, rate):
    out = cli("report", saved(served(work, workers=99))).out
    assert re.search(rf"follows the size of its input\. Its work takes .*{rate}", out)
    assert out.count("Among the largest") == 2


def test_a_call_that_is_slow_for_its_size_is_named_though_it_costs_little(saved):
    result = report(
        saved(served(lambda n, rng: (200, {"tokens": 50}) if n == 99 else by_tokens(n, rng), workers=99))
    )
    (note,) = (note for note in result["requests"][0]["notes"] if note.startswith("Slow for its size"))
    assert "tokens=50," in note
    assert result["findings"] == []


def test_work_before_the_first_child_is_no_queue(saved):
    calls = [span("request", 100 * n, 50) for n in range(20)]
    children = [span("infer", 100 * n + 30, 20, parent=call) for n, call in enumerate(calls)]
    assert report(saved(calls + children))["requests"][0]["notes"] == []


def test_callers_that_leave_early_are_no_finding(saved):
    assert report(saved(timeouts(10)))["findings"] == []


def test_refused_requests_count_as_arrivals(saved):
    refused = [span("request", 13 * n + 5, 0.1, status={"code": 2}) for n in range(300)]
    _, overload = report(saved(served(gap_ms=13, shape="even") + refused))["findings"]
    assert re.search(r"15\d a second against 4", overload["summary"])


def test_two_services_with_one_span_name_are_no_replicas_of_each_other(saved):
    both = [request(served(lambda n, rng, ms=ms: ms, workers=9), service=f"s{ms}", pid=ms) for ms in (20, 80)]
    result = report(saved(both))
    assert (result["findings"], [one["name"] for one in result["requests"]]) == (
        [],
        ["request (s80)", "request (s20)"],
    )


def test_the_gpu_time_of_calls_that_shared_the_device_is_in_no_verdict(saved):
    more = {"gpu.overlapped": True}
    result = report(
        saved([span("a", 500 * n, 20, gpu=20.0 + 300 * (n % 5 == 2), more=more) for n in range(40)])
    )
    assert (result["findings"], result["requests"][0]["latency_ms"]["max"]) == ([], 20)


def test_an_evaluation_lasts_until_the_gpu_has_done_its_calls(saved):
    spans = []
    for n in range(50):
        spans.append(span("evaluation", 100 * n, 2, more={"otel_gpu.role": "evaluation"}))
        spans.append(
            span("forward", 100 * n + 1, 1, parent=spans[-1], gpu=40, more={"otel_gpu.role": "forward"})
        )
    assert "latency p50 41.0 ms" in cli("report", saved(spans)).out


@pytest.mark.parametrize("seed", SEEDS)
def test_a_host_that_takes_the_long_inputs_is_not_slow(saved, seed):
    assert report(saved(pools(None, seed)))["findings"] == []


def test_bursts_that_drain_in_an_idle_service_are_no_overload(saved):
    spans = [one for n in range(8) for one in served(count=20, gap_ms=0.1, workers=2, start=2000 * n)]
    assert "overload" not in [one["kind"] for one in report(saved(spans))["findings"]]


def test_a_short_queue_that_refuses_what_it_cannot_hold_is_overload(saved):
    spans, refusal = [], {"status": {"code": 2, "message": "busy"}, "more": {"error.type": "Busy"}}
    for n in range(400):  # four workers take 50 ms for a call, and twice as many calls come as they serve
        spans.append(call := span("request", at := 12.5 * n, 165))
        spans += [span("queue", at, 115, parent=call), span("infer", at + 115, 50, parent=call)]
        spans.append(span("request", at + 6, 0.1, **refusal))
    assert [one["kind"] for one in report(saved(spans))["findings"]] == ["errors", "overload"]


def test_retries_have_their_whole_rate_and_explain_the_slow_calls(saved):
    spans, failure = [], {"status": {"code": 2, "message": "reset"}, "more": {"error.type": "OSError"}}
    for n in range(200):
        retries, fails = n % 5 == 2, n % 50 == 0
        spans.append(call := span("request", 300 * n, 20 + 200 * retries, **failure if fails else {}))
        spans += [span("fetch", 300 * n, 5, parent=call, **failure)] * (retries or fails)
        spans += [span("fetch", 300 * n + 10 + 200 * retries, 5, parent=call)] * (not fails)
    said = " ".join(one["summary"] for one in report(saved(spans))["findings"])
    assert "44 of 240 calls of fetch failed (18.3%), though after 40 the requests went on" in said
    assert "they have an error in fetch that they get over" in said


@pytest.mark.parametrize("is_alive", [True, False])
@pytest.mark.parametrize(("stuck", "is_hang"), [(200, True), (25, False), (2, False)])
def test_calls_that_pile_up_while_none_ends_are_a_hang(saved, stuck, is_hang, is_alive):
    spans, more = served(count=100, gap_ms=50, shape="even"), {"otel_gpu.role": "process"}
    if is_alive:
        lists = {"spans": ["request", "infer"], "counts": [stuck] * 2, "ms": [15_000] * 2}
        more |= {f"otel_gpu.process.open_{key}": value for key, value in lists.items()}
    for at in range(5000, 5000 + 50 * stuck * (not is_alive), 50):
        spans.append(call := span("request", at, 20_000 - at, more={"otel_gpu.unfinished": True}))
        spans.append(span("infer", at + 1, 19_999 - at, parent=call, more={"otel_gpu.unfinished": True}))
    found = report(saved([*spans, span("otel_gpu.process.heartbeat", 20_000, 0, more=more)]))
    hangs = [one["summary"] for one in found["findings"] if one["kind"] == "hang"]
    (said,) = hangs if is_hang else [one for one in found["unknowns"] if "wait for work" in one and not hangs]
    assert f"with {stuck} calls open for up to 15.0 s, in infer" in said


@pytest.mark.parametrize(("inner", "kinds"), [("infer", ["hang"]), ("poll", [])])
def test_a_pool_that_is_stuck_in_its_work_for_a_minute_hangs(saved, inner, kinds):
    lists = {"spans": ["request", inner], "counts": [4, 4], "ms": [65_000] * 2}
    more = {"otel_gpu.role": "process"} | {
        f"otel_gpu.process.open_{key}": value for key, value in lists.items()
    }
    spans = [
        *served(count=100, gap_ms=50, shape="even"),
        span("otel_gpu.process.heartbeat", 70_000, 0, more=more),
    ]
    assert [one["kind"] for one in report(saved(spans))["findings"] if one["kind"] != "silent_rank"] == kinds


def test_long_calls_that_run_side_by_side_do_not_wait_for_each_other(saved):
    spans = [span("request", 200 * n, 100 + n % 3, more={"tokens": 10}) for n in range(60)]
    spans += [span("request", 13_000 + 10 * n, 27_000, more={"tokens": 13_500}) for n in range(12)]
    assert not any("they wait" in one["summary"] for one in report(saved(spans))["findings"])


def test_a_slow_host_is_not_hidden_by_its_smaller_inputs(saved):
    def host(n, factor, low, high):
        def work(_, rng):
            return factor * (10 + (tokens := rng.randint(low, high)) / 10), {"tokens": tokens}

        return request(served(work, count=150, gap_ms=200, workers=99, seed=2 * n), host=f"h{n}")

    (finding,) = report(saved([host(0, 1, 200, 700), host(1, 1, 200, 700), host(2, 2, 100, 300)]))["findings"]
    assert finding["summary"].startswith("On host h2, of 3 replicas")


def test_long_calls_whose_parts_go_on_ending_are_no_hang(saved):
    spans = served(count=100, gap_ms=50, shape="even")
    for at in range(5000, 14_000, 50):
        spans.append(call := span("request", at, 20_000 - at, more={"otel_gpu.unfinished": True}))
        spans.append(span("token", 19_000, 20, parent=call))
    record = span("otel_gpu.process.heartbeat", 20_000, 0, more={"otel_gpu.role": "process"})
    assert "hang" not in [one["kind"] for one in report(saved([*spans, record]))["findings"]]


def test_the_report_opens_with_the_traffic(saved):
    def work(n, rng):
        return 100, {"gen_ai.usage.output_tokens": 30, "generation.first_token_ms": 12.0}

    spans = served(work, count=200, gap_ms=500, shape="even", fails=lambda n, rng: n == 7 and CUBLAS)
    (figures,) = report(saved(spans))["requests"]
    assert (figures["count"], figures["errors"], figures["first_token_ms"]["p50"]) == (200, 1, 12)
    assert (figures["per_second"], figures["tokens_per_second"]) == pytest.approx((2, 60), rel=0.01)
    assert re.fullmatch(
        r"request: 200 calls, 2.01 a second, 1 failed \(0.5%\), latency of the others p50 10\d ms and p95 1\d\d ms, "
        r"first token p50 12.0 ms and p95 12.0 ms, 59.9 tokens a second\.",
        cli("report", saved(spans)).out.splitlines()[1],
    )


@pytest.mark.parametrize("end", ["request", "batch"])
def test_show_puts_a_batch_under_its_request(saved, end):
    path = saved(batched(lambda n: 500 * (n == 20), linked_from=end))
    tree = cli("show", path, "--span", "request", "--slowest").out
    assert re.search(r"batch \[linked, trace \w{8}\].*\n.*(reload|model)", tree)
    assert tree.count("request") == 1


def test_the_services_own_request_spans_count_and_those_of_others_do_not(saved):
    ours, alone = span("POST /classify", 0, 30, kind=2), span("GET /health", kind=2)
    path = saved(
        [
            request([ours, alone, span("http send", parent=ours)], scope="a.framework"),
            request([span("GET /cart", 0, 30, kind=2)], service="shop", pid=2, scope="a.framework"),
            request([span("classify", 1, 20, parent=ours)]),
        ]
    )
    assert list(rows(path)) == ["POST /classify", "classify", "GET /health"]
    assert all("skipped 1 span of other programs" in cli(command, path).err for command in ("report", "show"))


def test_a_language_model_with_answers_of_any_length_is_explained_by_both_counts(saved):
    out = cli("report", saved(served(generation, workers=64))).out
    assert re.search(
        r"[78]\.\d+ ms \* gen_ai.usage.output_tokens \+ 0\.[12]\d* ms \* gen_ai.usage.input_tokens", out
    )
