"""Losses that no one slow rank explains, what mending each would save, and the causes that a trace shows."""

import random
import re

import pytest

from benchmarks.synthetic import Fault, Job, Shape
from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.renderers import terminal
from otel_gpu._analysis.report import analyse
from otel_gpu._model import names


class Trace:
    """The spans of ranks that each do a list of things in a step, and then meet in their groups."""

    def __init__(self, size=1, run_id="run"):
        self.now, self.spans, self.run_id = [0.0] * size, [], run_id
        self.number = self.calls = 0
        self.starts = list(self.now)

    def _add(self, rank, name, start, role, attributes, own=None, in_step=True):
        trace = f"{self.run_id}/{self.number}" if in_step else f"{self.run_id}-{len(self.spans)}"
        root = hash((self.run_id, rank, self.number))
        ids = (root, 0) if own else (hash((self.run_id, len(self.spans))), root * in_step)
        times = round(1e6 * (1000 + start)), round(1e6 * (1000 + self.now[rank]))
        shown = rank if self.now[1:] else None
        process, gpu_ms = Process("app", "node", str(rank)), attributes.get(names.GPU_ELAPSED_MS)
        self.spans.append(
            Span(trace, *ids, name, *times, False, True, shown, gpu_ms, attributes, process, role=role)
        )

    def work(self, name, ms, role="", attributes=None):
        """`ms` is one time for all ranks, or a list. With no name the time is in no span."""
        for rank, each in enumerate(ms if isinstance(ms, list) else [ms] * len(self.now)):
            self.now[rank] += each
            if name and each:
                self._add(rank, name, self.now[rank] - each, role, attributes or {})

    def meet(self, ms=1, ranks=None, name="all_reduce", size=0):
        ranks = ranks or range(len(self.now))
        end, self.calls = max(self.now[rank] for rank in ranks) + ms, self.calls + 1
        call = {names.OPERATION: "all_reduce", names.GROUP: str(list(ranks)), names.SEQUENCE: self.calls}
        for rank in ranks:
            start, self.now[rank] = self.now[rank], end
            self._add(rank, name, start, names.WAIT_ROLE, call | {names.PAYLOAD_BYTES: size})

    def step(self, more=lambda rank: {}, between=None):
        """Ends a step, which began `between` after the last on each rank."""
        for rank, start in enumerate(self.starts):
            identity = {names.STEP: self.number, names.RUN_ID: self.run_id}
            self._add(
                rank,
                "step",
                start + (between[rank] if between else 0),
                names.STEP_ROLE,
                identity | more(rank),
                own=True,
            )
        self.number, self.starts = self.number + 1, list(self.now)

    @property
    def report(self):
        return analyse(self.spans)[0]


def train(forward, steps=40, size=4, more=lambda step, rank: {}):
    trace = Trace(size)
    for step in range(steps):
        trace.work("forward", [forward(step, rank) for rank in range(size)])
        trace.work("backward", 50)
        trace.meet()
        trace.step(lambda rank, step=step: more(step, rank))
    return trace.report


def only(report, kind, ranks=None):
    assert [(one.kind, one.ranks) for one in report.findings] == [(kind, ranks)]
    return report.findings[0]


def sampled(frame, ms, between=0):
    return {names.SAMPLED_FRAMES: [frame], names.SAMPLED_MS: [ms], names.SAMPLED_BETWEEN_MS: [between]}


@pytest.mark.parametrize("nccl", [False, True])
def test_a_heavy_stage_is_one_finding_with_what_balancing_saves(nccl):
    shape = Shape(dp=2, pp=4, microbatches=8, layers=1, steps=10, nccl=nccl)
    heavy = Job(shape, (Fault("slow_gpu", frozenset([2, 3]), 80),))
    balanced = Job(shape, (Fault("slow_gpu", None, 20),), traced=False)
    finding = only(analyse(heavy.spans)[0], "stage_imbalance", [2, 3])
    assert finding.share == pytest.approx(1 - balanced.ms / heavy.ms, abs=0.03)
    assert finding.summary.startswith("Stage 2 of 4")
    assert finding.advice.startswith("Move 33% of that work")
    assert analyse(Job(shape).spans)[0].findings == []


def test_uneven_work_and_a_heavy_stage_are_both_found_and_add_up():
    shape = Shape(dp=4, pp=2, microbatches=6, layers=1, steps=16)
    both = Job(shape, (Fault("slow_gpu", frozenset(range(4, 8)), 80), Fault("backward", frozenset(), 150)))
    mended = Job(shape, (Fault("slow_gpu", None, 40),), traced=False)
    findings = analyse(both.spans)[0].findings
    assert [(one.kind, one.ranks) for one in findings] == [
        ("uneven_work", None),
        ("stage_imbalance", [4, 5, 6, 7]),
    ]
    assert sum(one.share for one in findings) == pytest.approx(1 - mended.ms / both.ms, abs=0.04)


def test_a_slow_rank_in_a_pipeline_costs_what_the_job_gains_without_it():
    shape = Shape(dp=2, pp=3, microbatches=4, layers=1, steps=10)
    slow = Job(shape, (Fault("slow_gpu", frozenset([2]), 100),))
    finding = only(analyse(slow.spans)[0], "straggler", [2])
    assert finding.share == pytest.approx(1 - Job(shape, traced=False).ms / slow.ms, abs=0.03)


def test_uneven_work_is_traced_to_the_tokens_where_it_follows_them():
    def tokens(step, rank):
        return random.Random(4 * step + rank).choice([100, 200, 1000])

    def scalar(count):
        return lambda step, rank: {"training.scalar.tokens": count(step, rank)}

    def forward(step, rank):
        return tokens(step, rank) / 5

    assert "It follows the tokens" in only(train(forward, more=scalar(tokens)), "uneven_work").summary
    assert "does not follow" in only(train(forward, more=scalar(lambda *_: 512)), "uneven_work").summary
    steady = train(
        lambda _, rank: 50 + 250 * (rank == 1), more=scalar(lambda _, rank: 500 + 2500 * (rank == 1))
    )
    assert "It has 3,000 tokens a step, against 500" in only(steady, "straggler", [1]).summary


def test_a_slowdown_has_its_step_its_size_and_its_span():
    finding = only(train(lambda step, _: 49 + 250 * (step >= 25)), "slowdown")
    assert (finding.step, finding.span, finding.share) == (25, "forward", pytest.approx(250 / 350))
    assert "350 ms in place of 100 ms" in finding.summary
    assert "grows gradually" in only(train(lambda step, _: 50 + 4 * step), "slowdown").summary
    assert train(lambda step, _: 50 + 8 * (step >= 25)).findings == []


def test_a_rank_that_has_just_turned_slow_is_not_averaged_away():
    finding = only(train(lambda step, rank: 49 + 100 * (rank == 1 and step >= 490), 500, 2), "straggler", [1])
    assert (finding.step, finding.share) == (490, pytest.approx(0.5))


@pytest.mark.parametrize(("waits", "found"), [(1, False), (8, True)])
def test_a_wait_for_each_micro_batch_is_bound_by_communication(waits, found):
    trace = Trace(2)
    for _ in range(10):
        for _ in range(waits):
            trace.work("backward", 80 / waits)
            trace.meet(20, name="gradient_wait", size=20 * 2**20)
        trace.step()
    assert bool(trace.report.findings) == found
    if found:
        finding = only(trace.report, "communication_bound")
        assert (finding.share, "no_sync" in finding.advice) == (pytest.approx(2 / 3), True)
        assert "8 waits in gradient_wait, for 160 MiB at up to 1,000 MiB/s" in finding.summary


def test_a_group_whose_transfers_are_slower_than_its_equals_is_named():
    trace = Trace(6)
    for _ in range(10):
        trace.work("forward", 94)
        for ranks, ms in ([0, 1], 5), ([2, 3], 30), ([4, 5], 5):
            trace.meet(ms, ranks)
        trace.meet()
        trace.step()
    assert only(trace.report, "communication_bound", [2, 3]).share == pytest.approx(0.2)


def test_a_rank_that_evaluates_alone_is_told_so_and_evaluation_has_a_share():
    trace = Trace(2)
    for step in range(31):
        trace.work("evaluation", [500 * (step % 10 == 5), 0], names.EVALUATION_ROLE)
        trace.work("generate", 40, names.INFERENCE_ROLE)
        trace.work("forward", 59)
        trace.meet()
        trace.step()
    assert "It evaluates alone" in only(trace.report, "straggler", [0]).summary
    shares = trace.report.json["budget"].shares
    assert [shares["evaluation"], shares["generation"]] == pytest.approx([25 / 150, 40 / 150])


def test_time_in_no_span_gets_its_function_and_line():
    inside, between = Trace(2), Trace()
    for _ in range(10):
        inside.work(None, [1, 100])
        inside.meet()
        inside.step(lambda rank: sampled("reward (train.py:26)", 100) if rank else {})
        between.work(None, 50)
        between.work("forward", 50)
        between.step(lambda _: sampled("log (train.py:9)", 50, 50), between=[50])
    assert "in reward() at train.py:26" in only(inside.report, "straggler", [1]).summary
    assert "in log() at train.py:9" in only(between.report, "untraced_time").summary


def test_waiting_for_a_core_is_named_and_a_little_on_any_rank_is_only_noted():
    def run(extra):
        return train(lambda *at: 50 + extra(*at), more=lambda *at: {names.HOST_CORE_WAIT_MS: extra(*at)})

    assert "for a CPU core" in only(run(lambda _, rank: 80 * (rank == 2)), "straggler", [2]).summary
    assert "for a CPU core" in only(run(lambda step, rank: 80 * (rank == step % 4)), "uneven_work").summary
    busy = run(lambda step, rank: 20 * (rank == step % 4))
    assert busy.findings == []
    assert "for a CPU core" in " ".join(terminal.render(busy))


@pytest.mark.parametrize(
    ("role", "attributes", "kind", "share", "advice"),
    [
        (names.LOAD_ROLE, {}, "input_bound", "data", "Load them in a Dataset"),
        (
            names.DATA_ROLE,
            {names.LOADER_START: True},
            "input_bound",
            "data",
            "so that its workers start only once",
        ),
        (names.MODEL_ROLE, {}, "model_loading", "model", "Load the model once"),
        (names.CLOSURE_ROLE, {}, None, "compute", ""),
        (names.REPLAY_ROLE, {}, None, "compute", ""),
    ],
)
def test_each_role_goes_to_its_part_of_the_budget(role, attributes, kind, share, advice):
    trace = Trace()
    for step in range(21):
        trace.work("it", 500 * (step % 5 == 3), role, attributes)
        trace.work("forward", 100)
        trace.step()
    report = trace.report
    assert report.json["budget"].shares[share] == pytest.approx(0.5 if kind else 1)
    assert [(one.kind, advice in one.advice) for one in report.findings] == [(kind, True)] * bool(kind)


def test_loops_that_run_side_by_side_are_judged_apart():
    starved, healthy = Trace(run_id="run"), Trace(run_id="run.2")
    for _ in range(20):
        starved.work("dataloader", 100, names.DATA_ROLE)
        starved.work("forward", 100)
        starved.step()
        healthy.work("forward", 70)
        healthy.step()
    report = analyse(starved.spans + healthy.spans)[0]
    finding = only(report, "input_bound")
    assert (finding.summary.startswith("In run run: "), finding.share) == (True, pytest.approx(0.5))
    assert report.json["budget"].iteration_ms == 200


@pytest.mark.parametrize(
    ("others", "expected"),
    [("log (train.py:9)", ("untraced_time", None)), ("loss (train.py:30)", ("straggler", [1]))],
)
def test_a_host_that_only_lags_behind_equally_slow_ones_is_not_blamed(others, expected):
    """All hosts are 300 ms between steps, but rank 0 has a lead, so its GPU waits in the collective instead."""
    trace = Trace(2)
    for _ in range(10):
        trace.work(None, [0, 200])
        trace.work("forward", 100)
        trace.meet()
        trace.step(lambda rank: sampled("log (train.py:9)" if rank else others, 300, 300), between=[0, 200])
    spans = [one._replace(gpu_ms=one.host_ms) for one in trace.spans]
    only(analyse(spans)[0], *expected)


def test_a_collective_that_is_waited_for_a_step_later_hides_nothing_of_a_slow_rank():
    trace, came = Trace(2), []
    for step in range(20):
        trace.work("backward", [240, 360])
        call = {names.OPERATION: "all_reduce", names.GROUP: "0"}
        if step:
            waits = [max(0, max(came) - now) + 0.01 for now in trace.now]
            trace.work("collective_wait", waits, names.WAIT_ROLE, call | {names.SEQUENCE: step})
        trace.work(
            "all_reduce", 0.01, names.COLLECTIVE_ROLE, call | {names.SEQUENCE: step + 1, names.ASYNC: True}
        )
        came = list(trace.now)
        trace.step()
    assert only(trace.report, "straggler", [1]).share == pytest.approx(1 / 3, abs=0.015)


def test_a_rank_whose_gpu_clock_was_not_matched_costs_as_much_as_one_whose_was():
    shape = Shape(dp=1, tp=4, layers=4, nccl=True, reads_loss=False, steps=10)
    spans = Job(shape, (Fault("slow_gpu", frozenset([1]), 50),)).spans
    share = only(analyse(spans)[0], "straggler", [1]).share
    for one in spans:
        if one.rank == 2:
            one.attributes.pop(names.GPU_QUEUE_MS, None)
    assert only(analyse(spans)[0], "straggler", [1]).share == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(("core_wait_ms", "expected"), [(5, ["untraced_time"]), (40, [])])
def test_time_between_steps_that_a_busy_host_explains_is_not_the_codes(core_wait_ms, expected):
    trace = Trace()
    for _ in range(10):
        trace.work(None, 20)
        trace.work("forward", 100)
        trace.step(lambda _: {names.HOST_CORE_WAIT_MS: core_wait_ms}, between=[20])
    assert [one.kind for one in trace.report.findings] == expected


@pytest.mark.parametrize(
    ("frames", "untraced"),
    [
        ({"<module> (train.py:8), GPU busy": 100, "log (train.py:9)": 60}, 0.375),
        ({"cuda.synchronize (train.py:8), GPU busy": 100, "log (train.py:9)": 60}, 0.375),
        ({"cuda.synchronize (train.py:8)": 36, "log (train.py:9)": 24}, 0.15),
        ({"cuda.synchronize (train.py:8)": 60}, 0),
    ],
)
def test_a_line_that_waits_for_the_gpu_is_not_the_code_between_steps(frames, untraced):
    trace, times = Trace(), list(frames.values())
    samples = {names.SAMPLED_FRAMES: list(frames), names.SAMPLED_MS: times, names.SAMPLED_BETWEEN_MS: times}
    for _ in range(10):
        trace.work(None, 60)
        trace.work("forward", 100)
        trace.step(lambda _: samples, between=[60])
    report = trace.report
    assert report.json["budget"].shares["untraced"] == pytest.approx(untraced)
    found = [(one.share, "in log() at train.py:9" in one.summary) for one in report.findings]
    assert found == [(pytest.approx(untraced), True)] * bool(untraced)
    assert ("for which the host waits at" in " ".join(" ".join(terminal.render(report)).split())) == (
        untraced < 0.3
    )


ITEM, OWN, SHARED, BUSY = "wait (a.py:7)", "log (a.py:8)", "prepare (a.py:9)", ", GPU busy"


@pytest.mark.parametrize(
    ("late", "waiting", "delay_ms", "function"),
    [
        # A few samples can miss most of the line that is to blame, or all of it.
        ({ITEM + BUSY: 145, OWN: 15}, {ITEM + BUSY: 160}, 60, "log"),
        ({ITEM + BUSY: 160}, {ITEM + BUSY: 160}, 60, None),
        ({ITEM + BUSY: 100, OWN: 60}, {}, 60, "log"),
        # The others run a line too, ahead of their GPUs.
        ({SHARED + BUSY: 100, SHARED: 60}, {SHARED + BUSY: 155}, None, None),
        ({SHARED + BUSY: 100, SHARED: 20, OWN: 40}, {SHARED + BUSY: 120}, 40, "log"),
        ({OWN + BUSY: 40, SHARED + BUSY: 60, SHARED: 60}, {SHARED + BUSY: 120}, 40, None),
    ],
)
def test_a_late_rank_is_blamed_for_its_own_lines_between_steps(late, waiting, delay_ms, function):
    def more(rank):
        frames = late if rank else waiting
        times = {key: list(frames.values()) for key in [names.SAMPLED_MS, names.SAMPLED_BETWEEN_MS]}
        return {names.SAMPLED_FRAMES: list(frames), names.GPU_ELAPSED_MS: 101 if rank else 161} | times

    trace = Trace(2)
    for _ in range(14):
        trace.work(None, [0, 60])
        trace.work("forward", 100)
        trace.meet()
        trace.step(more, between=[0, 60])
    report = trace.report
    found = [(one.rank, one.delay_ms, one.span_excess_ms) for one in report.json["stragglers"]]
    assert found == [(1, delay_ms, delay_ms)] * bool(delay_ms)
    named = {one.kind: re.findall(r"in (\w+)\(\)", one.summary) for one in report.findings}
    assert named.get("straggler", []) == [function] * bool(function)
    assert named.get("untraced_time", ["prepare"]) == ["prepare"]


@pytest.mark.parametrize(
    ("frame", "on_gpu", "is_loss"),
    [
        ("get_batch (train.py:5)", True, True),
        ("distillation_loss (train.py:9)", False, False),
        ("cuda.synchronize (train.py:9)", True, False),
    ],
)
def test_a_function_between_a_steps_passes_is_a_loss_if_it_leaves_a_gpu_idle(frame, on_gpu, is_loss):
    trace = Trace()
    for _ in range(20):
        trace.work("forward", 20, names.FORWARD_ROLE)
        trace.work(None, 40)
        trace.work("backward", 40, names.BACKWARD_ROLE)
        trace.step(lambda _: sampled(frame, 40) | ({names.GPU_ELAPSED_MS: 100} if on_gpu else {}))
    found = [
        (one.kind, one.share, "get_batch() at train.py:5" in one.summary) for one in trace.report.findings
    ]
    assert found == [("untraced_time", pytest.approx(0.4), True)] * is_loss
    assert trace.report.json["budget"].shares["untraced"] == pytest.approx(0.4 * is_loss)


@pytest.mark.parametrize("slow", [[6, 9, 17, 22, 35], [8, 20, 32]])
def test_long_stalls_are_a_finding_at_any_interval(slow):
    finding = only(train(lambda step, _: 50 + 900 * (step in slow), size=1), "slowdown")
    lost_ms = 900 * len(slow)
    assert (finding.span, finding.share) == (
        "forward",
        pytest.approx(lost_ms / (lost_ms + 39 * 101), abs=0.03),
    )


def test_steps_that_grow_in_proportion_to_their_tokens_lose_nothing():
    trace = Trace()
    for step in range(60):
        trace.work("forward", 100 * (size := 1 + (step >= 30)))
        trace.step(lambda _, size=size: {names.SCALAR_PREFIX + "tokens": 1000 * size})
    assert trace.report.findings == []
    assert any("It has 2,000 tokens a step" in line for line in trace.report.sections[0].blocks[0].lines)


def test_a_slow_device_is_not_put_down_to_tokens_that_vary_on_all_ranks():
    rng, trace = random.Random(0), Trace(3)
    for _ in range(60):
        tokens = [rng.randrange(60, 440) for _ in range(3)]
        trace.work("forward", [count * 0.3 * (1.6 if rank == 2 else 1) for rank, count in enumerate(tokens)])
        trace.meet()
        trace.step(lambda rank, tokens=tokens: {names.SCALAR_PREFIX + "tokens": tokens[rank]})
    (finding,) = (one for one in trace.report.findings if one.kind == "straggler")
    assert (finding.ranks, "1.6 times as long for the same tokens" in finding.summary) == ([2], True)


def test_a_loader_that_stalls_twice_on_one_rank_names_it():
    trace = Trace(2)
    for step in range(60):
        trace.work("dataloader", [1, 1 + 1500 * (step in (20, 47))], names.DATA_ROLE)
        trace.work("forward", 60)
        trace.meet()
        trace.step()
    assert "each time on rank 1" in only(trace.report, "input_bound", [1]).summary


def test_a_regression_in_the_transfers_is_not_put_down_to_a_trifle_of_work():
    def run(work_ms, transfer_ms):
        trace = Trace(2)
        for _ in range(30):
            trace.work("forward", work_ms)
            trace.meet(transfer_ms)
            trace.step()
        return trace.report

    finding = run(100.5, 30).against(run(100, 2), None).comparison.finding
    assert finding.summary.endswith("The time goes to all_reduce: 28.0 ms more.")


def test_a_step_lasts_until_its_other_gpu_is_done():
    def on(device, ms):
        return {names.GPU_DEVICE: device, names.GPU_ELAPSED_MS: ms, names.GPU_QUEUE_MS: 0}

    trace = Trace()
    for _ in range(20):
        trace.work("first half", 1, attributes=on("cuda:0", 1))
        trace.work("second half", 1, attributes=on("cuda:1", 99))
        trace.step(lambda _: on("cuda:0", 2))
        trace.work(None, 98)
        trace.starts = list(trace.now)
    report = trace.report
    assert report.findings == []
    assert report.json["budget"].shares["compute"] == pytest.approx(1)


def test_a_training_with_no_steps_is_said_to_be_unjudged():
    trace = Trace()
    for _ in range(20):
        trace.work("backward", 10, names.BACKWARD_ROLE)
    assert ["backward passes but no steps" in one for one in trace.report.unknowns].count(True) == 1


def test_work_that_steps_with_no_gpu_time_left_queued_is_no_pause():
    trace = Trace()
    for step in range(20):
        trace.work("forward", 1 if step % 4 == 3 else 100)
        trace.step(lambda _, step=step: {names.GPU_UNMEASURED: "backlog"} if step % 4 == 3 else {})
        trace.work(None, 99 * (step % 4 == 3))
        trace.starts = list(trace.now)
    report = trace.report
    assert (report.findings, report.json["budget"].mean_iteration_ms) == ([], 100)
    assert ["unknown in 9 steps of 20" in one for one in report.unknowns] == [True]


@pytest.mark.parametrize(
    ("slow", "ms"), [([20], 900), ([6, 9, 17, 22, 35], 300), ([8, 20, 32], 300), (range(16), 900)]
)
def test_steps_that_are_slow_only_at_times_are_noted_with_their_span(slow, ms):
    report = train(lambda step, _: 49 + ms * (step in slow))
    text = " ".join(" ".join(terminal.render(report)).split())
    assert report.findings == []
    assert "in place of 100 ms" in text and "The most extra work is in forward." in text


def test_gpu_work_that_is_queued_between_steps_is_no_code_of_the_hosts():
    """The host queues a step of 100 ms and 60 ms more in a millisecond, and runs ahead."""
    trace = Trace()
    for step in range(10):
        trace.work(None, 1)
        trace.step(lambda _, step=step: {names.GPU_QUEUE_MS: 159.0 * step})
    report = analyse([one._replace(gpu_ms=100.0) for one in trace.spans])[0]
    assert (report.findings, report.json["budget"].iteration_ms) == ([], 160)
    assert "38% of it is GPU work between steps" in " ".join(terminal.render(report))


@pytest.mark.parametrize(
    ("span", "kind", "advice"),
    [
        ("checkpoint.save", "checkpoint", "Save less often"),
        ("evaluation", "straggler", "Share the evaluation"),
    ],
)
def test_a_span_that_only_an_unlisted_rank_makes_is_known_by_its_name(span, kind, advice):
    trace = Trace(3)
    for _ in range(10):
        trace.work(None, 150)
        trace.step(
            lambda rank: {
                names.WAITED_MS: 50.0 * (rank != 2),
                names.WORK_SPANS: ["forward", span],
                names.WORK_MS: [100, 50 * (rank == 2)],
            }
        )
    assert only(trace.report, kind, [2]).advice.startswith(advice)


@pytest.mark.parametrize(("period", "length"), [(2, 1), (5, 1), (10, 1), (8, 2)])
def test_steps_that_are_slow_at_a_fixed_interval_are_a_finding(period, length):
    slow = [step for step in range(5, 40) if (step - 5) % period < length]
    (found,) = train(lambda step, _: 49 + 900 * (step in slow)).findings
    assert (found.kind, found.span, found.step, found.ranks) == ("slowdown", "forward", 5, None)
    assert found.share == pytest.approx(900 * len(slow) / (900 * len(slow) + 3900))
    assert found.summary.startswith(f"Slow steps come every {period} steps, and take up to 1")


def periods(report):
    return [int(n) for one in report.findings for n in re.findall(r"come every (\d+) steps", one.summary)]


def test_a_period_is_found_among_other_slow_steps():
    strays = train(
        lambda step, _: 50 + 900 * (step % 10 == 9) + 80 * (step in (23, 46, 74)), steps=100
    ).findings
    assert [one.share for one in strays] == [pytest.approx(9000 / (9240 + 99 * 101))]
    both = train(lambda step, _: 50 + 900 * (step % 7 == 6) + 1800 * (step % 20 == 17), steps=120)
    assert periods(both) == [7, 20]


def test_a_pause_between_steps_hides_no_period():
    trace = Trace()
    for step in range(100):
        trace.work(None, pause := 600 * (step % 20 == 19))
        trace.work("forward", 20 + 300 * (step % 7 == 6))
        trace.step(between=[pause])
    assert [one.kind for one in trace.report.findings] == ["slowdown", "untraced_time"]
    assert periods(trace.report) == [7]


def test_steps_that_are_slow_at_random_seldom_seem_to_have_a_period():
    def has_period(rng):
        rate = rng.uniform(0.05, 0.3)
        times = [50 + 900 * (rng.random() < rate) for _ in range(rng.choice([30, 60, 120]))]
        return bool(periods(train(lambda step, _: times[step], steps=len(times), size=1)))

    assert sum(has_period(random.Random(seed)) for seed in range(150)) <= 1


def test_steps_with_more_to_do_at_a_fixed_interval_are_no_finding():
    trace = Trace()
    for step in range(40):
        trace.work("forward", 100)
        if step % 5 == 4:
            trace.work("train_generator", 200)
        trace.step()
    assert trace.report.findings == []
    assert re.search("every 5 steps.*work is in train_generator", " ".join(terminal.render(trace.report)))
