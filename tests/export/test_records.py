"""Our own span object and encoder must deliver what the SDK's deliver."""

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider

from otel_gpu._export import protobuf
from otel_gpu._export.senders import Batch
from tests.support.receiver import Receiver

EVERY_KIND_OF_SPAN = """
    import gc
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
    from otel_gpu import span
    from otel_gpu._core import ids

    def remote(flags, **more):
        header = f"00-{'ab' * 8}{'01' * 8}-{'cd' * 8}-{flags}"
        return TraceContextTextMapPropagator().extract({"traceparent": header, **more})

    otel_gpu.configure()
    if os.environ["SDK_ONLY"] == "True":
        trace.get_tracer_provider().add_span_processor(SpanProcessor())
    gc.disable()  # a long collection would be a span, and take an id
    ids._random.seed(1)
    values = {"text": "héllo", "empty": "", "no": False, "zero": 0, "low": -(2**63), "nan": float("nan")}
    for _ in range(4):
        with span("root", attributes=values) as root:
            light = "Record" == type(root._span).__name__
            for kind in trace.SpanKind:
                with span(kind.name, kind=kind) as child:
                    child.set_attributes(values)
            with span("list", attributes={"sizes": [1, 2], **values}):
                pass
            with span("event", attributes={"before": 1}) as child:
                child.add_event("half way", {"n": 1})
                child.set_attribute("after", 2)
                child.update_name("renamed")
            with trace.get_tracer("another library").start_as_current_span("theirs"), span("under theirs"):
                pass
            with span("linked", links=[trace.Link(root.get_span_context())]):
                pass
            with span("crowded") as child:
                for n in range(200):
                    child.set_attribute(f"key{n}", n)
        for flags in ("00", "01", "03"):
            for state in ({}, {"tracestate": "vendor=1"}):
                with span("remote", context=remote(flags, **state)), span("below") as child:
                    child.set_status(trace.StatusCode.ERROR, "no good")
        try:
            with span("failed"):
                raise ValueError("on purpose")
        except ValueError:
            pass
        with span("last") as last:
            light |= "Record" == type(last._span).__name__
        if light:
            print("light")
"""


def delivered(programs, protocol, **settings):
    receiver = Receiver()
    try:
        path = programs.write(EVERY_KIND_OF_SPAN)
        settings["OTEL_GPU_DISABLE"] = "host,stacks"  # whose figures differ from run to run
        result = programs.finish(programs.launch(path, **receiver.settings(protocol), **settings))
    finally:
        receiver.close()
    spans = sorted(receiver.spans, key=lambda span: span.start_time_unix_nano)
    for span in spans:
        assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano
        span.start_time_unix_nano = span.end_time_unix_nano = 0
        for event in span.events:
            event.time_unix_nano = 0
    return "light" in result.out, list(map(str, spans))


@pytest.mark.parametrize(
    ("protocol", "settings"),
    [
        ("http/protobuf", {}),
        ("grpc", {}),
        ("http/protobuf", {"OTEL_TRACES_SAMPLER": "always_on"}),
        (
            "http/protobuf",
            {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": 0.5},
        ),
        ("http/protobuf", {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": 4}),
    ],
)
def test_a_receiver_cannot_tell_which_way_a_span_came(programs, protocol, settings):
    light, quick = delivered(programs, protocol, SDK_ONLY=False, **settings)
    also_light, usual = delivered(programs, protocol, SDK_ONLY=True, **settings)
    assert light and not also_light
    assert len(usual) > 40
    assert quick == usual


def test_the_encoder_writes_what_the_sdks_writes():
    values = {
        "text": "é" * 300,
        "": "",
        "no": False,
        "low": -(2**63),
        "half": 0.5,
        "list": [1, 2],
        "none": [],
    }
    limits = SpanLimits(max_span_attributes=5, max_events=1, max_links=1, max_event_attributes=2)
    provider = TracerProvider(resource=Resource(values, "schema"), span_limits=limits, shutdown_on_exit=False)
    tracer = provider.get_tracer("scope", "1.0", "other schema")
    remote = trace.SpanContext(2**127, 1, True, trace.TraceFlags(1), trace.TraceState([("vendor", "1")]))
    (plain := tracer.start_span("plain")).end()
    within, links = (
        trace.set_span_in_context(trace.NonRecordingSpan(remote)),
        [trace.Link(plain.context, values)] * 2,
    )
    full = tracer.start_span("full", within, trace.SpanKind.SERVER, values, links)
    for _ in range(2):
        full.add_event("event", values)
    full.set_status(trace.StatusCode.ERROR, "no good")
    full.end()
    expected = encode_spans([plain, full])
    assert (
        type(expected).FromString(protobuf.encode(Batch([(each, each.resource) for each in (plain, full)])))
        == expected
    )


def test_reading_a_span_after_its_end_takes_nothing_from_it(programs):
    result = programs.run("""
        otel_gpu.configure()
        with otel_gpu.span("work", attributes={"n": 1}) as span:
            pass
        batcher = next(iter(otel_gpu._export.setup.export.pipeline.batchers.values()))
        while not batcher._accepted:
            time.sleep(0.01)
        print(json.dumps([span.name, span.attributes["n"]]))
    """)
    assert result.value == ["work", 1]
    assert result.spans[0]["attributes"]["n"] == 1


def test_a_processor_that_is_added_later_gets_the_open_spans_too(programs):
    result = programs.run("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        otel_gpu.configure()
        with otel_gpu.span("open"):
            trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(theirs := InMemorySpanExporter()))
            with trace.get_tracer("otel_gpu").start_as_current_span("under our name"), otel_gpu.span("later"):
                pass
        otel_gpu.flush()
        print(json.dumps(sorted(span.name for span in theirs.get_finished_spans())))
    """)
    assert result.value == ["later", "open", "under our name"]
    assert len(result.spans) == 3


def test_the_limit_on_the_length_of_values_holds(programs):
    code = "otel_gpu.configure()\nwith otel_gpu.span('work', attributes={'text': 'abcdef'}): pass"
    (span,) = programs.run(code, OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT=3).spans
    assert span["attributes"]["text"] == "abc"
