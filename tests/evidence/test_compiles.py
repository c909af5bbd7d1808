import threading

import pytest
import torch

import otel_gpu
from otel_gpu._compat.compiles import _without_values
from otel_gpu.testing import capture
from tests.support import captured

FUNCTION, REASON = "torch.compile.function", "torch.compile.reason"


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()  # which drops Dynamo's own callbacks


def penalty(x):
    return x.sin().sum()


def tree(spans):
    """Dynamo collects garbage after each compile."""
    return [each for each in captured.tree(spans) if each[0] != "gc"]


def compiles(spans):
    return [span.attributes for span in spans if span.name == "compile"]


def test_a_recompile_names_the_function_and_the_reason():
    compiled = torch.compile(penalty, backend="eager", dynamic=False)
    with capture() as spans:
        for name, size in (("first", 2), ("cached", 2), ("other size", 3)):
            with otel_gpu.span(name):
                compiled(torch.ones(size))
    assert [parent for name, parent in tree(spans) if name == "compile"] == ["first", "other size"]
    first, second = compiles(spans)
    assert dict(first) == {FUNCTION: "penalty", "otel_gpu.role": "compile"}
    assert second[FUNCTION] == "penalty"
    assert "size mismatch at index 0. expected 2, actual 3" in second[REASON]


@pytest.mark.parametrize("given", [str, lambda text: [text], lambda text: {text: 1}])
def test_a_recompiles_reason_holds_no_text_of_an_argument(given):
    compiled = torch.compile(lambda x, prompt: x + len(str(prompt)), backend="eager")
    with capture() as spans:
        for text in ("my secret", "it's another secret"):
            compiled(torch.ones(1), given(text))
    assert "prompt" in compiles(spans)[1][REASON] and "secret" not in compiles(spans)[1][REASON]


@pytest.mark.parametrize(
    ("guard", "left"),
    [
        ("0/0: ids[0] == 15496    # f(ids, 'a')\nUser stack trace:\n  File 1", "0/0: ids[0] == …"),
        ("0/1: rate == -1.5e-05  # x * rate  # a/b.py:12 in f", "0/1: rate == …, at a/b.py:12 in f"),
        ("1/0: not ___dict_contains(4111, cards)", "1/0: not ___dict_contains(…, cards)"),
        ("1/0: ids == [40]", "1/0: ids == […]"),
        ("1/0: tensor 'by_card[4111]' rank mismatch. expected 2", "1/0: tensor 'by_card[…]' rank mismatch. expected 2"),
        ("1/0: len(ids) == 300", None),
        ("1/0: 2 <= x.size()[0] <= 512", None),
        ("1/0: self._modules['12'].training == True", None),
    ],
)  # fmt: skip
def test_a_guard_keeps_its_sizes_and_loses_its_numbers(guard, left):
    assert _without_values(guard) == (left or guard)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch does not announce that compile")
def test_a_backward_graph_that_another_thread_compiles_joins_the_step():
    compiled = torch.compile(penalty, backend="aot_eager")
    with capture() as spans, otel_gpu.step():
        loss = compiled(torch.ones(2, requires_grad=True))
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()
    assert tree(spans) == [("step", None), ("compile", "step"), ("compile", "step")]
    assert [each[FUNCTION] for each in compiles(spans)] == ["penalty", "penalty (backward)"]


def test_a_compile_that_fails_ends_its_span_and_fails_the_callers():
    def refuse(graph, inputs):
        raise ValueError("no backend")

    with capture() as spans, pytest.raises(Exception, match="no backend"), otel_gpu.span("call"):
        torch.compile(penalty, backend=refuse)(torch.ones(2))
    assert tree(spans) == [("call", None), ("compile", "call")]
    assert not spans[0].status.is_ok


def test_dynamo_is_watched_when_it_is_imported_after_the_first_span(programs):
    result = programs.run("""
        otel_gpu.configure()
        with otel_gpu.span("early"):
            assert "torch" not in sys.modules
        import io, torch
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        torch.save(1, io.BytesIO())
    """)
    spans = [(span["name"], span["parent_id"]) for span in result.spans if span["name"] != "gc"]
    assert spans == [("early", None), ("compile", None), ("checkpoint.save", None)]
    assert not result.warnings
