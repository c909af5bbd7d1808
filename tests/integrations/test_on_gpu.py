"""GPU time, peaks and token times. The simulated runtime computes nothing, so the models run on the CPU, and
their hooks queue GPU work of a known length."""

import pytest
import torch

from otel_gpu._core.wrappers import run_in
from otel_gpu._instrumentation.libraries.generation import Generation
from otel_gpu.testing import capture
from tests.integrations import models
from tests.support import gpu
from tests.support.captured import by_name

pytestmark = pytest.mark.gpu
OPTIONS = {"inputs": torch.tensor([[3, 4, 5]]), "max_new_tokens": 3, "min_new_tokens": 3}


@pytest.fixture(autouse=True)
def cuda():
    gpu.start()
    yield
    torch.cuda.synchronize()


def on_each_call(module, *costs):
    """Each cost is milliseconds of GPU work, and MiB that are held meanwhile."""
    costs = iter(costs)

    def spend(*_):
        ms, mib = next(costs)
        gpu.allocate(mib)
        gpu.work(ms)

    module.register_forward_pre_hook(spend)


def growth(span):
    return (span.attributes["gpu.memory.peak_bytes"] - span.attributes["gpu.memory.start_bytes"]) / gpu.MIB


@pytest.mark.parametrize("timeline", ["auto", "off"])
def test_the_first_token_is_timed_until_the_gpu_has_made_it_with_no_wait(instrument, monkeypatch, timeline):
    monkeypatch.setenv("OTEL_GPU_TIMELINE", timeline)
    instrument(model := models.gpt2())
    model.generate(**OPTIONS)
    on_each_call(model, (1500, 64), (100, 8), (100, 16))
    with capture() as spans:
        model.generate(**OPTIONS)
        assert not torch.cuda.current_stream().query()
    whole, prefill, decode = map(by_name(spans).get, ("generate", "prefill", "decode"))
    assert prefill.attributes["gpu.elapsed_ms"] >= 1490
    assert decode.attributes["gpu.elapsed_ms"] == pytest.approx(200, rel=0.05)
    assert (growth(whole), growth(prefill), growth(decode)) == (64, 64, 16)
    total = whole.attributes["gpu.elapsed_ms"]
    assert whole.attributes["generation.first_token_ms"] == pytest.approx(total - 200, rel=0.02)
    assert whole.attributes["generation.tokens_per_second"] == pytest.approx(3000 / total, rel=0.02)


def test_work_that_was_queued_before_delays_the_first_token(instrument, monkeypatch):
    monkeypatch.setenv("OTEL_GPU_TIMELINE", "off")  # so the clocks are not matched

    def read_the_token(ids, scores, **_):  # as transformers does on a GPU
        if ids.shape[1] > 4:
            torch.cuda.synchronize()
        return False

    instrument(model := models.gpt2())
    model.generate(**OPTIONS)
    with capture() as spans:
        gpu.work(1500)
        model.generate(**OPTIONS, stopping_criteria=[read_the_token])
    whole = by_name(spans)["generate"]
    assert 1000 < whole.attributes["generation.first_token_ms"] <= (whole.end_time - whole.start_time) / 1e6


def test_padding_on_the_gpu_is_left_out_with_no_wait():
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]]).cuda()
    generation = Generation(None, {}, None, "transformers")
    with capture() as spans:
        gpu.work(1000)
        run_in(generation, generation.count_input, (6, lambda: mask), {})
        assert not torch.cuda.current_stream().query()
    assert by_name(spans)["generate"].attributes["gen_ai.usage.input_tokens"] == 5


def test_the_stage_of_an_image_that_peaks_memory_is_plain(instrument):
    instrument(pipeline := models.diffusion())
    on_each_call(pipeline.text_encoder, (1, 2))
    on_each_call(pipeline.unet, (1, 32))
    on_each_call(pipeline.vae.decoder, (1000, 128))
    with capture() as spans:
        pipeline("a cat", num_inference_steps=1, guidance_scale=1, output_type="pt")
        assert not torch.cuda.current_stream().query()
    found = by_name(spans)
    assert [growth(found[name]) for name in ("text_encoder", "unet", "vae.decode")] == [2, 32, 128]
    assert growth(spans[0]) == 128 and found["vae.decode"].attributes["gpu.elapsed_ms"] >= 990


def test_an_offloaded_models_eviction_is_a_span_and_not_in_the_next_stages_peak(no_code_change):
    pipeline, held = models.diffusion(), torch.nn.Linear(2048, 2048, bias=False)
    pipeline.unet.register_forward_pre_hook(lambda *_: held.cuda() and None)
    pipeline.vae.decoder.register_forward_pre_hook(lambda *_: held.cpu() and None)
    with capture() as spans:
        pipeline("a cat", height=16, num_inference_steps=1, guidance_scale=1, output_type="pt")
    moves = [span.attributes["model.moved_bytes"] for span in spans if span.name == "model.move"]
    peaks = [
        span.attributes["gpu.memory.peak_bytes"] for span in spans if span.name in ("unet", "vae.decode")
    ]
    assert moves == [16 * gpu.MIB] * 2 and peaks[0] - peaks[1] == 16 * gpu.MIB
    assert [spans[0].attributes[f"inference.{key}"] for key in ("height", "num_inference_steps")] == [16, 1]
