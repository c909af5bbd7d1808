"""A span for the wait for each DataLoader batch.

`for batch in loader: with step():` fetches before the step opens, so such a span is held back, and joins the
step that follows.
"""

from __future__ import annotations

from otel_gpu._compat import torch_names
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import (
    INSTRUMENT,
    RUN,
    Instrumentation,
    intercept,
    when_imported,
)
from otel_gpu._instrumentation.torch import evaluations, fetches
from otel_gpu._instrumentation.torch.autosteps import finder
from otel_gpu._instrumentation.torch.thread_state import is_inside, thread
from otel_gpu._model import names
from otel_gpu._training import steps
from otel_gpu._util.patching import Args, Function, Kwargs, Patches


def _around(original: Function, args: Args, kwargs: Kwargs) -> object:
    # A dataset may read another loader, and a library may run one inside an integration's span.
    if thread.fetching or is_inside(thread.takeover):
        return original(*args, **kwargs)
    finder.before_fetch()
    hold = finder.finds_steps or (steps.enclosing() is None and (steps.in_use() or active.current() is None))
    span = fetches.HeldFetch() if hold else ActiveSpan(fetches.SPEC, names.DATALOADER_SPAN)
    try:
        thread.fetching = True
        batch = run_in(span, original, args, kwargs)
    except BaseException:
        evaluations.batches.exhausted = True
        if isinstance(span, fetches.HeldFetch) and span.failed and not span.unfinished:
            span.export(None)
        raise
    finally:
        thread.fetching = False
    evaluations.batches.add(args[0])
    if isinstance(span, fetches.HeldFetch) and span.end_ns and not span.unfinished:
        span.hold()
    return batch


def _step_opened(step: steps.Step) -> None:
    fetches.note_loop()
    fetches.release(step)


class Loaders(Instrumentation):
    name = "loaders"
    summary = "wraps __next__ of DataLoader's iterators"
    entries = (INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        patches.append(steps.after_opening, _step_opened)
        when_imported(
            patches,
            "torch",
            lambda _: intercept(patches, torch_names.loader_iterator_class(), "__next__", _around),
        )

    def wrap_up(self) -> None:
        fetches.release()

    uninstall = wrap_up

    def after_fork(self) -> None:
        fetches.held.clear()
