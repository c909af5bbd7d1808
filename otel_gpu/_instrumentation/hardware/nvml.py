"""Reads one card through NVML, which makes no CUDA context. Any call may hang."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

#: Why the clocks are down, by bit. Being idle, or set lower by an administrator, is no throttling.
REASONS = {0x4: "power_cap", 0x8: "hw_slowdown", 0x20: "sw_thermal", 0x40: "hw_thermal", 0x80: "power_brake"}
_WHOLE_CARD = 0xFFFFFFFF
_MAX_EVENTS_AT_ONCE = 100


class UnavailableError(Exception):
    """NVML, or the card, can't be had. The message says why."""


class Reading(NamedTuple):
    """In base units. Each is None where the card does not give it."""

    utilization: float | None
    memory_used: float | None
    memory_total: float | None
    power: float | None
    energy: float | None
    temperature: float | None
    sm_clock: float | None
    memory_clock: float | None
    corrected_ecc: float | None
    uncorrected_ecc: float | None


@functools.cache
def library() -> ModuleType:
    """The bindings, initialized."""
    try:
        import pynvml  # type: ignore[import-untyped]
    except ImportError:
        raise UnavailableError("nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise UnavailableError(str(error)) from None
    return pynvml  # type: ignore[no-any-return]


class Sensors:
    """Of the card with that UUID: NVML's indices are not CUDA's."""

    def __init__(self, uuid: str) -> None:
        nvml = self._nvml = library()
        #: The card has answered that it fell off the bus.
        self.lost = False
        self._instance_id: int | None = None
        try:
            try:
                self._card = self._own = nvml.nvmlDeviceGetHandleByUUID(uuid)
            except nvml.NVMLError:
                # Under MIG, CUDA gives the instance's UUID, and only its memory is its own.
                uuid = uuid.replace("GPU-", "MIG-")
                self._own = nvml.nvmlDeviceGetHandleByUUID(uuid)
                self._card = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._own)
                self._instance_id = nvml.nvmlDeviceGetGpuInstanceId(self._own)
        except nvml.NVMLError as error:
            raise UnavailableError(f"NVML can't open the card: {error}") from None
        self.uuid = uuid
        self._events: object = None
        self._memory_total: float | None = None

    def _ask(self, scale: float, *ways: Callable[[], int]) -> float | None:
        """The first answer: an older driver, or older bindings, have only the deprecated function."""
        for way in ways:
            try:
                return way() * scale
            except AttributeError:
                pass
            except self._nvml.NVMLError as error:
                self.lost = self.lost or error.value == self._nvml.NVML_ERROR_GPU_IS_LOST
        return None

    def reasons(self) -> int | None:
        """The bits of `REASONS` that are set now."""
        nvml, card = self._nvml, self._card
        mask = self._ask(
            1,
            lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(card),
            lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card),
        )
        return None if mask is None else int(mask) & sum(REASONS)

    def read(self) -> Reading:
        nvml, card, own, ask = self._nvml, self._card, self._own, self._ask

        def ecc(kind: int) -> float | None:
            return ask(1, lambda: nvml.nvmlDeviceGetTotalEccErrors(card, kind, nvml.NVML_VOLATILE_ECC))

        self._memory_total = self._memory_total or ask(1, lambda: nvml.nvmlDeviceGetMemoryInfo(own).total)
        percent = ask(1, lambda: nvml.nvmlDeviceGetUtilizationRates(own).gpu)
        return Reading(
            None if percent is None else percent / 100,
            ask(  # the first version counts what the driver reserves as used, which nvidia-smi does not
                1,
                lambda: nvml.nvmlDeviceGetMemoryInfo(own, nvml.nvmlMemory_v2).used,
                lambda: nvml.nvmlDeviceGetMemoryInfo(own).used,
            ),
            self._memory_total,
            ask(1e-3, lambda: nvml.nvmlDeviceGetPowerUsage(card)),
            ask(1e-3, lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(card)),
            ask(
                1,
                lambda: nvml.nvmlDeviceGetTemperatureV(card, nvml.NVML_TEMPERATURE_GPU),
                lambda: nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU),
            ),
            ask(10**6, lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM)),
            ask(10**6, lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_MEM)),
            ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        )

    def listen(self) -> bool:
        """Has the driver keep Xids from now on, and says whether it can."""
        nvml = self._nvml
        try:
            events = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(self._card, nvml.nvmlEventTypeXidCriticalError, events)
        except nvml.NVMLError:
            return False
        self._events = events
        return True

    def xids(self, wait_ms: int) -> Iterator[int]:
        """Those since the last call, but for other MIG instances'. It waits for the first."""
        for turn in range(0 if self._events is None else _MAX_EVENTS_AT_ONCE):
            try:
                event = self._nvml.nvmlEventSetWait_v2(self._events, 0 if turn else wait_ms)
            except self._nvml.NVMLError:  # as a rule, the timeout
                return
            if self._instance_id is None or event.gpuInstanceId in (_WHOLE_CARD, self._instance_id):
                yield event.eventData
