"""Checks of time: the GPU's, the timeline, idle time, and what a span costs its caller."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from opentelemetry.sdk.trace import TracerProvider

from otel_gpu._cli._checks.results import SIMULATED, Outcome, compared, skipped
from otel_gpu._cli._checks.work import Products, figure, ms_since, traced
from otel_gpu._core.span import span
from otel_gpu._model import names
from otel_gpu._util.text import duration

_WORK_MS = 200


def _same_time(ours: float | None, reference: float, source: str) -> Outcome:
    agree = ours is not None and abs(ours - reference) <= 0.03 * reference + 1
    return compared(
        agree, duration(ours), f"{duration(reference)} {source}", "they must agree within 3% and 1 ms"
    )


def gpu_time(work: Products) -> Outcome:
    with traced() as spans:
        start = time.perf_counter()
        with span("products"):
            work.queue(_WORK_MS)
        torch.cuda.synchronize()
        wall = ms_since(start)
    return _same_time(figure(spans["products"], names.GPU_ELAPSED_MS), wall, "by a synchronized wall clock")


def _kernels_ms(profile: torch.profiler.profile) -> float:
    events = profile.events() or ()  # type: ignore[no-untyped-call]
    on_gpu = [event for event in events if event.device_type.name == "CUDA"]
    return float(sum(event.time_range.elapsed_us() for event in on_gpu if not event.is_user_annotation) / 1e3)


def kernel_time(work: Products) -> Outcome:
    if torch.cuda.get_device_name() == SIMULATED:
        return skipped("CUPTI does not run on the simulated runtime")
    cuda = torch.profiler.ProfilerActivity.CUDA
    if cuda not in torch.profiler.supported_activities():  # type: ignore[no-untyped-call]
        return skipped("this torch was built without CUPTI")
    with traced() as spans, torch.profiler.profile(activities=[cuda]) as profile:
        with span("products"):
            work.queue(_WORK_MS)
        torch.cuda.synchronize()
    if not (kernels := _kernels_ms(profile)):
        return skipped("torch.profiler saw no kernels, so CUPTI does not work here")
    return _same_time(
        figure(spans["products"], names.GPU_ELAPSED_MS), kernels, "of kernels in torch.profiler"
    )


def no_waiting(work: Products) -> Outcome:
    with traced():
        work.queue(_WORK_MS)
        start = time.perf_counter()
        with span("behind other work"):
            pass
        caller = ms_since(start)
        torch.cuda.synchronize()
        busy = ms_since(start)
    return compared(
        caller < busy / 10,
        f"{duration(caller)} in the span",
        f"{duration(busy)} until the GPU was done",
        "the span must take under a tenth of that",
    )


def timeline(work: Products) -> Outcome:
    with traced(OTEL_GPU_TIMELINE="always") as spans:
        stream, origin = torch.cuda.current_stream(), time.time_ns()
        work.queue(_WORK_MS / 2)
        marks = [stream.record_event()]
        with span("late"):
            work.queue(_WORK_MS / 2)
        marks.append(stream.record_event())
        seen = []
        for mark in marks:
            mark.synchronize()
            seen.append((time.time_ns() - origin) / 1e6)
    drawn = spans.get(f"late [cuda:{torch.cuda.current_device()}]")
    ours = [((at or 0) - origin) / 1e6 for at in (drawn.start_time, drawn.end_time)] if drawn else []
    return compared(
        bool(ours) and all(abs(one - other) <= 2 for one, other in zip(ours, seen, strict=True)),
        "from {:.1f} to {:.1f} ms".format(*ours) if ours else "not drawn",
        "from {:.1f} to {:.1f} ms by waiting on events".format(*seen),
        "each end must agree within 2 ms",
    )


def _idle(work: Products, pause: float) -> Outcome:
    empty = 0.0
    with traced(OTEL_GPU_IDLE="true") as spans:
        start = time.perf_counter()
        with span("call"):
            work.queue(_WORK_MS)
            torch.cuda.synchronize()
            if pause:
                emptied = time.perf_counter()
                time.sleep(pause)
                empty = ms_since(emptied)
        whole = ms_since(start)
    ours = figure(spans["call"], names.GPU_IDLE_MS)
    return compared(
        ours is not None and abs(ours - empty) <= whole / 10,
        duration(ours),
        f"{duration(empty)} of {duration(whole)} with nothing queued",
        "they must agree within a tenth of the span",
    )


def idle_busy(work: Products) -> Outcome:
    return _idle(work, 0)


def idle_starved(work: Products) -> Outcome:
    return _idle(work, _WORK_MS / 1e3)


def _median_us(call: Callable[[], None]) -> float:
    times = []
    for _ in range(300):
        start = time.perf_counter()
        call()
        times.append(ms_since(start) * 1e3)
    return statistics.median(times)


def span_cost() -> Outcome:
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("by hand")

    def by_hand() -> None:
        with tracer.start_as_current_span("call") as plain:
            torch.cuda.reset_peak_memory_stats()
            for _ in ("start", "end"):
                torch.cuda.Event(enable_timing=True).record()  # type: ignore[no-untyped-call]
            plain.set_attribute("start", torch.cuda.memory_allocated())
            plain.set_attribute("peak", torch.cuda.max_memory_allocated())

    with traced():
        reference, ours = _median_us(by_hand), _median_us(span("call")(lambda: None))
    return compared(
        ours <= reference,
        f"{ours:.0f} µs a span",
        f"{reference:.0f} µs for an SDK span with events and peaks by hand",
        "ours must cost no more",
    )
