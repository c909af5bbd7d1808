import pytest
import torch
from torch._dynamo.testing import CompileCounter

import otel_gpu
from otel_gpu import span
from otel_gpu.testing import capture
from tests.support.captured import but_compiles, tree

NEW_DYNAMO = torch.__version__ >= "2.14"  # docs/reference.md says what older ones lack


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def numbered(count):
    """That many functions, each with a code object of its own."""
    namespace = {"span": span}
    for n in range(count):
        exec(
            f"@span\ndef f{n}(x):\n"
            f"    with span('block {n}', attributes={{'n': {n}}}) as current:\n"
            f"        current.set_attribute('rows', x.shape[0])\n"
            f"        return x + {n}",
            namespace,
        )
    return [namespace[f"f{n}"] for n in range(count)]


def test_dozens_of_spans_make_one_graph_and_no_recompile():
    functions, counter = numbered(40), CompileCounter()

    @torch.compile(backend=counter, fullgraph=True)
    def model(x):
        for function in functions:
            x = function(x)
        return x

    with capture() as spans:
        for level in ("info", "debug", "off"):
            otel_gpu.set_level(level)
            with span("around"):
                assert model(torch.zeros(2)).tolist() == [780, 780]
    assert (counter.frame_count, counter.op_count) == (1, 40)
    assert tree(but_compiles(spans)) == [("around", None)] * 2


def test_dozens_of_decorated_functions_compile_one_by_one():
    counter = CompileCounter()
    compiled = [torch.compile(function, backend=counter, fullgraph=True) for function in numbered(24)]
    with capture():
        for _ in range(2):
            assert [function(torch.zeros(1)).item() for function in compiled] == list(range(24))
    assert counter.frame_count == 24


def test_methods_generators_and_inner_functions_compile():
    class Net(torch.nn.Module):
        @span("parts")
        def parts(self, x):
            yield x
            yield x * 2

        @span
        def forward(self, x):
            @span("inner")
            def inner(y):
                return y + 1

            return inner(sum(self.parts(x)))

    assert torch.compile(Net(), backend="eager", fullgraph=True)(torch.ones(1)).item() == 4


def test_a_block_that_was_made_outside_compiles():
    shared = span("shared")

    def model(x):
        with shared as current:
            current.add_event("reached")
            return x + 1

    assert torch.compile(model, backend="eager", fullgraph=NEW_DYNAMO)(torch.ones(1)).item() == 2


def test_a_graph_break_inside_a_block_costs_nothing_more():
    def model(x):
        with span("block", attributes={"n": 1}):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    counter = CompileCounter()
    with capture() as spans:
        torch.compile(model, backend=counter)(torch.ones(1))
    assert (counter.frame_count, counter.op_count, but_compiles(spans)) == (2, 2, [])


def test_the_span_can_be_used_after_a_graph_break():
    def model(x):
        with span("block") as current:
            x = x.sin()
            torch._dynamo.graph_break()
            current.set_attribute("after", True)
            return x.cos()

    counter = CompileCounter()
    with capture() as spans:
        assert torch.compile(model, backend=counter)(torch.ones(1)) == torch.ones(1).sin().cos()
    assert but_compiles(spans) == []
    if NEW_DYNAMO:
        assert (counter.frame_count, counter.op_count) == (2, 2)


def test_a_step_compiles_as_a_block_does():
    def named(x):
        with otel_gpu.step() as current:
            current.set_attribute("rows", x.shape[0])
            return x + 1

    def broken(x):
        with otel_gpu.step():
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    counter = CompileCounter()
    with capture() as spans:
        assert torch.compile(named, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
        torch.compile(broken, backend=counter)(torch.ones(1))
    assert (counter.frame_count, counter.op_count, but_compiles(spans)) == (2, 2, [])
