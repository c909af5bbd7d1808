"""The verdicts on a serving engine, from spans that are written here. tests/engines has the real ones."""

import pytest

from otel_gpu._util import processes
from tests.analysis.samples import report, request, span, write

STEP_MS = 10


def generate(start, queue=1, prefill=12, prompt=20, tokens=21, delay=0, preempted=None, offline=False):
    counts = {"gen_ai.usage.input_tokens": prompt, "gen_ai.usage.output_tokens": tokens}
    more = {"engine.preemptions": int(bool(preempted)), "engine.preempted_ms": preempted, **counts}
    decode = (tokens - 1) * STEP_MS + delay + (preempted or 0)
    made = [span("generate", start, queue + prefill + decode, more={"otel_gpu.role": "inference", **more})]
    for name, ms in (("queue", queue), ("prefill", prefill), ("decode", decode)):
        role = "queue" if name == "queue" and not offline else "inference"
        made.append(span(name, start, ms, parent=made[0], more={"otel_gpu.role": role}))
        start += ms
    return made


def fold(number, rank=0, late=0, own=2, gpu=None, count=20, figures=(), **fields):
    """`late` and `own` are for each of its steps."""
    more = {"otel_gpu.role": "engine", "engine.steps": count, "engine.host_ms": own * count, **dict(figures)}
    trace, gpu = f"{number + 1:032x}", gpu and gpu * count
    return span(
        "engine.step",
        500 * number + late,
        count * STEP_MS,
        trace=trace,
        rank=rank,
        gpu=gpu,
        more=more,
        **fields,
    )


def findings(tmp_path, requests, steps=None, hosts=("a", "a", "a")):
    ranks = steps or [[fold(number) for number in range(10)]]
    workers = [request(own, pid=2 + rank, host=hosts[rank]) for rank, own in enumerate(ranks)]
    front = request([each for one in requests for each in one], host="a")
    return report(write(tmp_path / "spans.jsonl", front, *workers))["findings"]


def calm(count=20):
    return [generate(500 * number, tokens=10 + number) for number in range(count)]


def test_an_engine_that_is_slow_only_to_warm_up_has_no_finding(tmp_path):
    cold = [generate(-9000, prefill=5000), *(generate(-8990, queue=4991) for _ in range(3))]
    assert findings(tmp_path, cold + calm(40)) == []


@pytest.mark.parametrize(("usage", "advice"), [(0.3, "Add replicas"), (0.97, "Give the KV cache more")])
def test_a_queue_is_blamed_on_the_batch_or_the_cache(tmp_path, usage, advice):
    waiting = [generate(20_000, queue=1 + 213 * (number // 4)) for number in range(24)]
    figures = {"engine.waiting": 20, "engine.requests": 4, "engine.kv_cache.usage": usage}
    (found,) = findings(tmp_path, calm() + waiting, [[fold(number, figures=figures) for number in range(9)]])
    assert (found["kind"], found["span"]) == ("overload", "queue") and found["advice"].startswith(advice)
    assert "20 of 44 requests" in found["summary"] and "20 waited beside a batch of 4" in found["summary"]


def test_the_queue_of_an_offline_job_is_no_overload(tmp_path):
    assert findings(tmp_path, [generate(0, queue=1 + 213 * (n // 4), offline=True) for n in range(80)]) == []


@pytest.mark.parametrize("stage", ["queue", "decode"])
def test_a_long_prompt_is_blamed_for_those_that_wait_for_it(tmp_path, stage):
    long = generate(20_000, prefill=900, prompt=4000)
    victims = [
        generate(20_010, queue=891) if stage == "queue" else generate(19_900, delay=890) for _ in range(4)
    ]
    (found,) = findings(tmp_path, [*calm(), long, *victims])
    assert (found["span"], found["trace_id"]) == ("prefill", long[0]["traceId"])
    assert "4 of 25 requests lost about 89" in found["summary"] and "4,000 tokens" in found["summary"]


def test_a_long_prompt_that_holds_nobody_up_is_not_blamed(tmp_path):
    chunked = [generate(20_000, prefill=300, prompt=4000), *(generate(19_990) for _ in range(4))]
    assert findings(tmp_path, calm() + chunked) == []


def test_preemption_is_not_taken_for_the_prefills_meanwhile(tmp_path):
    preempted = [generate(20_000, preempted=900) for _ in range(3)]
    (found,) = findings(tmp_path, [*calm(), *preempted, generate(20_100, prefill=200)])
    assert "3 of 24 requests lost about 900 ms" in found["summary"] and "3 preemptions" in found["summary"]


@pytest.mark.parametrize(
    ("odd", "gpu", "host", "blamed"),
    [
        ({"own": 9}, None, "a", True),
        ({"late": 7}, None, "a", True),
        ({"late": 7}, 9.5, "a", True),
        ({"late": 4}, 9.5, "a", False),  # its GPU still has work
        ({"late": 7}, None, "b", False),  # by another clock
        ({"own": 2.5}, None, "a", False),
    ],
)
def test_a_rank_is_slow_if_it_starts_late_or_works_longer(tmp_path, odd, gpu, host, blamed):
    steps = [[fold(n, rank, gpu=gpu, **odd if rank == 1 else {}) for n in range(10)] for rank in range(3)]
    found = findings(tmp_path, calm(), steps, ("a", host, "a"))
    assert [(each["kind"], each["ranks"]) for each in found] == [("straggler", [1])] * blamed


def test_a_failed_step_is_blamed_on_the_rank_where_it_began(tmp_path):
    errors = ["RuntimeError: Connection reset by peer", "KeyError: 'w'", "RuntimeError: Connection closed"]
    steps = [
        [fold(0, rank), fold(1, rank, count=1, status={"code": 2, "message": error})]
        for rank, error in enumerate(errors)
    ]
    (found,) = findings(tmp_path, calm(), steps)
    assert (found["kind"], found["ranks"]) == ("crash", [1]) and "KeyError: 'w'" in found["summary"]


@pytest.mark.parametrize("failed", [False, True])
def test_requests_that_wait_for_a_stuck_step_are_no_overload(tmp_path, failed):
    status = {"status": {"code": 2, "message": "KeyError: 'w'"}} if failed else {}
    more = {"otel_gpu.role": "engine", "engine.steps": 1}
    stuck = span("engine.step", 20_000, 30_000, rank=0, more=more, **status)
    waiting = [generate(20_000 + 1000 * number, queue=30_000 - 1000 * number) for number in range(24)]
    (found,) = findings(tmp_path, calm() + waiting, [[*map(fold, range(10)), stuck]])
    assert (found["kind"], found["trace_id"]) == ("crash" if failed else "slow_calls", stuck["traceId"])
    assert failed or (
        "24 of 44 requests" in found["summary"] and "one step that took 30.0 s" in found["summary"]
    )


def process(pid, seconds, lineage, rank=None, by=None, spans=(), **about):
    """It has a heartbeat every ten seconds, and ends `by` that at the last."""
    more = {"otel_gpu.role": "process", "otel_gpu.process.lineage": lineage}
    more |= {f"otel_gpu.process.{key}": value for key, value in about.items()}
    records = [span("otel_gpu.process.heartbeat", 1000 * at, 0, rank=rank, more=more) for at in seconds]
    if by:
        more["otel_gpu.process.ended_by"] = by
        records.append(span("otel_gpu.process.end", 1000 * seconds[-1] + 1, 0, rank=rank, more=more))
    return request([*records, *spans], pid=pid)


def verdict(tmp_path, *processes):
    found = report(write(tmp_path / "spans.jsonl", *processes))
    return [run["state"] for run in found["runs"]], [
        (one["kind"], one["summary"]) for one in found["findings"]
    ]


@pytest.mark.parametrize(
    ("front", "worker", "frozen"),
    [
        (range(0, 100, 10), [0, 10], True),
        (range(0, 100, 10), range(0, 90, 10), False),  # idle
        ([*range(0, 70, 10), 900], range(0, 70, 10), False),  # suspended together, and one has woken first
    ],
)
def test_a_lone_worker_that_sends_nothing_is_frozen(tmp_path, monkeypatch, front, worker, frozen):
    monkeypatch.setattr(processes, "is_alive", lambda name: True)
    states, found = verdict(tmp_path, process(1, front, "a"), process(2, worker, "b,a", 0, spans=[fold(0)]))
    assert states == ["running"]
    assert [(kind, "Rank 0 sent nothing for 80.0 s" in text) for kind, text in found] == [
        ("hang", True)
    ] * frozen


@pytest.mark.parametrize(("last", "kinds"), [(10, ["hang"]), (80, [])])
def test_a_worker_is_still_frozen_once_its_engine_has_killed_it(tmp_path, last, kinds):
    kill = span("otel_gpu.stopped", 85_000, more={"otel_gpu.role": "stopped", "otel_gpu.stopped.pids": "2"})
    front = process(1, range(0, 300, 10), "a", by="exit", spans=[kill])
    _, found = verdict(tmp_path, front, process(2, range(0, last + 1, 10), "b,a", 0, spans=[fold(0)]))
    assert [kind for kind, _ in found] == kinds


@pytest.mark.parametrize(("crash_s", "state"), [(10, "crashed"), (12, "terminated")])
def test_a_scheduler_is_blamed_if_it_crashed_before_its_workers_ended(tmp_path, crash_s, state):
    scheduler = process(1, [0, crash_s], "a", by="exception")
    states, found = verdict(tmp_path, scheduler, process(2, [0, 11], "b,a", 0, "SIGTERM", [fold(0)]))
    assert states == [state]
    assert [text for _, text in found] == ["Process 1 on node0 crashed."] * (state == "crashed")


@pytest.mark.parametrize(("later_ms", "kinds"), [(10, []), (20, ["slowdown"])])
def test_requests_that_are_slower_in_a_fuller_batch_are_no_slowdown(tmp_path, later_ms, kinds):
    requests = [generate(500 * number, delay=200 * (number >= 40)) for number in range(80)]
    steps = [
        fold(number, gpu=later_ms if number >= 40 else 10, figures={"engine.requests": size})
        for number, size in enumerate([1] * 40 + [1, 8] * 20)
    ]
    assert [one["kind"] for one in findings(tmp_path, requests, [steps])] == kinds


@pytest.mark.parametrize("broken", [None, 0, 1])
def test_replicas_are_one_run_and_a_fault_is_in_one_of_them(tmp_path, broken):
    workers = [
        process(
            10 * (replica + 1) + rank,
            [0, 10] if (replica, rank) == (broken, 1) else [0, 10, 20],
            f"{replica}{rank},a",
            rank,
            "exception" if (replica, rank) == (broken, 1) else "SIGTERM",
            [fold(0, rank)] * (replica == 0),  # the other has had no request
        )
        for replica in range(2)
        for rank in range(2)
    ]
    states, found = verdict(tmp_path, process(1, [0, 10, 20], "a", by="SIGTERM"), *workers)
    if broken is None:
        assert (states, found) == (["terminated"], [])
    else:
        summary = f"In the replica of process {10 * (broken + 1)} on node0: Rank 1 crashed."
        assert (states, found) == (["crashed"], [("crash", summary)])


@pytest.mark.parametrize(("served", "kinds"), [(True, []), (False, ["hang"])])
def test_a_long_start_is_no_hang_once_a_request_was_served(tmp_path, monkeypatch, served, kinds):
    monkeypatch.setattr(processes, "is_alive", lambda name: True)
    engine = process(1, [0, 70], "a", spans=generate(72_000) * served, still_ms=65_000)
    assert [kind for kind, _ in verdict(tmp_path, engine)[1]] == kinds
