"""The private names that spans themselves rely on, and what happens without them."""

import pytest
import torch
from opentelemetry import metrics

from otel_gpu._compat import dynamo, sdk
from otel_gpu._cuda import allocator, discovery
from tests.support.programs import one


def test_dynamo_tells_when_it_traces_and_when_it_is_between_graphs():
    def between():
        return dynamo.in_compiled_region()

    def model(x):
        return x + dynamo.compiling()

    assert torch.compile(model, backend="eager")(torch.zeros(1)).item() == 1
    assert (dynamo.compiling(), between()) == (False, False)
    dynamo.keep_dynamo_out(kept_out := lambda: None)
    offered = []

    def offer(frame, *_):
        offered.append(frame.f_code)
        return torch._dynamo.types.ConvertFrameReturn()

    # As a compiled call does.
    before = torch._C._dynamo.eval_frame.set_eval_frame(offer)
    try:
        inside = bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())
        kept_out()
        between()
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(before)
    assert inside
    assert between.__code__ in offered
    assert kept_out.__code__ not in offered


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("get_eval_frame_callback", dynamo.in_compiled_region),
        ("set_code_exec_strategy", lambda: dynamo.keep_dynamo_out(one)),
    ],
)
def test_without_one_of_dynamos_names_there_is_one_warning(monkeypatch, caplog, name, call):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, name)
    assert not call()
    assert not call()
    assert ["private name" in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.gpu
def test_torch_has_the_cuda_names():
    for name in (
        *discovery.REQUIRED,
        allocator._READ,
        allocator._RESET,
        allocator._EMPTY[0],
        "_CudaEventBase",
    ):
        assert hasattr(torch._C, name)


@pytest.mark.gpu
def test_without_a_cuda_name_spans_go_on_with_one_warning(programs):
    result = programs.run("""
        gpu.start()
        del torch._C._cuda_hasPrimaryContext
        otel_gpu.configure()
        otel_gpu.span("work")(gpu.work)(1)
    """)
    assert result.warnings == [
        "otel_gpu: spans carry no GPU figures: this torch lacks _cuda_hasPrimaryContext."
    ]
    assert "gpu.elapsed_ms" not in one(result.spans, "work")["attributes"]


def test_the_api_keeps_its_meter_provider_where_we_look(monkeypatch):
    assert sdk.meter_provider() is None
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", provider := object())
    assert sdk.meter_provider() is metrics.get_meter_provider() is provider
