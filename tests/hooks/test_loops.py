"""Loops of many shapes, none of which marks its steps."""

import copy
import gc
import queue
import threading
import time
import weakref
from collections import Counter

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import otel_gpu
from otel_gpu._instrumentation.torch import modules
from otel_gpu.testing import capture
from tests.support import gpu
from tests.support.captured import tree

pytestmark = pytest.mark.usefixtures("automatic")
X = torch.ones(2, 4)
UPDATE = ["forward Linear", "backward", "optimizer.step"]
STEP, EVALUATION = ["step", *UPDATE], ["evaluation", "forward Linear"]
FED = ["dataloader"]


def traces(spans):
    """The names in each trace, in start order."""
    found = {}
    for span in spans:
        if span.name not in ("gc", "compile") and "otel_gpu.timeline" not in span.attributes:
            found.setdefault(span.context.trace_id, []).append(span.name)
    return list(found.values())


def loader(batches):
    return DataLoader(torch.ones(batches, 2, 4), batch_size=None)


def trainer(device="cpu"):
    model = nn.Linear(4, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)

    def train(x=X):
        model(x.to(device)).sum().backward()
        optimizer.step()

    return model, train


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_optimizers_that_step_inside_backward_end_the_step_with_it(device):
    model = nn.Linear(4, 1).to(device)
    optimizers = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
    for p in optimizers:
        p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    with capture() as spans:
        for _ in range(3):
            model(X.to(device)).sum().backward()
    optimizers.clear()  # the collector cannot see the hooks' cycle, and later tests would find these
    assert traces(spans) == [[*STEP, "optimizer.step"]] * 3
    assert tree(spans).count(("optimizer.step", "backward")) == 6
    assert not any("otel_gpu.unfinished" in span.attributes for span in spans)


def test_optimizers_that_step_one_after_another_share_a_step():
    model = nn.Linear(4, 1)
    optimizers = [torch.optim.SGD([p], 0.1) for p in model.parameters()]
    with capture() as spans:
        for _ in range(3):
            model(X).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            with otel_gpu.span("log"):
                pass
    assert traces(spans) == [[*STEP, "optimizer.step"], ["log"]] * 3
    assert spans[0].end_time <= next(span for span in spans if span.name == "log").start_time


def test_a_closure_a_scheduler_a_copied_optimizer_and_a_loop_without_modules():
    weight = torch.ones(4, requires_grad=True)
    optimizer = copy.deepcopy(torch.optim.SGD([weight], 0.5))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with capture() as spans:
        for _ in range(2):
            optimizer.step(lambda: weight.sum().backward())
            scheduler.step()
    assert traces(spans) == [["step", "closure", "backward", "optimizer.step"]] * 2
    assert [span.attributes["training.scalar.lr"] for span in spans if span.name == "step"] == [0.5, 0.25]


def test_an_optimizer_class_can_still_be_sent_by_value():
    class Local(torch.optim.Optimizer):
        def step(self):
            return "stepped"

    optimizer = Local([torch.ones(1)], {})
    assert cloudpickle.loads(cloudpickle.dumps(optimizer)).step() == "stepped"


def test_reentrant_checkpointing_of_the_outermost_module_is_training():
    model = nn.Linear(4, 1).eval()
    optimizer = torch.optim.SGD(model.parameters())
    with capture() as spans:
        for x in loader(2):
            checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
            optimizer.step()
    assert traces(spans) == [[*FED, "step", *UPDATE[:2], "recompute Linear", "optimizer.step"]] * 2


def test_a_thread_that_reads_ahead_is_no_wait_and_opens_no_step():
    _, train = trainer()
    batches, augment = queue.Queue(1), nn.Dropout()
    feeder = threading.Thread(target=lambda: [batches.put(augment(x)) for x in loader(4)])
    with capture() as spans:
        feeder.start()
        for _ in range(4):
            train(batches.get())
        feeder.join()
    names = Counter(span.name for span in spans)
    assert (names["prefetch"], names["dataloader"], names["step"]) == (4, 0, 4)
    assert ("forward Dropout", "step") not in tree(spans)


@pytest.mark.simulator
@pytest.mark.parametrize("instrumented", [False, True])
def test_data_parallel_is_one_call(instrumented):
    class ByHand(nn.DataParallel):
        """The simulated runtime has no NCCL to copy with."""

        def scatter(self, inputs, kwargs, ids):
            return [(X.to(f"cuda:{index}"),) for index in ids], [{} for _ in ids]

        def replicate(self, module, ids):
            return [module, second]

        def gather(self, outputs, device):
            return outputs[0]

    gpu.start()
    second = nn.Sequential(nn.Linear(4, 1)).to("cuda:1")
    model = ByHand(nn.Sequential(nn.Linear(4, 1)).cuda(), [0, 1])
    optimizer = torch.optim.SGD(model.parameters())
    handle = instrumented and otel_gpu.instrument(model)
    with capture() as spans:
        model(X.cuda()).sum().backward()
        optimizer.step()
    if handle:
        handle.remove()
    assert traces(spans) == [["step", "forward" if instrumented else "forward Sequential", *UPDATE[1:]]]


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("calls_eval", [True, False])
def test_evaluation_without_a_loader_is_apart_from_training(block, calls_eval):
    model, train = trainer()
    with capture() as spans:
        for _ in range(2):
            train()
            model.train(not calls_eval)
            with block():
                for _ in range(2):
                    nn.Softmax(1)(model(X))
            model.train()
    assert traces(spans)[:2] == [STEP, [*EVALUATION, "forward Softmax"]]
    assert [names[0] for names in traces(spans)] == ["step", "evaluation", "evaluation"] * 2


def test_a_metric_after_the_update_begins_no_step():
    _, train = trainer()
    accuracy = nn.Softmax(1)
    with capture() as spans:
        for _ in range(3):
            train()
            accuracy(X)
    assert [names for names in traces(spans) if "step" in names] == [STEP] * 3
    assert not any("otel_gpu.unfinished" in span.attributes for span in spans)


def test_an_evaluation_that_interrupts_a_step_is_inside_it():
    model, train = trainer()
    with capture() as spans:
        train()
        model(X).sum().backward()  # the odd batch at an epoch's end
        model.eval()
        with torch.no_grad():
            for x in loader(2):
                model(x)
        model.train()
        train()
    assert [parent for name, parent in tree(spans) if name == "evaluation"] == ["step"] * 2


def test_a_teacher_is_part_of_the_step_once_it_has_been_seen():
    _, train = trainer()
    teacher = nn.Sequential(nn.Linear(4, 4)).eval()
    with capture() as spans:
        for x in loader(3):
            with torch.no_grad():
                x = teacher(x)
            train(x)
    assert traces(spans)[2:] == [[*FED, "step", "forward Sequential", *UPDATE]] * 2


def whole(model):
    for x in loader(1):
        model(x)


def broken_off(model):
    for x in loader(2):
        model(x)
        break


def one_batch(model):
    model(next(iter(loader(2))))


@pytest.mark.parametrize("warm_up", [whole, broken_off, one_batch])
def test_requests_after_a_warm_up_are_no_evaluation(warm_up):
    model = nn.Linear(4, 1).eval()
    request = torch.no_grad()(lambda: model(X))
    with capture() as spans:
        torch.no_grad()(warm_up)(model)
        on_a_thread(request)
        request()
        request()
    assert traces(spans) == [FED + EVALUATION, *[["forward Linear"]] * 3]


def test_an_evaluation_does_not_run_through_idle_time_other_threads_or_other_spans(monkeypatch):
    model = nn.Linear(4, 1).eval()
    request, batches = torch.no_grad()(lambda: model(X)), iter(loader(3))
    with capture() as spans:
        next(batches)
        request()
        time.sleep(0.3)
        request()
        monkeypatch.setattr("otel_gpu._instrumentation.torch.evaluations._IDLE_NS", 10**12)
        next(batches)
        request()
        on_a_thread(request)
        request()
        otel_gpu.span("request")(request)()
    twice = [*FED, *EVALUATION, "forward Linear"]
    alone = ["forward Linear"]
    assert traces(spans) == [FED + EVALUATION, alone, twice, alone, ["request", *alone]]
    evaluation, call, later = [span for span in spans if span.name in EVALUATION][:3]
    assert call.end_time <= evaluation.end_time + 10**6 <= later.start_time - 2 * 10**8


def test_a_request_on_another_thread_stays_out_of_an_open_step():
    model, train = trainer()
    with capture() as spans:
        model(X)
        on_a_thread(torch.no_grad()(lambda: model(X)))
        train()
    assert traces(spans) == [["step", "forward Linear", *UPDATE], ["forward Linear"]]


def test_what_an_integration_has_taken_over_gets_no_spans_and_stays_in_its_step():
    model, train = trainer()
    with capture() as spans:
        model(X)
        with otel_gpu.span("generate"), modules.taken_over(), modules.taken_over():
            whole(model)
        train()
    assert traces(spans) == [["step", "forward Linear", "generate", *UPDATE]]


def test_a_step_that_never_reaches_its_optimizer_is_unfinished():
    model, train = trainer()
    with capture() as spans:
        train()
        model(X).sum().backward()
    assert [span.attributes.get("otel_gpu.unfinished") for span in spans if span.name == "step"] == [
        None,
        True,
    ]


def test_a_name_tells_models_apart_and_keeps_nothing_alive():
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters())
    handle = otel_gpu.instrument(model, optimizer, name="unet")
    with capture() as spans:
        model(X).sum().backward()
        optimizer.step()
    assert traces(spans) == [["step", "forward unet", "forward unet.0", *UPDATE[1:]]]
    references = weakref.ref(model), weakref.ref(optimizer)
    del model, optimizer
    gc.collect()
    assert ([each() for each in references], modules.chosen) == ([None, None], {})
    handle.remove()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, input_ids, scale=1.0):
        return self.weight * scale


def scalars(spans):
    prefix = "training.scalar."
    return [
        {key.removeprefix(prefix): value for key, value in span.attributes.items() if key.startswith(prefix)}
        for span in spans
        if span.name == "step"
    ]


def test_the_loss_the_learning_rate_and_the_tokens_are_recorded():
    model, ids = Language(), torch.ones(2, 5, dtype=torch.long)
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.125))
    with capture() as spans:
        model(ids, 1.0).backward()
        model(input_ids=ids, scale=2.0).backward()
        optimizer.step()
        model(ids, float("nan")).backward()
        otel_gpu.record_scalars({"lr": 7})
        optimizer.step()
        model(ids).backward(torch.tensor(2.0))
        optimizer.step()
    assert scalars(spans) == [
        {"backward_loss": 1.5, "lr": 0.125, "tokens": 20},
        {"backward_loss": "NaN", "lr": 7, "tokens": 10},
        {"lr": 0.125, "tokens": 10},
    ]
    assert [s.attributes.get("training.nonfinite") for s in spans if s.name == "step"] == [None, True, None]


@pytest.mark.gpu
def test_a_loss_on_the_gpu_is_recorded_without_waiting():
    gpu.start()
    weight = torch.tensor(2.5).cuda().requires_grad_()
    optimizer = torch.optim.SGD([weight], 0.5)
    with capture() as spans:
        weight.backward()  # what starts autograd's threads may take longer than the work below
        optimizer.zero_grad()
        optimizer.step()
        gpu.work(1500)
        weight.backward()
        optimizer.zero_grad()
        optimizer.step()
        assert not torch.cuda.current_stream().query()
    assert scalars(spans) == [{"backward_loss": 2.5, "lr": 0.5}] * 2
