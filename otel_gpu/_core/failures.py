"""An exception as plain values, which keep no tensor alive. The resolver's thread turns them into text."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import NamedTuple

from opentelemetry.trace import Span, Status, StatusCode

from otel_gpu._config.secrets import public_text
from otel_gpu._model import names, values
from otel_gpu._util.interrupts import reraise_interrupt

MAX_STATUS_BYTES = 4096
_MAX_TEXT_BYTES = 64 * 1024
_FRAMES_AT_EACH_END = 50
_MAX_RELATED = 8
_CAUSE = "The above exception was the direct cause of the following exception:"
_CONTEXT = "During handling of the above exception, another exception occurred:"
_MEMBER = "The above exception is a member of the following group:"

_Frame = tuple[str, int, str, None]


def is_failure(error: BaseException) -> bool:
    """Cancelling, closing and the end of an iteration are not failures."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    if isinstance(error, StopIteration | StopAsyncIteration):
        return False
    return isinstance(error, Exception | KeyboardInterrupt) or any(map(is_failure, _members(error)))


def is_cancellation(error: BaseException) -> bool:
    """Of an asyncio or a Trio task, of a group of them, or of a greenlet."""
    return not isinstance(error, Exception) and (
        type(error).__name__ in ("CancelledError", "Cancelled", "GreenletExit", "Timeout")
        or any(map(is_cancellation, _members(error)))
    )


def _members(error: BaseException) -> Sequence[BaseException]:
    return getattr(error, "exceptions", ()) if "ExceptionGroup" in type(error).__name__ else ()


class _Stack(NamedTuple):
    frames: tuple[_Frame, ...]
    omitted: int
    #: Recognizes the traceback's first entry without keeping it alive.
    head: tuple[int, int, int, int] | None


class Failure(NamedTuple):
    type: str
    message: str
    notes: str
    stack: _Stack
    #: The exceptions that led to it, latest first, each with the sentence that follows it.
    related: tuple[tuple[Failure, str], ...] = ()

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        own = len(self.message) + len(self.notes) + 100 * len(self.stack.frames)
        return own + sum(failure.size for failure, _ in self.related)

    def text(self) -> str:
        earlier = "".join(f"{failure.text()}\n{sentence}\n\n" for failure, sentence in reversed(self.related))
        frames, omitted, _ = self.stack
        cut = _FRAMES_AT_EACH_END if omitted else len(frames)
        lines = (
            ["Traceback (most recent call last):\n", *traceback.format_list(frames[:cut])] if frames else []
        )
        if omitted:
            lines += [f"  [{omitted} more frames]\n", *traceback.format_list(frames[cut:])]
        last = f"{self.type}: {self.message}" if self.message else self.type
        return f"{earlier}{''.join(lines)}{last}\n{self.notes}"

    def event(self) -> dict[str, str]:
        return {
            names.EXCEPTION_TYPE: self.type,
            names.EXCEPTION_MESSAGE: public_text(self.message),
            names.EXCEPTION_STACKTRACE: values.text(public_text(self.text()), _MAX_TEXT_BYTES),
        }

    def mark(self, span: Span, time_ns: int) -> None:
        span.add_event("exception", self.event(), time_ns)
        description = f"{self.type.rpartition('.')[2]}: {public_text(self.message)}"
        span.set_status(Status(StatusCode.ERROR, values.text(description, MAX_STATUS_BYTES)))


def describe(error: BaseException, inner: Failure | None = None) -> Failure:
    """`inner` is the failure of a span inside. If it was this error, only the new frames are read."""
    related: list[tuple[Failure, str]] = []
    seen, latest = {id(error)}, error
    while len(related) < _MAX_RELATED:
        related += [(_alone(each, None), _MEMBER) for each in _members(latest)[: _MAX_RELATED - len(related)]]
        earlier = latest.__cause__ or (None if latest.__suppress_context__ else latest.__context__)
        if earlier is None or id(earlier) in seen:
            break
        related.append((_alone(earlier, None), _CONTEXT if latest.__cause__ is None else _CAUSE))
        seen.add(id(latest := earlier))
    return _alone(error, inner and inner.stack)._replace(related=tuple(related))


def _alone(error: BaseException, known: _Stack | None) -> Failure:
    kind = type(error)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    try:
        message = str(error)
        notes = "".join(f"{note}\n" for note in getattr(error, "__notes__", ()))
    except Exception:
        reraise_interrupt()
        message, notes = "<unprintable>", ""
    texts = values.text(message, _MAX_TEXT_BYTES), values.text(notes, _MAX_TEXT_BYTES)
    return Failure(name, *texts, _stack(error, known))


def _stack(error: BaseException, known: _Stack | None) -> _Stack:
    def identify(entry: TracebackType) -> tuple[int, int, int, int]:
        return id(error), id(entry), id(entry.tb_frame.f_code), entry.tb_lasti

    first = entry = error.__traceback__
    frames: list[_Frame] = []
    omitted = 0
    while entry is not None:
        if known is not None and identify(entry) == known.head:
            frames += known.frames
            omitted = known.omitted
            break
        code = entry.tb_frame.f_code
        frames.append((code.co_filename, entry.tb_lineno or 0, code.co_name, None))
        entry = entry.tb_next
    omitted += max(len(frames) - 2 * _FRAMES_AT_EACH_END, 0)
    del frames[_FRAMES_AT_EACH_END : max(len(frames) - _FRAMES_AT_EACH_END, 0)]
    return _Stack(tuple(frames), omitted, first and identify(first))
