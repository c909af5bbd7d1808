"""Each kind of finding that needs no other rank, from spans that are written out here."""

import json
import random

import pytest

from tests.analysis.samples import MIB, attributes, cli, report, request, rows, span, write


@pytest.fixture
def saved(tmp_path):
    return lambda spans, name="run", **options: write(tmp_path / f"{name}.jsonl", request(spans, **options))


@pytest.fixture
def found(saved):
    return lambda spans: report(saved(spans))["findings"]


def kinds(findings):
    return [one["kind"] for one in findings]


def loop(
    steps=20, before=lambda n: {}, inside=lambda n: {}, more=lambda n: {}, work=lambda n: 100, rank=None
):
    """`before` and `inside` give spans' times by their names. The name None is for time in no span."""
    spans, now = [], 0
    for n in range(steps):
        for name, ms in before(n).items():
            spans += [span(name, now, ms, rank=rank)] if name and ms else []
            now += ms
        parts = {"forward": work(n), **inside(n)}
        spans.append(
            step := span("step", now, sum(parts.values()), rank=rank, more={"training.step": n, **more(n)})
        )
        for name, ms in parts.items():
            reason = {"torch.compile.function": "f", "torch.compile.reason": "x changed size"}
            spans += [
                span(name, now, ms, parent=step, rank=rank, more=reason if name == "compile" else {})
            ] * bool(ms)
            now += ms
    return spans


def test_the_budget_sets_warm_up_apart_and_adds_up(saved):
    spans = loop(
        before=lambda n: {"dataloader": 8, None: 2, "checkpoint.save": 5},
        inside=lambda n: {"gc": 3, "gradient_wait": 7, "compile": 9000 * (n < 2)},
        more=lambda n: {"training.scalar.tokens": 500.0},
    )
    result = report(saved(spans))
    budget = result["budget"]
    ms = {
        "data": 8,
        "compute": 100,
        "communication": 7,
        "checkpoint": 5,
        "compile": 0,
        "gc": 3,
        "untraced": 2,
    }
    assert budget["shares"] == pytest.approx({name: part / 125 for name, part in ms.items()})
    assert (budget["iteration_ms"], budget["steps_per_second"], budget["rates"]) == (125, 8, {"tokens": 4000})
    assert (budget["iterations"], result["findings"]) == (18, [])
    assert "8 steps and 4,000 tokens a second" in cli("report", saved(spans)).out


@pytest.mark.parametrize(
    ("kind", "where", "name"),
    [
        ("input_bound", "before", "dataloader"),
        ("untraced_time", "before", None),
        ("checkpoint", "before", "checkpoint.save"),
        ("gc_pause", "inside", "gc"),
        ("recompile", "inside", "compile"),
    ],
)
def test_a_cause_is_a_finding_from_a_tenth_of_the_time(found, kind, where, name):
    assert found(loop(21, **{where: lambda n: {name: 40 * (n % 4 == 0)}})) == []
    spans = loop(21, **{where: lambda n: {name: 100 * (n % 4 == 0)}})
    (finding,) = found(spans)
    assert (finding["kind"], finding.get("span"), finding["share"]) == (kind, name, pytest.approx(0.2))
    assert finding["step"] % 4 == 0
    assert finding["trace_id"] in {one["traceId"] for one in spans}
    assert ("x changed size" in finding["summary"]) == (kind == "recompile")


def test_what_the_loop_does_not_wait_for_costs_nothing(found):
    spans = loop()
    for step in [one for one in spans if one["name"] == "step"]:
        start = (int(step["startTimeUnixNano"]) - int(spans[0]["startTimeUnixNano"])) / 1e6
        prefetch = span("prefetch", start + 1, 90, parent=step)
        saving = span("checkpoint.save", start + 1, 90, parent=step, more={"checkpoint.background": True})
        spans += [prefetch, span("dataloader", start + 2, 80, parent=prefetch), saving]
    assert found(spans) == []


@pytest.mark.parametrize(("fetch_ms", "expected"), [(80, []), (300, ["input_bound"])])
def test_a_fetch_costs_only_what_queued_gpu_work_does_not_hide(found, fetch_ms, expected):
    spans, host, gpu = [], 0, 0
    for n in range(12):
        queue_ms = max(0.0, gpu - host - fetch_ms)
        step = span(
            "step", host + fetch_ms, 1, gpu=100.0, more={"training.step": n, "gpu.queue_ms": queue_ms}
        )
        spans += [step, span("dataloader", host, fetch_ms, parent=step)]
        host, gpu = host + fetch_ms + 1, host + fetch_ms + queue_ms + 100
    assert kinds(found(spans)) == expected


def test_one_pause_and_steps_that_sampling_dropped_are_not_untraced_time(found, saved):
    assert found(loop(before=lambda n: {None: 3000 * (n == 9)})) == []
    spans = loop(200)
    kept = {one["traceId"] for one in random.Random(0).sample(spans, 40)}
    result = report(saved([one for one in spans if one["traceId"] in kept]))
    assert (result["findings"], "no sampling" in result["unknowns"][0]) == ([], True)


def test_the_gate_sees_time_between_steps_and_a_single_rank(saved, tmp_path):
    def regressions(run, baseline):
        status, out, _ = cli("report", run, "--baseline", baseline, "--max-regression", 50, "--json")
        changes = json.loads(out)["comparison"]["changes"]
        assert (status, changes[0]["mark"]) == (1, "worse")
        return {(one["span"], one["metric"], one.get("rank")) for one in changes if one["regression"]}

    old = saved(loop(), "old")
    assert ("step", "iteration_ms", None) in regressions(saved(loop(before=lambda n: {None: 200})), old)
    now_and_then = saved(loop(before=lambda n: {None: 900 * (n % 4 == 3)}))
    assert regressions(now_and_then, old) == {("step", "mean_iteration_ms", None)}
    old, new = (
        saved([span("a", 0, ms if r == 2 else 10, rank=r) for r in range(4)], str(ms)) for ms in (10, 30)
    )
    assert regressions(new, old) == {("a", "host_ms.p50", 2)}


def test_without_a_limit_changes_are_sorted_and_marked(saved):
    old = saved([span(name, 0, 10) for name in "abcd"], "old")
    new = saved([span(name, 0, ms) for name, ms in zip("abcd", (10.2, 5, 12, 30), strict=True)])
    changes = report(new, "--baseline", old)["comparison"]["changes"]
    assert [(one["span"], one.get("mark")) for one in changes] == [
        ("d", "worse"),
        ("c", "worse"),
        ("b", "better"),
        ("a", None),
    ]


@pytest.mark.parametrize(
    ("level", "leaks"),
    [
        (lambda n: 100 + 2 * n, True),
        (lambda n: 100 + 2 * max(0, n - 25), True),
        (lambda n: 100 + min(n, 15), False),
        (lambda n: 100 + 500 * (n > 20), False),
        (lambda n: 100 + random.Random(n).randrange(50), False),
    ],
)
def test_a_leak_is_a_steady_rise_over_steps(found, level, leaks):
    findings = found(loop(40, more=lambda n: {"gpu.memory.end_bytes": level(n) * MIB}))
    assert kinds(findings) == ["memory_leak"] * leaks
    assert all("2.00 MiB with each traced step" in one["summary"] for one in findings)


def test_memory_that_grows_within_a_call_is_no_leak(saved):
    spans = []
    for start, tokens in enumerate([20, 40, 80, 160, 320, 640, 1280]):
        spans.append(call := span("generate", start * 2000, 1500, more={"gpu.memory.end_bytes": MIB}))
        for n in range(tokens // 10):
            spans.append(
                span("token", start * 2000 + n, parent=call, more={"gpu.memory.end_bytes": (2 + n) * MIB})
            )
    assert report(saved(spans))["findings"] == []
    assert "growth_bytes_per_call" not in rows(saved(spans[-129:]))["token"]


def test_the_first_nan_has_its_step_and_rank(tmp_path):
    def rank(number, first):
        bad = {"training.nonfinite": True, "training.scalar.loss": "NaN"}
        return request(loop(rank=number, more=lambda n: bad if n >= first else {}), pid=number)

    (finding,) = report(write(tmp_path / "a.jsonl", rank(0, 8), rank(1, 7), rank(2, 8)))["findings"]
    assert (finding["kind"], finding["step"], finding["ranks"]) == ("nonfinite", 7, [1])
    assert "loss is nan" in finding["summary"]


def test_out_of_memory_names_the_innermost_span_and_the_holder(found):
    holder = {"span": "upscale", "trace_id": "c" * 32, "growth_bytes": 900 * MIB}
    holder = attributes({f"gpu.memory.holder.{key}": value for key, value in holder.items()})
    failure = {"status": {"code": 2}, "events": [{"name": "gpu.memory.holder", "attributes": holder}]}
    more = {"error.type": "torch.OutOfMemoryError", "gpu.memory.requested_bytes": 200 * MIB}
    outer = span("request", 0, 10, more=more, **failure)
    (finding,) = found([outer, span("decode", 2, 5, parent=outer, more=more, **failure)])
    assert (
        finding["summary"]
        == f"decode ran out of GPU memory, asking for 200 MiB; upscale in trace {'c' * 32} held 900 MiB."
    )


def test_retries_are_blamed_on_the_innermost_span(found):
    more = {"gpu.memory.retries": 1}
    outer = [span("request", 20 * n, 10, more=more) for n in range(3)]
    (finding,) = found(
        outer + [span("decode", 20 * n, 5, parent=one, more=more) for n, one in enumerate(outer)]
    )
    assert (finding["kind"], finding["span"]) == ("allocator_retry", "decode")


def test_a_hardware_error_comes_first_and_is_no_call(saved):
    error = span("otel_gpu.hardware_error", rank=0, more={"error.type": "xid_79", "gpu.device": "cuda:3"})
    result = report(saved([*loop(before=lambda n: {None: 500}, rank=0), error]))
    assert kinds(result["findings"]) == ["hardware_error", "untraced_time"]
    assert result["findings"][0]["summary"] == "cuda:3 of node0 on rank 0 reported xid_79."
    assert [row["name"] for row in result["spans"]] == ["forward", "step"]


@pytest.mark.parametrize(
    ("reasons", "expected"), [("power_cap", []), ("power_cap,hw_thermal", ["throttled"])]
)
def test_a_power_cap_is_ordinary_and_heat_is_not(found, reasons, expected):
    assert kinds(found(loop(more=lambda n: {"gpu.throttled": reasons} if n > 10 else {}))) == expected


@pytest.mark.parametrize(("decode_idle", "expected"), [(10.0, []), (150.0, [("gpu_starved", "decode")])])
def test_the_innermost_idle_span_is_the_starved_one(saved, decode_idle, expected):
    call = span("generate", 0, 400, gpu=400.0, more={"gpu.idle_ms": decode_idle + 6})
    prefill = span("prefill", 0, 200, parent=call, gpu=200.0, more={"gpu.idle_ms": 4.0})
    path = saved(
        [call, prefill, span("decode", 200, 200, parent=call, gpu=200.0, more={"gpu.idle_ms": decode_idle})]
    )
    assert [(one["kind"], one["span"]) for one in report(path)["findings"]] == expected
    assert rows(path)["decode"]["busy"] == 1 - decode_idle / 200
    assert " 98% " in cli("report", path).out.replace("\n", " ")


@pytest.mark.parametrize(("other_steps_idle", "expected"), [(60.0, [("decode", 0.3)]), (2.0, [])])
def test_calls_with_no_idle_time_of_their_own_do_not_shift_it_to_their_parent(
    found, other_steps_idle, expected
):
    spans = []
    for n in range(10):
        measured = {"gpu.idle_ms": 60.0} if n < 3 else {}
        call = span("generate", 200 * n, 200, gpu=200.0, more=measured or {"gpu.idle_ms": other_steps_idle})
        spans += [call, span("decode", 200 * n, 100, parent=call, gpu=100.0, more=measured)]
    assert [(one["span"], pytest.approx(one["share"])) for one in found(spans)] == expected


def test_slow_calls_to_warm_up_do_not_stand_for_the_short_ones_that_follow(found):
    spans = []
    for n in range(40):
        ms, measured = (100.0, {"gpu.idle_ms": 90.0}) if n < 3 else (40.0, {})
        call = span("generate", 110 * n, 110, gpu=110.0, more=measured or {"gpu.idle_ms": 40.0})
        spans += [call, span("prefill", 110 * n, ms, parent=call, gpu=ms, more=measured)]
    assert [one["span"] for one in found(spans) if one["kind"] == "gpu_starved"] == ["generate"]


@pytest.mark.parametrize(("used", "count"), [(0.95, 0), (0.2, 1)])
def test_without_idle_times_utilization_stands_in(found, used, count):
    steps = [
        span("step", 200 * n, 200, gpu=200.0, more={"training.step": n, "gpu.utilization": used})
        for n in range(9)
    ]
    findings = found(steps)
    assert kinds(findings) == ["gpu_starved"] * count
    assert all(
        "otel-gpu native build" in one["advice"] and "OTEL_GPU_IDLE=true" in one["advice"] for one in findings
    )


def test_samples_of_utilization_in_a_few_long_calls_do_not_speak_for_the_rest(found):
    def calls(usual_ms):
        sampled = [span("infer", 9000 * n, 1500, gpu=1500.0, more={"gpu.utilization": 0.0}) for n in range(3)]
        return sampled + [span("infer", 30_000 + 2000 * n, usual_ms, gpu=usual_ms) for n in range(50)]

    assert "gpu_starved" not in kinds(found(calls(20.0)))
    assert "gpu_starved" in kinds(found(calls(1400.0)))


@pytest.mark.parametrize(
    ("more", "starved"),
    [({"gpu.utilization": 0.1}, 1), ({"gpu.utilization": 1.0}, 0), ({"gpu.overlapped": True}, 0)],
)
def test_an_idle_stream_on_a_busy_or_shared_card_is_not_starved(found, more, starved):
    calls = [span("predict", 150 * n, 150, gpu=150.0, more={"gpu.idle_ms": 149.0, **more}) for n in range(15)]
    assert kinds(found(calls)) == ["gpu_starved"] * starved


def service(slow_child=None, slow_more=(), slow_ms=200, seed=0):
    """A hundred requests, of which each tenth is slow. Their `user` and `id` explain nothing."""
    rng, spans = random.Random(seed), []
    for n in range(100):
        slow, ms = n % 10 == 5, rng.uniform(18, 22)
        more = {
            "batch": rng.choice([1, 2]),
            "user": rng.choice("abc"),
            "id": n,
            "version": "1",
            **dict(slow_more if slow else ()),
        }
        host_ms = ms + slow_ms * (slow and "gpu.queue_ms" not in more)
        call = span(
            "request", 1000 * n, host_ms, gpu=ms if "gpu.queue_ms" in dict(slow_more) else None, more=more
        )
        spans += [call, span("model", 1000 * n, ms, parent=call)]
        spans += [span(slow_child, 1000 * n + ms, slow_ms, parent=call)] if slow and slow_child else []
    return spans


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"slow_child": "lookup"}, "200 ms more goes to lookup"),
        ({"slow_child": "compile"}, "they spend 200 ms in compile"),
        ({"slow_child": "gc"}, "they spend 200 ms in gc, Python's garbage collector"),
        ({"slow_more": {"cache": "miss"}}, "they have cache=miss"),
        ({"slow_more": {"torch.inputs": "float32[64, 3]"}}, "they have torch.inputs=float32[64, 3]"),
        (
            {"slow_more": {"gpu.queue_ms": 150.0}},
            "they wait 150 ms longer for the GPU to finish earlier work",
        ),
        ({}, "nothing that was recorded sets them apart"),
    ],
)
def test_slow_calls_get_what_sets_them_apart_and_nothing_else(found, options, cause):
    (finding,) = found(service(**options))
    assert (finding["kind"], finding["span"]) == ("slow_calls", "request")
    assert finding["summary"].startswith("10 of ")
    assert finding["summary"].endswith(f": {cause}.")


def test_slow_calls_that_came_together_are_told_so(found):
    burst = [span("request", 90_500 + n, 120) for n in range(6)]
    (finding,) = found([*service(slow_ms=0), *burst])
    assert "they come in bursts, and wait 102 ms for each other" in finding["summary"]


def test_a_slow_first_call_and_short_pauses_are_no_slow_calls(found):
    assert found([span("request", -9000, 8000), *service(slow_ms=40)]) == []


def test_a_ranks_own_error_is_listed_apart_from_those_that_it_caused(saved):
    def failed(rank, message):
        status = {"code": 2, "message": f"RuntimeError: {message}"}
        return span("backward", 5 * rank, rank=rank, status=status, more={"error.type": "RuntimeError"})

    spans = [failed(0, "Connection closed by peer"), failed(1, "bad shape"), failed(2, "Connection reset")]
    assert [one["ranks"] for one in report(saved(spans))["failures"]] == [[0, 2], [1]]


def test_models_and_evaluations_get_rows_of_their_own(saved):
    def forward(kind, ms, **options):
        return span("forward", 0, ms, more={"torch.module.class": kind}, **options)

    assert list(rows(saved([forward("UNet", 9), forward("UNet", 8)]))) == ["forward"]
    evaluation = span("evaluation", 0, 1)
    found = rows(
        saved([forward("UNet", 9), forward("Text", 5), forward("UNet", 3, parent=evaluation), evaluation])
    )
    assert list(found) == ["forward (UNet)", "forward (Text)", "forward (UNet, evaluation)", "evaluation"]
    assert found["forward (UNet, evaluation)"]["slowest_trace_id"] == evaluation["traceId"]


def test_a_name_cannot_steer_the_terminal_through_a_finding(saved):
    out = cli("report", saved(service(slow_child="\x1b[2J\nlookup"))).out
    assert "more goes to \\x1b[2J\\nlookup" in out
