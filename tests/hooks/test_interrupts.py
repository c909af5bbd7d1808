import signal

import pytest

from tests.support.programs import named, one

INTERRUPTED = """
import gc, random, signal, torch, torch.distributed as dist
from otel_gpu._core import active
from otel_gpu._entry import automatic
from otel_gpu.testing import capture

explicit = sys.argv[1] == "instrument"
model = torch.nn.Sequential(torch.nn.Linear(2, 1))
if not explicit:
    automatic.install()
optimizer = torch.optim.SGD(model.parameters())
if explicit:
    otel_gpu.instrument(model, optimizer)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
loader = torch.utils.data.DataLoader(torch.ones(1, 2))

def update(x):
    model(x).sum().backward()
    dist.all_reduce(x)
    dist.group.WORLD.allreduce([x]).wait()
    optimizer.step()

def work():
    torch.set_grad_enabled(True)  # PyTorch's own blocks are not safe from interrupts
    for x in loader:
        if explicit:
            with otel_gpu.step():
                update(x)
        else:
            update(x)
    torch.set_grad_enabled(False)
    model(x)

def shape():
    with capture() as spans:
        work()
        with otel_gpu.span("later"):
            pass
    names = {span.context.span_id: span.name for span in spans}
    return [(s.name, s.parent and names.get(s.parent.span_id, "?")) for s in spans if s.name != "gc"]

def handler(number, frame):
    # Python drops what is raised in a finalizer, whoever's it is.
    while frame is not None and frame.f_code.co_name not in ("__del__", "remove", "_remove"):
        frame = frame.f_back
    if frame is None:
        fired.append(1)
        raise kind
    signal.setitimer(signal.ITIMER_REAL, 1e-4)

expected, fired = shape(), []
signal.signal(signal.SIGALRM, handler)
random.seed(0)
for kind in (TimeoutError, KeyboardInterrupt) * 10:
    with capture():
        for _ in range(20):
            fired.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-3))
                while not fired:
                    work()
            except kind:
                pass
            else:
                sys.exit(f"a {kind.__name__} was swallowed")
            assert active.current() is None or (not explicit and active.current().name == "step"), active.current().name
        work()
        assert (left := [span.name for span in active.open_spans()]) in ([], ["evaluation"]), left
    assert (found := shape()) == expected, found
# The process group is left for the exit to free, as in many scripts.
"""


@pytest.mark.parametrize("way", ["run", "instrument"])
def test_a_signal_handlers_exception_reaches_the_program_and_later_traces_are_whole(programs, way):
    programs.finish(programs.launch(programs.write(INTERRUPTED), way))


LOOP = """
import time, torch
class Samples(torch.utils.data.Dataset):
    def __getitem__(self, index):
        if index == stuck_at:
            print("stuck")
            time.sleep(600)
        return torch.ones(4)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
for number, x in enumerate(torch.utils.data.DataLoader(Samples(), sampler=range(4))):
    model(x).sum().backward()
    if number % 2:
        optimizer.step()
model(x)
"""


def test_a_stuck_loader_and_its_step_go_as_unfinished_at_sigterm(programs):
    process = programs.launch("-m", "otel_gpu", "run", programs.write("stuck_at = 3" + LOOP, prelude=False))
    assert process.stdout.readline() == "stuck\n"
    process.send_signal(signal.SIGTERM)
    result = programs.finish(process, -signal.SIGTERM)
    cut = [span for span in result.spans if span["attributes"].get("otel_gpu.unfinished")]
    step, fetch = one(cut, "step"), one(cut, "dataloader")
    assert (step["attributes"]["training.step"], fetch["parent_id"]) == (1, step["span_id"])
    assert "step 0  1 step in" in result.err


def test_a_prediction_after_training_is_no_step_and_the_log_has_the_loss(programs):
    result = programs.command("run", programs.write("stuck_at = None" + LOOP, prelude=False))
    assert len(named(result.spans, "step")) == 2
    assert not {"training.step", "otel_gpu.unfinished"} & set(one(result.spans, "evaluation")["attributes"])
    assert "step 1  2 steps in" in result.err and "backward_loss=" in result.err and "lr=0.001" in result.err


def test_a_step_that_never_opened_does_not_stand_in_for_later_ones(programs):
    code = """
        import torch
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
        for level in ("info", "off", "info", "info"):
            otel_gpu.set_level(level)
            model(torch.ones(1)).backward()
            optimizer.step()
    """
    assert len(named(programs.command("run", programs.write(code)).spans, "step")) == 3
