"""What NCCL does under PyTorch's process group. Tests that are not marked `simulator` hold on GPUs too.

Simulated kernels compute nothing, so values go to and from the device by copies alone.
"""

import ctypes
import math
import pickle
import statistics
import threading
import time
from itertools import pairwise

import pytest
import torch
import torch.cuda.nccl
import torch.distributed as dist
from pytest import approx

from tests import cudasim
from tests.nccl import job
from tests.support import gpu, nccl

pytestmark = pytest.mark.gpu


def on_gpu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).cuda()


def read(tensor):
    return tensor.cpu().tolist()


def mark():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def is_held(event):
    """Whether the event is still pending well after any collective here could have ended."""
    time.sleep(0.2)
    return not event.query()


# Data.

REDUCTIONS = {"SUM": sum, "PRODUCT": math.prod, "MIN": min, "MAX": max}
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_all_reduce_applies_each_operation(ranks, dtype):
    inputs = [[rank + 1, 2 - rank % 2, 0] for rank in range(ranks.size)]
    if dtype.is_signed:
        inputs = [[*row, rank - 4] for rank, row in enumerate(inputs)]
    if dtype.is_floating_point:
        inputs = [[*row, 0.25 * (rank + 1)] for rank, row in enumerate(inputs)]
    operations = REDUCTIONS | ({"AVG": statistics.mean} if dtype.is_floating_point else {})

    def reduce(rank):
        tensors = {name: on_gpu(inputs[rank], dtype) for name in operations}
        for name, tensor in tensors.items():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, name))
        return {name: read(tensor) for name, tensor in tensors.items()}

    columns = list(zip(*inputs, strict=True))
    expected = {name: list(map(operation, columns)) for name, operation in operations.items()}
    assert ranks.run(reduce) == [expected] * ranks.size


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_short_floats_round_and_overflow_as_in_torch(ranks, dtype):
    limits = torch.finfo(dtype)
    first = [1, 1 + limits.eps, limits.max, limits.tiny / 4, -math.inf, math.nan, -3.3]
    second = [limits.eps / 2, limits.eps / 2, limits.max, limits.tiny / 2, 1, 1, 0.7]

    def reduce(rank):
        dist.all_reduce(tensor := on_gpu({0: first, 1: second}.get(rank, [0] * len(first)), dtype))
        return read(tensor)

    expected = torch.tensor(first, dtype=dtype) + torch.tensor(second, dtype=dtype)
    assert ranks.run(reduce)[0] == approx(expected.tolist(), rel=0, abs=0, nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_eight_bit_floats_are_reduced(ranks, dtype):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("NCCL reduces them only from compute capability 9.0")

    def reduce(rank):
        dist.all_reduce(tensor := on_gpu([0.5, -3, 96], dtype))
        return tensor.cpu().float().tolist()

    assert ranks.run(reduce) == [[0.5 * ranks.size, -3 * ranks.size, 96 * ranks.size]] * ranks.size


@pytest.mark.parametrize("on_device", [False, True])
def test_a_premultiplied_sum_takes_the_factor_of_each_rank(ranks, on_device):
    def reduce(rank):
        factor = on_gpu([rank + 0.5]) if on_device else rank + 0.5
        dist.all_reduce(tensor := on_gpu([2, 4]), dist._make_nccl_premul_sum(factor))
        return read(tensor)

    total = sum(rank + 0.5 for rank in range(ranks.size))
    assert ranks.run(reduce) == [[2 * total, 4 * total]] * ranks.size


def test_collectives_with_a_root(ranks):
    size, root = ranks.size, 1

    def exchange(rank):
        dist.broadcast(broadcast := on_gpu([rank, 7]), root)
        dist.reduce(reduced := on_gpu([rank + 1]), root)
        parts = [on_gpu([10 + each]) for each in range(size)] if rank == root else None
        dist.scatter(scattered := on_gpu([-1]), parts, root)
        dist.gather(on_gpu([20 + rank]), parts, root)
        at_root = (read(reduced), list(map(read, parts))) if rank == root else None
        return read(broadcast), read(scattered), at_root

    at_root = [sum(range(size + 1))], [[20 + rank] for rank in range(size)]
    assert ranks.run(exchange) == [
        ([root, 7], [10 + rank], at_root if rank == root else None) for rank in range(size)
    ]


def test_collectives_that_gather_and_divide(ranks):
    size = ranks.size
    rows = [[10 * rank + each for each in range(size)] for rank in range(size)]

    def exchange(rank):
        dist.all_gather_into_tensor(gathered := on_gpu([-1] * size * size), on_gpu(rows[rank]))
        dist.all_gather(
            uneven := [on_gpu([-1] * (each + 1)) for each in range(size)], on_gpu([rank] * (rank + 1))
        )
        dist.reduce_scatter_tensor(shard := on_gpu([-1]), on_gpu(rows[rank]))
        dist.all_to_all_single(column := on_gpu([-1] * size), on_gpu(rows[rank]))
        return read(gathered), list(map(read, uneven)), read(shard), read(column)

    gathered = [value for row in rows for value in row]
    uneven = [[rank] * (rank + 1) for rank in range(size)]
    columns = [list(column) for column in zip(*rows, strict=True)]
    assert ranks.run(exchange) == [(gathered, uneven, [sum(column)], column) for column in columns]


def test_coalesced_collectives_move_256_kib_each(ranks):
    def reduce(rank):
        tensors = [(torch.arange(2**16) + rank + each).int().cuda() for each in range(3)]
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return [(tensor.cpu() - torch.arange(2**16)).unique().tolist() for tensor in tensors]

    assert ranks.run(reduce) == [[[0], [1], [2]]] * ranks.size


def test_copies_keep_their_place_between_collectives(ranks):
    def reduce(rank):
        tensor, between, last = on_gpu([1]), on_gpu([-1]), torch.zeros(1).pin_memory()
        if rank == 0:
            time.sleep(0.2)
        dist.all_reduce(tensor)
        between.copy_(tensor)
        tensor.copy_(torch.tensor([5.0]), non_blocking=True)
        dist.all_reduce(tensor)
        last.copy_(tensor, non_blocking=True)
        torch.cuda.synchronize()
        return read(between), last.tolist()

    assert ranks.run(reduce) == [([ranks.size], [5 * ranks.size])] * ranks.size


# Time.


def test_a_collective_returns_at_once_and_holds_its_stream_for_the_last_rank(ranks):
    def reduce(rank):
        tensor, held = on_gpu([1]), None
        if rank != 0:
            dist.all_reduce(tensor)
            held = is_held(mark())
        nccl.host_barrier()
        if rank == 0:
            dist.all_reduce(tensor)
        return held, read(tensor)

    assert ranks.run(reduce) == [(None, [ranks.size])] + [(True, [ranks.size])] * (ranks.size - 1)


def test_an_asynchronous_collective_holds_the_current_stream_only_from_its_wait(ranks):
    def reduce(rank):
        tensor, seen = on_gpu([1]), None
        if rank != 0:
            work = dist.all_reduce(tensor, async_op=True)
            mark().synchronize()
            work.wait()
            seen = is_held(mark()), work.is_completed()
        nccl.host_barrier()
        if rank == 0:
            dist.all_reduce(tensor)
        return seen

    assert ranks.run(reduce)[1:] == [(True, False)] * (ranks.size - 1)


def test_each_gpu_waits_for_the_slowest_while_the_hosts_sleep(ranks):
    def reduce(rank):
        tensor, marks = on_gpu([1]), []
        nccl.host_barrier()
        gpu.work(300)
        for _ in range(4):
            dist.all_reduce(tensor)
            marks.append(mark())
            gpu.work(200 if rank == 1 else 50)
        time.sleep(1.5)
        return marks[-1].query() and [start.elapsed_time(end) for start, end in pairwise(marks)]

    assert ranks.run(reduce) == [approx([200] * 3, rel=0.1)] * ranks.size


@pytest.mark.simulator
def test_a_large_payload_takes_its_time_on_the_link(ranks):
    def reduce(rank):
        tensor = gpu.allocate(2000)
        nccl.host_barrier()
        gpu.work(300)
        dist.all_reduce(tensor[:1])
        start = mark()
        dist.all_reduce(tensor)
        (end := mark()).synchronize()
        return start.elapsed_time(end)

    assert ranks.run(reduce) == [approx(2000 * gpu.MIB / 20e6, rel=0.1)] * ranks.size


# Sends, receives and groups.


def test_a_receive_holds_its_stream_for_the_send_and_messages_keep_their_order(ranks):
    def exchange(rank):
        tensors, held = [on_gpu([rank, each]) for each in range(3)], None
        move = {0: lambda tensor: dist.send(tensor, 1), 1: lambda tensor: dist.recv(tensor, 0)}.get(rank, id)
        move(tensors[0])  # the first one may block the host while it connects
        if rank == 1:
            move(tensors[1]), move(tensors[2])
            held = is_held(mark())
        nccl.host_barrier()
        if rank == 0:
            move(tensors[1]), move(tensors[2])
        return held, list(map(read, tensors))

    assert ranks.run(exchange)[1] == (True, [[0, 0], [0, 1], [0, 2]])


def test_sends_and_receives_of_one_group_progress_together(ranks):
    size = ranks.size

    def pass_around(rank):
        sent, received = on_gpu([rank]), on_gpu([-1])
        ring = [
            dist.P2POp(dist.isend, sent, (rank + 1) % size),
            dist.P2POp(dist.irecv, received, (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        return read(received)

    assert ranks.run(pass_around) == [[(rank - 1) % size] for rank in range(size)]


def test_one_thread_drives_two_devices_in_a_group(ranks):
    def reduce(rank):
        if rank != 0:
            return None
        tensors = [torch.tensor([device + 1.0]).cuda(device) for device in range(2)]
        torch.cuda.nccl.all_reduce(tensors)
        return list(map(read, tensors))

    assert ranks.run(reduce)[0] == [[3], [3]]


@pytest.mark.parametrize("split", [False, True], ids=["new_group", "split_group"])
def test_subgroups_do_not_wait_for_each_other(ranks, split):
    nccl.need(4)

    def reduce(rank):
        halves = [[0, 2], [1, 3]]
        group = (
            dist.split_group(split_ranks=halves) if split else dist.new_subgroups_by_enumeration(halves)[0]
        )
        if rank % 2:
            nccl.host_barrier()
        dist.all_gather_into_tensor(members := on_gpu([-1, -1]), on_gpu([rank]), group)
        seen = read(members)
        if not rank % 2:
            nccl.host_barrier()
        dist.destroy_process_group(group)
        return seen

    assert ranks.run(reduce) == [[0, 2], [1, 3], [0, 2], [1, 3]]


def test_a_split_may_leave_ranks_out(ranks):
    nccl.need(4)

    def reduce(rank):
        group, tensor = dist.split_group(split_ranks=[[1, 3]]), on_gpu([rank])
        if rank in (1, 3):
            dist.all_reduce(tensor, group=group)
        return read(tensor)

    assert ranks.run(reduce) == [[0], [4], [2], [4]]


def nonblocking_group():
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    return dist.new_group(pg_options=options)


def test_a_nonblocking_communicator_works(ranks):
    def reduce(rank):
        group = nonblocking_group()
        dist.all_reduce(tensor := on_gpu([1]), group=group)
        total = read(tensor)
        dist.destroy_process_group(group)
        return total

    assert ranks.run(reduce) == [[ranks.size]] * ranks.size


# Graphs.


def test_a_captured_collective_runs_at_each_replay_and_not_before(ranks):
    def replay(rank):
        source, tensor, graph = on_gpu([1]), on_gpu([-1]), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            tensor.copy_(source)
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
        seen = [read(tensor)]
        graph.replay()
        seen.append(read(tensor))
        source.copy_(torch.tensor([2.0]))
        if rank != 0:
            graph.replay()
            assert is_held(mark())
        nccl.host_barrier()
        if rank == 0:
            graph.replay()
        return [*seen, read(tensor)]

    assert ranks.run(replay) == [[[-1], [ranks.size**2], [2 * ranks.size**2]]] * ranks.size


# Failures.


def abort(group):
    dist.distributed_c10d._abort_process_group(group)


def test_an_abort_lets_the_kernel_end(ranks):
    def reduce(rank):
        group, tensor, held = dist.new_group(), on_gpu([1]), None
        dist.all_reduce(tensor, group=group)
        torch.cuda.synchronize()
        if rank != 0:
            dist.all_reduce(tensor, group=group)
            held = is_held(mark())
        nccl.host_barrier()
        abort(group)
        torch.cuda.synchronize()
        return held

    assert ranks.run(reduce)[1:] == [True] * (ranks.size - 1)


@pytest.mark.simulator  # NCCL leaves it undefined
@pytest.mark.parametrize("difference", ["size", "kind", "two sends"])
def test_calls_that_do_not_match_never_end(ranks, difference):
    def mismatch(rank):
        group, tensor = dist.new_group(), on_gpu([1, 1])
        dist.all_reduce(tensor, group=group)
        if difference == "two sends":
            dist.send(tensor, rank ^ 1, group)
        elif difference == "kind" and rank == 1:
            dist.broadcast(tensor, 0, group)
        else:
            dist.all_reduce(tensor[:1] if difference == "size" and rank == 1 else tensor, group=group)
        nccl.host_barrier()
        held = is_held(mark())
        abort(group)
        return held

    assert ranks.run(mismatch) == [True] * ranks.size


def test_the_watchdog_ends_a_job_whose_rank_is_stuck_and_leaves_dumps(programs):
    arguments = "ddp watchdog=8 at_once stuck@1"
    result = nccl.run_job(programs, arguments, ranks=2, traced=False, status=1, **nccl.PROMPT_ABORT)
    assert "SIGABRT" in result.err
    entries = pickle.loads((nccl.dump_folder(programs) / "rank_0").read_bytes())["entries"]
    pending = [entry["profiling_name"] for entry in entries if entry["state"] != "completed"]
    assert pending[0] in ("nccl:all_reduce", "nccl2:all_reduce")


FAILING = """
    import torch.distributed as dist

    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    dist.all_reduce(tensor := torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(tensor)
    {}
    time.sleep(200)
"""


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("fault", "network", "error"),
    [
        ("if rank == 0: cudasim.nccl_fail(2)", 0, "system error"),
        ("if rank == 1: os._exit(0)", 1, "remote process"),
    ],
    ids=["planted", "peer gone"],
)
def test_the_watchdog_ends_a_job_at_an_asynchronous_error(programs, fault, network, error):
    script = programs.write(FAILING.format(fault))
    result = nccl.torchrun(programs, 2, script, status=1, CUDASIM_NETWORK=network, **nccl.PROMPT_ABORT)
    assert error in result.err and "SIGABRT" in result.err


@pytest.mark.simulator
def test_a_fault_of_the_gpu_ends_its_rank(programs):
    script = programs.write(FAILING.format("if rank == 0: cudasim.fail(0)"))
    result = nccl.torchrun(programs, 2, script, status=1, **nccl.PROMPT_ABORT)
    assert "CUDA error" in result.err and "SIGABRT" in result.err


# What CUDA does in a hang.


@pytest.mark.simulator  # a GPU may block here, but need not
def test_asking_for_a_time_blocks_behind_a_full_queue_and_a_query_does_not(ranks):
    def ask(rank):
        tensor, start, end = on_gpu([1]), mark(), mark()
        end.synchronize()
        if rank != 0:
            nccl.host_barrier()
            return dist.all_reduce(tensor)
        dist.all_reduce(tensor)
        driver = ctypes.CDLL("libcuda.so.1")
        handles = [ctypes.c_void_p(event.cuda_event) for event in (start, end)]

        def in_thread(function):
            thread = threading.Thread(target=lambda: (torch.cuda.set_device(rank), function()))
            thread.start()
            thread.join(1)
            return thread

        def elapsed_time():
            driver.cuEventElapsedTime(ctypes.byref(ctypes.c_float()), *handles)

        threads = {"time, with room": in_thread(elapsed_time)}
        threads["launch"] = in_thread(lambda: [tensor.add_(1) for _ in range(1100)])
        threads["query"] = in_thread(lambda: driver.cuEventQuery(handles[1]))
        threads["time"] = in_thread(elapsed_time)
        blocked = {name: thread.is_alive() for name, thread in threads.items()}
        nccl.host_barrier()
        for thread in threads.values():
            thread.join()
        return blocked

    assert ranks.run(ask)[0] == {"time, with room": False, "launch": True, "query": False, "time": True}


@pytest.mark.simulator
def test_a_query_from_a_thread_with_no_device_makes_a_context_on_gpu_0(ranks):
    def query(rank):
        event, seen = mark(), []

        def ask(device):
            if device is not None:
                torch.cuda.set_device(device)
            event.query()

        for device in (rank, None):
            (thread := threading.Thread(target=ask, args=[device])).start()
            thread.join()
            seen.append(cudasim.contexts())
        return seen

    assert ranks.run(query)[1] == [[1], [0, 1]]


# Training.


@pytest.mark.parametrize("layout", job.LAYOUTS)
def test_each_layout_trains_at_the_pace_of_its_slowest_gpu(ranks, layout):
    nccl.need(4 if layout == "hsdp" else 2)

    def train(rank):
        marks, words = [], job.words_for(rank, ["steps=6", "clip", "metrics", "slow_gpu@1"])
        job.train(layout, words, after_step=lambda: marks.append(mark()))
        return min(start.elapsed_time(end) for start, end in pairwise(marks[1:]))

    # A pipeline also takes a healthy chunk's time for each other stage, to fill and drain.
    step_ms = 360 + (240 / job.Pipeline.CHUNKS * (ranks.size - 1) if layout == "pipeline" else 0)
    assert ranks.run(train) == [approx(step_ms, rel=0.1)] * ranks.size
