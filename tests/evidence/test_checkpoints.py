import copy
import functools
import inspect
import io
import pickle
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import load, save

import otel_gpu
from otel_gpu.testing import capture
from tests.support.captured import tree

SAVE, LOAD = "checkpoint.save", "checkpoint.load"
KEPT_EARLY = functools.partial(torch.save, pickle_protocol=4)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (save, load),
        (safetensors.torch.save_file, safetensors.torch.load_file),
        (
            lambda state, path: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2)),
            lambda path: dcp.load(state := {"w": torch.zeros(3)}, checkpoint_id=path) or state,
        ),
    ],
    ids=["torch", "safetensors", "distributed"],
)
def test_each_kind_of_checkpoint_gets_one_span(write, read, tmp_path):
    with capture() as spans:
        with otel_gpu.span("epoch"):
            write({"w": torch.arange(3.0), "b": torch.ones(1)}, tmp_path / "saved")
        state = read(tmp_path / "saved")
    assert tree(spans) == [("epoch", None), (SAVE, "epoch"), (LOAD, None)]
    assert state["w"].tolist() == [0, 1, 2]


def test_a_nested_one_counts_once_and_a_failure_is_marked(tmp_path):
    with capture() as spans:
        safetensors.torch.save_model(torch.nn.Linear(1, 1), str(tmp_path / "model"))
        with pytest.raises(FileNotFoundError):
            torch.load(tmp_path / "missing")
    assert [(span.name, span.attributes["code.function.name"], span.status.is_ok) for span in spans] == [
        (SAVE, "safetensors.torch.save_model", True),
        (LOAD, "torch.serialization.load", False),
    ]


def test_pickling_a_tensor_and_reading_samples_are_no_checkpoints(tmp_path):
    torch.save(torch.ones(2), tmp_path / "sample")

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield torch.load(tmp_path / "sample")

    with capture() as spans:
        pickle.loads(pickle.dumps(copy.deepcopy(torch.ones(2))))
        assert len(list(torch.utils.data.DataLoader(Samples()))) == 1
    assert not [span for span in spans if span.name.startswith("checkpoint")]


def test_one_that_runs_beside_the_steps_says_so():
    def in_thread():
        thread = threading.Thread(target=torch.save, args=(1, io.BytesIO()))
        thread.start()
        thread.join()

    with capture() as spans:
        with otel_gpu.step():
            in_thread()
            torch.save(1, io.BytesIO())
        in_thread()
    marks = [span.attributes.get("checkpoint.background") for span in spans if span.name == SAVE]
    assert marks == [True, None, None]


def test_the_functions_look_and_pickle_as_before():
    with capture() as spans:
        pickle.loads(pickle.dumps(KEPT_EARLY))(obj=1, f=io.BytesIO())
    assert tree(spans) == [(SAVE, None)]
    assert inspect.getfullargspec(torch.save).args[:2] == ["obj", "f"]
    assert "weights_only" in inspect.signature(torch.load).parameters
    assert inspect.getsource(torch.save).startswith("def save(")


def test_dynamo_breaks_its_graph_at_a_save_as_it_does_untraced():
    graphs, buffer = [], io.BytesIO()

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def train(x):
        torch.save(x + 1, buffer)
        return x * 2

    with capture() as spans:
        results = [train(torch.ones(1)).item() for _ in range(2)]
    assert (results, len(graphs)) == ([2, 2], 2)
    assert [span.name for span in spans].count(SAVE) == 2
    compiled = [span.attributes["torch.compile.function"] for span in spans if span.name == "compile"]
    assert all("train" in name for name in compiled), compiled


def test_after_instrument_a_load_is_traced_even_if_it_comes_before_any_span(programs):
    result = programs.run("""
        import torch
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(theirs := InMemorySpanExporter()))
        torch.save((model := torch.nn.Linear(2, 2)).state_dict(), "weights.pt")
        otel_gpu.instrument(model)
        model.load_state_dict(torch.load("weights.pt"))
        otel_gpu.flush()
        print(json.dumps([span.name for span in theirs.get_finished_spans() if span.name != "gc"]))
    """)
    assert result.value == [LOAD]
