"""The ways of timing a region that the overhead benchmark compares. Each gives a decorator and a flush."""

import functools
import os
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


def ours(memory="peak"):
    os.environ["OTEL_GPU_MEMORY"] = memory
    otel_gpu.configure()
    return otel_gpu.span, functools.partial(otel_gpu.flush, 120)


def ours_as_a_block():
    def decorate(function):
        def traced(*args):
            with otel_gpu.span("block"):
                return function(*args)

        return traced

    return decorate, ours()[1]


def ours_on_their_provider():
    trace.set_tracer_provider(_sdk_provider())
    return ours()


CONTENDERS = {
    "no tracing": untraced,
    "plain SDK span": plain_span,
    "by hand": by_hand,
    "synchronizing timer": synchronizing_timer,
    "otel_gpu, time only": functools.partial(ours, "off"),
    "otel_gpu": ours,
}
#: Other ways of using otel_gpu, of which only the cost per span is measured.
VARIANTS = {
    "otel_gpu, `with` block": ours_as_a_block,
    "otel_gpu, application's provider": ours_on_their_provider,
}
