"""A program gives the same results untraced and under each entry point."""

import json
from pathlib import Path

import pytest

from tests.support.programs import Programs, named

USES = Path(__file__).with_name("uses.py")


@pytest.fixture(scope="module")
def untraced(tmp_path_factory):
    programs = Programs(tmp_path_factory.mktemp("untraced"), with_gpu=False)
    return json.loads(programs.finish(programs.launch(USES, "untraced")).out)


@pytest.mark.parametrize(
    ("words", "span"),
    [
        ([USES, "configure"], "checkpoint.save"),
        ([USES, "instrument"], "generate"),
        (["-m", "otel_gpu", "run", USES, "untraced"], "step"),
    ],
    ids=["configure", "instrument", "run"],
)
def test_ordinary_uses_give_the_same_results(programs, receiver, untraced, words, span):
    settings = receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder}
    result = programs.finish(programs.launch(*words, **settings))
    traced = json.loads(result.out)
    for use, expected in untraced.items():
        assert traced[use] == expected, use
    assert named(result.spans, span) and not result.warnings and "Traceback" not in result.err


def test_exit_is_silent_where_dill_keeps_modules_alive(programs):
    code = """
        import dill, torch
        otel_gpu.configure()
        otel_gpu.instrument(model := torch.nn.Linear(2, 1), optimizer := torch.optim.SGD(model.parameters()))
        model(torch.ones(2)).backward()
        optimizer.step()
    """
    assert programs.run(code).err == ""
