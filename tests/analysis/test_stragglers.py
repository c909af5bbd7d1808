import pytest

from tests.analysis.samples import cli, report, write
from tests.analysis.training import job, slow


@pytest.fixture
def saved(tmp_path):
    return lambda requests: write(tmp_path / "job.jsonl", *requests)


@pytest.fixture
def named(saved):
    return lambda requests: [(one["rank"], one["span"]) for one in report(saved(requests))["stragglers"]]


PLACES = {
    "dataloader": "dataloader",
    "forward": "forward",
    "forward encoder": "forward encoder",
    "backward": "backward",
    "optimizer.step": "optimizer.step",
    "own": "step",
    "log": "log",
    "between": "(between steps)",
}
JOBS = {
    "gloo": {},
    "nccl": {"nccl": True},
    "fetching outside the step": {"fetch_outside": True},
    "a collective in forward": {"broadcast": True},
    "two ranks": {"ranks": 2},
    "much noise": {"noise_ms": 10, "steps": 10},
}


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize(("seed", "place"), list(enumerate(PLACES)))
def test_the_slow_rank_is_named_with_its_span_and_delay(saved, kind, seed, place):
    rank = seed % JOBS[kind].get("ranks", 4)
    (found,) = report(saved(job(slow(rank, place), seed=seed, **JOBS[kind])))["stragglers"]
    assert (found["rank"], found["span"], found["run_id"]) == (rank, PLACES[place], "run")
    assert [found["delay_ms"], found["span_excess_ms"]] == pytest.approx([200, 200], rel=0.2)


@pytest.mark.parametrize("kind", JOBS)
def test_noise_and_a_slow_first_step_name_nobody(named, kind):
    assert [seed for seed in range(40) if named(job(seed=seed, **JOBS[kind]))] == []


def test_a_few_long_pauses_name_nobody(named):
    assert named(job(lambda step, rank, place: 900 * ((rank, place) == (1, "log") and step in (3, 7)))) == []


def test_a_delay_that_moves_from_rank_to_rank_names_nobody(named):
    assert named(job(lambda step, rank, place: 200 * ((rank, place) == (step % 4, "own")), steps=40)) == []


def test_a_rank_that_turns_slow_late_in_a_quiet_run_is_named(saved):
    def delay(step, rank, place):
        return 200 * (step >= 30 and (rank, place) == (2, "backward"))

    (found,) = report(saved(job(delay, steps=40, noise_ms=0.05, sampled=lambda step: step > 1)))["stragglers"]
    assert (found["rank"], found["span"], found["steps"], found["steps_compared"]) == (2, "backward", 10, 38)


def test_a_small_delay_is_named_in_a_long_run_and_a_negligible_one_is_not(named):
    assert named(job(slow(1, "backward", 3), steps=100, noise_ms=0.2)) == [(1, "backward")]
    assert named(job(slow(1, "backward", 0.5), steps=100, noise_ms=0.01)) == []


def test_two_slow_ranks_are_both_named_the_worse_first(named):
    def delay(*where):
        return slow(1, "dataloader", 150)(*where) + slow(3, "backward")(*where)

    assert named(job(delay)) == [(3, "backward"), (1, "dataloader")]


def test_time_lost_all_over_forward_is_blamed_on_forward(named):
    assert named(job(lambda _, rank, place: 60 * (rank == 2 and "forward" in place))) == [(2, "forward")]


def test_ranks_that_export_only_steps_are_not_judged(named, saved):
    assert named(job(ranks=6, exporting={0, 1, 2})) == []
    assert named(job(slow(5, "forward"), ranks=6, exporting={0, 1, 2})) == []
    requests = job(slow(1, "forward"), ranks=6, exporting={0, 1, 2})
    assert named(requests) == [(1, "forward")]
    assert "3 ranks exported no waits" in cli("report", saved(requests)).out


def test_the_steps_that_sampling_dropped_are_not_time_between_steps(named):
    def delay(step, rank, place):
        return slow(2, "forward")(step, rank, place) + 20_000 * (step % 3 == 2 and place == "own")

    kept = {0, 1, *range(3, 60, 3)}
    assert named(job(delay, steps=60, sampled=kept.__contains__)) == [(2, "forward")]


def test_a_wait_whose_gpu_time_was_lost_is_unknown_not_short(named):
    requests = job(slow(0, "backward"), nccl=True)
    for span in requests[1]["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        if span["name"] == "gradient_wait":
            span["attributes"][0] = {"key": "gpu.unmeasured", "value": {"stringValue": "backlog"}}
    assert named(requests) == [(0, "backward")]


def test_each_run_in_a_folder_is_judged_alone(saved):
    path = saved([*job(slow(1, "forward"), run_id="monday"), *job(steps=30, seed=1, run_id="tuesday")])
    assert [(one["run_id"], one["rank"]) for one in report(path)["stragglers"]] == [("monday", 1)]


def test_the_terminal_tells_none_from_cannot_tell(saved):
    assert "No straggler: none of 4 ranks" in cli("report", saved(job())).out
    assert "Stragglers cannot be told" in cli("report", saved(job(slow(1, "forward"), steps=4))).out
    assert "Stragglers cannot be told" in cli("report", saved(job(exporting={0}))).out


def test_the_terminal_shows_each_span_by_rank_and_the_straggler(saved):
    out = cli("report", saved(job(slow(2, "dataloader"), noise_ms=0, sampled=bool))).out
    assert "dataloader work 3.00 ms 3.00 ms 203 ms 3.00 ms" in " ".join(out.split())
    assert (
        out.splitlines()[3]
        == (
            "1. straggler: Rank 2 holds the others up by 200 ms in 11 of 11 steps (87% of the time), "  # of 230 ms
            "working 200 ms longer in dataloader."
        )
    )


def test_many_ranks_are_shown_by_their_extremes(saved):
    out = cli("report", saved(job(slow(9, "dataloader"), ranks=12, noise_ms=0, sampled=bool))).out
    assert "dataloader work 12 3.00 ms 0 3.00 ms 203 ms 9" in " ".join(out.split())
