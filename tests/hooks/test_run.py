import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.programs import named

SCRIPTS = Path(__file__).with_name("scripts")
LOOP = """
import torch
from torch import nn
from torch.utils.data import DataLoader
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters())
loader = DataLoader(torch.ones(6, 4), 2)
"""
PLAIN = LOOP + "for x in loader:\n    model(x).sum().backward()\n    optimizer.step()\n"
ONE_STEP = {"step": 1, "dataloader": 1, "forward Sequential": 1, "backward": 1, "optimizer.step": 1}


def traces(spans):
    """For each trace, in order, how many spans of each name it holds."""
    found = {}
    for span in spans:
        found.setdefault(span["trace_id"], Counter())[span["name"]] += 1
    return list(found.values())


def run(programs, code, *arguments, **options):
    return programs.command("run", programs.write(code, prelude=False), *arguments, **options)


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
def test_arguments_and_the_status_pass_through_and_torch_is_not_imported(programs, target):
    code = "import json, sys\nprint(json.dumps([__name__, sys.argv[1:], sys.path[0], 'torch' in sys.modules]))\nexit(3)"
    programs.write(code, prelude=False)
    arguments = ["--help", "-m", "--", "a b"]
    result = programs.command("run", *target, *arguments, status=3)
    assert result.value == ["__main__", arguments, str(programs.home), False]


def test_an_exception_is_printed_as_python_prints_it(programs):
    traced = run(programs, "def f():\n    1 / 0\nf()", status=1)
    assert traced.err == programs.finish(programs.launch(programs.home / "program.py"), 1).err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_passes_through(programs, number):
    script = programs.write("import time\nprint('ready')\ntime.sleep(600)", prelude=False)
    process = programs.launch("-m", "otel_gpu", "run", script)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    programs.finish(process, -number)


def test_a_missing_script_is_named(programs):
    assert "can't open missing.py: No such file" in programs.command("run", "missing.py", status=2).err


def test_a_gan_a_skipped_step_and_a_compiled_model(programs):
    code = """
critic = nn.Linear(1, 1)
second = torch.optim.SGD(critic.parameters())
scaler = torch.amp.GradScaler("cpu")
compiled = torch.compile(model, backend="eager", fullgraph=True)
for number, x in enumerate(loader):
    scaler.scale(compiled(x).sum() * (float("inf") if number == 1 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    critic(input=x[:, :1]).sum().backward()
    second.step()
"""
    result = run(programs, LOOP + code)
    skipped = Counter(["step", "dataloader", "forward Sequential", "forward Linear", "optimizer.step"])
    skipped["backward"] = 2
    whole = skipped + Counter(["optimizer.step"])
    assert traces(result.spans) == [whole + Counter(["compile"]), skipped, whole]
    assert named(result.spans, "forward Linear")[0]["attributes"]["torch.inputs"] == "input=float32[2, 1]"
    assert "Warning" not in result.err


def test_a_scripts_own_steps_and_instrument_take_over(programs):
    code = """
import otel_gpu
otel_gpu.instrument(model, optimizer)
for x in loader:
    with otel_gpu.step():
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
"""
    twice = dict.fromkeys(["forward", "forward 0", "forward 1", "backward", "optimizer.step"], 2)
    assert traces(run(programs, LOOP + code).spans) == [twice | {"step": 1, "dataloader": 1}] * 3


def test_ranks_share_their_steps_under_torchrun(programs):
    ddp = "torch.distributed.init_process_group('gloo')\nmodel = nn.parallel.DistributedDataParallel(model)\nfor x"
    script = programs.write(
        PLAIN.replace("for x", ddp) + "torch.distributed.destroy_process_group()", prelude=False
    )
    spans = programs.torchrun(2, "-m", "otel_gpu", "run", script).spans
    steps = [found for found in traces(spans) if "step" in found]
    assert steps[1].pop("broadcast") == 4  # DDP agrees on the order of its buckets
    assert steps == [dict.fromkeys([*ONE_STEP, "all_reduce", "gradient_wait"], 2)] * 3


def test_a_spawned_child_is_traced_too(programs):
    body = "".join(f"    {line}\n" for line in PLAIN.splitlines())
    launch = "    multiprocessing.get_context('spawn').Process(target=train).start()"
    code = f"import multiprocessing\ndef train():\n{body}if __name__ == '__main__':\n{launch}"
    assert traces(run(programs, code).spans) == [ONE_STEP] * 3


def test_opentelemetry_instrument_loads_the_hooks_without_importing_torch(programs, receiver):
    script = programs.write("import sys\nassert 'torch' not in sys.modules" + PLAIN, prelude=False)
    command = [Path(sys.executable).with_name("opentelemetry-instrument"), sys.executable, script]
    settings = receiver.settings("http/protobuf") | {
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
    }
    programs.finish(programs.spawn(command, **settings))
    assert Counter(receiver.names) == dict.fromkeys(ONE_STEP, 3)
    assert len({span.trace_id for span in receiver.spans}) == 3


@pytest.mark.parametrize(
    ("script", "model"), [("hugging_face.py", "GPT2LMHeadModel"), ("lightning_trainer.py", "Sequential")]
)
def test_an_unchanged_trainer_gets_one_trace_per_step_and_the_same_losses(programs, script, model):
    untraced = programs.launch(SCRIPTS / script, HF_HUB_OFFLINE=1)
    traced = programs.command("run", SCRIPTS / script, HF_HUB_OFFLINE=1)
    assert traced.value == programs.finish(untraced).value
    assert len(traced.value) >= 6
    found = [each for each in traces(traced.spans) if set(each) != {"checkpoint.save"}]
    assert sum(each.pop("dataloader", 0) for each in found) == 12
    step = {"step": 1, f"forward {model}": 2, "backward": 2, "optimizer.step": 1}
    step |= {"closure": 1} if "lightning" in script else {}
    evaluated = [each for each in found if "evaluation" in each]
    assert [each for each in found if each not in evaluated] == [step] * 4
    assert sum(each[f"forward {model}"] for each in evaluated) == 4
    assert [span["attributes"]["training.step"] for span in named(traced.spans, "step")] == [0, 1, 2, 3]
    names = {span["span_id"]: span["name"] for span in traced.spans}
    # Lightning runs a step's last batch inside the optimizer's closure.
    parents = ["step", "closure" if "lightning" in script else "step"]
    assert [names[span["parent_id"]] for span in named(traced.spans, "backward")] == parents * 4
