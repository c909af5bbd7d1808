"""Fetches that are held back until it is known which step they belong to, and whether it waited for them."""

from __future__ import annotations

from collections import deque

from opentelemetry import trace
from opentelemetry.context import Context

from otel_gpu._core import past
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.policy import Policy
from otel_gpu._core.spec import Spec
from otel_gpu._instrumentation.torch.thread_state import thread
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util.log import own_failure

SPEC = Spec(names.DATALOADER_SPAN, device="cpu", role=names.DATA_ROLE)
START = Spec(names.DATALOADER_SPAN, {names.LOADER_START: True}, device="cpu", role=names.DATA_ROLE)
_MAX_HELD = 256

held: deque[HeldFetch] = deque()
_has_loop = False


def note_loop() -> None:
    """This thread calls a model or opens a step."""
    global _has_loop
    thread.role.runs_models = _has_loop = True


class HeldFetch(ActiveSpan):
    """Timed, counted and watched for stalls as any span, but given to the provider later."""

    policy = Policy(always_followed=True)

    discarded = False

    def __init__(self, spec: Spec) -> None:
        self._fetcher = thread.role
        super().__init__(spec, "")
        self.name, self.role = self._name_and_role()

    def _name_and_role(self) -> tuple[str, str]:
        if _has_loop and not self._fetcher.runs_models:
            return names.PREFETCH_SPAN, names.PREFETCH_ROLE
        return names.DATALOADER_SPAN, names.DATA_ROLE

    def start_span(self, tracer: trace.Tracer, parent: Context) -> trace.Span:
        self.muted, self._fetched_in = True, trace.get_current_span(parent)
        return trace.INVALID_SPAN

    def on_finished(self, finished: FinishedSpan) -> None:
        if self.unfinished:  # the loader is stuck, so no step will come for it
            self.export(None)

    def discard(self) -> None:
        self.discarded, self.policy = True, Policy()
        super().discard()

    def hold(self) -> None:
        if self.failed:  # no step will come for it
            self.export(None)
            return
        if len(held) >= _MAX_HELD:
            release()
        held.append(self)

    def export(self, parent: trace.Span | None) -> None:
        if self.tracer is not None:
            (name, role), failure = self._name_and_role(), self.failure
            span = FinishedSpan(
                name, self.start_ns, self.end_ns, self.wall_offset_ns, self.rank, self.tracer, role
            )
            span = span._replace(error_type=failure and failure.type, unfinished=self.unfinished)
            past.export(span, parent or self._fetched_in, self.spec.attributes, failure=failure)


def release(parent: ActiveSpan | None = None) -> None:
    """Exports the held fetches. Those made by this thread or its prefetch threads become children of `parent`."""
    try:
        while held:
            fetch = held.popleft()
            ours = fetch._fetcher is thread.role or not fetch._fetcher.runs_models
            fetch.export(parent.handle if ours and parent is not None and parent.entry else None)
    except IndexError:  # another thread was quicker
        pass
    except Exception:
        own_failure()
