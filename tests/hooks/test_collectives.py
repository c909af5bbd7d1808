"""Real ranks, with gloo. Starting them is slow, so each launch tries several things."""

import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import otel_gpu
from otel_gpu._instrumentation.torch import groups
from otel_gpu._instrumentation.torch.folding import MAX_COLLECTIVES
from otel_gpu.testing import capture
from tests.support import gpu
from tests.support.programs import named, one, spans_in

needs_group_hooks = pytest.mark.skipif(not groups.can_be_hooked(), reason="process groups have no hooks")


def facts(span, *keys):
    return tuple(span["attributes"].get(f"distributed.{key}") for key in keys)


def of_rank(spans, rank):
    return [span for span in spans if facts(span, "rank") == (rank,)]


def seconds(*spans):
    return sum(span["end"] - span["start"] for span in spans) / 1e9


def last_step(folder):
    """Each rank's spans in the third step, which must be the last."""
    spans = spans_in(folder)
    steps = named(spans, "step")
    assert len(steps) == 6 and len({step["trace_id"] for step in steps}) == 3
    assert not any("distributed.untraced" in step["attributes"] for step in steps)
    spans = [span for span in spans if span["trace_id"] == steps[-1]["trace_id"]]
    return of_rank(spans, 0), of_rank(spans, 1)


@needs_group_hooks
def test_each_layout_gives_the_same_gradients_and_shows_the_wait(programs):
    programs.torchrun(2, Path(__file__).with_name("scripts") / "layouts.py", OTEL_GPU_TRACE_DIR=None)
    identity = ("group", "group_ranks", "sequence")

    slow, fast = last_step(programs.home / "ddp")
    bucket, wait = one(fast, "all_reduce"), one(fast, "gradient_wait")
    assert facts(bucket, "async", "payload_bytes", "group_ranks") == (True, 76 * 4, "0-1")
    assert facts(wait, *identity) == facts(bucket, *identity) == facts(one(slow, "all_reduce"), *identity)
    assert seconds(wait) > 0.25
    assert "training.scalar.backward_loss" in one(fast, "step")["attributes"]

    slow, fast = last_step(programs.home / "compressed")
    assert facts(one(fast, "all_reduce"), "async", "payload_bytes") == (True, 76 * 2)
    assert facts(one(fast, "gradient_wait"), *identity) == facts(one(slow, "all_reduce"), *identity)

    slow, fast = last_step(programs.home / "fsdp2")
    (reduce,) = [span for span in fast if span["name"].startswith("reduce_scatter")]
    wait = one(fast, "gradient_wait")
    assert wait["start"] < reduce["start"] < reduce["end"] < wait["end"]  # though the output is the loss
    assert seconds(reduce) > 0.25 and facts(reduce, "async") == (None,)

    slow, fast = last_step(programs.home / "tensor_parallel")
    start, wait = one(fast, "all_reduce"), one(fast, "collective_wait")
    assert facts(start, "async", "payload_bytes") == (True, 64)
    assert facts(wait, *identity) == facts(start, *identity) == facts(one(slow, "all_reduce"), *identity)
    assert seconds(wait) > 0.25

    slow, fast = last_step(programs.home / "pipeline")
    for sender, receiver in ((slow, fast), (fast, slow)):
        sent = [facts(span, *identity, "payload_bytes") for span in named(sender, "send")]
        assert len(sent) == 2
        assert sent == [facts(span, *identity, "payload_bytes") for span in named(receiver, "recv")]
    receives, waits = named(fast, "recv"), named(fast, "collective_wait")[:2]
    assert [facts(s, *identity, "peer") for s in waits] == [facts(s, *identity, "peer") for s in receives]
    assert facts(waits[0], "peer") == (0,) and seconds(*waits) > 0.5
    assert "training.scalar.backward_loss" not in one(slow, "step")["attributes"]


@needs_group_hooks
def test_groups_peers_and_a_hang_past_the_fold(programs):
    script = programs.write(
        f"""
        import torch, torch.distributed as dist
        from torch.distributed import all_reduce as by_name
        from otel_gpu._core import active
        otel_gpu.configure()
        rank, x = int(os.environ["RANK"]), torch.ones(4)
        dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=3)
        otel_gpu.instrument(torch.nn.Linear(1, 1))
        outer = dist.new_group([0, 2])
        with otel_gpu.step(name="kinds"):
            if rank != 1:
                dist.all_reduce(x, group=outer)
                by_name(x, group=outer)
                dist.send(x, 2, outer) if rank == 0 else dist.recv(x, 0, outer)
                dist.isend(x, 2, outer).wait() if rank == 0 else dist.irecv(x, 0, outer).wait()
                dist.send(x, 2, outer) if rank == 0 else dist.recv(x, group=outer)
        with otel_gpu.step(name="hangs"):
            for _ in range({MAX_COLLECTIVES} + 5):
                dist.barrier()
            if rank == 2:
                import threading
                def report():
                    spans = active.open_spans
                    while not any(s.name == "all_reduce" and "distributed.sequence" in s.attributes for s in spans()):
                        time.sleep(0.01)
                    print("stuck")
                threading.Thread(target=report).start()
                dist.all_reduce(x)
            time.sleep(600)
        """
    )
    *others, stuck = (programs.launch(script, RANK=rank) for rank in range(3))
    assert stuck.stdout.readline() == "stuck\n"
    for process in (stuck, *others):
        process.send_signal(signal.SIGTERM)
        programs.finish(process, -signal.SIGTERM)
    spans = spans_in(programs.folder)
    keys = ("group_ranks", "sequence", "peer", "async")
    kinds = [span for span in spans if facts(span, "group_ranks") == ("0,2",)]
    assert len({facts(span, "group") for span in kinds}) == 1
    assert [(span["name"], *facts(span, *keys[1:])) for span in of_rank(kinds, 2)] == [
        ("all_reduce", 1, None, None),
        ("all_reduce", 2, None, True),
        ("collective_wait", 2, None, None),
        ("recv", 1, 0, None),
        ("recv", 2, 0, True),
        ("collective_wait", 2, 0, None),
        ("recv", None, 0, None),
    ]
    assert [facts(span, "sequence", "peer") for span in named(kinds, "send")] == [(1, 2), (2, 2), (3, 2)]
    hung = named(of_rank(spans, 2), "all_reduce")[-1]
    assert facts(hung, *keys) == ("0-2", MAX_COLLECTIVES + 6, None, None)
    assert hung["attributes"]["otel_gpu.unfinished"]
    assert sum(facts(s, "folded")[0] or 1 for s in named(of_rank(spans, 2), "barrier")) == MAX_COLLECTIVES + 5


@pytest.fixture
def alone():
    """One real rank, in this process."""
    handle = otel_gpu.instrument(torch.nn.Linear(1, 1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    handle.remove()


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@needs_group_hooks
@pytest.mark.parametrize("level", ["info", "debug"])
def test_past_the_limit_collectives_are_folded_and_keep_their_sums(alone, level):
    x = torch.ones(4)
    with capture() as spans:
        otel_gpu.set_level(level)
        for _ in range(2):
            with otel_gpu.step():
                for _ in range(MAX_COLLECTIVES):
                    dist.all_reduce(x)
                    dist.broadcast(x, 0, async_op=True).wait()
    spans = [span for span in spans if "distributed.operation" in span.attributes]
    folded = [span for span in spans if "distributed.folded" in span.attributes]
    if level == "debug":
        assert (len(spans), folded) == (6 * MAX_COLLECTIVES, [])
        return
    half, keys = MAX_COLLECTIVES // 2, ("folded", "sequence", "payload_bytes", "async")
    assert len(spans) == 2 * (3 * half + 3)
    assert [(s.name, *(s.attributes.get(f"distributed.{key}") for key in keys)) for s in folded[:3]] == [
        ("all_reduce", half, MAX_COLLECTIVES + 1, 16 * half, None),
        ("broadcast", half, MAX_COLLECTIVES + 2, 16 * half, True),
        ("collective_wait", half, MAX_COLLECTIVES + 2, None, None),
    ]
    assert folded[0].parent.span_id == spans[0].parent.span_id


@pytest.mark.simulator
def test_a_fold_has_the_summed_gpu_time():
    from otel_gpu._core.wrappers import run_in
    from otel_gpu._instrumentation.torch.folding import CollectiveSpan

    gpu.start()
    with capture() as spans, otel_gpu.step():
        otel_gpu.set_level("info")
        for milliseconds in [0] * MAX_COLLECTIVES + [20, 30]:
            span = CollectiveSpan("all_reduce", {"distributed.operation": "all_reduce"}, None)
            run_in(span, gpu.work, (milliseconds,), {})
            gpu.work(5 * milliseconds)
    (fold,) = [span for span in spans if "distributed.folded" in span.attributes]
    assert 49 < fold.attributes["gpu.elapsed_ms"] < 140


@needs_group_hooks
def test_a_collective_that_is_refused_takes_no_number_and_leaves_nothing_open(alone):
    with capture() as spans:
        with pytest.raises((RuntimeError, ValueError)):
            dist.group.WORLD.allreduce([torch.ones(1), torch.ones(2)])
        dist.all_reduce(torch.ones(1))
    assert [(s.attributes["distributed.sequence"], s.status.is_ok) for s in spans] == [(1, False), (1, True)]


def test_a_torch_whose_groups_have_no_hooks_says_so(monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.delattr(dist.ProcessGroup, "register_pre_hook", raising=False)
    handle = otel_gpu.instrument(torch.nn.Linear(1, 1))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with capture() as spans, otel_gpu.step():
            dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()
        handle.remove()
    assert spans[0].attributes["distributed.untraced"] is True
    assert spans[1].attributes["distributed.payload_bytes"] == 4


def test_ranks_are_written_as_ranges():
    assert groups.format_ranks([8, 0, 1, 2, 3, 10, 11]) == "0-3,8,10-11"
