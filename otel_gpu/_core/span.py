"""`otel_gpu.span`: the decorator and the context manager."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, cast, overload

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Link, Span, SpanKind

from otel_gpu._compat.dynamo import compiling, quickest_check, stand_in
from otel_gpu._config import state
from otel_gpu._core import active
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._core.wrappers import wrap

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

F = TypeVar("F", bound=Callable[..., Any])
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
#: The instructions at which `with` and `async with` enter.
_WITH = {dis.opmap.get(name) for name in ("SETUP_WITH", "BEFORE_WITH", "YIELD_FROM", "SEND")}


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Scope:
    """A span as a `with` block. One object may be entered again, and from many threads or tasks."""

    __slots__ = ("__weakref__", "_compiling", "_level", "_skipped", "_spec", "_uses")

    def __init__(self, spec: Spec, compiling: Callable[[], bool] = compiling) -> None:
        self._spec = spec
        self._compiling = compiling
        #: Above this level, entering does nothing at all.
        self._level = spec.level
        #: For each entry, its span or a placeholder, and the id of its caller's frame.
        self._uses: dict[object, int] = {}
        self._skipped = 0  # entries that did nothing at all

    def make_span(self, frame: FrameType) -> ActiveSpan | None:
        spec = self._spec
        if spec.level > state.threshold or not active.is_wanted(spec):
            return None
        return ActiveSpan(spec, spec.name or getattr(frame.f_code, "co_qualname", frame.f_code.co_name))

    def _open(self, use: object, frame: FrameType) -> Span:
        self._uses[use] = id(frame)
        if not isinstance(use, ActiveSpan):
            return INVALID_SPAN
        code = frame.f_code
        use.in_generator = code.co_flags & _GENERATOR != 0
        if not use.open():
            return INVALID_SPAN
        # The statement holds this object until it has called `__exit__`.
        if code.co_code[frame.f_lasti] in _WITH:
            use.scope = weakref.ref(self, active.on_scope_freed)
        return use.handle

    def _leave(self, use: object, error: BaseException | None) -> None:
        if isinstance(use, ActiveSpan):
            use.leave(error)
        self._uses.pop(use, None)

    def _find(self, frame: FrameType) -> object:
        """The entry that is being left, or None for one that was skipped."""
        uses = [*self._uses]
        if len(uses) == 1 and not self._skipped:
            return uses[0]
        own = [use for use in uses if self._uses.get(use) == id(frame)]
        # An ExitStack leaves from another frame than it entered from.
        candidates = (
            own or [use for use in uses if use is active.current()] or ([] if self._skipped else uses)
        )
        return candidates[-1] if candidates else None

    # An interrupt in `__enter__` ends the span, since `__exit__` will not be called. One in `__exit__` is
    # answered by doing the same again; `use` is a parameter only to be set before anything can interrupt.

    def __enter__(self) -> Span:
        if self._compiling():
            return INVALID_SPAN
        if self._level > state.threshold and not self._uses:
            self._skipped += 1
            return INVALID_SPAN
        use = self.make_span(frame := sys._getframe(1)) or object()
        try:
            return self._open(use, frame)
        except BaseException as interrupt:
            self._leave(use, interrupt)
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        use: object = None,
    ) -> None:
        try:
            if not self._compiling():
                if self._uses and (use := self._find(sys._getframe(1))) is not None:
                    self._leave(use, error)
                elif self._skipped:
                    self._skipped -= 1
        except BaseException:
            self._leave(use or self._find(sys._getframe(1)), error)
            raise

    async def __aenter__(self) -> Span:
        use = self.make_span(frame := sys._getframe(1)) or object()
        try:
            return self._open(use, frame)
        except BaseException as interrupt:
            self._leave(use, interrupt)
            raise

    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        use: object = None,
    ) -> Awaitable[None]:
        """No coroutine: an interrupt could come between making that and awaiting it."""
        try:
            self._leave(use := self._find(sys._getframe(1)), error)
        except BaseException:
            self._leave(use or self._find(sys._getframe(1)), error)
            raise
        return _Done()


class Block(Scope):
    """What `span(...)` returns: a `with` block, and a decorator."""

    __slots__ = ()

    def __call__(self, function: F) -> F:
        return function if compiling() else wrap(function, self._spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(span, **self._spec.arguments()), ()


#: By name, with the level and the kind that each was made for.
_plain_blocks: dict[str, tuple[str, SpanKind, Block]] = {}
_MAX_REMEMBERED = 1000
_OPTIONAL = {"attributes", "device", "stream", "links", "context", "warn_after"}


def _are_unset(options: Mapping[str, object]) -> bool:
    return options.keys() <= _OPTIONAL and all(value is None for value in options.values())


def _with_shortcuts(make: F) -> F:
    """For code that is being compiled, and for `with span("name")`, which would check its arguments each time."""

    @functools.wraps(make)
    def span(
        name: Any = None, *, level: str = "info", kind: SpanKind = SpanKind.INTERNAL, **options: object
    ) -> object:
        if compiling():
            return stand_in() if name is None or isinstance(name, str) else name
        if type(name) is not str or (options and not _are_unset(options)):
            return make(name, level=level, kind=kind, **options)
        known = _plain_blocks.get(name)
        if known is None or known[0] is not level or known[1] is not kind:
            known = level, kind, Block(Spec(name, level=level, kind=kind), quickest_check())
            if len(_plain_blocks) < _MAX_REMEMBERED:
                _plain_blocks[name] = known
        # A block that is entered from many tasks at once is slower to leave, so only an idle one is shared.
        block = known[2]
        return block if block._level > state.threshold else Block(block._spec, block._compiling)

    return cast(F, span)


class _Options(TypedDict, total=False):
    attributes: Mapping[str, Any] | None
    level: Literal["info", "debug"]
    device: str | int | torch.device | None
    stream: torch.Stream | None
    kind: SpanKind
    links: Iterable[Link] | None
    context: Context | None
    warn_after: float | None


@overload
def span(name: str | None = None, **options: Unpack[_Options]) -> Block: ...
@overload
def span(name: F, **options: Unpack[_Options]) -> F: ...
@_with_shortcuts
def span(
    name: Any = None,
    *,
    attributes: Mapping[str, Any] | None = None,
    level: str = "info",
    device: object = None,
    stream: object = None,
    kind: SpanKind = SpanKind.INTERNAL,
    links: Iterable[Link] | None = None,
    context: Context | None = None,
    warn_after: float | None = None,
) -> Any:
    """A span with CUDA time, peak memory and rank. Use it as a decorator, in `with` or in `async with`.

    Args:
        name: By default, the qualified name of the decorated or the enclosing function.
        attributes: Set when the span starts. A tensor on a GPU is described, never read.
        level: A `"debug"` span is made only while the level is `"debug"`.
        device: The device to measure, by default the current one. `"cpu"` measures the host only.
        stream: The stream to time, by default the one that is current when the span opens.
        kind: As in OpenTelemetry.
        links: As in OpenTelemetry.
        context: The parent, where it is not the current span.
        warn_after: Seconds after which the span, or its GPU work, is reported as stalled.
    """
    decorating = name is not None and not isinstance(name, str)
    spec = Spec(
        None if decorating else name, attributes, level, device, stream, kind, links, context, warn_after
    )
    return wrap(name, spec) if decorating else Block(spec)
