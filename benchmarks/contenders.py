"""The ways of timing a region that the overhead benchmark compares. Each gives a decorator and a flush."""

import functools
import itertools
import os
import threading
import time

import torch
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_gpu


def untraced():
    return lambda function: function, lambda: None


def _sdk_provider():
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=32_768))
    return provider


def _with_sdk(measure):
    provider = _sdk_provider()
    tracer = provider.get_tracer("benchmark")

    def decorate(function):
        @functools.wraps(function)
        def traced(*args):
            with tracer.start_as_current_span(function.__name__) as span:
                return measure(span, function, args) if measure else function(*args)

        return traced

    return decorate, provider.force_flush


def plain_span():
    return _with_sdk(None)


def by_hand():
    def measure(span, function, args):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.reset_peak_memory_stats()
        start.record()
        result = function(*args)
        end.record()
        end.synchronize()
        span.set_attribute("gpu.elapsed_ms", start.elapsed_time(end))
        span.set_attribute("gpu.memory.peak_bytes", torch.cuda.max_memory_allocated())
        return result

    return _with_sdk(measure)


def synchronizing_timer():
    def measure(span, function, args):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = function(*args)
        torch.cuda.synchronize()
        span.set_attribute("gpu.elapsed_ms", (time.perf_counter() - start) * 1e3)
        return result

    return _with_sdk(measure)


def logfire_span():
    import logfire

    os.environ["OTEL_BSP_MAX_QUEUE_SIZE"] = "32768"
    # It then exports only to OTEL_EXPORTER_OTLP_ENDPOINT.
    logfire.configure(send_to_logfire=False, console=False, metrics=False, inspect_arguments=False)
    return _in_block(lambda: logfire.span("region")), logfire.force_flush


def traceml_region():
    """Its sampler sums twenty regions into one record, each second. Nothing is sent: that is a process of its own."""
    from traceml_ai.instrumentation import step_events
    from traceml_ai.samplers.step_time_sampler import StepTimeSampler
    from traceml_ai.utils.timing import timed_region

    sampler, lock, calls = StepTimeSampler(), threading.Lock(), itertools.count(1)

    def sample():
        with lock:
            sampler.sample()

    def region():
        if not (number := next(calls)) % 20:
            step_events.complete_step_capture(step_events.begin_step_capture(), number // 20)
        return timed_region("region")

    threading.Thread(target=lambda: [sample() for _ in iter(lambda: time.sleep(1), 1)], daemon=True).start()
    return _in_block(region), sample


def _in_block(block):
    def decorate(function):
        def traced(*args):
            with block():
                return function(*args)

        return traced

    return decorate


def ours(**settings):
    os.environ.update({f"OTEL_GPU_{name}": value for name, value in settings.items()})
    otel_gpu.configure()
    return otel_gpu.span, functools.partial(otel_gpu.flush, 120)


def ours_as_a_block():
    return _in_block(functools.partial(otel_gpu.span, "block")), ours()[1]


def ours_on_their_provider():
    trace.set_tracer_provider(_sdk_provider())
    return ours()


def no_code_change():
    """For a process under `otel-gpu run`."""
    return untraced()[0], functools.partial(otel_gpu.flush, 120)


UNCHANGED = "no code change"
NONE, PLAIN, BY_HAND = "no tracing", "plain SDK span", "by hand"
OURS, PYTHON_PATH, TIME_ONLY = "otel_gpu", "otel_gpu without the helper", "otel_gpu, time only"
BLOCK, THEIR_PROVIDER, IDLE = (
    "otel_gpu, `with` block",
    "otel_gpu, application's provider",
    "otel_gpu, idle time",
)
#: Each with the folder in which `make bench` installs it, since their dependencies clash with ours.
PEERS = {"Logfire's span": "logfire", "TraceML's timed region": "traceml"}

CONTENDERS = {
    NONE: untraced,
    PLAIN: plain_span,
    BY_HAND: by_hand,
    "synchronizing timer": synchronizing_timer,
    **dict(zip(PEERS, (logfire_span, traceml_region), strict=True)),
    OURS: ours,
    PYTHON_PATH: functools.partial(ours, NATIVE="false"),
}
#: Other ways of using otel_gpu, of which only the cost per span is measured.
VARIANTS = {
    BLOCK: ours_as_a_block,
    THEIR_PROVIDER: ours_on_their_provider,
    TIME_ONLY: functools.partial(ours, NATIVE="false", MEMORY="off"),
    IDLE: functools.partial(ours, IDLE="true"),
}
