"""Ordinary uses of everything that is wrapped. It prints their results, which no entry point may change.

python uses.py (untraced | configure | instrument)
"""

import collections
import copy
import functools
import gc
import inspect
import io
import json
import logging
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cloudpickle
import safetensors.torch
import sentry_sdk
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from diffusers import DiffusionPipeline
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentry_sdk.integrations.threading import ThreadingIntegration
from transformers import GenerationMixin, GPT2LMHeadModel, Pipeline, StoppingCriteriaList

import otel_gpu
from tests.integrations import models

KEPT_EARLY = functools.partial(torch.save, pickle_protocol=4), torch.load
META_PATH = sys.meta_path
# With no DSN, nothing is sent anywhere.
sentry_sdk.init(dsn="", default_integrations=False, integrations=[ThreadingIntegration()])
logging.basicConfig(stream=sys.stdout, level=logging.WARNING, force=True)
if sys.argv[1] != "untraced":
    otel_gpu.configure()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
if collectives := sys.modules.get("otel_gpu._instrumentation.torch.collectives"):
    collectives._holds.wrap()  # as the first collective on a side stream does
USES = []
use = USES.append


def traced(model, *optimizers):
    if sys.argv[1] == "instrument":
        otel_gpu.instrument(model, optimizers or None)
    return model


def linear(kind=torch.optim.SGD):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    return traced(model, optimizer := kind(model.parameters(), lr=0.1)), optimizer


language, images = traced(models.gpt2()), traced(models.diffusion())
images("a cat", num_inference_steps=1, output_type="pt")
linear()
FUNCTIONS = [
    *(
        torch.nn.Module.__call__,
        torch.autograd.backward,
        torch.optim.Optimizer.__init__,
        torch.optim.SGD.step,
    ),
    *(
        torch.export.export,
        torch.cuda.make_graphed_callables,
        torch.utils.data.dataloader._BaseDataLoaderIter.__next__,
    ),
    *(
        dist.all_reduce,
        dist.barrier,
        dist.batch_isend_irecv,
        dist.monitored_barrier,
        dcp.save,
        dcp.async_save,
    ),
    *(torch.cuda.Event.record, torch.cuda.Event.wait, torch.cuda.Stream.synchronize, torch.cuda.synchronize),
    *(torch.save, torch.load, safetensors.torch.save_file, load_file, threading.Thread.start, signal.signal),
    *(GenerationMixin.generate, GenerationMixin.prepare_inputs_for_generation, StoppingCriteriaList.__call__),
    *(
        torch.GradScaler.step,
        torch.cuda.CUDAGraph.replay,
        torch.nn.Module.to,
        GPT2LMHeadModel.from_pretrained,
    ),
    *(
        torch.utils.data.DataLoader.__iter__,
        Pipeline.__call__,
        SentenceTransformer.encode,
        type(images).__call__,
        type(images.vae).decode,
    ),
]


@use
def classes_and_built_ins_keep_their_kind():
    class Shell:
        quit = sys.exit

    try:
        Shell().quit(4)
    except SystemExit as error:
        status = error.code
    opener = safetensors.torch.safe_open
    with tempfile.NamedTemporaryFile() as file:
        safetensors.torch.save_file({"a": torch.ones(1)}, file.name)
        handle = opener(file.name, "pt")
    return (
        *(status, pickle.loads(pickle.dumps(sys.exit)) is sys.exit, sys.exit.__name__),
        *(
            isinstance(handle, opener),
            isinstance(handle, opener | None),
            isinstance(1, opener),
            opener.keys(handle),
        ),
    )


@use
def a_thread_that_has_trained_is_freed_with_its_model():
    class Trial(threading.Thread):
        def run(self):
            self.model, optimizer = linear()
            self.model(torch.ones(2)).sum().backward()
            optimizer.step()

    (trial := Trial()).start()
    trial.join()
    model = weakref.ref(trial.model)
    del trial
    gc.collect()
    assert model() is None


@use
def a_scaler_is_freed():
    model, optimizer = linear()
    scaler = torch.GradScaler("cpu")
    scaler.scale(model(torch.ones(2)).sum()).backward()
    scaler.step(optimizer)
    held = weakref.ref(scaler)
    del scaler
    gc.collect()
    assert held() is None


@use
def a_module_with_no_hash():
    class Scaled(torch.nn.Module):
        __hash__ = None

        def forward(self, x):
            return 2 * x

    return Scaled()(torch.ones(1)).tolist()


@use
def introspection():
    def describe(function):
        code, layers, inner = function.__code__, 0, function
        while hasattr(inner, "__wrapped__"):
            layers, inner = layers + 1, inner.__wrapped__
        spec = inspect.getfullargspec(function)
        return (
            *(
                function.__name__,
                function.__doc__,
                layers,
                inspect.isfunction(function),
                sorted(vars(function)),
            ),
            *(
                spec.args,
                spec.varargs,
                spec.kwonlyargs,
                code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
            ),
            *(list(inspect.signature(function).parameters), inspect.getsource(function)),
            pickle.loads(pickle.dumps(function)) is function,
        )

    return [describe(function) for function in FUNCTIONS], list(
        typing.get_type_hints(safetensors.torch.save_file)
    )


@use
def the_standard_library():
    builtins = [
        type(each).__name__ for each in (os.kill, os.close, os.closerange, os.execve, signal.raise_signal)
    ]
    status = subprocess.run([sys.executable, "-c", ""], env=os.environb).returncode
    return (
        builtins,
        os.execve in os.supports_fd,
        sys.meta_path is META_PATH,
        status,
        torch.__loader__.__class__.__name__,
    )


@use
def signals():
    before = signal.signal(signal.SIGTERM, print)
    return (
        repr(before),
        signal.signal(signal.SIGTERM, before) is print,
        signal.getsignal(15) is signal.SIG_DFL,
    )


@use
def a_wrong_call():
    for call in (
        torch.autograd.backward,
        lambda: torch.load(),
        lambda: load_file(1, 2, 3),
        lambda: dist.all_reduce(1),
    ):
        try:
            call()
        except Exception as error:
            yield type(error).__name__, str(error)


@use
def threads():
    done, before = [], threading.active_count()
    with otel_gpu.span("request"):
        (thread := threading.Thread(target=otel_gpu.span(done.append), args=[1])).start()
        thread.join()
    return done, before, sorted(vars(thread))


@use
def a_mocked_clock():
    otel_gpu.span(dir)()
    for name in ("monotonic", "perf_counter", "time", "time_ns", "monotonic_ns"):
        with mock.patch(f"time.{name}", side_effect=[0, 5]):
            start = getattr(time, name)()
            otel_gpu.span(time.sleep)(0.3)
            yield getattr(time, name)() - start


@use
def seeded_random():
    random.seed(0)
    otel_gpu.span(dir)()
    otel_gpu.flush()
    return random.random()


@use
def checkpoints():
    torch.save({"epoch": 1}, file := io.BytesIO())
    with mock.patch.object(torch.load, "__kwdefaults__", {"weights_only": False, "mmap": None}):
        yield torch.load(io.BytesIO(file.getvalue()))
    yield pickle.loads(pickle.dumps(KEPT_EARLY))[1] is torch.load
    safetensors.torch.save_file({"w": torch.ones(1)}, "weights")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        yield list(pool.apply(load_file, ["weights"]))


@use
def an_optimizers_arguments():
    class Own(torch.optim.SGD):
        def step(self, given, **options):
            return given, options

    model, optimizer = linear(Own)
    closure = functools.partial(print)
    return optimizer.step(closure)[0] is closure, optimizer.step(model, closure=closure) == (
        model,
        {"closure": closure},
    )


@use
def training():
    model, optimizer = linear(torch.optim.LBFGS)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def closure():
        optimizer.zero_grad()
        (loss := model(batch).square().sum()).backward()
        dist.all_reduce(model.weight.grad, async_op=True).wait()
        return loss

    for batch in torch.utils.data.DataLoader(torch.arange(8.0).view(4, 2), 2, shuffle=True):  # noqa: B007
        yield optimizer.step(closure).item()
        scheduler.step()
    yield copy.deepcopy(optimizer).state_dict()["param_groups"], copy.deepcopy(model).weight.tolist()


@use
def a_scaler():
    (model, optimizer), scaler = linear(), torch.GradScaler("cpu", 4.0)
    for size in (1.0, float("inf")):
        scaler.scale([model(torch.ones(2)).sum() * size])[0].backward()
        yield scaler.step(optimizer=optimizer), scaler.update(), scaler.get_scale(), model.weight.tolist()


@use
def weights():
    class Own(GPT2LMHeadModel):
        def parameters(self, recurse=True):
            calls.append(recurse)
            return super().parameters(recurse)

    calls = []
    language.save_pretrained("saved")
    model = Own.from_pretrained("saved")
    yield type(model).__name__, model.to("meta") is model, calls
    yield torch.nn.LazyLinear(1).to(torch.float64).cpu().has_uninitialized_params()


@use
def a_batchs_own_methods():
    class Batch(collections.UserDict):
        def __missing__(self, key):
            self[key] = 0
            return 0

    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    traced(model := Model(2, 1), optimizer := torch.optim.SGD(model.parameters()))
    model(batch := Batch(x=torch.ones(2))).backward()
    optimizer.step()
    return list(batch)


@use
def classes_are_freed():
    def trial():
        class Clipped(torch.optim.SGD):
            def step(self):
                return model, super().step()

        class Talker(GPT2LMHeadModel):
            def generate(self):
                return model

        model, optimizer = linear(Clipped)
        optimizer.step()
        return weakref.ref(model)

    kept = [trial() for _ in range(3)]
    for _ in range(3):
        gc.collect()
    return [each() for each in kept]


@use
def a_scripts_class_travels_without_us():
    class Own(torch.optim.SGD):
        def step(self):
            return "stepped"

    data = cloudpickle.dumps(linear(Own)[1])
    return b"otel_gpu." in data, pickle.loads(data).step()


@use
def another_tools_wrapper():
    model, calls = linear()[0], []
    original = torch.nn.Module.__call__
    with mock.patch.object(torch.nn.Module, "__call__", lambda *args: calls.append(1) or original(*args)):
        model(torch.ones(2))
    with mock.patch("torch.autograd.backward", autospec=True) as backward:
        model(torch.ones(2)).backward()
    return calls, backward.call_count, torch.nn.Module.__call__ is original


@use
def compiled():
    model, optimizer = linear()
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def forward(x):
        dist.all_reduce(x)
        return model(x).sum()

    for _ in range(2):
        forward(torch.ones(2)).backward()
        optimizer.step()
    return len(graphs), model.weight.tolist()


@use
def gradients_through_generate():
    seen, function = [], type(language).generate
    with language.lm_head.register_forward_hook(lambda *_: seen.append(torch.is_grad_enabled())):
        while function is not None:
            yield function(language, torch.tensor([[5]]), max_new_tokens=1).tolist(), seen[-1]
            function = getattr(function, "__wrapped__", None)


@use
def overlapping_pipelines():
    class Own(DiffusionPipeline):
        def __init__(self, vae):
            self.register_modules(vae=vae)

        def __call__(self):
            time.sleep(0.002)
            return self.vae.decode()

    images.vae.decode = decode = lambda: len(inspect.stack(0))
    with ThreadPoolExecutor(2) as pool:
        depths = list(pool.map(lambda _: traced(Own(images.vae))(), range(100)))
    return max(depths) - min(depths), images.vae.decode is decode


def result(function):
    found = function()
    return list(found) if inspect.isgenerator(found) else found


print(json.dumps({function.__name__: result(function) for function in USES}))
