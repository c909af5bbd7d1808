"""The tracer provider that `configure()` builds, and its exporters."""

from __future__ import annotations

import functools
import json
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import ConsoleSpanExporter

from otel_gpu._config import settings, standard, state
from otel_gpu._core import components, lifecycle
from otel_gpu._export import light_spans, otlp, resource
from otel_gpu._export.batcher import Batcher, weigh
from otel_gpu._export.files import FileExporter
from otel_gpu._export.senders import ExporterSender, Sender
from otel_gpu._util.background import Flush
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure, warn_once


class Destination(NamedTuple):
    label: str
    make_sender: Callable[[], Sender]
    timeout: float = math.inf


def exporter_names() -> tuple[str, ...]:
    """Those asked for. A trace folder by itself asks for none."""
    known = []
    for name in standard.TRACES_EXPORTER.read() or ():
        if name in ("otlp", "console", "none") or standard.plug_in("opentelemetry_traces_exporter", name):
            known.append(name)
        else:
            warn_once(
                name, "%s.", unknown_exporter(standard.TRACES_EXPORTER.name, name, "otlp, console, none")
            )
    if not known:
        only_files = settings.TRACE_DIR.read() and not standard.otlp("traces", "ENDPOINT").read()
        return () if only_files else ("otlp",)
    return tuple(name for name in known if name != "none")


def unknown_exporter(variable: str, name: str, allowed: str) -> str:
    return f"{name!r} in {variable} is ignored: it must be {allowed} or an installed exporter"


def _for_console(span: ReadableSpan) -> str:
    """The SDK's format, and the scope, by which a reader tells our spans from others'."""
    scope = span.instrumentation_scope
    more = {"instrumentation_scope": {"name": scope.name}} if scope else {}
    return json.dumps(json.loads(span.to_json()) | more, indent=4) + "\n"


def _destination(name: str) -> Destination:
    if name == "otlp":
        from otel_gpu._export.otlp_spans import OtlpSender

        to = otlp.destination("traces")
        return Destination(str(to), functools.partial(OtlpSender, to), otlp.timeout("traces"))
    if name == "console":
        return Destination(
            "the console", lambda: ExporterSender(ConsoleSpanExporter(out=sys.stdout, formatter=_for_console))
        )
    plug_in = standard.plug_in("opentelemetry_traces_exporter", name)
    return Destination(f"the {name} exporter", lambda: ExporterSender(plug_in.load()()))


def trace_folder() -> Destination | None:
    folder, limit = settings.TRACE_DIR.read(), settings.TRACE_DIR_MAX_BYTES.read()
    if folder is not None:
        return Destination(
            f"{settings.TRACE_DIR.name}={folder}", functools.partial(FileExporter, folder, limit)
        )
    if limit is not None:
        names = settings.TRACE_DIR_MAX_BYTES.name, settings.TRACE_DIR.name
        warn_once(names, "%s is ignored: %s is not set.", *names)
    return None


class Pipeline(SpanProcessor):
    """Hands each span to one batcher per exporter, so that a dead one holds up no other."""

    def __init__(self, *, files_only: bool) -> None:
        self.files_only = files_only
        self.closed = False
        self.batchers: list[Batcher] = []
        self._inherited: list[Batcher] = []
        self._destinations: list[Destination] = []

    def open(self) -> None:
        """After an interrupt, a second call opens the rest."""
        self.closed = False
        wanted = [] if self.files_only else [_destination(name) for name in exporter_names()]
        for to in filter(None, [*wanted, trace_folder()]):
            if any(to.label == opened.label for opened in self._destinations):
                continue
            try:
                batcher = Batcher(to.label, to.make_sender, to.make_sender(), to.timeout)
                self.batchers, self._destinations = [*self.batchers, batcher], [*self._destinations, to]
            except Exception as error:
                reraise_interrupt()
                warn_once(to.label, "no spans will go to %s: %s", to.label, str(error))

    def after_fork(self) -> None:
        resource.after_fork()
        light_spans.after_fork()

    def reopen_in_child(self) -> None:
        """The parent's exporters hold the parent's sockets. They are neither used nor closed here."""
        self._inherited += self.batchers
        self.batchers = [Batcher(to.label, to.make_sender, None, to.timeout) for to in self._destinations]

    def close(self) -> list[Flush]:
        self.closed = True
        batchers, self.batchers, self._destinations = self.batchers, [], []
        return [batcher.close() for batcher in batchers]

    def on_end(self, span: ReadableSpan) -> None:
        try:
            if not components.started:  # a forked child whose first span is another library's
                components.start(even_if_off=True)
            if self.batchers and (context := span.context) is not None and context.trace_flags.sampled:
                weight = weigh(span)
                for batcher in self.batchers:
                    batcher.add(span, weight)
        except Exception:
            own_failure()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.files_only or lifecycle.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        if not self.files_only:
            lifecycle.shutdown(state.settings.exit_timeout)


def _sampler() -> sampling.Sampler:
    name = standard.SAMPLER.read()
    root = name.removeprefix("parentbased_")
    sampler: sampling.Sampler
    if root == "traceidratio":
        sampler = sampling.TraceIdRatioBased(standard.SAMPLER_RATIO.read())
    elif root in ("always_on", "always_off"):
        sampler = sampling.ALWAYS_ON if root == "always_on" else sampling.ALWAYS_OFF
    else:
        try:
            factory = standard.plug_in("opentelemetry_traces_sampler", name).load()
            return factory(standard.SAMPLER_ARG.read())  # type: ignore[no-any-return]
        except Exception as error:
            reraise_interrupt()
            warn_once(name, "%s=%s is ignored: %s", standard.SAMPLER.name, name, str(error))
            return sampling.DEFAULT_ON
    if root == name:
        return sampler
    return sampling.DEFAULT_ON if sampler is sampling.ALWAYS_ON else sampling.ParentBased(sampler)


def provider(pipeline: Pipeline) -> TracerProvider:
    return light_spans.Provider(_sampler(), resource.of_this_process(), pipeline)
