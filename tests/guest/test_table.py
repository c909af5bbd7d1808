"""What each entry point changes in the process, and that `shutdown()` takes all of it back."""

import re

import pytest

from otel_gpu._instrumentation.base import CAPTURE
from otel_gpu._instrumentation.table import TABLE
from tests.support.programs import ROOT, named

STATE = "from tests.guest.process_state import changes, state\n"
ALLOCATOR = re.compile(r"torch\._C\._(cuda|accelerator)_")
#: While anything takes spans. The callback prevents a crash of Python before 3.12.
CORE = {"<threads>", "<gc callbacks>", "<provider>"}
EACH = """
import multiprocessing
import safetensors.torch, sentence_transformers, torch, torch._dynamo, torch.distributed.checkpoint
from otel_gpu._entry import automatic
from otel_gpu._instrumentation.table import TABLE
from tests.integrations import models

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model, language, images = torch.nn.Linear(2, 1), models.gpt2(), models.diffusion()

def work():
    optimizer = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(2, 2)):
        model(batch).sum().backward()
        optimizer.step()
    language.generate(torch.tensor([[5]]), max_new_tokens=1)
    images("a cat", num_inference_steps=1, output_type="pt")

def use(names):
    os.environ["OTEL_GPU_DISABLE"] = ",".join(each.name for each in TABLE if each.name not in names)
    before = state()
    otel_gpu.configure() if names == ["children"] else automatic.start(None)
    work()
    installed, during = [each.name for each in TABLE if each.patches], changes(before, state())
    otel_gpu.shutdown(60)
    return installed, during, changes(before, state())

use([])  # which imports all that is needed
print(json.dumps({each.name: use([each.name]) for each in TABLE} | {"all": use([each.name for each in TABLE])}))
"""
SOME_CHANGES = {
    "modules": "torch.nn.modules.module.Module.__call__",
    "backward": "torch.autograd.backward",
    "optimizers": "torch.optim.sgd.SGD.step",
    "loaders": "torch.utils.data.dataloader._BaseDataLoaderIter.__next__",
    "scalers": "torch.amp.grad_scaler.GradScaler.step",
    "graphs": "torch.cuda.graphs.CUDAGraph.replay",
    "streams": "torch.cuda.set_stream",
    "weights": "torch.nn.modules.module.Module.to",
    "collectives": "torch.distributed.all_reduce",
    "compiles": "torch._dynamo.callback.CompilationCallbackHandler.install_callbacks",
    "checkpoints": "torch.serialization._open_file_like",
    "transformers": "transformers.generation.utils.GenerationMixin.generate",
    "diffusers": "diffusers.pipelines.pipeline_utils.DiffusionPipeline.__init_subclass__",
    "gc": "<gc callbacks>",
    "threads": "threading.Thread.start",
    "process": "sys.exit",
    "sigterm": "<signals>",
    "children": "<inheritance>",
    "os_exit": "os._exit",
    "provider": "<provider>",
}


def test_each_instrumentation_installs_alone_and_leaves_nothing_behind(programs):
    found = programs.run(STATE + EACH, OTEL_GPU_IDLE="true").value
    assert {name: after for name, (_, _, after) in found.items() if after} == {}
    for each in TABLE:
        installed, during, _ = found[each.name]
        assert installed == [each.name]
        assert each.name not in SOME_CHANGES or SOME_CHANGES[each.name] in during
        # faulthandler takes the fatal signals.
        own = {SOME_CHANGES.get(each.name), "<signals>" if each.name == "process" else None}
        assert not set(during) & set(SOME_CHANGES.values()) - CORE - own
    assert len(found["all"][0]) == len(TABLE) - 1


@pytest.mark.parametrize("has_provider", [False, True])
def test_a_span_alone_changes_only_the_allocators_counters(programs, has_provider):
    code = f"""
        import torch
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        if {has_provider}:
            trace.set_tracer_provider(TracerProvider())
        before = state()
        with otel_gpu.span("block"):
            otel_gpu.span(torch.ones)(1)
        during = changes(before, state())
        otel_gpu.shutdown()
        print(json.dumps([during, changes(before, state())]))
    """
    during, after = programs.run("\n        " + STATE + code).value
    assert {name for name in during if not (has_provider and ALLOCATOR.match(name))} <= (
        CORE if has_provider else set()
    )
    assert after == []


@pytest.mark.parametrize("entry", ["run", "configure"])
def test_at_level_off_nothing_is_installed_until_the_level_rises(programs, entry):
    code = f"""
        import torch, torch._dynamo
        from otel_gpu._instrumentation.table import TABLE
        from otel_gpu._util import threads
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        if {entry == "configure"}:
            otel_gpu.configure()
            otel_gpu.instrument(model, optimizer)

        def train():
            model(torch.ones(2)).sum().backward()
            optimizer.step()

        train()
        hooks = [each for each in sys.meta_path if "otel_gpu" in each.__module__]
        print(json.dumps([each.name for each in TABLE if each.patches] + [*threads.running.values(), *map(str, hooks)]))
        otel_gpu.set_level("info")
        train()
    """
    words = ["-m", "otel_gpu", "run"] * (entry == "run")
    result = programs.finish(programs.launch(*words, programs.write(code), OTEL_GPU_LEVEL="off"))
    assert result.value == []
    assert [len(named(result.spans, name)) for name in ("backward", "optimizer.step")] == [1, 1]
    assert len(named(result.spans, "step")) == (entry == "run")


def test_a_name_that_is_no_instrumentation_gets_one_warning(programs):
    code = "import threading; start = threading.Thread.start; otel_gpu.configure(); otel_gpu.configure()"
    result = programs.run(
        code + "; print(json.dumps(start is threading.Thread.start))", OTEL_GPU_DISABLE="thread,Threads"
    )
    assert result.value and ["'thread' in OTEL_GPU_DISABLE" in line for line in result.warnings] == [True]


def test_the_doctor_and_the_manual_list_them_all(programs):
    out = programs.command("doctor", OTEL_GPU_DISABLE="gc").out
    page = (ROOT / "docs/production.md").read_text()
    for each in TABLE:
        assert re.search(
            rf"^  {each.name} +{'off, by OTEL_GPU_DISABLE' if each.name == 'gc' else '[cir]'}", out, re.M
        )
        row = re.search(rf"^\| `{each.name}` \|(.*?)\|", page, re.M)[1]
        assert re.findall("`(.*?)`", row) == [
            e.removesuffix("()").split()[-1] for e in each.entries if e != CAPTURE
        ]


FIRST_IMPORTS = {
    "checkpoint.save": "from safetensors.torch import save; import torch; save({'w': torch.ones(1)})",
    "checkpoint.load": "from torch import load, save; save(1, 'file'); load('file')",
    "compile": "from torch._dynamo import optimize; import torch; optimize('eager')(lambda x: x + 1)(torch.ones(1))",
    "generate": "from transformers import GPT2LMHeadModel; from tests.integrations.models import gpt2; "
    "gpt2().generate(max_new_tokens=1)",
    "unet": "from diffusers import StableDiffusionPipeline; from tests.integrations.models import diffusion; "
    "diffusion()('a cat', num_inference_steps=1, output_type='pt')",
    "encode": "from sentence_transformers import SentenceTransformer; from tests.integrations import models; "
    "SentenceTransformer(models.saved_bert('folder')).encode('a cat')",
    "theirs": "from opentelemetry.sdk.trace import Span; from opentelemetry import trace; "
    "trace.get_tracer('app').start_span('theirs').end()",
}


@pytest.mark.parametrize("span", FIRST_IMPORTS)
def test_a_library_is_traced_when_it_is_the_first_import(programs, span):
    result = programs.command("run", programs.write(FIRST_IMPORTS[span], prelude=False))
    assert named(result.spans, span) and not result.warnings


def test_a_span_does_not_wait_for_another_threads_import_of_torch(programs):
    code = """
        import json, sys, threading, time

        reached, opened = threading.Event(), threading.Event()

        @sys.addaudithook
        def hold(event, args):
            if event == "import" and args[0] == "torch.nn":
                reached.set()
                opened.wait()

        def load():
            import torch
            torch.nn.Linear(1, 1)(torch.ones(1))

        (loader := threading.Thread(target=load)).start()
        reached.wait()
        import otel_gpu
        otel_gpu.configure()
        otel_gpu.span("health check")(dir)()
        opened.set()
        loader.join()
    """
    result = programs.command("run", programs.write(code, prelude=False))
    assert [span["name"] for span in result.spans] == ["health check", "forward Linear"]
