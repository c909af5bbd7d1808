"""Hands each span to one batcher for each destination, so that a dead one holds up no other."""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import ConsoleSpanExporter

from otel_gpu._compat import sdk
from otel_gpu._config import settings, standard
from otel_gpu._core import components
from otel_gpu._export import otlp, records, resource, transports
from otel_gpu._export.batcher import Batcher, Destination
from otel_gpu._export.default import DefaultSender, folder_in_use
from otel_gpu._export.files import FileSender
from otel_gpu._export.senders import ExporterSender, Sender
from otel_gpu._model import names
from otel_gpu._util.background import Flush
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.log import own_failure, warn_once

#: The name of the exporter that applies when no exporter, endpoint or folder is set.
DEFAULT = "default"


def exporter_names() -> tuple[str, ...]:
    """Those asked for. A trace folder by itself asks for none."""
    if known := standard.exporters("traces"):
        return tuple(name for name in known if name != "none")
    if standard.otlp("traces", "ENDPOINT").read():
        return ("otlp",)
    return () if settings.TRACE_DIR.read() else (DEFAULT,)


def _for_console(span: ReadableSpan) -> str:
    """The SDK's format, and the scope, by which a reader tells our spans from others'."""
    scope = span.instrumentation_scope
    more = {"instrumentation_scope": {"name": scope.name, "version": scope.version}} if scope else {}
    return json.dumps(json.loads(span.to_json()) | more, indent=4) + "\n"


def _destination(name: str) -> Destination:
    if name in ("otlp", DEFAULT):
        to, pid = otlp.destination("traces"), os.getpid()
        make = (lambda: DefaultSender(to, pid)) if name == DEFAULT else lambda: transports.OtlpSender(to)
        return Destination(str(to), make, otlp.timeout("traces"), to.url)
    if name == "console":
        return Destination(
            "the console", lambda: ExporterSender(ConsoleSpanExporter(out=sys.stdout, formatter=_for_console))
        )
    plug_in = standard.plug_in("opentelemetry_traces_exporter", name)
    return Destination(f"the {name} exporter", lambda: ExporterSender(plug_in.load()()))


def trace_folder() -> Destination | None:
    folder, limit = settings.TRACE_DIR.read(), settings.TRACE_DIR_MAX_BYTES.read()
    if folder is not None:
        make = functools.partial(FileSender, folder, limit)
        return Destination(f"{settings.TRACE_DIR.name}={folder}", make, is_folder=True)
    if limit is not None and DEFAULT not in exporter_names():
        both = settings.TRACE_DIR_MAX_BYTES.name, settings.TRACE_DIR.name
        warn_once(both, "%s is ignored: %s is not set.", *both)
    return None


class Pipeline:
    def __init__(self) -> None:
        self.batchers: dict[Destination, Batcher] = {}
        #: A forked child has no senders yet.
        self._senders: dict[Destination, Sender | None] = {}
        self._inherited: list[object] = []

    def open(self, *, only_folder: bool) -> None:
        """It starts no thread."""
        self._senders = {}
        wanted = [] if only_folder else [_destination(name) for name in exporter_names()]
        for to in filter(None, [*wanted, trace_folder()]):
            try:
                self._senders[to] = to.make_sender()
            except Exception as error:
                reraise_interrupt()
                warn_once(to.label, "no spans will go to %s: %s", to.label, str(error))

    def start(self) -> None:
        for to, sender in self._senders.items():
            if to not in self.batchers:
                self.batchers = self.batchers | {to: Batcher(to, sender)}

    def default_folder(self) -> Path | None:
        return folder_in_use() if self._senders and DEFAULT in exporter_names() else None

    def after_fork(self) -> None:
        """The parent's senders hold the parent's sockets. They are neither used nor closed here."""
        resource.after_fork()
        self._inherited += self.batchers, self._senders
        self.batchers, self._senders = {}, dict.fromkeys(self._senders)

    def close(self) -> list[Flush]:
        batchers, self.batchers, self._senders = self.batchers, {}, {}
        return [batcher.close() for batcher in batchers.values()]

    def add(self, span: records.AnySpan, applications_provider: object = None) -> None:
        try:
            if not self._senders or span.context is None or not span.context.trace_flags & 1:
                return
            if not components.started:  # the first span is another library's
                components.start()
            batchers, of, weight = self.batchers, resource.of_this_process(), records.weigh(span)
            if applications_provider is not None:
                is_ours = (
                    span.instrumentation_scope is not None and span.instrumentation_scope.name == names.SCOPE
                )
                batchers = {
                    to: batcher
                    for to, batcher in batchers.items()
                    if to.is_folder or (is_ours and not _exports_to(applications_provider, to))
                }
                of = of if is_ours else resource.of_application(span.resource)
            for batcher in batchers.values():
                batcher.add(span, of, weight)
        except Exception:
            own_failure()


def _exports_to(provider: object, to: Destination) -> bool:
    return to.url is not None and any(
        otlp.same_collector(to.url, url) for url in sdk.otlp_endpoints(provider)
    )
