"""A span for each replay of a CUDA graph. A step that was captured in it counts then, and not at the capture."""

from __future__ import annotations

import contextlib
import sys
import weakref
from types import ModuleType

from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import OfTorch, intercept
from otel_gpu._instrumentation.torch import common
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.thread_state import Graph, is_inside, thread
from otel_gpu._model import names
from otel_gpu._training import steps
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

_graphs: weakref.WeakKeyDictionary[object, Graph] = weakref.WeakKeyDictionary()


def _capture_begin(original: Function, args: Args, kwargs: Kwargs) -> object:
    result = original(*args, **kwargs)
    graph = thread.graph = _graphs[args[0]] = Graph(sys.modules["torch"].cuda.current_device())
    steps.thread.captured = graph.steps
    return result


def _capture_end(original: Function, args: Args, kwargs: Kwargs) -> object:
    thread.graph = steps.thread.captured = None
    return original(*args, **kwargs)


def _replay(original: Function, args: Args, kwargs: Kwargs) -> object:
    # A library's span covers those of its own, such as one for each token.
    if is_inside(thread.quiet) or thread.in_module == "hidden":
        return original(*args, **kwargs)
    graph = _graphs.get(args[0]) or Graph(None)
    marked = graph.steps and steps.enclosing() is None
    with steps.StepScope(graph.steps[0], None) if marked else contextlib.nullcontext():
        result = run_in(_span(graph), original, args, kwargs)
    try:
        for updater in graph.updaters:
            finder.before_update()
            finder.after_update(updater)
    except Exception:
        own_failure()
    return result


def _span(graph: Graph) -> ActiveSpan:
    try:
        if graph.has_backward:
            finder.before_backward(graph.device)
    except Exception:
        own_failure()
    spec = Spec(None, device=graph.device, context=common.choose_parent(), role=names.REPLAY_ROLE)
    return ActiveSpan(spec, names.REPLAY_SPAN)


class Graphs(OfTorch):
    name = "graphs"
    summary = "wraps the capture and the replay of CUDA graphs"

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        intercept(patches, torch.cuda.CUDAGraph, "capture_begin", _capture_begin)
        intercept(patches, torch.cuda.CUDAGraph, "capture_end", _capture_end)
        intercept(patches, torch.cuda.CUDAGraph, "replay", _replay)

    def uninstall(self) -> None:
        thread.graph = steps.thread.captured = None
