"""What is known of one card's health, and the spans for its errors."""

from __future__ import annotations

from otel_gpu._config import state
from otel_gpu._core import lifecycle, outputs, past, resolver, tracers
from otel_gpu._instrumentation.hardware.nvml import Reading, Sensors
from otel_gpu._instrumentation.hardware.samples import Sample, Samples
from otel_gpu._model import names
from otel_gpu._model.finished import Card
from otel_gpu._model.xids import PROGRAM_XIDS
from otel_gpu._util import threads
from otel_gpu._util.background import Loop
from otel_gpu._util.clock import monotonic, monotonic_ns

_CORRECTED, _UNCORRECTED, _LOST = "corrected_ecc", "uncorrected_ecc", "gpu_lost"
_FELL_OFF_THE_BUS = 79
_STALE_NS = 10_000_000_000
_LISTEN_MS = 1000


class CardHealth:
    """The polling thread and the listener change it, and any thread reads it."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._sensors = Sensors(card.uuid)
        self._listens = self._sensors.listen()
        #: It waits for Xids, since NCCL's watchdog ends the process within about 100 ms of a fault.
        self.listener = Loop("xids", self._listen)
        self.uuid = self._sensors.uuid
        self.samples = Samples()
        #: Since we began to watch. The card's own counts run from when the driver was loaded.
        self.errors: dict[str, int] = {}
        self.energy: float | None = None
        self._lock = threads.RLock()
        self._counts: dict[str, float] = {}
        self._latest: tuple[int, Reading, int | None] | None = None

    def latest(self) -> tuple[Reading, int | None] | None:
        """The last reading and the reasons for throttling, unless NVML has stopped answering."""
        latest = self._latest
        return None if latest is None or monotonic_ns() - latest[0] > _STALE_NS else latest[1:]

    def _listen(self) -> float | None:
        until = monotonic() + _LISTEN_MS / 1000
        found = self.take_xids(_LISTEN_MS)
        return 0 if found else until - monotonic()  # NVML may have failed at once

    def take_xids(self, wait_ms: int = 0) -> bool:
        xids = list(self._sensors.xids(wait_ms))
        for xid in dict.fromkeys(xids):
            self._failed(f"xid_{xid}", xids.count(xid), f"Xid {xid}")
        return bool(xids)

    def poll(self, *, in_full: bool) -> None:
        if self._listens and not self.listener.running:
            self.listener.start()
        self.take_xids()  # first: after one, the other calls are the likeliest to hang
        if not in_full:
            self.samples.add(Sample(monotonic_ns(), self._sensors.reasons() or 0))
            return
        reading = self._sensors.read()
        reasons, now = self._sensors.reasons(), monotonic_ns()
        self._latest = now, reading, reasons
        self.samples.add(Sample(now, reasons or 0, reading.utilization))

        if reading.energy is not None:
            self.energy = (self.energy or 0.0) + self._rise("energy", reading.energy)
        if reading.corrected_ecc is not None:
            self._count(_CORRECTED, int(self._rise(_CORRECTED, reading.corrected_ecc)))
        if reading.uncorrected_ecc is not None:
            self._failed(
                _UNCORRECTED, int(self._rise(_UNCORRECTED, reading.uncorrected_ecc)), "Uncorrected ECC error"
            )
        if self._sensors.lost and self.errors.keys().isdisjoint((_LOST, f"xid_{_FELL_OFF_THE_BUS}")):
            self._failed(_LOST, 1, "No access to the card")

    def _rise(self, counter: str, value: float) -> float:
        before, self._counts[counter] = self._counts.get(counter, value), value
        return max(value - before, 0)  # an administrator can clear it

    def _count(self, kind: str, count: int) -> None:
        with self._lock:
            self.errors = self.errors | {kind: self.errors.get(kind, 0) + count}

    def _failed(self, kind: str, count: int, what: str) -> None:
        if not (is_programs := kind in PROGRAM_XIDS):
            self._count(kind, count)
        if count and state.threshold:
            card, now = self.card, monotonic_ns()
            attributes = {names.GPU_DEVICE: card.label, names.GPU_NAME: card.name, names.GPU_UUID: card.uuid}
            name = names.KERNEL_FAULT_SPAN if is_programs else names.HARDWARE_ERROR_SPAN
            span = past.describe(name, names.HARDWARE_ERROR_ROLE, now, now)._replace(error_type=kind)
            failure = f"{what} on {card.label}"
            exported = past.export(span, tracers.inherited_parent, attributes, failure=failure, always=True)
            resolver.run(lambda: outputs.write(span._replace(ids=exported.get_span_context())))
            lifecycle.deliver(0)
