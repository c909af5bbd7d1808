"""Every Python that a program under `otel-gpu run` starts."""

import importlib.util
import shutil
import subprocess
import sys
import venv
from collections import Counter
from pathlib import Path

import pytest

from tests.support.backends import free_address
from tests.support.programs import ROOT, named

CHILD = "import sys, otel_gpu\notel_gpu.span(sys.argv[1])(dir)()\n"
PROBE = "import sys; print(sys.path); print(getattr(sys.modules.get('sitecustomize'), '__file__', None))"


def test_a_child_is_traced_once_unless_it_is_isolated(programs):
    programs.write(CHILD, "child.py", prelude=False)
    code = f"""
        import multiprocessing, os, subprocess, sys

        def work(name):
            import otel_gpu
            otel_gpu.span(name)(dir)()

        def in_a_process(method, name):
            (child := multiprocessing.get_context(method).Process(target=work, args=[name])).start()
            child.join()

        if __name__ == "__main__":
            python = [sys.executable, os.path.abspath("child.py")]
            os.mkdir("elsewhere")
            subprocess.run([*python, "other folder"], cwd="elsewhere")
            subprocess.run([*python, "own path"], env=os.environ | {{"PYTHONPATH": "{ROOT}"}})
            subprocess.run([*python, "in bytes"], env=os.environb)
            for option in ("-I", "-E"):
                subprocess.run([sys.executable, option, "child.py", option])
            subprocess.run([*python, "from nothing"], env={{"RANK": "1"}})
            os.system(" ".join(["PYTHONPATH=", *python, "shell-with-own-path"]))
            subprocess.run([sys.executable, "-m", "otel_gpu", "run", "child.py", "run again"])
            os.system(" ".join([*python, "shell"]))
            for method in ("fork", "spawn", "forkserver"):
                in_a_process(method, method)
            work("parent")
            path, os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"], "{ROOT}"
            in_a_process("spawn", "spawn with own path")
            os.environ["PYTHONPATH"] = path
            import otel_gpu
            otel_gpu.flush()
            os.execv(sys.executable, [*python, "exec"])
    """
    result = programs.command(
        "run", programs.write(code, "job.py", prelude=False), OTEL_GPU_TRACE_DIR="traces"
    )
    assert [span["name"] for span in result.spans] == [
        *("other folder", "in bytes", "run again", "shell", "fork", "spawn", "forkserver", "parent", "exec")
    ]
    assert {span["resource"]["service.name"] for span in result.spans if span["name"] != "run again"} == {
        "job"
    }
    assert result.err == ""


def as_child(programs, *command, **settings):
    """The command's output as a child under `otel-gpu run`, which must be what it is untraced."""
    parent = programs.write("import subprocess, sys\nsys.exit(subprocess.call(sys.argv[1:]))", prelude=False)
    plain = programs.finish(programs.launch(parent, *command, **settings, OTEL_GPU_TRACE_DIR=None))
    traced = programs.command("run", parent, *command, **settings)
    assert (traced.out, traced.err) == (plain.out, plain.err)
    return traced


@pytest.mark.parametrize("options", [[], ["-I"]], ids=str)
def test_a_child_that_imports_nothing_to_trace_loads_nothing(programs, options):
    heavy = "{'otel_gpu', 'opentelemetry', 'typing', 'threading', 'subprocess'}"
    as_child(programs, sys.executable, *options, "-c", f"{PROBE}; print(sorted({heavy} & set(sys.modules)))")


def test_an_environment_built_from_nothing_gains_nothing(programs):
    words = [sys.executable, "-c", "import os; print(*os.environ)"]
    code = f"import subprocess, otel_gpu; subprocess.run({words}, env={{'LC_ALL': 'C.UTF-8'}})"
    assert programs.command("run", programs.write(code, prelude=False)).out == "LC_ALL\n"


def test_a_childs_own_sitecustomize_runs_once_and_it_is_traced_too(programs):
    (site := programs.home / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.customized = getattr(sys, 'customized', 0) + 1")
    code = f"{PROBE}; print(sys.customized)\n{CHILD}"
    result = as_child(programs, sys.executable, "-c", code, "work", PYTHONPATH=f"{site}:{ROOT}")
    assert (result.value, [span["name"] for span in result.spans]) == (1, ["work"])


def test_a_child_without_the_library_runs_as_it_would(programs):
    venv.create(programs.home / "bare")
    (programs.home / "torch.py").write_text("print('another torch')")
    for path in ("", ROOT):  # with ROOT it finds otel_gpu, but not what that needs
        code = f"import torch; {PROBE}"
        as_child(programs, programs.home / "bare/bin/python", "-c", code, PYTHONPATH=path)


def test_a_child_of_another_python_version_runs_as_it_would(programs):
    found = [
        *Path(sys.base_prefix).parent.glob("[23].*/bin/python"),
        *filter(None, map(shutil.which, ["python3"])),
    ]
    by_version = {subprocess.getoutput(f"{python} -V"): python for python in found}
    others = [
        python for version, python in sorted(by_version.items()) if sys.version.split()[0] not in version
    ]
    if not others:
        pytest.skip("there is no other Python here")
    (programs.home / "torch.py").touch()
    commands = "; ".join(f'{python} -Bc "import torch; {PROBE}"' for python in others)
    as_child(programs, "sh", "-c", commands)


def test_a_child_with_a_provider_of_its_own_and_no_torch_keeps_it(programs):
    code = "from opentelemetry import trace, sdk; import opentelemetry.sdk.trace as sdk\n"
    code += (
        "trace.set_tracer_provider(own := sdk.TracerProvider()); print(trace.get_tracer_provider() is own)"
    )
    assert as_child(programs, sys.executable, "-c", code).out == "True\n"


def test_torchs_compile_workers_are_left_alone(programs):
    inside = "torch/_inductor/compile_worker/__main__.py"
    assert Path(importlib.util.find_spec("torch").origin).parents[1].joinpath(inside).exists()
    worker = programs.home / inside
    worker.parent.mkdir(parents=True)
    worker.with_name("torch.py").touch()
    worker.write_text("import sys, torch; print('otel_gpu' in sys.modules)")
    assert as_child(programs, sys.executable, worker).out == "False\n"


def steps_by_rank(spans):
    return Counter(span["attributes"]["distributed.rank"] for span in named(spans, "step"))


def test_the_ranks_that_torchrun_starts_are_traced_under_the_scripts_name(programs):
    code = """
        import torch
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    """
    options = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_address().split(':')[1]}",
    ]
    script = programs.write(code, "train.py", prelude=False)
    spans = programs.command("run", "-m", "torch.distributed.run", *options, script).spans
    assert steps_by_rank(spans) == {0: 3, 1: 3} and len(named(spans, "forward Linear")) == 6
    assert {span["resource"]["service.name"] for span in spans} == {"train"}


def test_the_ranks_that_lightning_starts_are_traced(programs):
    code = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch, number):
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=3, barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 4), 2))
    """
    spans = programs.command("run", programs.write(code, prelude=False), MASTER_ADDR="127.0.0.1").spans
    assert steps_by_rank(spans) == {0: 3, 1: 3}
    assert len({span["trace_id"] for span in named(spans, "step")}) == 3


@pytest.mark.parametrize("sets_provider", [True, False])
def test_the_trace_folder_works_under_an_instrumenting_launcher_that_sets_no_provider(
    programs, sets_provider
):
    result = programs.run(f"""
        from importlib.metadata import entry_points
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        entry_points(group="opentelemetry_instrumentor")["otel_gpu"].load()().instrument()
        if {sets_provider}:
            trace.set_tracer_provider(TracerProvider())
        otel_gpu.span("work")(os.getpid)()
    """)
    assert ([span["name"] for span in result.spans], result.err) == (["work"], "")
