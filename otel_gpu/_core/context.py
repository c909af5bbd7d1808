"""Makes a span current, and gives the context back, in whatever order and on whatever task spans end."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import Token
from typing import Generic, TypeVar

from opentelemetry import trace
from opentelemetry.context import Context, attach, create_key, get_current

from otel_gpu._util.finalizers import collection, in_collection
from otel_gpu._util.interrupts import reraise_interrupt

T = TypeVar("T")

#: The context's keys for the innermost of our entries, and for any library's current span.
ENTRY = create_key("otel_gpu.entry")
SPAN = next(iter(trace.set_span_in_context(trace.INVALID_SPAN, Context())))


def read() -> Context:
    """The current context, less any of our spans that was left without taking itself out."""
    context = get_current()
    if collection and in_collection() and isinstance(held := collection[-1], Context):
        context = held
    entry = context.get(ENTRY)
    return _without_stale(context) if type(entry) is Entry and entry.stale else context


def activate(context: Context) -> object:
    """Gives a token. During a collection only our own spans see the change, since the real one could crash."""
    if collection and in_collection():
        collection[1:] = [context]
        return None
    return attach(context)


def _without_stale(context: Context) -> Context:
    while (
        type(entry := context.get(ENTRY)) is Entry
        and entry.stale
        and context.get(SPAN) is entry.shown
        and (outer := entry.outer) is not None
    ):
        ours = (ENTRY, SPAN)
        kept = {key: value for key, value in context.items() if key not in ours}
        context = Context(kept | {key: outer[key] for key in ours if key in outer})
    return context


class Entry(Generic[T]):
    """A span's place in the context."""

    __slots__ = ("_token", "in_generator", "outer", "shown", "span", "stale")

    def __init__(self, span: T, shown: trace.Span, in_generator: bool = False) -> None:
        self.span = span
        #: It is a `with` block in a generator, which may yield while it is current.
        self.in_generator = in_generator
        #: OpenTelemetry's current span inside it.
        self.shown = shown
        #: The context to go back to, while there is one.
        self.outer: Context | None = None
        #: It has been left, but a context may still hold it as if it had not: a block in a generator is closed
        #: by whoever drops the generator, at any time and on any task.
        self.stale = False
        self._token: object = None

    def over(self, base: Mapping[str, object]) -> Context:
        """`base`, with this span current."""
        return Context({**base, SPAN: self.shown, ENTRY: self})

    def enter(self, outer: Context, inside: Context) -> None:
        self.outer = outer
        self._token = activate(inside) if collection else attach(inside)

    def step_out(self) -> None:
        """For now, as a generator does when it yields."""
        if self.outer is not None:
            activate(self.outer)
        self._token = None

    def leave(self, current: Context) -> None:
        if (outer := self.outer) is None or self.stale:
            return
        if type(above := outer.get(ENTRY)) is Entry and above.stale:
            outer = self.outer = _without_stale(outer)
        top = current.get(ENTRY)
        if top is not self and not self.in_generator:
            # The blocks of suspended generators go out of the context with the span that they were started in.
            while type(top) is Entry and (top.in_generator or top.stale) and top.outer is not None:
                top = top.outer.get(ENTRY)
        if top is not self:
            self.stale, self._token = True, None
            return
        token, elsewhere = self._token, False
        if type(token) is Token:
            try:
                if collection and in_collection():
                    elsewhere = True
                else:
                    token.var.reset(token)
            except (ValueError, RuntimeError):  # this is a copy of the context that it entered
                reraise_interrupt()
                elsewhere = True
        if elsewhere or type(token) is not Token or token.old_value is not outer:
            activate(outer)
        self.stale, self.outer, self._token = elsewhere, outer if elsewhere else None, None
