"""What turns a module into a graph works as it does untraced, and adds no span."""

import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

import otel_gpu
from otel_gpu._entry import automatic
from otel_gpu.testing import capture
from tests.support import gpu

X = torch.ones(3, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x).relu()


def names(spans):
    return [s.name for s in spans if s.name not in ("gc", "compile") and not s.name.startswith("checkpoint")]


@pytest.fixture(params=["run", "instrument"])
def trace(request):
    """Traces a model and gives its optimizer."""
    undo = [automatic.uninstall]
    torch._dynamo.reset()

    def start(model):
        if request.param == "run":
            automatic.install()
        optimizer = torch.optim.SGD(model.parameters())
        if request.param == "instrument":
            undo.append(otel_gpu.instrument(model, optimizer).remove)
        return optimizer

    yield start
    for action in undo:
        action()


def saved(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


CONVERTERS = {
    "strict export": lambda model: torch.export.export(model, (X,), strict=True).module(),
    "export": lambda model: torch.export.export(model, (X,), strict=False).run_decompositions().module(),
    "script": lambda model: saved(torch.jit.script(model)),
    "trace": lambda model: saved(torch.jit.trace(model, X)),
    "fx": torch.fx.symbolic_trace,
    "make_fx": lambda model: make_fx(model)(X),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("converter", CONVERTERS)
def test_a_model_can_be_converted(trace, converter):
    if converter in ("script", "trace") and not hasattr(torch.jit, converter):
        pytest.skip("this torch has no TorchScript")
    _optimizer = trace(model := Net())
    with capture() as spans:
        converted = CONVERTERS[converter](model)
    assert names(spans) == []
    with capture():
        assert torch.equal(converted(X), model(X))


@pytest.mark.gpu
def test_a_model_can_be_made_a_cuda_graph(trace):
    gpu.start()
    _optimizer = trace(model := Net().cuda())
    with capture() as spans:
        assert torch.cuda.make_graphed_callables(model, (X.cuda(),)) is model
    assert names(spans) == []


def test_a_compiled_model_has_one_graph_and_one_span_a_call(trace):
    model, counter = nn.Sequential(Net()), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    optimizer = trace(model)
    with capture() as spans:
        for _ in range(3):
            compiled(X).sum().backward()
            optimizer.step()
    assert counter.frame_count == 1
    assert [name.split()[0] for name in names(spans) if name != "step"] == [
        "forward",
        "backward",
        "optimizer.step",
    ] * 3


def test_a_compiled_step_breaks_its_graph_where_it_does_untraced(trace):
    class Breaks(Net):
        def forward(self, x):
            x = self.layer(x)
            torch._dynamo.graph_break()
            return x.relu()

    def graphs(prepare):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model, counter = nn.Sequential(nn.Linear(4, 4), Breaks()), CompileCounter()
        optimizer = prepare(model)

        @torch.compile(backend=counter)
        def train():
            model(X).sum().backward()
            optimizer.step()

        with capture() as spans:
            for _ in range(3):
                train()
        return counter.frame_count, counter.op_count, model[0].weight.tolist(), names(spans)

    *untraced, _ = graphs(lambda model: torch.optim.SGD(model.parameters()))
    *traced, spans = graphs(trace)
    assert traced == untraced
    assert (spans.count("backward"), spans.count("optimizer.step")) == (3, 3)
