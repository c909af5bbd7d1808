import collections
import inspect
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import _common_utils
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from otel_gpu._compat import process_groups, torch_names
from otel_gpu._compat.dynamo import keep_dynamo_out


def test_the_groups_and_the_store_are_found(monkeypatch):
    module, name = process_groups.REGISTER_GROUP
    register, registered = process_groups.find(process_groups.REGISTER_GROUP, ""), []
    monkeypatch.setattr(
        sys.modules[module], name, lambda *args: registered.append(args[1]) or register(*args)
    )
    assert (torch_names.process_group(), process_groups.existing()) == (None, ())
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        groups = [dist.group.WORLD, dist.new_group([1])]
        assert torch_names.process_group() is dist.group.WORLD
        assert list(process_groups.existing()) == registered == groups
        assert isinstance(torch_names.default_store(), dist.Store)
    finally:
        dist.destroy_process_group()


def test_ddp_and_async_tensors_wait_in_the_functions_that_are_wrapped():
    functional = __import__(process_groups.FUNCTIONAL, fromlist=["_"])
    assert process_groups.find(process_groups.WAIT_TENSOR, "") is functional.wait_tensor
    assert "wait_tensor" in functional.AsyncCollectiveTensor.trigger_wait.__code__.co_names
    assert process_groups.find(process_groups.BROADCAST_BUFFERS, "")
    assert f"dist.{process_groups.BROADCAST_BUFFERS[1]}(" in inspect.getsource(nn.parallel.distributed)


def test_every_loaders_iterator_gets_its_batches_from_one_method():
    base = torch_names.loader_iterator_class()
    assert isinstance(iter(DataLoader([])), base)
    assert {kind.__next__ for kind in base.__subclasses__()} == {base.__next__}


def test_a_first_hook_and_its_callback_run_before_the_others():
    order, loss = [], torch.ones(1, requires_grad=True).sum()

    def hook(name):
        order.append((name, torch_names.in_backward()))
        torch_names.after_gradients(lambda: order.append(name))

    loss.register_hook(lambda _: hook("theirs"))
    torch_names.register_first_hook(loss, lambda _: hook("ours"))
    loss.backward()
    assert order == [("ours", True), ("theirs", True), "ours", "theirs"]
    assert not torch_names.in_backward()


def test_checkpointing_is_recognized():
    seen = []

    def function(x):
        seen.append(torch_names.in_autograd_function())
        try:
            return x.sin().sin()
        except Exception as error:
            seen.append(torch_names.is_early_stop(error))
            raise

    x = torch.ones(1, requires_grad=True)
    torch.no_grad()(function)(x)
    torch.inference_mode()(function)(x)
    checkpoint(function, x, use_reentrant=True)
    checkpoint(function, x, use_reentrant=False).backward()
    assert seen == [False, False, True, False, False, True]


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_recognized():
    seen = [torch_names.is_tracing()]
    with FakeTensorMode():
        seen.append(torch_names.is_tracing())
    torch.jit._get_trace_graph(lambda x: seen.append(torch_names.is_tracing()) or x + 1, (torch.ones(1),))
    assert seen == [False, True, True]


def test_wrappers_are_seen_through():
    model, sharded = nn.Linear(1, 1), nn.Module()
    sharded.add_module(_common_utils.FSDP_WRAPPED_MODULE, model)
    wrappers = [torch.compile(model, backend="eager"), checkpoint_wrapper(model), sharded, model]
    assert [torch_names.wrapped_module(each) for each in wrappers] == [model, model, model, None]
    assert [torch_names.wrapped_module(each, compiled_only=True) for each in wrappers] == [model, *[None] * 3]


def test_data_parallel_calls_its_replicas_from_the_module_that_is_named():
    frame = collections.namedtuple("Frame", "f_globals")
    assert torch_names.runs_replica(frame(nn.parallel.parallel_apply.__globals__))
    assert not torch_names.runs_replica(sys._getframe())


def test_dynamo_skips_a_wrapper_and_compiles_what_it_calls():
    def inner(x):
        return x.sin()

    def wrapper(x):
        return inner(x.cos())

    keep_dynamo_out(wrapper, and_callees=False)
    torch.compile(wrapper, backend=(counter := CompileCounter()))(torch.ones(1))
    assert (counter.frame_count, counter.op_count) == (1, 1)


@pytest.mark.parametrize(
    ("gone", "call", "answer"),
    [
        ("torch.distributed.distributed_c10d._world", torch_names.process_group, None),
        ("torch.distributed.distributed_c10d._world", process_groups.existing, ()),
        ("torch.distributed.distributed_c10d._get_default_store", torch_names.default_store, None),
        (
            ".".join(process_groups.REGISTER_GROUP),
            lambda: process_groups.find(process_groups.REGISTER_GROUP, "x"),
            None,
        ),
        ("torch.utils.data.dataloader._BaseDataLoaderIter", torch_names.loader_iterator_class, None),
        ("torch._C._current_graph_task_id", torch_names.in_backward, False),
        ("torch._C._is_fwd_grad_enabled", torch_names.in_autograd_function, False),
        ("torch._C._TorchDispatchModeKey", torch_names.is_tracing, False),
        ("torch.autograd.Variable._execution_engine", lambda: torch_names.after_gradients(print), None),
        ("torch._C._dynamo.eval_frame._FrameAction", lambda: keep_dynamo_out(lambda: None), None),
    ],
)
def test_a_name_that_is_gone_costs_one_warning(monkeypatch, caplog, gone, call, answer):
    monkeypatch.delattr(gone)
    assert [call(), call()] == [answer, answer]
    assert ["private name" in record.getMessage() for record in caplog.records] == [True]


def test_autograd_numbers_its_nodes_in_order():
    first = torch_names.next_node_number()
    node = (torch.ones(1, requires_grad=True) * 2).grad_fn
    assert (torch_names.node_number(node), torch_names.next_node_number()) == (first, first + 1)


def test_a_scalers_factor_and_an_optimizers_hooks_are_found():
    scaler, optimizer = torch.GradScaler("cpu", 8.0), torch.optim.SGD([torch.ones(1)])
    scaler.scale(torch.ones(1))
    assert torch_names.loss_scale(scaler) == 8 and not torch_names.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert torch_names.has_step_hooks(optimizer)
