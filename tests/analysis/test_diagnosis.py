"""Jobs with several groups and streams, from the benchmark's model."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.synthetic import FAULTS, Fault, Job, Shape
from otel_gpu._analysis.renderers import terminal
from otel_gpu._analysis.report import analyse
from otel_gpu._model import names
from tests.analysis.samples import report

SHAPES = {
    "ddp": Shape(dp=4),
    "tp and dp on nccl": Shape(dp=2, tp=4, nccl=True),
    "folded": Shape(dp=2, tp=4, folded=True),
    "fsdp on nccl": Shape(dp=4, fsdp=True, nccl=True, layers=3),
    "fsdp in a pipeline": Shape(dp=2, pp=2, fsdp=True, nccl=True, layers=3, microbatches=3),
    "all three": Shape(dp=2, tp=2, pp=2, microbatches=3, nccl=True),
}
KINDS = {"throttle": "throttled", "checkpoint": "checkpoint", "gc": "gc_pause", "compile": "recompile"}
STOPS = {"stuck": "hang", "skip": "hang", "kill": "silent_rank"}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def on(rank, kind, ms=0.0, steps=None):
    return Fault(kind, frozenset([rank]), ms, steps and frozenset(steps))


def findings(spans):
    return analyse(spans)[0].findings


def verdicts(spans):
    return [(one.kind, one.ranks) for one in findings(spans)]


@each_shape
def test_each_culprit_is_named_with_its_own_delay_and_no_victim(shape):
    found = analyse(Job(shape, (on(3, "forward", 90), on(0, "optimizer", 40))).spans)[0]
    assert [(one.kind, one.ranks) for one in found.findings] == [("straggler", [3]), ("straggler", [0])]
    assert [one.delay_ms for one in found.json["stragglers"]] == pytest.approx([90, 40], rel=0.2)


@each_shape
def test_now_and_then_and_for_a_while_are_enough_and_a_moving_delay_has_no_culprit(shape):
    assert verdicts(Job(shape, (on(1, "backward", 200, range(3, 20, 5)),)).spans) == [("straggler", [1])]
    (finding,) = findings(Job(shape, (on(1, "optimizer", 100, range(8, 14)),)).spans)
    assert "from step 8 to 13" in finding.summary
    assert verdicts(Job(shape, (Fault("forward", frozenset(), 100),)).spans) == [("uneven_work", None)]


@pytest.mark.parametrize("size", [3, 4])
def test_two_slow_ranks_do_not_cancel_out(size):
    found = verdicts(Job(Shape(dp=size), (Fault("forward", frozenset([0, 2]), 80),)).spans)
    assert sorted(found) == [("straggler", [0]), ("straggler", [2])]


def test_of_loaders_that_are_all_slow_the_one_that_started_last_is_not_blamed():
    spans = Job(Shape(dp=4, nccl=True, reads_loss=False), (Fault("loader", None, 300),)).spans
    assert verdicts(spans) == [("input_bound", None)]


def test_work_that_a_pipelines_bubble_hides_is_not_blamed():
    shape = Shape(dp=1, pp=4, microbatches=2)
    assert verdicts(Job(shape, (on(3, "between", 35),)).spans) == []
    assert verdicts(Job(shape, (on(0, "between", 35),)).spans) == [("straggler", [0])]


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_that_is_late_through_a_known_cause_gets_its_kind(kind):
    spans = Job(Shape(), (on(2, kind, 150, range(4, 20, 3)),)).spans
    assert verdicts(spans) == [(KINDS[kind], [2])]


@each_shape
@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("kind", STOPS)
def test_a_chain_of_waits_is_followed_to_its_start(shape, kind, recorded):
    assert verdicts(Job(replace(shape, steps=16), (on(2, kind, steps=[14]),), recorded=recorded).spans) == [
        (STOPS[kind], [2])
    ]


def test_of_two_ranks_the_one_that_left_its_usual_order_is_blamed():
    assert verdicts(Job(Shape(dp=2), (on(0, "skip", steps=[5]),)).spans) == [("hang", [0])]


def test_sigterm_in_a_healthy_step_is_no_hang():
    spans = Job(Shape(), (on(2, "stuck", steps=[9]),)).spans
    starts = {rank: max(one.start for one in spans if one.rank == rank) for rank in range(4)}
    assert verdicts([one._replace(end=min(one.end, starts[one.rank] + 50_000_000)) for one in spans]) == []


def test_a_hang_says_that_it_cannot_tell_without_the_other_ranks_spans():
    spans = Job(Shape(dp=8), (on(5, "stuck", steps=[9]),)).spans
    (finding,) = findings([one for one in spans if one.rank < 2])
    assert (finding.kind, finding.ranks, "no spans of ranks 2-7" in finding.summary) == ("hang", None, True)


@pytest.mark.parametrize(("lost_steps", "expected"), [(1, []), (10, [("silent_rank", [1])])])
def test_a_rank_whose_spans_end_early_is_silent(lost_steps, expected):
    spans = Job(Shape()).spans
    assert (
        verdicts([one for one in spans if one.rank != 1 or int(one.trace_id, 16) <= 20 - lost_steps])
        == expected
    )


def test_a_folder_of_the_first_release_still_names_its_straggler():
    result = report(Path(__file__).with_name("release-0.1"))
    assert [(one["kind"], one["ranks"], one["span"]) for one in result["findings"]] == [
        ("straggler", [1], "dataloader")
    ]
    assert result["stragglers"][0]["delay_ms"] == pytest.approx(300, rel=0.2)


def test_a_rank_that_evaluates_while_the_others_wait_is_no_hang():
    spans = Job(Shape(), (on(0, "stuck", steps=[9]),)).spans
    (stopped,) = (one for one in spans if (one.rank, one.name) == (0, "otel_gpu.stopped"))
    late = stopped._replace(
        name="forward", role="forward", id=1, start=stopped.end - 9**9, end=stopped.end - 8**9, attributes={}
    )
    result = analyse([*spans, late])[0]
    assert (result.findings, "may be no hang" in result.unknowns[0]) == ([], True)


@pytest.mark.parametrize("seed", range(60))
def test_damaged_spans_never_break_the_report(seed):
    rng = random.Random(seed)
    shape = replace(rng.choice([Shape(dp=1), *SHAPES.values()]), steps=8, layers=1, seed=seed)
    spans = Job(shape, (on(0, rng.choice(list(FAULTS)), 100, [3, 5, 6]),), recorded=seed % 2).spans
    keys = [value for name, value in vars(names).items() if name.isupper()]
    values = [0, 1, -1, 2**62, 1e300, "NaN", "", "0-9999999", True, [1], "timeout", "OutOfMemoryError"]

    def damaged(one):
        more = {rng.choice(keys): rng.choice(values) for _ in range(8)}
        changes = {
            "attributes": one.attributes | more,
            "name": rng.choice(keys),
            "end": one.start,
            "failed": True,
        }
        changes |= {"parent": one.id, "id": one.parent, "rank": None, "gpu_ms": rng.choice([0, 1e18, None])}
        return one._replace(**dict(rng.sample(list(changes.items()), 2)))

    harm = rng.choice([0.01, 0.1, 1])
    result = analyse(
        [damaged(one) if rng.random() < harm else one for one in spans if rng.random() > harm / 4]
    )[0]
    assert all(
        0 <= one.get("share", 0) <= 1 for one in json.loads(result.against(result, 5).to_json())["findings"]
    )
    assert list(terminal.render(result))


@pytest.mark.parametrize("kind", ["checkpoint", "gc", "compile", "loader"])
def test_a_span_of_the_users_is_no_known_cause_whatever_its_name(kind):
    spans = Job(Shape(), (Fault(kind, None, 150),)).spans
    assert len(verdicts(spans)) == 1
    assert verdicts([one._replace(role="") if one.name == FAULTS[kind] else one for one in spans]) == []
