"""The cards' health as metrics, under the names of OpenTelemetry's conventions where those have one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from opentelemetry.metrics import CallbackT, MeterProvider, Observation

from otel_gpu._core import ranks
from otel_gpu._instrumentation.hardware.cards import CardHealth
from otel_gpu._instrumentation.hardware.nvml import REASONS
from otel_gpu._model import names
from otel_gpu._version import __version__

_Labels = dict[str, str]
_Source = Callable[[CardHealth], Iterable[tuple[float | None, _Labels]]]


def _field(name: str, labels: _Labels | None = None) -> _Source:
    return lambda health: [(getattr(latest[0], name), labels or {})] if (latest := health.latest()) else []


def _energy(health: CardHealth) -> list[tuple[float | None, _Labels]]:
    return [(health.energy, {})]


def _errors(health: CardHealth) -> list[tuple[float, _Labels]]:
    return [(count, {names.ERROR_TYPE: kind}) for kind, count in health.errors.items()]


def _throttled(health: CardHealth) -> Iterator[tuple[float, _Labels]]:
    if (latest := health.latest()) and (mask := latest[1]) is not None:
        for bit, reason in REASONS.items():
            yield int(bool(mask & bit)), {"reason": reason}


def publish(provider: MeterProvider, cards: Callable[[], Iterable[CardHealth]]) -> None:
    """The callbacks give what was last read, so no exporter waits for NVML."""

    def observe(*sources: _Source) -> list[CallbackT]:
        def callback(options: object) -> Iterator[Observation]:
            rank = ranks.current()
            shared = {names.HW_TYPE: "gpu"} | ({} if rank is None else {names.RANK: rank.rank})
            for health in cards():
                own = {
                    names.HW_ID: health.uuid,
                    names.HW_NAME: health.card.name,
                    names.GPU_DEVICE: health.card.label,
                }
                for source in sources:
                    for value, labels in source(health):
                        if value is not None:
                            yield Observation(value, shared | own | labels)

        return [callback]

    meter = provider.get_meter(names.SCOPE, __version__)
    gauge, level = meter.create_observable_gauge, meter.create_observable_up_down_counter
    counter = meter.create_observable_counter
    utilization = _field("utilization", {names.HW_TASK: "general"})
    clocks = _field("sm_clock", {"clock": "sm"}), _field("memory_clock", {"clock": "memory"})
    gauge(names.HW_UTILIZATION, observe(utilization), "1", "Share of the time in which a kernel ran")
    level(
        names.HW_MEMORY_USAGE,
        observe(_field("memory_used")),
        "By",
        "The card's memory in use, by all processes",
    )
    level(names.HW_MEMORY_LIMIT, observe(_field("memory_total")), "By", "The card's memory")
    gauge(names.HW_POWER, observe(_field("power")), "W", "Power that the card draws")
    counter(names.HW_ENERGY, observe(_energy), "J", "Energy that the card has used")
    gauge(names.HW_TEMPERATURE, observe(_field("temperature")), "Cel", "The chip's temperature")
    counter(names.HW_ERRORS, observe(_errors), "{error}", "Xids and ECC errors")
    gauge(names.CLOCK_GAUGE, observe(*clocks), "Hz", "The card's clocks")
    gauge(names.THROTTLED_GAUGE, observe(_throttled), "", "1 while the card is slowed for that reason")
