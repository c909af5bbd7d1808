"""Spans for the waits of the main stream for collectives on other streams, which FSDP makes with events.

An event stands for the last collective that its stream had been given, or had been told to wait for.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any

from otel_gpu._compat import torch_names
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.base import intercept
from otel_gpu._instrumentation.torch import backward
from otel_gpu._instrumentation.torch.folding import CollectiveSpan
from otel_gpu._instrumentation.torch.issued import Issued
from otel_gpu._model import names
from otel_gpu._training import steps
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches


def _key(stream: Any) -> tuple[int, int]:
    return stream.device_index, stream.stream_id


def _timed(span: ActiveSpan | None) -> Any:
    """The stream of an open span."""
    segment = span.gpu.segment if span else None
    return segment.timed.stream if segment and segment.timed else None


def _is_main(stream: Any) -> bool:
    """Whether it is the stream of the open step, or else a default stream."""
    return bool(stream.stream_id == getattr(_timed(steps.current()), "stream_id", 0))


class Holds:
    """It wraps nothing until a collective has run beside the main stream."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._by_stream: dict[tuple[int, int], Issued] = {}
        #: Side streams on which the model runs. To wait for one of them is to wait for its work.
        self._computing: set[tuple[int, int]] = set()
        self._by_event: weakref.WeakKeyDictionary[object, Issued] = weakref.WeakKeyDictionary()
        #: On a thread that runs steps, `stream` is that of its latest.
        self._loop = threading.local()

    def note(self, span: CollectiveSpan) -> None:
        """A collective's span, or a wait's, has ended."""
        if span.stream is None or not span.waits or _is_main(span.stream):
            return
        parent = span.parent
        if (
            parent
            and parent.role in (names.FORWARD_ROLE, names.BACKWARD_ROLE)
            and _timed(parent) is span.stream
        ):
            self._computing.add(_key(span.stream))
        if _key(span.stream) in self._computing:
            return
        if not self._by_stream:
            self.wrap()
        self._by_stream[_key(span.stream)] = span.collective

    def wrap(self) -> None:
        cuda = sys.modules["torch"].cuda
        finders: list[tuple[object, str, Function]] = [
            (cuda.Event, "record", self._record),
            (cuda.Event, "wait", self._wait),
        ]
        finders += [(owner, "synchronize", self._synchronize) for owner in (cuda.Event, cuda.Stream, cuda)]
        for owner, name, find in finders:
            intercept(self._patches, owner, name, functools.partial(self._around, find))
        self._patches.append(steps.after_opening, lambda step: setattr(self._loop, "stream", _timed(step)))

    def _around(self, find: Function, original: Function, args: Args, kwargs: Kwargs) -> object:
        try:
            span = find(*args, **kwargs)
        except Exception:
            own_failure()
            span = None
        return original(*args, **kwargs) if span is None else run_in(span, original, args, kwargs)

    def _record(self, event: object, stream: object = None) -> None:
        if (stream := _chosen(stream)) is not None and (collective := self._by_stream.get(_key(stream))):
            self._by_event[event] = collective
        else:
            self._by_event.pop(event, None)

    def _wait(self, event: object, stream: object = None) -> CollectiveSpan | None:
        collective = self._by_event.get(event)
        if collective is None or collective.waited or (stream := _chosen(stream)) is None:
            return None
        if _is_main(stream):
            return _hold(collective, stream)
        own = self._by_stream.get(_key(stream))
        if _key(stream) not in self._computing and (
            own is None or own.waited or own.at_ns < collective.at_ns
        ):
            self._by_stream[_key(stream)] = collective
        return None

    def _synchronize(self, target: object = None) -> CollectiveSpan | None:
        """While the loop's host waits, the main stream runs dry, and the span times that."""
        cuda = sys.modules["torch"].cuda
        if isinstance(target, cuda.Event):
            found = [self._by_event.get(target)]
        elif isinstance(target, cuda.Stream):
            found = [self._by_stream.get(_key(target))]
        else:
            found = list(self._by_stream.values())
        unwaited = [each for each in found if each and not each.waited]
        in_step = steps.enclosing() or torch_names.in_backward()
        if not unwaited or not (in_step or hasattr(self._loop, "stream")):
            return None
        for each in unwaited:
            each.waited = True
        return _hold(unwaited[-1], _timed(steps.current()) if in_step else self._loop.stream)


def _chosen(stream: object) -> Any:
    """None for an argument that torch is about to refuse."""
    torch = sys.modules["torch"]
    return (
        torch.cuda.current_stream()
        if stream is None
        else stream
        if isinstance(stream, torch.Stream)
        else None
    )


def _hold(collective: Issued, stream: object) -> CollectiveSpan | None:
    collective.waited = True
    if backward.cover(collective):
        return None
    span = CollectiveSpan.wait_for(collective)
    span.spec.stream, span.spec.device = stream, getattr(stream, "device_index", None)
    return span
