"""The spans and figures of one generation, from the moments at which its tokens are chosen."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context

from otel_gpu._config import state
from otel_gpu._core import active, resolver
from otel_gpu._core.active import ActiveSpan
from otel_gpu._core.spec import Spec
from otel_gpu._cuda.readback import Readback
from otel_gpu._instrumentation.libraries.calls import labelled
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan, GpuFigures
from otel_gpu._outputs.metrics import MAX_NAMES, folded, rank_labels, span_metrics
from otel_gpu._util.clock import monotonic_ns
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._version import __version__

if TYPE_CHECKING:
    from torch import Tensor


# The conventions' buckets, in seconds.
_FIRST_TOKEN_BOUNDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10]
_PER_TOKEN_BOUNDS = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]
#: A larger tensor is not copied from the GPU, since the pinned memory that it needs is never given back.
MAX_COPY_BYTES = 16 * 2**20

#: Gives a tensor that is 0 where there is padding.
_Mask = Callable[[], "Tensor | None"]


class _Count:
    """A number of tokens, or a mask of those that count, on its way from the GPU."""

    def __init__(self, known: int | None, mask: Readback | None = None) -> None:
        self._known, self._mask = known, mask

    def read(self) -> int | None:
        mask = None if self._mask is None else self._mask.take()
        return self._known if mask is None else int(mask.count_nonzero())


class _Stage(ActiveSpan):
    figures = GpuFigures()
    #: The host's time just before the stage's last GPU event was queued.
    left_ns = 0

    def on_finished(self, finished: FinishedSpan) -> None:
        self.figures = finished.gpu


class Generation(ActiveSpan):
    """Its stages end before it does, on the same stream, so their figures are there when it finishes."""

    _prefill: _Stage | None = None
    _decode: _Stage | None = None
    _token: _Stage | None = None
    _made_on_host = False
    _between_ns = 0  # the host's time from one stage to the next

    def __init__(
        self, name: str | None, attributes: Mapping[str, Any], device: int | None, library: str
    ) -> None:
        spec = Spec(labelled(names.GENERATE_SPAN, name), attributes, device=device, role=names.INFERENCE_ROLE)
        super().__init__(spec, spec.name or names.GENERATE_SPAN)
        self._label, self._library = name, library
        self._inputs: list[_Count] = []
        self._outputs: list[_Count] = []
        self._length = 0  # of the longest sequence that was made

    # On the caller's thread

    def _stage(self, verb: str, parent: ActiveSpan) -> _Stage:
        name = labelled(verb, self._label)
        return _Stage(Spec(name, device=self.spec.device, context=parent.as_parent(), role=self.role), name)

    # Each stage is stored before it opens, so that `end_stages` finds it after an interrupt.

    def begin_prefill(self) -> None:
        self._prefill = self._stage(names.PREFILL_SPAN, self)
        active.begin(self._prefill)

    def begin_token(self) -> None:
        decode = self._decode
        if state.threshold >= state.LEVELS["debug"] and self._token is None and decode and decode.entry:
            self._token = self._stage(names.TOKEN_SPAN, decode)
            active.begin(self._token)

    def token_chosen(self, tokens: Tensor) -> None:
        if self._decode is None and (prefill := self._prefill) is not None:
            self._made_on_host, prefill.left_ns = tokens.is_cpu, monotonic_ns()
            prefill.leave()
            self._decode = self._stage(names.DECODE_SPAN, self)
            active.begin(self._decode)
            self._between_ns = monotonic_ns() - prefill.left_ns
        elif self._token is not None:
            self._token.leave()
            self._token = None

    @property
    def has_tokens(self) -> bool:
        return self._decode is not None

    def end_stages(self, error: BaseException | None) -> None:
        """It may be called again."""
        if self._decode is not None:
            self._decode.left_ns = monotonic_ns()
        elif self._prefill is not None and error is None:  # it has run through all of the generation
            self._prefill.discard()
        for stage in (self._token, self._decode, self._prefill):
            if stage is not None:
                stage.leave(error)

    def count_input(self, padded: int, mask: _Mask) -> None:
        self._inputs.append(self._count(padded, mask))

    def count_output(self, rows: int, length: int, made: int, mask: _Mask) -> None:
        """`made` is more than `length` where the loop has made a token that it then took back."""
        self._length += max(length, made)
        self._outputs.append(self._count(rows * length, mask))

    def _count(self, padded: int, make_mask: _Mask) -> _Count:
        try:
            mask = make_mask() if self.recording else None
            if mask is None or mask.is_cpu:
                return _Count(padded if mask is None else int(mask.count_nonzero()))
            if mask.is_cuda and mask.nbytes <= MAX_COPY_BYTES:
                if (copy := Readback(self.gpu, mask)).stream is not None:
                    resolver.submit(copy)
                return _Count(None, copy)
        except RuntimeError:  # the device is full, or has failed
            reraise_interrupt()
        return _Count(None)

    # On the resolver's thread

    def on_finished(self, finished: FinishedSpan) -> None:
        found: dict[str, float] = {}
        for key, counts in ((names.INPUT_TOKENS, self._inputs), (names.OUTPUT_TOKENS, self._outputs)):
            read = [count.read() for count in counts]
            if read and None not in read:
                found[key] = sum(filter(None, read))
        if not finished.unfinished and (times := self._token_times()) is not None:
            first, last = ((each - self.start_ns) / 1e9 for each in times)
            found[names.FIRST_TOKEN_MS] = round(first * 1e3, 3)
            if self._outputs and finished.error_type is None:
                if names.OUTPUT_TOKENS in found:
                    found[names.TOKENS_PER_SECOND] = round(found[names.OUTPUT_TOKENS] / last, 3)
                per_token = (last - first) / (self._length - 1) if self._length > 1 else None
                model = (self.spec.attributes or {})[names.MODEL]
                latencies.record(
                    finished, self._library, model, first, per_token, found.get(names.OUTPUT_TOKENS)
                )
        if finished.exported is not None:
            finished.exported.set_attributes(found)
        if not finished.unfinished:  # else its thread still needs them
            self._prefill = self._decode = self._token = None  # they refer to us

    def _token_times(self) -> tuple[float, float] | None:
        """When the first and the last token existed, on the host's clock."""
        prefill, decode = self._prefill, self._decode
        if prefill is None or decode is None:
            return None
        early, late = prefill.figures, decode.figures
        busy_with_others = early.overlapped or late.overlapped
        if early.elapsed_ms is None or late.elapsed_ms is None or (self._made_on_host and busy_with_others):
            return (prefill.left_ns, decode.left_ns) if self._made_on_host else None
        # Each of these is a time by which the GPU had not passed the first token. The second is exact if the
        # stream was idle at the start, the third if it was at the end, and the last if the clocks are matched.
        first = max(
            prefill.left_ns,
            prefill.start_ns + early.elapsed_ms * 1e6,
            decode.left_ns - late.elapsed_ms * 1e6 - self._between_ns,
            early.window_ns[1] if early.window_ns else 0,
        )
        return first, max(first + late.elapsed_ms * 1e6, decode.left_ns)


class _Latencies:
    """The conventions' two histograms and a count of tokens, on whichever meter provider the process has."""

    def __init__(self) -> None:
        self._provider: metrics.MeterProvider | None = None
        self._models: set[str] = set()

    def record(
        self,
        span: FinishedSpan,
        library: str,
        model: str,
        first: float,
        per_token: float | None,
        tokens: float | None = None,
    ) -> None:
        if (provider := span_metrics.provider()) is None:
            return
        if provider is not self._provider:
            meter = provider.get_meter(names.SCOPE, __version__)
            self._tokens = meter.create_counter(
                names.GENERATED_TOKENS, "{token}", "Output tokens of successful generations"
            )
            make = meter.create_histogram
            self._first = make(
                names.TIME_TO_FIRST_TOKEN,
                "s",
                "Time to the first token of a successful generation",
                explicit_bucket_boundaries_advisory=_FIRST_TOKEN_BOUNDS,
            )
            self._per_token = make(
                names.TIME_PER_OUTPUT_TOKEN,
                "s",
                "Mean time of a successful generation's tokens after the first",
                explicit_bucket_boundaries_advisory=_PER_TOKEN_BOUNDS,
            )
            self._provider = provider
        labels = rank_labels(span.rank) | {
            names.OPERATION_LABEL: "text_completion",
            names.PROVIDER_LABEL: library,
            names.MODEL: folded(model, self._models, MAX_NAMES),
        }
        context = trace.set_span_in_context(span.exported or trace.INVALID_SPAN, Context())
        self._first.record(first, labels, context)
        if tokens is not None:
            self._tokens.add(tokens, labels)
        if per_token is not None:
            self._per_token.record(per_token, labels, context)


latencies = _Latencies()
