"""A span for the wait for each DataLoader batch.

`for batch in loader: with step():` fetches before the step opens, so such a span is held back, and joins the
step that follows.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import ModuleType

from otel_gpu._compat import torch_names
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import OfTorch, intercept
from otel_gpu._instrumentation.torch import evaluations, fetches
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.thread_state import is_inside, thread
from otel_gpu._model import names
from otel_gpu._training import steps
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

#: A start or an end that takes less gets no span.
_WORTH_SHOWING_NS = 10_000_000
_started: weakref.WeakSet[object] = weakref.WeakSet()
#: Loaders' iterators that have nothing to start or end.
_plain: weakref.WeakSet[object] = weakref.WeakSet()


def _is_plain(loader: object) -> bool:
    """It has no workers, and its start runs none of the program's code."""
    given, data = vars(loader), sys.modules["torch"].utils.data
    sampler = given.get("sampler") if given.get("batch_sampler") is None else given["batch_sampler"]
    has_start = given.get("num_workers") or isinstance(given.get("dataset"), data.IterableDataset)
    return not has_start and type(sampler) in (data.BatchSampler, data.SequentialSampler, data.RandomSampler)


def _fetch(original: Function, args: Args, kwargs: Kwargs, *, gives_batch: bool) -> object:
    """Starting a loader's workers, and ending them in the fetch that finds no batch, are waits for data too."""
    # A dataset may read another loader, and a library may run one inside an integration's span.
    if thread.fetching or is_inside(thread.takeover):
        return original(*args, **kwargs)
    if gives_batch:
        finder.before_fetch()
    hold = finder.finds_steps or (steps.enclosing() is None and (steps.in_use() or active.current() is None))
    spec = fetches.START if not gives_batch or args[0] in _started else fetches.SPEC
    span = fetches.HeldFetch(spec) if hold else ActiveSpan(spec, names.DATALOADER_SPAN)
    try:
        thread.fetching = True
        result = run_in(span, _timed, (span, gives_batch, original, args, kwargs), {})
    except BaseException:
        evaluations.batches.exhausted = True
        raise
    finally:
        thread.fetching = False
        if isinstance(span, fetches.HeldFetch) and span.end_ns and not (span.unfinished or span.discarded):
            span.hold()
    if gives_batch:
        _started.discard(args[0])
        evaluations.batches.add(args[0])
    elif isinstance(result, torch_names.loader_iterator_class() or ()):
        _started.add(result)
        if _is_plain(args[0]):
            _plain.add(result)
    return result


def _timed(span: ActiveSpan, gives_batch: bool, original: Function, args: Args, kwargs: Kwargs) -> object:
    began_ns, shown = monotonic_ns(), True
    try:
        result = original(*args, **kwargs)
        shown = gives_batch
    except StopIteration:
        shown = False
        raise
    finally:
        if not shown:
            is_plain = args[0] in _plain if gives_batch else _is_plain(args[0])
            if is_plain or monotonic_ns() - began_ns < _WORTH_SHOWING_NS:
                span.discard()
    return result


def _step_opened(step: steps.Step) -> None:
    fetches.note_loop()
    fetches.release(step)


class Loaders(OfTorch):
    name = "loaders"
    summary = "wraps DataLoader.__iter__, and __next__ of its iterators"

    def install(self, patches: Patches) -> None:
        patches.append(steps.after_opening, _step_opened)
        super().install(patches)

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        loader, iterator = torch.utils.data.DataLoader, torch_names.loader_iterator_class()
        intercept(patches, loader, "__iter__", functools.partial(_fetch, gives_batch=False))
        intercept(patches, iterator, "__next__", functools.partial(_fetch, gives_batch=True))

    def wrap_up(self) -> None:
        fetches.release()

    uninstall = wrap_up

    def after_fork(self) -> None:
        fetches.held.clear()
