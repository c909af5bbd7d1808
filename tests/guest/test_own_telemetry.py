"""The application's provider gets what it gets untraced, and our spans arrive all the same."""

import pytest

from tests.support.programs import one

APPLICATION = """
    import json, os, sys
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    import torch

    tracer = trace.get_tracer("app")
    tracer.start_span("before the provider").end()
    {before}
    if sys.argv[1:] or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        provider = TracerProvider(resource=Resource({{"service.instance.id": "mine"}}))
        provider.add_span_processor(SimpleSpanProcessor(theirs := InMemorySpanExporter()))
        trace.set_tracer_provider(provider)
    metrics.set_meter_provider(meters := MeterProvider())
    {after}
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with tracer.start_as_current_span("job"):
        loss = model(torch.ones(2)).sum()
        with tracer.start_as_current_span("update"):
            loss.backward()
            optimizer.step()
            tracer.start_span("log").end()
        {inside}
    provider.force_flush()
    spans = theirs.get_finished_spans()
    names = {{span.context.span_id: span.name for span in spans}}
    tree = [[span.name, span.parent and names.get(span.parent.span_id, "?")] for span in spans if span.name != "gc"]
    instances = list({{span.resource.attributes["service.instance.id"] for span in spans}})
    print(json.dumps([sorted(tree, key=str), instances, metrics.get_meter_provider() is meters]))
"""
OURS = "import otel_gpu; otel_gpu.span('ours')(dir)()"


def application(programs, before="", after="", inside=""):
    return programs.write(APPLICATION.format(before=before, after=after, inside=inside), prelude=False)


@pytest.mark.parametrize("inside", ["", OURS], ids=["unchanged", "with a span of ours"])
def test_under_run(programs, receiver, inside):
    script = application(programs, inside=inside)
    untraced = programs.finish(programs.launch(script))
    settings = receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder}
    traced = programs.command("run", script, **settings, OTEL_METRICS_EXPORTER="otlp")
    assert traced.value == untraced.value and "Overriding" not in traced.err
    ours = {"step", "forward Linear", "backward", "optimizer.step", *(["ours"] if inside else [])}
    assert sorted(receiver.names) == sorted({"before the provider", *ours})
    assert {one(traced.spans, name)["parent_id"] for name in ("backward", "optimizer.step")} == {
        one(traced.spans, "step")["span_id"]
    }
    assert one(traced.spans, "job")["resource"]["service.instance.id"] == "mine"


@pytest.mark.parametrize("when", ["before", "after"])
def test_beside_configure(programs, receiver, when):
    metrics = {
        "OTEL_METRICS_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{receiver.http()}/metrics",
    }
    script = application(programs, **{when: "import otel_gpu; otel_gpu.configure()"}, inside=OURS)
    result = programs.finish(programs.launch(script, "in any case", **metrics))
    assert result.value[1:] == [["mine"], True] and ["ours", "job"] in result.value[0]
    assert one(result.spans, "ours")["parent_id"] == one(result.spans, "job")["span_id"]
    assert one(result.spans, "job")["resource"]["service.instance.id"] == "mine"


def test_an_endpoint_that_both_export_to_gets_each_span_once(programs, receiver):
    also = "from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as Otlp; "
    script = application(
        programs, after=also + "provider.add_span_processor(SimpleSpanProcessor(Otlp()))", inside=OURS
    )
    programs.command("run", script, **receiver.settings("http/protobuf"))
    assert {"job", "ours", "step"} < set(receiver.names) and len(set(receiver.names)) == len(receiver.names)


def test_the_training_log_follows_the_programs_level(programs):
    code = "import logging; logging.basicConfig(stream=sys.stdout, level=sys.argv[1])\nwith otel_gpu.step(): pass"
    outputs = [programs.finish(programs.launch(programs.write(code), level)) for level in ("WARNING", "INFO")]
    assert ["1 step in" in each.out + each.err for each in outputs] == [False, True]
