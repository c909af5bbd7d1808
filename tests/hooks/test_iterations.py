"""One step for each iteration, and the right scalars on it, with several optimizers, threads and scalers."""

import gc
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import otel_gpu
from otel_gpu._entry import automatic
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu.testing import capture
from tests.hooks.test_loops import Language, X, loader, scalars, traces
from tests.support import gpu
from tests.support.captured import tree
from tests.support.programs import named


@pytest.fixture(autouse=True)
def hooks():
    gc.collect()  # the hooks would find earlier tests' optimizers
    automatic.install()
    yield
    automatic.uninstall()


class Trained:
    """A model whose loss is always the same."""

    def __init__(self, loss, device="cpu"):
        self.model, self.loss = nn.Linear(4, 1).to(device), loss
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def backward(self):
        (self.model(X).sum() * 0 + self.loss).backward()

    def update(self):
        self.backward()
        self.optimizer.step()


def losses(spans):
    return [{key: value for key, value in each.items() if "loss" in key} for each in scalars(spans)]


FIRST, SECOND = {"backward_loss": 1}, {"backward_loss_2": 100}


@pytest.mark.parametrize("batches", [range, loader])
def test_a_gans_iteration_is_one_step_with_two_losses(batches):
    critic, generator = Trained(1), Trained(100)
    with capture() as spans:
        for _ in batches(4):
            critic.update()
            generator.update()
    assert losses(spans) == [FIRST | SECOND] * 4
    assert len(traces(spans)) == 4


def test_a_half_that_comes_now_and_then_joins_its_iteration():
    critic, generator = Trained(1), Trained(100)
    with capture() as spans:
        for number, _ in enumerate(loader(6)):
            critic.update()
            if number % 3 == 0:
                generator.update()
    assert losses(spans) == [FIRST | SECOND, FIRST, FIRST] * 2


def twice_on_the_critic(critic, generator, number):
    generator.update()
    critic.update()
    critic.update()


def generator_later_and_seldom(critic, generator, number):
    critic.update()
    if number % 2:
        generator.update()


def generator_first_and_seldom(critic, generator, number):
    if number % 3 == 2:
        generator.update()
    critic.update()


def critic_in_a_loop(critic, generator, number):
    for _ in range(3):
        critic.update()
    generator.update()


def a_loop_for_each(critic, generator, number):
    for _ in range(2):
        critic.update()
    for _ in range(2):
        generator.update()


def a_list(critic, generator, number):
    for each in (critic, generator):
        each.update()


@pytest.mark.parametrize("batches", [range, loader])
@pytest.mark.parametrize(
    ("body", "count"),
    [
        (twice_on_the_critic, 6 + 1),  # that it goes on after all have stepped shows only once it has
        (generator_later_and_seldom, 6),
        (generator_first_and_seldom, 6),
        (critic_in_a_loop, 18),
        (a_loop_for_each, 24),
        (a_list, 6),
    ],
)
def test_a_step_ends_where_the_loop_jumps_back(body, count, batches):
    critic, generator = Trained(1), Trained(100)
    with capture() as spans:
        for number, _ in enumerate(batches(6)):
            body(critic, generator, number)
        finder.end_all()
    assert len(losses(spans)) == count
    assert {value for each in losses(spans) for value in each.values()} == {1, 100}


def test_optimizers_that_take_turns_with_a_batch_each_have_a_step_each():
    critic, generator = Trained(1), Trained(100)
    with capture() as spans:
        for number, _ in enumerate(loader(6)):
            if number % 2:
                generator.update()
            else:
                critic.update()
    assert losses(spans) == [FIRST, SECOND] * 3


def test_losses_stay_apart_where_all_backward_passes_come_before_all_updates():
    both = Trained(1), Trained(100)
    with capture() as spans:
        for _ in range(3):
            for each in both:
                each.backward()
            for each in both:
                each.optimizer.step()
    assert losses(spans) == [FIRST | SECOND] * 3


def test_the_first_optimizers_micro_batches_stay_its_own_when_both_losses_come_from_both_models():
    critic, generator = Trained(1), Trained(100)
    generator.optimizer.param_groups[0]["lr"] = 0.5
    with capture() as spans:
        for _ in range(2):
            for model in critic.model, nn.Tanh():  # the model that was called last says nothing of the loss
                loss = critic.model(X).sum() * 0 + 1
                model(X)
                loss.backward()
            critic.optimizer.step()
            generator.update()
    assert scalars(spans) == [FIRST | SECOND | {"lr": 0.1, "lr_2": 0.5}] * 2


def test_the_shares_into_which_accelerate_divides_a_loss_add_up(programs):
    code = """
    import accelerate, torch
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=4, cpu=True)
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(2, 4)).sum() * 0 + 6)
            optimizer.step()
    """
    steps = named(programs.command("run", programs.write(code)).spans, "step")
    assert [span["attributes"]["training.scalar.backward_loss"] for span in steps] == [6, 6]


def test_each_phase_of_a_training_has_its_steps():
    trained = Trained(1)
    head, whole = torch.optim.SGD([trained.model.bias], 0.1), trained.optimizer
    with capture() as spans:
        for trained.optimizer in [head] * 3 + [whole] * 4:
            trained.update()
        trained.optimizer = head
        for _ in range(2):
            trained.update()
    assert losses(spans) == [FIRST] * 9


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("made_there", [False, True])
def test_trainings_on_two_threads_are_two_runs(marked, made_there):
    together, made = threading.Barrier(2), {} if made_there else {1: Trained(1), 100: Trained(100)}

    def iterate(trained):
        trained.backward()
        together.wait(60)
        trained.optimizer.step()

    def train(loss):
        trained = made.get(loss) or Trained(loss)
        for _ in range(5):
            if marked:
                with otel_gpu.step():
                    iterate(trained)
            else:
                iterate(trained)

    with capture() as spans, ThreadPoolExecutor(2) as pool:
        list(pool.map(train, [1, 100]))
    runs = {}
    for step in (span.attributes for span in spans if span.name == "step"):
        found = step["training.step"], step["training.scalar.backward_loss"]
        runs.setdefault(step["training.run_id"], []).append(found)
    assert sorted(runs.values()) == [[(number, loss) for number in range(5)] for loss in (1, 100)]


def test_a_loop_that_moves_from_thread_to_thread_is_one_run():
    trained = Trained(1)
    with capture() as spans, ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for pool in [one, other] * 2:
            pool.submit(trained.update).result()
    steps = [span.attributes for span in spans if span.name == "step"]
    assert [step["training.step"] for step in steps] == [0, 1, 2, 3]
    assert len({step["training.run_id"] for step in steps}) == 1


@pytest.mark.parametrize("elsewhere", ["backward", "two backwards", "update"])
def test_a_step_whose_parts_run_on_different_threads(elsewhere):
    trained = Trained(1)
    with capture() as spans, ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for _ in range(3):
            if elsewhere == "update":
                trained.backward()
                one.submit(trained.optimizer.step).result()
            else:
                for pool in [one] if elsewhere == "backward" else [one, other]:
                    pool.submit(trained.backward).result()
                trained.optimizer.step()
    assert losses(spans) == [FIRST] * 3
    assert [parent for name, parent in tree(spans) if name == "optimizer.step"] == ["step"] * 3


def test_a_recomputation_that_stops_early_is_no_failure():
    trained, first = Trained(1), nn.Linear(4, 4)
    with capture() as spans:
        for _ in range(2):
            checkpoint(trained.model, first(X), use_reentrant=False).sum().backward()
        trained.optimizer.step()
    assert len(traces(spans)) == 1 and all(span.status.is_ok for span in spans)


def test_a_backward_pass_to_the_input_gives_no_loss():
    trained, x = Trained(1), X.clone().requires_grad_()
    with capture() as spans:
        trained.model(x).sum().backward(inputs=[x])
        trained.update()
    assert losses(spans) == [FIRST]


def test_each_loss_loses_its_own_scalers_factor():
    both = {torch.amp.GradScaler("cpu", scale): Trained(loss) for scale, loss in ((1024.0, 1), (8.0, 100))}
    with capture() as spans:
        scaled = [scaler.scale(each.model(X).sum() * 0 + 2 * each.loss) for scaler, each in both.items()]
        for loss, (scaler, each) in zip(scaled, both.items(), strict=True):
            (loss / 2).backward()
            scaler.step(each.optimizer)
        finder.end_all()
    assert [value for each in losses(spans) for key, value in each.items() if "backward" in key] == [1, 100]


def test_every_call_of_a_closure_is_a_span():
    model, calls = nn.Linear(4, 1), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        calls.append(time.sleep(0.01))
        optimizer.zero_grad()
        (loss := (model(X) - 5).pow(4).sum()).backward()
        return loss

    with capture() as spans:
        optimizer.step(closure)
    assert [parent for name, parent in tree(spans) if name == "closure"] == ["step", *["optimizer.step"] * 2]
    assert len(calls) == 3
    assert all(span.end_time - span.start_time >= 10**7 for span in spans if span.name == "closure")


def test_a_step_hook_is_given_the_programs_own_closure():
    trained, given = Trained(1), []
    trained.optimizer.register_step_pre_hook(lambda _, args, kwargs: given.append(args[1]))
    with capture():
        trained.optimizer.step(closure := trained.backward)
    assert given[0] is closure


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_factor_is_not_in_the_loss_and_a_skipped_update_is_a_step(fused):
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = torch.optim.SGD([weight], 0.0, fused=fused)
    with capture() as spans:
        for slope in (1.0, 1e38, 1.0):
            optimizer.zero_grad()
            scaler.scale(((weight - 1) * slope).sum() + 2).backward()
            scaler.step(optimizer)
            scaler.update()
    assert losses(spans) == [{"backward_loss": 2, "loss_scale": scale} for scale in (1024, 1024, 512)]
    assert [s.attributes.get("training.skipped") for s in spans if s.name == "step"] == [None, True, None]


@pytest.mark.parametrize("calls_eval", [False, True])
def test_only_the_tokens_that_were_trained_on_count(calls_eval):
    model, ids = Language(), torch.ones(2, 5, dtype=torch.long)
    optimizer = torch.optim.SGD(model.parameters())
    with capture() as spans:
        for _ in range(2):
            (model(ids) + model(ids[:1])).backward()
            optimizer.step()
            model.train(not calls_eval)
            kept = [model(ids) for _ in range(3)]  # a validation that left gradients on
            model.train()
    assert [each.get("tokens") for each in scalars(spans)][:2] == [15, 15]
    assert sum(span.name == "evaluation" for span in spans) == 2 * len(kept) * calls_eval


def test_a_model_that_goes_on_training_in_eval_mode_has_its_steps():
    trained = Trained(1)
    with capture() as spans:
        trained.update()
        trained.model.eval()
        for _ in range(3):
            trained.update()
    assert len(losses(spans)) == 4
    assert traces(spans)[-2:] == [["step", "forward Linear", "backward", "optimizer.step"]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("marked", [False, True])
def test_a_captured_step_counts_when_it_is_replayed(marked):
    gpu.start()
    trained, x, graph = Trained(1, "cuda"), X.cuda(), torch.cuda.CUDAGraph()

    def update():
        trained.model(x).sum().backward()
        gpu.work(5)
        trained.optimizer.step()

    with capture(), torch.cuda.stream(torch.cuda.Stream()):
        update()
    torch.cuda.synchronize()
    with capture() as captured, torch.cuda.graph(graph):
        if marked:
            with otel_gpu.step():
                update()
        else:
            update()
    with capture() as spans:
        for _ in range(3):
            graph.replay()
    assert "step" not in [span.name for span in captured]
    assert traces(spans) == [["step", "graph.replay"]] * 3
    assert all(span.attributes["gpu.elapsed_ms"] > 4 for span in spans if span.name == "graph.replay")


@pytest.mark.simulator
def test_the_log_has_its_steps_in_order_and_no_false_time_while_the_host_is_far_ahead(programs):
    code = """
        otel_gpu.configure()
        torch.cuda.synchronize()
        for _ in range(600):
            with otel_gpu.step():
                torch.cuda._sleep(4_000_000)
        torch.cuda.synchronize()
    """
    lines = re.findall(
        r"step (\d+)  200 steps(?: in (\S+) s)?", programs.run(code, OTEL_GPU_TRAINING_LOG_EVERY=200).err
    )
    assert [number for number, _ in lines] == ["199", "399", "599"]
    assert lines[0][1] and all(float(seconds) >= 0.79 for _, seconds in lines if seconds)


def test_a_wrapped_model_that_is_evaluated_without_its_wrapper_is_not_in_the_next_step(programs):
    code = """
        import torch
        model = torch.nn.DataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.ones(1, 1)).backward()
            optimizer.step()
            with torch.no_grad():
                model.module(torch.ones(1, 1))
    """
    names = [span["name"] for span in programs.command("run", programs.write(code)).spans]
    assert (names.count("step"), names.count("evaluation")) == (3, 3)
