import functools
import operator
import pickle
import re
from pathlib import Path

import pytest

import otel_gpu
from otel_gpu.testing import capture
from tests.support.captured import by_name


@otel_gpu.worker
def decorated():
    pass


def todays():
    added = otel_gpu.span("added", attributes={"a": 1})(functools.partial(operator.add, 1))
    things = added, otel_gpu.span("block", device="cpu"), otel_gpu.step(7), otel_gpu.worker(operator.neg)
    return pickle.dumps(things, 0)


@pytest.mark.parametrize("file", ["pickles-0.1.txt", "pickles-0.1-later.txt", None])
def test_pickles_of_each_release_load_and_trace(file):
    added, block, step, worker = pickle.loads(
        Path(__file__).with_name(file).read_bytes() if file else todays()
    )
    with capture() as spans, step, block:
        assert added(2) == 3
    assert [span.name for span in spans if "[" not in span.name] == ["step", "block", "added"]
    assert (spans[0].attributes["training.step"], by_name(spans)["added"].attributes["a"]) == (7, 1)
    assert worker.__name__ == "neg"


def test_new_pickles_name_only_public_functions():
    text = (todays() + pickle.dumps(decorated, 0)).decode()
    assert set(re.findall(r"c(otel_gpu.*)\n(.*)", text)) == {
        ("otel_gpu", name) for name in ("span", "step", "worker")
    }
    assert pickle.loads(pickle.dumps(decorated)).__wrapped__ is decorated.__wrapped__
