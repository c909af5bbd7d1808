"""What the report makes of jobs on NCCL that run to their end. They share one launch."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from otel_gpu._analysis.readers import sources
from otel_gpu._analysis.report import analyse
from otel_gpu._model import names
from tests import cudasim
from tests.support import nccl
from tests.support.needs import missing
from tests.support.programs import Programs

pytestmark = pytest.mark.gpu

HEALTHY = ["ddp", "fsdp2 clip", "tp"]
#: The slow GPU costs 120 ms of 360.
SLOW = ["ddp slow_gpu@1", "tp slow_gpu@0", "fsdp1 slow_gpu@3", "hsdp slow_gpu@2"]
SLOW += ["fsdp2 clip slow_gpu@1", "fsdp2 folded slow_gpu@2"]
PIPELINE, COMPILED, UNTIMED = "pipeline slow_gpu@2", "tp compile slow_gpu@1", "ddp item untimed slow_gpu@1"


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    try:
        cudasim.environment()
    except cudasim.UnavailableError as error:
        missing(str(error))
    programs = Programs(tmp_path_factory.mktemp("waits"), with_gpu=True)
    script = Path(__file__).with_name("scenarios.py")
    words = "-m", "otel_gpu", "run", script, *HEALTHY, *SLOW, PIPELINE, COMPILED, UNTIMED
    result = nccl.torchrun(programs, 4, *words, OTEL_GPU_RANKS="0-3")  # all, with their steps' sums
    assert result.warnings == []
    return programs


@pytest.fixture(scope="module")
def spans(launch):
    """By scenario."""
    found, current = defaultdict(list), {}
    for span in sorted(
        sources.read(sources.Query([str(launch.folder)]), pytest.fail), key=lambda one: one.start
    ):
        if span.name == "scenario":
            current[span.rank] = span.attributes["name"]
        elif span.role != names.PROCESS_ROLE and not span.is_timeline:
            found[current.get(span.rank)].append(span)
    return found


def without_timeline(spans):
    """As OTEL_GPU_TIMELINE=off records them."""
    return [
        span._replace(
            attributes={key: value for key, value in span.attributes.items() if key != names.GPU_QUEUE_MS}
        )
        for span in spans
    ]


def only_rank_0_listed(spans):
    return [span for span in spans if span.rank == 0 or span.role == names.STEP_ROLE]


def on_rank_0(spans, role):
    return [span.attributes for span in spans if (span.rank, span.role) == (0, role)]


@pytest.mark.parametrize("recorded", [list, only_rank_0_listed])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_has_no_finding(spans, name, recorded):
    report = analyse(recorded(spans[name]))[0]
    assert (report.findings, report.json["ranks_compared"]) == ([], 4)


@pytest.mark.parametrize("recorded", [list, without_timeline, only_rank_0_listed])
@pytest.mark.parametrize("name", SLOW)
def test_a_slow_gpu_is_named_alone_with_its_share(spans, name, recorded):
    (finding,) = analyse(recorded(spans[name]))[0].findings
    assert (finding.kind, finding.ranks) == ("straggler", [int(name[-1])])
    assert finding.share == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.parametrize("recorded", [list, only_rank_0_listed])
def test_a_slow_stage_is_named_alone(spans, recorded):
    findings = analyse(recorded(spans[PIPELINE]))[0].findings
    assert [(one.kind, one.ranks) for one in findings] == [("straggler", [2])]


def test_the_waits_for_folded_collectives_are_folded_too(spans):
    waits = on_rank_0(spans["fsdp2 folded slow_gpu@2"], names.WAIT_ROLE)
    unfolded = on_rank_0(spans["fsdp2 clip slow_gpu@1"], names.WAIT_ROLE)
    assert len(waits) < len(unfolded) - 8
    assert sum(one.get(names.FOLDED, 1) for one in waits) == len(unfolded) - 8  # less the clipping's


@pytest.mark.parametrize(
    ("name", "dropped", "why"),
    [
        (COMPILED, "", "compiled graph"),
        (UNTIMED, "", "ROCm"),
        ("fsdp1 slow_gpu@3", "collective_wait", "no span"),
    ],
)
def test_where_waits_are_not_seen_it_cannot_tell(spans, name, dropped, why):
    report = analyse([span for span in spans[name] if span.name != dropped])[0]
    assert (report.findings, report.json["ranks_compared"]) == ([], 0)
    assert "communication" not in report.json["budget"].shares
    assert [why in line for line in report.unknowns if "cannot be told" in line] == [True]


def test_a_captured_collective_hides_its_waits(spans):
    job = list(spans["fsdp2 clip slow_gpu@1"])
    for rank in {span.rank for span in job}:
        first = next(span for span in job if span.rank == rank and span.role == names.COLLECTIVE_ROLE)
        job.append(first._replace(attributes={**first.attributes, names.GPU_UNMEASURED: "graph_capture"}))
    report = analyse(job)[0]
    assert (report.findings, ["CUDA graph" in line for line in report.unknowns]) == ([], [True])


def test_a_barrier_that_was_imported_by_name_blocks(spans):
    (barrier,) = on_rank_0(spans["barrier"], names.COLLECTIVE_ROLE)
    assert (barrier[names.OPERATION], names.ASYNC in barrier) == ("barrier", False)


def test_coalesced_bytes_count_once(spans):
    assert [one[names.PAYLOAD_BYTES] for one in on_rank_0(spans["coalesced"], names.COLLECTIVE_ROLE)] == [32]


def test_only_the_first_wait_that_leads_to_a_collective_gets_a_span(spans):
    collectives = on_rank_0(spans["side streams"], names.COLLECTIVE_ROLE)
    waits = on_rank_0(spans["side streams"], names.WAIT_ROLE)
    assert [(one[names.SEQUENCE], names.GPU_STREAM in one) for one in waits] == [
        (one[names.SEQUENCE], False) for one in collectives
    ]
    assert len(waits) == 2


def test_the_recorder_names_the_collective_and_makes_no_context_on_gpu_0(launch):
    for rank in range(1, 4):
        seen = json.loads((launch.home / f"seen-{rank}.json").read_text())
        assert (seen["pending"], seen["timeout"]) == (["all_reduce", "0"], 600)
        assert seen["contexts"] in (None, [rank])
