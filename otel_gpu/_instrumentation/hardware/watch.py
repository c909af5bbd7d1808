"""Watches the cards that the process uses, on a thread of its own, and marks the spans that ran slowed."""

from __future__ import annotations

from otel_gpu._config import settings, state
from otel_gpu._core.outputs import Output
from otel_gpu._cuda.devices import devices
from otel_gpu._instrumentation.base import EVERY_ENTRY, Instrumentation
from otel_gpu._instrumentation.hardware import card_metrics, nvml
from otel_gpu._instrumentation.hardware.cards import CardHealth
from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._outputs.metrics import span_metrics
from otel_gpu._util.background import BackgroundTask, Flush, call_within
from otel_gpu._util.clock import monotonic
from otel_gpu._util.log import logger, own_failure

_INTERVAL = 1.0
#: Seconds to wait for NVML: for one more sample, at exit, and in `doctor`.
_SAMPLE_TIMEOUT, _EXIT_TIMEOUT, _STATUS_TIMEOUT = 0.05, 0.25, 10.0


class Hardware(Instrumentation, Output):
    name = "hardware"
    summary = "reads the cards in use through NVML, from a thread"
    entries = EVERY_ENTRY
    setting = settings.HARDWARE

    def __init__(self) -> None:
        self._published = False
        self.after_fork()

    def after_fork(self) -> None:
        #: By UUID. None for a card that NVML does not have.
        self.cards: dict[str, CardHealth | None] = {}
        self._task: BackgroundTask | None = None
        self._asked: Flush | None = None
        self._due = 0.0

    def start(self) -> None:
        self._task = self._task or BackgroundTask("hardware", self._poll, _INTERVAL)

    def shutdown(self) -> list[Flush]:
        """Nobody waits for a thread that may be hanging in NVML."""
        task, self._task, self._asked = self._task, None, None
        stopping = [] if task is None else task.stop()
        for health in self._watched():
            health.listener.stop()
        return [] if devices else stopping

    def uninstall(self) -> None:
        self.shutdown()

    def wrap_up(self) -> None:
        """An Xid is often what ends the program."""
        if devices:
            self._due = 0.0
            self.ask(min(_EXIT_TIMEOUT, state.settings.exit_timeout / 10))

    def ask(self, timeout: float) -> None:
        """For a sample now. While an earlier request is unanswered, nobody waits: NVML may be hanging."""
        if self._task is not None and (self._asked is None or self._asked.done.is_set()):
            self._asked = self._task.request()
            self._asked.wait(monotonic() + timeout)

    def _watched(self) -> list[CardHealth]:
        return list(filter(None, list(self.cards.values())))

    def _poll(self) -> bool:
        try:
            if state.threshold and devices:
                self._poll_cards()
        except Exception:
            own_failure()
        return True

    def _poll_cards(self) -> None:
        for card in [device.card for device in list(devices.values())]:
            if card.uuid not in self.cards:
                self.cards[card.uuid], self._due = None, 0.0
                try:
                    self.cards[card.uuid] = CardHealth(card)
                except nvml.UnavailableError as error:
                    logger.debug("otel_gpu: %s is not watched: %s", card.label, error)
        if in_full := monotonic() >= self._due:
            self._due = monotonic() + _INTERVAL * 0.9
        for health in self._watched():
            health.poll(in_full=in_full)
        if not self._published and self._watched() and (provider := span_metrics.provider()) is not None:
            self._published = True
            card_metrics.publish(provider, self._watched)

    def write(self, span: FinishedSpan) -> None:
        card = span.gpu.card
        if card is None or not (span.outermost or span.step is not None):
            return
        if card.uuid not in self.cards:
            self.ask(0)
        if span.exported is None or (health := self.cards.get(card.uuid)) is None:
            return
        start, end = span.gpu.window_ns or (span.start_ns, span.end_ns)
        if health.samples.needs_another(start, end):
            self.ask(_SAMPLE_TIMEOUT)
        reasons, utilization = health.samples.during(start, end)
        if reasons:
            text = ",".join(reason for bit, reason in nvml.REASONS.items() if reasons & bit)
            span.exported.set_attribute(names.GPU_THROTTLED, text)
        if utilization is not None:
            span.exported.set_attribute(names.GPU_UTILIZATION, round(utilization, 2))


hardware = Hardware()


def status() -> str:
    """One line on whether the cards' health can be read here, and if not, why."""
    if not settings.HARDWARE.read():
        return f"off, by {settings.HARDWARE.name}"

    def ask() -> str:
        try:
            return f"read through NVML, with driver {nvml.library().nvmlSystemGetDriverVersion()}"
        except Exception as error:
            return f"not available: {error}"

    answer = call_within(_STATUS_TIMEOUT, "hardware_status", ask)
    return answer or f"not available: NVML did not answer within {_STATUS_TIMEOUT:.0f} s"
